"""A PyTorch profiler trace of chosen steps."""

from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from capstan.refusal import say
from capstan.run.base import RunCallback, checked
from capstan.run.side_jobs import side_job
from capstan.run.trainer import RunTrainer
from model.settings import Count


@side_job("the profiler")
class Profiler(RunCallback):
    """Traces `steps` steps from `first_step` on (counted from 1) into profile/ in the run folder, on every rank.

    Each rank writes a trace for Perfetto or chrome://tracing, and a table of operators and kernels by their own time.
    """

    @checked("callbacks.profiler")
    def __init__(self, first_step: Count | None = None, steps: Count = 3) -> None:
        self.first_step, self.steps = first_step, steps
        self._profile: profile | None = None

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if trainer.global_step + 1 != self.first_step:
            return
        activities = [ProfilerActivity.CPU]
        if pl_module.device.type == "cuda":
            activities.append(ProfilerActivity.CUDA)
            torch.cuda.synchronize()  # or the trace would begin with the kernels of earlier steps
        self._profile = profile(activities=activities, acc_events=True)
        self._profile.start()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._profile and (trainer.global_step + 1 >= (self.first_step or 0) + self.steps or trainer.at_last_step):
            self._write(trainer)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._profile is not None:
            self._write(trainer)

    def _write(self, trainer: RunTrainer) -> None:
        assert self._profile is not None
        finished, self._profile = self._profile, None
        finished.stop()
        name = f"steps-{self.first_step}-{trainer.global_step}-rank-{trainer.global_rank}"
        stem = trainer.folder.path / "profile" / name
        stem.parent.mkdir(parents=True, exist_ok=True)
        finished.export_chrome_trace(f"{stem}.json")
        order = "self_device_time_total" if trainer.module.device.type == "cuda" else "self_cpu_time_total"
        table = finished.key_averages().table(sort_by=order, row_limit=100, max_name_column_width=100)
        stem.with_suffix(".txt").write_text(table, encoding="utf-8")
        say(f"Wrote {stem}.json and .txt")
        trainer.paused = True
