"""Build the data, the loss and the trainer from plain config values, refusing what cannot work."""

import inspect
import logging
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import hydra
import torch
from lightning.fabric.utilities.device_parser import _parse_gpu_ids
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from capstan.refusal import Refusal, require_integer
from capstan.run.folder import RunFolder
from capstan.run.trainer import RunTrainer
from data import TextDataModule
from losses import LinearCrossEntropy
from model.hardware import DTYPES

_PRECISION_ALIASES = {"32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed"}
_STRATEGIES = ("auto", "ddp", "ddp_find_unused_parameters_true")

# Lightning's arguments that would break "one batch is one optimizer step", and what replaces each.
_NOT_FOR_TRAINER = {
    "accumulate_grad_batches": "Accumulation follows from data.global_batch_size and data.batch_size.",
    "gradient_clip_val": "Set optim.grad_clip.",
    "gradient_clip_algorithm": "Set optim.grad_clip.",
    "check_val_every_n_epoch": "Set trainer.val_check_interval, in steps.",
    "enable_checkpointing": "Set callbacks.checkpoints=null to write none.",
    "enable_progress_bar": "Set callbacks.progress=null to hide it.",
    "enable_model_summary": "Every run opens with its own summary.",
    "default_root_dir": "Set run_dir.",
    "use_distributed_sampler": "The loader gives each rank its rows.",
    "callbacks": "Add them under callbacks.NAME, each with a _target_.",
    "logger": "Set logger=wandb or logger=none.",
    **dict.fromkeys(("plugins", "barebones"), "The recipe sets it itself."),
    **dict.fromkeys(
        ("max_epochs", "min_epochs", "limit_train_batches", "overfit_batches", "fast_dev_run"),
        "Set total_tokens or trainer.max_steps.",
    ),
}


@dataclass(frozen=True)
class Hardware:
    device: torch.device  # this process's; under Lightning's own launcher, the first
    dtype: torch.dtype  # of the computation; weights stay fp32
    devices: int | list[int]  # on each node: CPU processes, or GPU indices
    environment: ClusterEnvironment


def choose_hardware(trainer: Mapping[str, Any]) -> Hardware:
    """Read `trainer.accelerator`, `.devices`, `.num_nodes` and `.precision`."""
    precision = _PRECISION_ALIASES.get(str(trainer["precision"]), str(trainer["precision"]))
    if precision not in DTYPES:
        raise Refusal(f"trainer.precision={precision} is not supported. Choose from {', '.join(DTYPES)}.")
    accelerator, devices, nodes = trainer["accelerator"], trainer["devices"], trainer["num_nodes"]
    if accelerator not in ("auto", "cpu", "cuda", "gpu"):
        raise Refusal(f"trainer.accelerator={accelerator} is not supported. Choose from auto, cpu, cuda.")
    require_integer("trainer.num_nodes", nodes)
    environment = _cluster_environment()

    if accelerator == "cpu" or (accelerator == "auto" and not torch.cuda.is_available()):
        devices = 1 if devices in ("auto", -1) else devices
        require_integer("trainer.devices", devices)
        _check_ranks(environment, devices, nodes)
        return Hardware(torch.device("cpu"), DTYPES[precision], devices, environment)

    if not torch.cuda.is_available():
        raise Refusal(
            f"This experiment needs a CUDA GPU (trainer.accelerator={accelerator}), and PyTorch {torch.__version__} "
            "finds none here.\nOn a CPU, use experiment=tiny, which takes data.path too."
        )
    try:
        indices = _parse_gpu_ids(-1 if devices == "auto" else devices, include_cuda=True)
    except (MisconfigurationException, TypeError, ValueError):
        indices = None
    if not indices:
        raise Refusal(
            f"trainer.devices={devices} does not fit the {torch.cuda.device_count()} GPU(s) here.\n"
            "Give a count, a list of indices such as [0], or auto for all."
        )
    _check_ranks(environment, len(indices), nodes)
    return Hardware(torch.device("cuda", indices[environment.local_rank()]), DTYPES[precision], indices, environment)


