"""A progress bar on a terminal, and plain lines in a log file."""

import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from capstan.refusal import say
from capstan.run.base import RunCallback
from capstan.run.metrics import Row, Smoothed
from capstan.run.side_jobs import side_job
from capstan.run.trainer import RunTrainer

_SECONDS_BETWEEN_DRAWS = 1.0  # a draw takes about a millisecond
_SECONDS_BETWEEN_LINES = 10.0
_MOST_UNWRITTEN = 1000


@side_job("the progress bar")
class ProgressBar(RunCallback):
    """Step, loss, tokens/s and the training time left, on stderr. Each validation leaves a line.

    It writes from its own thread, because a terminal that is paused, or a pipe that nobody empties, blocks a write.
    """

    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._bar: Progress | None = None
        self._status = "warming up"
        self._shown = -float("inf")
        self._smoothed = Smoothed()

    def on_train_start(self, trainer: Any, pl_module: LightningModule) -> None:
        if trainer.is_global_zero and self._console.is_terminal and not trainer.progress_bar_callback:
            columns = MofNCompleteColumn(), BarColumn(bar_width=20), TextColumn("{task.description}", markup=False)
            self._bar = Progress(
                *columns, console=self._console, auto_refresh=False, transient=True, redirect_stdout=False
            )
            self._task = self._bar.add_task(self._status, total=trainer.max_steps, completed=trainer.global_step)
            self._show(self._bar.start)

    def on_row(self, trainer: RunTrainer, row: Row) -> None:
        if trainer.progress_bar_callback:  # one of Lightning's has taken its place
            return
        if (loss := row.get("train/loss")) is not None:
            sampled = "sampled " if "train/sampled_softmax" in row else ""
            self._status = f"{sampled}loss {loss:.4f} (smoothed {self._smoothed.add(loss):.4f})"
        if speed := row.get("perf/tokens_per_s"):
            left = (trainer.max_steps - row["step"]) * row["tokens"] / row["step"] / speed
            if trainer.budget and not trainer.length_is_known:
                left = max(trainer.budget.seconds_left(row), 0)
            self._status += f"  {speed:,.0f} tokens/s  {timedelta(seconds=round(left))} left"
        for key, what in (("train/skipped_steps", "skipped"), ("train/dropped_targets", "targets dropped")):
            if row.get(key):
                self._status += f"  {row[key]:.0f} {what}"
        line = f"step {row['step']}/{trainer.max_steps}" if trainer.length_is_known else f"step {row['step']}"
        if row["step"]:
            line += f"  {self._status}"
        if "val/loss" in row:
            bits = f"  {row['val/bits_per_byte']:.4f} bits per byte" if "val/bits_per_byte" in row else ""
            self._show(self._console.print if self._bar else say, f"{line}  val loss {row['val/loss']:.4f}{bits}")
        elif self._bar is None and self._due(_SECONDS_BETWEEN_LINES):
            self._show(say, line)

    def on_step_end(self, trainer: RunTrainer) -> None:
        if self._bar is not None and self._due(_SECONDS_BETWEEN_DRAWS):
            state: Any = {"completed": trainer.global_step, "total": trainer.max_steps, "description": self._status}
            self._show(partial(self._bar.update, self._task, refresh=True, **state))

    def _show(self, write: Callable[..., None], *text: str) -> None:
        if self.job.backlog < _MOST_UNWRITTEN:
            self.job.submit(write, *text)

    def _due(self, seconds: float) -> bool:
        if time.monotonic() - self._shown < seconds:
            return False
        self._shown = time.monotonic()
        return True

    def on_close(self, trainer: RunTrainer, exit_code: int) -> None:
        if self._bar is not None:
            self.job.submit(self._bar.stop)
        self.job.finish(5)
