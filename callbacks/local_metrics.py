"""metrics.jsonl, the authority on what a run did, and loss.png."""

import json
import os
import time
from pathlib import Path
from typing import IO, Any

from lightning.pytorch import LightningModule

from capstan.run.base import RunCallback
from capstan.run.checkpoint_io import atomic_file
from capstan.run.metrics import Row, to_json
from capstan.run.trainer import RunTrainer

_SECONDS_BETWEEN_PLOTS = 300


def read_metrics(folder: Path) -> list[Row]:
    """A run's rows. A line that a kill cut short is left out."""
    path, rows = folder / "metrics.jsonl", []
    for line in path.read_bytes().splitlines() if path.is_file() else []:
        try:
            rows.append(json.loads(line))
        except ValueError:
            continue
    return rows


class LocalMetrics(RunCallback):
    """Appends each row as it arrives. A resume first drops the rows after its checkpoint, which it will write again."""

    def __init__(self, plot: bool = True) -> None:
        self.plot = plot
        self._file: IO[bytes] | None = None
        self._plotted = time.monotonic()

    def on_fit_start(self, trainer: Any, pl_module: LightningModule) -> None:
        if not trainer.is_global_zero:
            return
        run = trainer.folder
        earlier = read_metrics(run.earlier_folder) if run.earlier_folder else []
        with atomic_file(run.path / "metrics.jsonl") as file:
            file.write("".join(to_json(row) for row in earlier if row["step"] <= run.first_step).encode())
        self._file = (run.path / "metrics.jsonl").open("ab")

    def on_row(self, trainer: RunTrainer, row: Row) -> None:
        assert self._file
        self._file.write(to_json(row).encode())
        self._file.flush()
        if self.plot and "val/loss" in row and time.monotonic() - self._plotted > _SECONDS_BETWEEN_PLOTS:
            plot_losses(trainer.folder.path)
            self._plotted = time.monotonic()

    def on_save_checkpoint(self, trainer: Any, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._file:
            os.fsync(self._file.fileno())

    def on_close(self, trainer: RunTrainer, exit_code: int) -> None:
        if self._file:
            self._file.close()
            if self.plot:
                plot_losses(trainer.folder.path)


def plot_losses(folder: Path) -> None:
    from matplotlib.figure import Figure  # takes most of a second to import

    rows = read_metrics(folder)
    figure = Figure(figsize=(7, 4), dpi=120, layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "optimizer step", "ylabel": "cross-entropy (nats per token)"})
    for key, label, style in (("train/loss", "training", "-"), ("val/loss", "validation", "o-")):
        points = [row for row in rows if row.get(key) is not None]
        axes.plot([row["step"] for row in points], [row[key] for row in points], style, label=label, markersize=4)
    axes.grid(alpha=0.3)
    axes.legend()
    with atomic_file(folder / "loss.png") as file:
        figure.savefig(file, format="png")
