"""Every checkpoint goes through here, also those of a ModelCheckpoint, and so gets the run's record."""

import copy
from collections.abc import Callable, Iterable
from concurrent import futures
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import CheckpointIO
from torch.utils._pytree import tree_leaves

from capstan.run.storage.checkpoint_io import read_checkpoint, write_checkpoint
from model.lora import only_adapters


class Saver(CheckpointIO):
    """Writes one checkpoint at a time. While `then` is set, it writes a copy in the background, and then calls that."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._folder = trainer, trainer.folder
        self.then: Callable[[], None] | None = None
        self._writing: futures.Future[None] | None = None
        self._copy: dict[str, Any] = {}  # held until the next, or recording a CUDA graph would unpin its memory

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        self.check(wait=True)
        checkpoint = checkpoint | {"capstan": self._folder.record(self._trainer)}
        if "frozen" in self._folder.base:  # the other weights are the base's
            checkpoint["state_dict"] = only_adapters(checkpoint["state_dict"])
        then = self.then
        if then is None and not self._copy:
            return write_checkpoint(checkpoint, Path(path))

        self._copy.clear()
        self._copy = _in_main_memory(checkpoint, self._trainer.strategy.root_device)
        if then is None:  # the pinned memory is there, and is the faster way from the GPU
            return write_checkpoint(self._copy, Path(path))

        def write() -> None:
            write_checkpoint(self._copy, Path(path))
            then()

        self.in_background(write)

    def reserve(self, weights: Iterable[torch.Tensor]) -> None:
        """Pin memory for a copy of these while the first step compiles. A save gives it back, and takes it again."""
        shapes = [(weight.shape, weight.dtype) for weight in weights if weight.is_cuda]

        def pin() -> None:
            self._copy["reserved"] = [torch.empty(shape, dtype=dtype, pin_memory=True) for shape, dtype in shapes]

        if shapes:
            self.in_background(pin)

    def in_background(self, work: Callable[[], None]) -> None:
        """The next save waits for it, and so does the end of the run."""
        self.check(wait=True)
        thread = futures.ThreadPoolExecutor(1, "checkpoint")
        self._writing = thread.submit(work)
        thread.shutdown(wait=False)

    def check(self, wait: bool) -> None:
        """Raise what went wrong in the background."""
        if self._writing and (wait or self._writing.done()):
            writing, self._writing = self._writing, None
            writing.result()

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        checkpoint, self._folder.resumed = self._folder.resumed, None  # read and checked before the trainer was built
        return checkpoint or read_checkpoint(path)

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)


def _in_main_memory(checkpoint: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """A copy that training cannot change. From a GPU it lies in pinned memory, which is slow to get."""
    tensors = (leaf for leaf in tree_leaves(checkpoint) if isinstance(leaf, torch.Tensor))
    copies = {id(tensor): tensor.detach().to("cpu", non_blocking=tensor.is_cuda, copy=True) for tensor in tensors}
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return copy.deepcopy(checkpoint, copies)
