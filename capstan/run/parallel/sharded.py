"""`trainer.strategy=fsdp2`. The module shards its decoder; this keeps its checkpoints like any other run's."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from lightning.pytorch.callbacks import Callback, WeightAveraging
from lightning.pytorch.strategies import Strategy

from capstan.refusal import Refusal
from capstan.run.internals import DataParallelMesh
from model.backends.sharding import gather, local, own_rows
from model.optim import OptimConfig
from model.optim.optimizer import require_elementwise


class ShardedStrategy(DataParallelMesh):
    """A checkpoint is one file of whole tensors, written by rank 0 through the run's `CheckpointIO`.

    Tensors are gathered one at a time into its main memory. At a resume each rank reads its own rows from the file.
    """

    model: Any

    def __init__(self, timeout: timedelta = timedelta(minutes=30)) -> None:
        super().__init__(save_distributed_checkpoint=False, timeout=timeout)

    lightning_restore_optimizer = True
    load_checkpoint = Strategy.load_checkpoint
    load_optimizer_state_dict = Strategy.load_optimizer_state_dict

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return {name: gather(local(tensor), tensor) for name, tensor in self.model.state_dict().items()}

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        return optimizer.state_dict()

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        for name, tensor in self.model.state_dict().items():
            local(tensor).copy_(own_rows(checkpoint["state_dict"][name], tensor))


def check_shardable(optim: OptimConfig, callbacks: Sequence[Callback]) -> None:
    """Refuse, before any download or compile, what needs whole weights on every rank."""
    require_elementwise(optim)
    for callback in callbacks:
        if isinstance(callback, WeightAveraging):
            raise Refusal(
                f"{type(callback).__name__} copies the model, which trainer.strategy=fsdp2 has sharded.\n"
                "Set trainer.average_weights=true in its place, or trainer.strategy=ddp."
            )
