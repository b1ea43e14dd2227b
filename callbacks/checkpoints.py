"""When to save, and which checkpoints to keep."""

import math
import shutil
import time
from functools import partial
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch import LightningModule
from rich.filesize import decimal

from capstan.refusal import say
from capstan.run.base import RunCallback, checked
from capstan.run.storage.checkpoint_io import step_of
from capstan.run.storage.files import link, set_aside
from capstan.run.trainer import RunTrainer
from model.checks.footprint import state_memory
from model.settings import Count, Positive

LARGEST_IN_BACKGROUND = 4e9  # bytes. The copy takes main memory, and a larger model's steps dwarf its saves anyway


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
        background: Literal["auto"] | bool = "auto",
    ) -> None:
        self.background = background
        self.every_n_steps, self.keep_every_n_steps = every_n_steps, keep_every_n_steps
        self.keep_last, self.keep_best = keep_last, keep_best
        self.seconds = math.inf if every_n_minutes is None else 60 * every_n_minutes
        self.best_loss, self.best_step = math.inf, 0

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        run, decoder = trainer.folder, pl_module.decoder
        size = state_memory(decoder, pl_module.optim.name) - 4 * sum(p.numel() for p in decoder.parameters())
        if self.background == "auto":
            self.background = trainer.strategy.root_device.type == "cuda" and size <= LARGEST_IN_BACKGROUND
        if not trainer.is_global_zero:
            return
        permanent = trainer.max_steps // self.keep_every_n_steps if self.keep_every_n_steps else 0
        count, free = self.keep_last + self.keep_best + permanent + 1, shutil.disk_usage(run.path).free  # 1 is partial
        run.estimates["disk"] = (
            f"up to {count} checkpoints of {decimal(size)}: {decimal(count * size)}, {decimal(free)} free"
        )
        if count * size > free and not run.in_place:
            run.notes.append("Warning: the checkpoints will fill the disk. Choose another run_dir, or keep fewer.")

    def on_fit_start(self, trainer: Any, pl_module: LightningModule) -> None:
        run = trainer.folder
        if not (run.in_place and run.same_validation):
            self.best_loss, self.best_step = math.inf, 0
        trainer.save_after = time.monotonic() + self.seconds
        if trainer.is_global_zero and run.in_place:  # finish what a kill or a damaged file interrupted
            folder = run.path / "checkpoints"
            for unfinished in folder.glob(".*.partial"):
                unfinished.unlink()
            link(run.resumed_from, folder / "last.ckpt")
            self._name(folder, run.first_step, self.best_step == run.first_step)
            for path in folder.glob("*.ckpt"):
                if (step_of(path) or 0) > run.first_step:  # damaged, or left behind by a rollback
                    say(f"{path} is not of this run's history, and is now {set_aside(path).name}.")
            if surplus := self._surplus(folder):
                rule = f"callbacks.checkpoints.keep_last={self.keep_last}"
                say(f"Under {rule}, the next save will delete the oldest {len(surplus) + 1} checkpoints.")

    def on_step_end(self, trainer: RunTrainer) -> None:
        step = trainer.global_step
        if self.keep_best and trainer.validated and trainer.module.validation_metrics["val/loss"] < self.best_loss:
            self.best_loss, self.best_step = trainer.module.validation_metrics["val/loss"], step
        due = any(interval and step % interval == 0 for interval in (self.every_n_steps, self.keep_every_n_steps))
        ending, best = trainer.at_last_step or trainer.requests.signal, self.best_step == step
        if not (due or best or ending or trainer.requests.save):
            return
        path, saved = trainer.folder.path / "checkpoints" / "last.ckpt", partial(self._saved, trainer, step, best)
        if self.background and trainer.is_global_zero:
            trainer.save_in_background(path, then=saved)
            trainer.saver.check(wait=bool(ending))
        else:
            trainer.save_checkpoint(path)
            saved()
        trainer.save_after = time.monotonic() + self.seconds

    def _saved(self, trainer: RunTrainer, step: int, best: bool) -> None:
        trainer.folder.saved_step, folder = step, trainer.folder.path / "checkpoints"
        if trainer.is_global_zero:
            self._name(folder, step, best)
            for path in self._surplus(folder):
                path.unlink()

    def _name(self, folder: Path, step: int, best: bool) -> None:
        last = folder / "last.ckpt"
        link(last, folder / f"step-{step:06d}.ckpt")
        if best:
            link(last, folder / "best.ckpt")
        if self.keep_every_n_steps and step % self.keep_every_n_steps == 0:
            link(last, folder / f"keep-{step:06d}.ckpt")

    def _surplus(self, folder: Path) -> list[Path]:
        saves = sorted((step, path) for path in folder.glob("step-*.ckpt") if (step := step_of(path)))
        return [path for _, path in saves[: -self.keep_last]]

    def state_dict(self) -> dict[str, Any]:
        return {"best_loss": self.best_loss, "best_step": self.best_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_loss, self.best_step = state_dict["best_loss"], state_dict["best_step"]
