"""metrics.jsonl, the authority on what a run did, and loss.png."""

import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule

from capstan.run.base import RunCallback
from capstan.run.metrics import Row, Smoothed
from capstan.run.side_jobs import SideJob, side_job
from capstan.run.storage.files import atomic_file
from capstan.run.storage.logs import Log, continue_log, read_log
from capstan.run.trainer import RunTrainer

FILE = "metrics.jsonl"
CURVES: dict[str, dict[str, Any]] = {
    "train/loss": {"label": "training", "color": "C0", "alpha": 0.3},
    "smoothed": {"label": "training, smoothed", "color": "C0"},
    "val/loss": {"label": "validation", "color": "C1", "marker": "o", "markersize": 4},
}
_SECONDS_BETWEEN_PLOTS = 300
_MOST_POINTS = 4000  # of a curve, which has under 800 pixels


@side_job(FILE)
class LocalMetrics(RunCallback):
    """Appends each row as it arrives, and draws the plot in the background."""

    def __init__(self, plot: bool = True) -> None:
        self.plot = plot
        self._curves, self._plots, self._plotted = Curves(), SideJob("loss.png"), time.monotonic()
        self._plot_is_current = False

    def on_fit_start(self, trainer: Any, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            self._log = Log(trainer.folder.path / FILE)
            self._curves.add(continue_log(trainer.folder, FILE))
            self._log.append()

    def on_row(self, trainer: RunTrainer, row: Row) -> None:
        self._curves.add([row])
        self._plot_is_current = False
        is_due = "val/loss" in row and time.monotonic() - self._plotted > _SECONDS_BETWEEN_PLOTS
        if is_due or row["step"] == trainer.max_steps:  # the last is drawn while the last checkpoint is written
            self._draw(trainer)
        self._log.append(row)

    def _draw(self, trainer: RunTrainer) -> None:
        if self.plot and not self._plot_is_current:
            self._plots.submit(self._curves.draw, trainer.folder.path)
            self._plotted, self._plot_is_current = time.monotonic(), True

    def on_save_checkpoint(self, trainer: Any, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.is_global_zero:
            self._log.append()
            with self._log.path.open("ab") as file:
                os.fsync(file.fileno())

    def on_close(self, trainer: RunTrainer, exit_code: int) -> None:
        self._draw(trainer)
        self._plots.finish(60)
        self._log.append()


class Curves:
    """The losses of a run of any length, in bounded memory: a full curve keeps every second point."""

    def __init__(self) -> None:
        self.points: dict[str, list[tuple[int, float]]] = {key: [] for key in CURVES}
        self._seen, self._stride = dict.fromkeys(CURVES, 0), dict.fromkeys(CURVES, 1)
        self._smoothed, self._sampled = Smoothed(), False

    def add(self, rows: Iterable[Row]) -> None:
        for row in rows:
            self._sampled |= "train/sampled_softmax" in row
            if isinstance(row.get("train/loss"), int | float):
                row = row | {"smoothed": self._smoothed.add(row["train/loss"])}
            for key, points in self.points.items():
                if isinstance(row.get(key), int | float):
                    if self._seen[key] % self._stride[key] == 0:
                        points.append((row["step"], row[key]))
                    self._seen[key] += 1
                    if len(points) > _MOST_POINTS:
                        self.points[key], self._stride[key] = points[::2], 2 * self._stride[key]

    def draw(self, folder: Path) -> None:
        from matplotlib.figure import Figure  # takes most of a second to import

        figure = Figure(figsize=(7, 4), dpi=120, layout="constrained")
        axes = figure.subplots(subplot_kw={"xlabel": "optimizer step", "ylabel": "cross-entropy (nats per token)"})
        for key, style in CURVES.items():
            points = list(self.points[key])  # training goes on meanwhile
            axes.plot([step for step, _ in points], [loss for _, loss in points], **style)
        axes.grid(alpha=0.3)
        axes.legend(title="training loss from a sampled softmax" if self._sampled else None)
        with atomic_file(folder / "loss.png") as file:
            figure.savefig(file, format="png")


def read_metrics(folder: Path) -> list[Row]:
    return list(read_log(folder / FILE))


def plot_losses(folder: Path) -> None:
    curves = Curves()
    curves.add(read_log(folder / FILE))
    curves.draw(folder)
