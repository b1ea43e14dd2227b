"""What each rank has derived from its own machine, and what the ranks make of their differences.

the run's folder, named by the clock          rank 0's
data.batch_size=auto, chosen for the card     the smallest
the backends, chosen for the card             each keeps its own, and the run lists them
the data, the settings and the first step     must be the same, also where experiment=auto chose them
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from capstan.run.parallel.ranks import require_agreement


class _Start(NamedTuple):
    shared: Mapping[str, Any]
    folder: Path
    batch_size: int
    estimates: dict[str, str]
    device: str


def agree_on_start(trainer: Any, shared: Mapping[str, Any]) -> None:
    """Settle the folder and the batch size. `shared` is what must be the same on all ranks, with their first `step`."""
    folder, data = trainer.folder, trainer.datamodule
    if folder.config["data"]["batch_size"] != "auto":
        shared = {**shared, "data.batch_size": data.batch_size}
    device = _describe(trainer.strategy.root_device)
    starts = trainer.requests.gather(_Start(shared, folder.path, data.batch_size, folder.estimates, device))

    views = [start.shared for start in starts]
    devices = sorted({start.device for start in starts})
    if len(devices) > 1 and "derived" in folder.config:
        advice = f"experiment=auto chooses by the device, and the ranks have {' and '.join(devices)}."
        require_agreement(views, f"{advice} Set those keys yourself, or use like devices.")
    else:
        require_agreement(views)
    folder.path = starts[0].folder

    smallest = min(starts, key=lambda start: start.batch_size)
    data.batch_size = smallest.batch_size
    folder.estimates = smallest.estimates


def compare_backends(trainer: Any) -> None:
    """Add to rank 0's list of backends those in which other ranks differ."""
    first, *others = trainer.requests.gather(dict(trainer.module.paths))
    if not trainer.is_global_zero or all(backends == first for backends in others):
        return
    listed = trainer.module.paths
    for rank, backends in enumerate(others, start=1):
        for op in first | backends:
            if backends.get(op) != first.get(op):
                listed[op] = f"{listed.get(op, 'none')}; on rank {rank}: {backends.get(op, 'none')}"
    trainer.folder.notes.append("Warning: the ranks run different backends, so they round differently.")


def _describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{torch.get_num_threads()} CPU thread(s)"
