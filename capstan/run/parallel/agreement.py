"""What each rank has derived from its own machine, and what the ranks make of their differences.

the run's folder, named by the clock          rank 0's
data.batch_size=auto, chosen for the card     the smallest
the backends, chosen for the card             each keeps its own, and the run lists them
the data, the settings and the first step     must be the same
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from capstan.run.parallel.ranks import require_agreement


class _Start(NamedTuple):
    shared: Mapping[str, Any]
    folder: Path
    batch_size: int
    estimates: dict[str, str]


def agree_on_start(trainer: Any, shared: Mapping[str, Any]) -> None:
    """Settle the folder and the batch size. `shared` is what must be the same on all ranks, with their first `step`."""
    folder, data = trainer.folder, trainer.datamodule
    if folder.config["data"]["batch_size"] != "auto":
        shared = {**shared, "data.batch_size": data.batch_size}
    starts = trainer.requests.gather(_Start(shared, folder.path, data.batch_size, folder.estimates))
    require_agreement([start.shared for start in starts])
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
