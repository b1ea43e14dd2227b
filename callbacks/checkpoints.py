"""When to save, and which checkpoints to keep."""

import math
import time
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule

from capstan.run.base import RunCallback, checked
from capstan.run.checkpoint_io import link, step_of
from capstan.run.trainer import RunTrainer
from model.settings import Count, Positive


class Checkpoints(RunCallback):
    """Saves by steps, by minutes, at a new best validation loss, at a stop and at the end.

    Each save replaces last.ckpt, and then gives that file its other names:

        step-000100.ckpt   the newest `keep_last` saves
        best.ckpt          the lowest validation loss
        keep-000100.ckpt   every `keep_every_n_steps`; never deleted
    """

    @checked("callbacks.checkpoints")
    def __init__(
        self,
        every_n_steps: Count | None = 1000,
        every_n_minutes: Positive | None = 15,
        keep_last: Count = 3,
        keep_best: bool = True,
        keep_every_n_steps: Count | None = None,
    ) -> None:
        self.every_n_steps, self.keep_every_n_steps = every_n_steps, keep_every_n_steps
        self.keep_last, self.keep_best = keep_last, keep_best
        self.seconds = math.inf if every_n_minutes is None else 60 * every_n_minutes
        self.best_loss, self.best_step = math.inf, 0

    def on_fit_start(self, trainer: Any, pl_module: LightningModule) -> None:
        run = trainer.folder
        if not (run.in_place and run.same_validation):
            self.best_loss, self.best_step = math.inf, 0
        trainer.save_after = time.monotonic() + self.seconds
        if trainer.is_global_zero and run.in_place:  # finish what a kill or a damaged file interrupted
            folder = run.path / "checkpoints"
            for partial in folder.glob(".*.partial"):
                partial.unlink()
            link(run.resumed_from, folder / "last.ckpt")
            self._name_and_prune(folder, run.first_step)

    def on_step_end(self, trainer: RunTrainer) -> None:
        step = trainer.global_step
        if self.keep_best and trainer.validated and trainer.module.validation_metrics["val/loss"] < self.best_loss:
            self.best_loss, self.best_step = trainer.module.validation_metrics["val/loss"], step
        due = any(interval and step % interval == 0 for interval in (self.every_n_steps, self.keep_every_n_steps))
        if not (
            due or self.best_step == step or trainer.at_last_step or trainer.requests.signal or trainer.requests.save
        ):
            return
        folder = trainer.folder.path / "checkpoints"
        trainer.save_checkpoint(folder / "last.ckpt")
        trainer.folder.saved_step = step
        if trainer.is_global_zero:
            self._name_and_prune(folder, step)
        trainer.save_after = time.monotonic() + self.seconds

    def _name_and_prune(self, folder: Path, step: int) -> None:
        last = folder / "last.ckpt"
        link(last, folder / f"step-{step:06d}.ckpt")
        if self.best_step == step:
            link(last, folder / "best.ckpt")
        if self.keep_every_n_steps and step % self.keep_every_n_steps == 0:
            link(last, folder / f"keep-{step:06d}.ckpt")
        saves = sorted((number, path) for path in folder.glob("step-*.ckpt") if (number := step_of(path)))
        for _, path in [save for save in saves if save[0] <= step][: -self.keep_last]:
            path.unlink()

    def state_dict(self) -> dict[str, Any]:
        return {"best_loss": self.best_loss, "best_step": self.best_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_loss, self.best_step = state_dict["best_loss"], state_dict["best_step"]
