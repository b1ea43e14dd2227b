"""When to save, and which checkpoints to keep."""

import math
import shutil
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch import LightningModule
from rich.filesize import decimal

from capstan.refusal import say
from capstan.run.base import RunCallback, checked
from capstan.run.folder import RunFolder
from capstan.run.storage.checkpoint_io import saved_step, step_of
from capstan.run.storage.files import copy, link, set_aside
from capstan.run.trainer import RunTrainer
from model.checks.footprint import checkpoint_size
from model.settings import Count, Positive

LARGEST_IN_BACKGROUND = 4e9  # bytes. The copy takes main memory, and a larger model's steps dwarf its saves anyway


class Checkpoints(RunCallback):
    """Saves by steps, by minutes, at a new best validation loss, at a stop and at the end.

    Each save replaces last.ckpt, and then copies it to a file with up to three names:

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

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        run, decoder = trainer.folder, pl_module.decoder
        size = checkpoint_size(decoder, pl_module.optim.name, pl_module.optim.sparse_tables)
        if trainer.average:
            size += 4 * sum(p.numel() for p in decoder.parameters() if p.requires_grad)
        if self.background == "auto":
            self.background = trainer.strategy.root_device.type == "cuda" and size <= LARGEST_IN_BACKGROUND
        if not trainer.is_global_zero:
            return
        permanent = trainer.max_steps // self.keep_every_n_steps if self.keep_every_n_steps else 0
        count = self.keep_last + self.keep_best + permanent + 2  # last.ckpt, and one that is being written
        free = shutil.disk_usage(run.path).free
        run.estimates["disk"] = (
            f"up to {count} checkpoints of {decimal(size)}: {decimal(count * size)}, {decimal(free)} free"
        )
        if count * size > free and not run.in_place:
            run.notes.append("Warning: the checkpoints will fill the disk. Choose another run_dir, or keep fewer.")

    def on_fit_start(self, trainer: Any, pl_module: LightningModule) -> None:
        trainer.save_after = time.monotonic() + self.seconds
        if trainer.is_global_zero and trainer.folder.in_place:
            self._tidy(trainer.folder)

    def on_train_start(self, trainer: Any, pl_module: LightningModule) -> None:
        if self.background and trainer.is_global_zero and not pl_module.sharded:
            trainer.saver.reserve(weight for weight in pl_module.parameters() if weight.requires_grad)

    def _tidy(self, run: RunFolder) -> None:
        """At a resume: finish what a kill or a damaged file interrupted, and rename what would be overwritten."""
        assert run.resumed_from is not None
        folder, step = run.path / "checkpoints", run.first_step
        last, best = folder / "last.ckpt", folder / "best.ckpt"
        for unfinished in folder.glob(".*.partial"):
            unfinished.unlink()
        if run.resumed_from.name != last.name:
            copy(run.resumed_from, last)
        for path in folder.glob("*.ckpt"):
            path_step = saved_step(path) if path == best else step_of(path)
            if (path_step or 0) > step:  # damaged, or left behind by a rollback
                say(f"{path} is not of this run's history, and is now {set_aside(path).name}.")
        if best.exists() and not run.best.step:
            say(f"{best} was the best on another validation set, and is now {set_aside(best).name}.")
        if not (folder / f"step-{step:06d}.ckpt").exists():
            copy(last, folder / f"step-{step:06d}.ckpt")
        self._name(folder, step, best=self.keep_best and run.best.step == step)
        if surplus := self._surplus(folder):
            rule = f"callbacks.checkpoints.keep_last={self.keep_last}"
            say(f"Under {rule}, the next save will delete the oldest {len(surplus) + 1} checkpoints.")

    def on_step_end(self, trainer: RunTrainer) -> None:
        step, run = trainer.global_step, trainer.folder
        due = any(interval and step % interval == 0 for interval in (self.every_n_steps, self.keep_every_n_steps))
        best = self.keep_best and run.best.step == step
        ending = trainer.at_last_step or trainer.requests.signal
        if not (due or best or ending or trainer.requests.save):
            return
        last, keep = run.path / "checkpoints" / "last.ckpt", partial(self._keep, run, step, best)
        if self.background and trainer.is_global_zero and not ending:
            trainer.save_in_background(last, then=keep)
        else:
            trainer.save_checkpoint(last)
            run.saved_step = step
            if trainer.is_global_zero:
                trainer.saver.in_background(keep)
        trainer.save_after = time.monotonic() + self.seconds

    def _keep(self, run: RunFolder, step: int, best: bool) -> None:
        """Once last.ckpt is written. A copy, since people put other files in its place."""
        run.saved_step = step
        folder = run.path / "checkpoints"
        copy(folder / "last.ckpt", folder / f"step-{step:06d}.ckpt")
        self._name(folder, step, best)
        for path in self._surplus(folder):
            path.unlink()

    def _name(self, folder: Path, step: int, best: bool) -> None:
        numbered = folder / f"step-{step:06d}.ckpt"
        if best:
            link(numbered, folder / "best.ckpt")
        if self.keep_every_n_steps and step % self.keep_every_n_steps == 0:
            link(numbered, folder / f"keep-{step:06d}.ckpt")
        if numbered.stat().st_nlink > 1:  # writing through one name would change them all
            with suppress(OSError):  # some file systems have no permissions
                numbered.chmod(numbered.stat().st_mode & ~0o222)

    def _surplus(self, folder: Path) -> list[Path]:
        saves = sorted((step, path) for path in folder.glob("step-*.ckpt") if (step := step_of(path)))
        return [path for _, path in saves[: -self.keep_last]]
