"""Where a run computes: its devices, who starts its ranks, and how they share the model."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, Literal

import torch
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from capstan.refusal import Refusal, say
from capstan.run.base import require
from capstan.run.internals import forks_ranks
from capstan.run.parallel.replicated import ReplicatedStrategy
from capstan.run.parallel.sharded import ShardedStrategy
from model.backends.hardware import DTYPES
from model.settings import Count, Positive

_PRECISION_ALIASES = {"32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed"}
STRATEGIES: dict[str, Callable[..., Strategy]] = {
    "ddp": ReplicatedStrategy,
    "ddp_find_unused_parameters_false": ReplicatedStrategy,
    "ddp_find_unused_parameters_true": partial(ReplicatedStrategy, find_unused_parameters=True),
    "fsdp2": ShardedStrategy,
}
_LAST_STEP_ID = 2**32 - 17  # SLURM gives its batch shell and its interactive shell higher ones, or none


@dataclass(frozen=True)
class Hardware:
    device: torch.device  # this process's; under Lightning's own launcher, the first
    dtype: torch.dtype  # of the computation; weights stay fp32
    devices: int | list[int]  # on each node: CPU processes, or GPU indices
    environment: ClusterEnvironment
    nodes: int = 1

    @property
    def ranks(self) -> int:
        return self.nodes * (self.devices if isinstance(self.devices, int) else len(self.devices))

    @property
    def is_rank_zero(self) -> bool:
        return self.environment.node_rank() == self.environment.local_rank() == 0


def choose_hardware(trainer: Mapping[str, Any]) -> Hardware:
    """Read `trainer.accelerator`, `.devices`, `.num_nodes` and `.precision`."""
    precision = _PRECISION_ALIASES.get(str(trainer["precision"]), str(trainer["precision"]))
    accelerator, devices, nodes = trainer["accelerator"], trainer["devices"], trainer["num_nodes"]
    require("trainer.precision", precision, Literal[*DTYPES])
    require("trainer.accelerator", accelerator, Literal["auto", "cpu", "cuda", "gpu", "mps"])
    require("trainer.num_nodes", nodes, Count)
    environment = _cluster_environment()

    if accelerator == "cpu" or (accelerator == "auto" and not torch.cuda.is_available()):
        devices = 1 if devices in ("auto", -1) else devices
        require("trainer.devices", devices, Count)
        _check_ranks(environment, devices, nodes)
        return Hardware(torch.device("cpu"), DTYPES[precision], devices, environment, nodes)

    if accelerator == "mps":
        if not torch.backends.mps.is_available():
            raise Refusal("trainer.accelerator=mps needs an Apple GPU, and there is none. Choose from auto, cpu, cuda.")
        if devices not in (1, "auto") or nodes > 1:
            raise Refusal("trainer.accelerator=mps takes one device. Set trainer.devices=1 trainer.num_nodes=1.")
        say("Warning: Apple GPUs are untried. The run takes the plain PyTorch backends.")
        return Hardware(torch.device("mps", 0), DTYPES[precision], 1, environment)

    if not torch.cuda.is_available():
        raise Refusal(
            f"This experiment needs a CUDA GPU (trainer.accelerator={accelerator}), and PyTorch {torch.__version__} "
            "finds none here.\nOn a CPU, use experiment=tiny, or experiment=auto, which fits speedrun to the device."
        )
    try:
        indices = CUDAAccelerator.parse_devices(-1 if devices == "auto" else devices)
    except (MisconfigurationException, TypeError, ValueError):
        indices = None
    if not indices:
        raise Refusal(
            f"trainer.devices={devices} does not fit the {torch.cuda.device_count()} GPU(s) here.\n"
            "Give a count, a list of indices such as [0], or auto for all."
        )
    _check_ranks(environment, len(indices), nodes)
    device = torch.device("cuda", indices[environment.local_rank()])
    return Hardware(device, DTYPES[precision], indices, environment, nodes)


def choose_strategy(wanted: Any, ranks: int = 1, minutes: float = 30) -> Strategy | Literal["auto"]:
    """`trainer.strategy`, a name or an object, as Lightning takes it. `auto` is DDP where there are several ranks.

    A rank waits `minutes` for the others, unless the strategy is an object, which has its own timeout.
    """
    require("rank_timeout_minutes", minutes, Positive)
    if wanted == "auto":
        wanted = "ddp" if ranks > 1 else wanted
    if isinstance(wanted, str) and wanted in STRATEGIES:
        wanted = STRATEGIES[wanted](timeout=timedelta(minutes=minutes))
    if isinstance(wanted, ShardedStrategy) or (isinstance(wanted, DDPStrategy) and not forks_ranks(wanted)):
        # Compiled block by block, gradients already go out between blocks; Dynamo need not split the graphs further.
        torch._dynamo.config.optimize_ddp = False
    elif not (ranks == 1 and (wanted == "auto" or isinstance(wanted, SingleDeviceStrategy))):
        name = wanted if isinstance(wanted, str) else type(wanted).__name__
        raise Refusal(
            f"trainer.strategy={name} is not supported. Choose from auto, {', '.join(STRATEGIES)}, or give the "
            "_target_ of a DDPStrategy that starts its ranks with popen."
        )
    return wanted


def _cluster_environment() -> ClusterEnvironment:
    if TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    # A job's only task, and its batch shell, start their own ranks, as they would outside SLURM.
    tasks, nodes = (int(os.environ.get(f"SLURM_{name}", 1)) for name in ("NTASKS", "NNODES"))
    if tasks == 1 or not SLURMEnvironment.detect():
        return LightningEnvironment()
    if not 0 <= int(os.environ.get("SLURM_STEP_ID", -1)) <= _LAST_STEP_ID:
        if nodes == 1:
            return LightningEnvironment()
        raise Refusal(
            f"This job has {nodes} nodes, but without srun nothing runs on the others.\n"
            f"Put srun before the command, and set trainer.devices={tasks // nodes} trainer.num_nodes={nodes}."
        )
    if "SLURM_NTASKS_PER_NODE" not in os.environ:
        raise Refusal(f"SLURM may spread these {tasks} tasks unevenly. Ask for --ntasks-per-node={tasks // nodes}.")
    return SLURMEnvironment(auto_requeue=False)  # requeueing is the batch script's business


def _check_ranks(environment: ClusterEnvironment, devices: int, nodes: int) -> None:
    if isinstance(environment, LightningEnvironment):
        return
    ranks = environment.world_size()
    if isinstance(environment, SLURMEnvironment):
        launcher, started_nodes = "SLURM", int(os.environ.get("SLURM_NNODES", nodes))
    else:
        launcher, started_nodes = "torchrun", int(os.environ.get("GROUP_WORLD_SIZE", nodes))
    if (devices * nodes, nodes) != (ranks, started_nodes):
        raise Refusal(
            f"{launcher} started {ranks} process(es) on {started_nodes} node(s), but the config asks for {devices} on "
            f"each of {nodes}.\nStart one process per device, and set trainer.devices={ranks // started_nodes} "
            f"trainer.num_nodes={started_nodes}."
        )