def _cluster_environment() -> ClusterEnvironment:
    if TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    # A job of one task starts its own ranks, as it would outside SLURM. Requeueing is the batch script's business.
    if int(os.environ.get("SLURM_NTASKS", 1)) > 1 and SLURMEnvironment.detect():
        return SLURMEnvironment(auto_requeue=False)
    return LightningEnvironment()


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


def build_loss(settings: Mapping[str, Any], hardware: Hardware) -> LinearCrossEntropy:
    _check_keys("loss", settings, LinearCrossEntropy)
    try:
        loss = LinearCrossEntropy(**settings)
        loss.prepare(hardware.device, hardware.dtype)
    except ValueError as error:
        raise Refusal(str(error)) from error
    return loss


def build_data(config: Mapping[str, Any], tokens: int) -> TextDataModule:
    _check_keys("data", config["data"], TextDataModule)
    return TextDataModule(**config["data"], seed=config["seed"], cache_dir=config["cache_dir"], total_tokens=tokens)


def build_trainer(
    config: Mapping[str, Any], steps: int, hardware: Hardware, run: RunFolder, command: Sequence[str]
) -> RunTrainer:
    arguments = dict(config["trainer"])
    for key, advice in _NOT_FOR_TRAINER.items():
        if key in arguments:
            raise Refusal(f"trainer.{key} does not apply here. {advice}")
    _check_keys("trainer", arguments, Trainer)
    if arguments["strategy"] not in _STRATEGIES:
        raise Refusal(
            f"trainer.strategy={arguments['strategy']} is not supported. Choose from {', '.join(_STRATEGIES)}."
        )
    devices = hardware.devices if isinstance(hardware.devices, int) else len(hardware.devices)
    if devices * arguments["num_nodes"] > 1 and arguments["strategy"] == "auto":
        arguments["strategy"] = "ddp"
    if config["model"]["cuda_graph"] is True and arguments["strategy"] != "auto":
        raise Refusal("model.cuda_graph=true works on one GPU, without DDP. Set model.cuda_graph=false.")
    if arguments["val_check_interval"] is None:
        arguments["val_check_interval"] = steps
    require_integer("trainer.val_check_interval", arguments["val_check_interval"])
    require_integer("trainer.log_every_n_steps", arguments["log_every_n_steps"])
    del arguments["precision"]  # no autocast: the module is given the dtype
    arguments |= {"accelerator": hardware.device.type, "devices": hardware.devices, "max_steps": steps}

    named = {f"callbacks.{name}": settings for name, settings in (config.get("callbacks") or {}).items()}
    named["logger"] = config.get("logger")
    callbacks = [_build_callback(key, settings) for key, settings in named.items() if settings]
    # Lightning's tips (more workers, an unused GPU, cloud loggers) would bury the run's own summary.
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", message=r".*LeafSpec.*is deprecated|You have overridden `transfer_batch")
    run.command = list(command)
    try:
        return RunTrainer(run, callbacks, hardware.environment, **arguments)
    except MisconfigurationException as error:
        raise Refusal(f"A trainer setting is wrong: {error}") from error


def _build_callback(key: str, settings: Any) -> Callback:
    """Like Hydra's `instantiate`, which would read `${...}` in a resolved string a second time."""
    if not isinstance(settings, Mapping) or "_target_" not in settings:
        raise Refusal(f"{key} needs a _target_ that names a Lightning callback, or null to switch it off.")
    arguments = dict(settings)
    try:
        target = hydra.utils.get_class(arguments.pop("_target_"))
    except (ImportError, ValueError) as error:
        raise Refusal(f"{key}._target_ cannot be loaded: {error}") from error
    _check_keys(key, arguments, target)
    return target(**arguments)


def _check_keys(group: str, settings: Mapping[str, Any], target: type) -> None:
    parameters = inspect.signature(target).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    for key in settings.keys() - parameters.keys():
        raise Refusal(f"{group}.{key} is not a setting. There are: {', '.join(parameters)}.")
