"""Tokens per second, MFU, memory and the wait for data, measured without waiting for the device."""

import resource
import statistics
import sys
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule

from capstan.run.base import RunCallback
from capstan.run.folder import costs
from capstan.run.metrics import Row
from capstan.run.trainer import RunTrainer
from model.checks.flops import peak_flops, training_flops

WARMUP_STEPS = 10


@dataclass
class _Span:
    steps: int = 0
    tokens: int = 0
    seconds: float = 0.0
    waited: float = 0.0

    def add(self, tokens: int, seconds: float, waited: float) -> None:
        self.steps += 1
        self.tokens += tokens
        self.seconds += seconds
        self.waited += waited


class Throughput(RunCallback):
    """Times each step from the end of the one before, so that loading, logging and every callback count.

    On a GPU the ends are events in its queue: their distance is wall-clock time, idle gaps included. Validation and
    checkpoints are left out. So are a process's first 10 steps, once there are later ones, and its first step, which
    compiles. Tokens are targets: padding does not count.
    """

    def __init__(self) -> None:
        self.tokens = 0
        self.earlier_seconds = 0.0  # of the processes before a resume
        self._steps: deque[tuple[int, int, Any, Any, float]] = deque()
        self._all, self._steady = _Span(), _Span()
        self._first_seconds: list[float] = []  # of each step of the warm-up
        self._mark: Any = None
        self._waited = 0.0
        self._compiles = False

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._cuda = pl_module.device.type == "cuda"
        self._compiles = self._cuda or pl_module.decoder.config.compile
        self._peak_flops = peak_flops(pl_module.device, pl_module.compute_dtype)

    def on_train_batch_start(self, trainer: Any, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._mark is None or trainer.paused:
            self._mark, self._waited, trainer.paused = self._now(), 0.0, False
        else:
            self._waited = time.perf_counter() - trainer.step_ended

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if trainer.is_global_zero:
            start, self._mark = self._mark, self._now()
            self._steps.append((trainer.global_step, batch["target_count"], start, self._mark, self._waited))

    def _now(self) -> Any:
        if not self._cuda:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _count_up_to(self, step: int) -> _Span:
        """Add the steps up to `step` to the totals, and return the most settled kind among them."""
        first, early, steady = _Span(), _Span(), _Span()
        while self._steps and self._steps[0][0] <= step:
            _, tokens, start, end, waited = self._steps.popleft()
            seconds = start.elapsed_time(end) / 1000 if self._cuda else end - start
            if self._all.steps >= WARMUP_STEPS:
                spans = [steady, self._steady]
            else:
                spans = [early] if self._all.steps else [first]
                self._first_seconds.append(seconds)
            for span in (self._all, *spans):
                span.add(tokens, seconds, waited)
            self.tokens += tokens
        return next((span for span in (steady, early) if span.steps), _Span() if self._compiles else first)

    def _train_seconds(self, more_steps: int = 0) -> float:
        """This process's steps, with those of the warm-up counted at the rate of the later ones."""
        return self._seconds_per_step() * (self._all.steps + more_steps)

    def _seconds_per_step(self) -> float:
        if self._steady.steps:
            return self._steady.seconds / self._steady.steps
        later_half = self._first_seconds[len(self._first_seconds) // 2 :]  # the first two may compile
        return statistics.median_low(later_half or [0.0])

    def complete_row(self, trainer: RunTrainer, row: Row) -> None:
        span = self._count_up_to(row["step"])
        if "val/loss" in row or row["step"] == trainer.max_steps:
            row |= costs(trainer, row["step"])
        row |= {"tokens": self.tokens, "flops": trainer.folder.flops_until(row["step"])}
        if span.steps:
            row["perf/tokens_per_s"] = span.tokens / span.seconds
            row["perf/data_wait_share"] = span.waited / span.seconds
            ids = trainer.module.host_document_ids
            if self._peak_flops and (tokens := int((trainer.module.host_targets >= 0).sum())):
                sampled = getattr(trainer.module.loss, "sampled_softmax", None)
                flops = training_flops(trainer.module.decoder.config, ids, sampled)
                flops_per_s = flops / tokens * row["perf/tokens_per_s"]
                row["perf/mfu"] = flops_per_s / (self._peak_flops * trainer.world_size)
        if self._steady.steps:
            row["perf/mean_tokens_per_s"] = self._steady.tokens / self._steady.seconds
        row["perf/seconds_per_step"] = self._seconds_per_step()
        row["perf/train_seconds"] = self.earlier_seconds + self._train_seconds()
        row["perf/warmup_seconds"] = max(self._all.seconds - self._train_seconds(), 0.0)
        row["perf/peak_memory_mib"] = _peak_memory(trainer.module.device) / 2**20

    def state_dict(self) -> dict[str, Any]:
        """The steps since the last row count at the rate of those before."""
        tokens = self.tokens + sum(step[1] for step in self._steps)
        return {"tokens": tokens, "seconds": self.earlier_seconds + self._train_seconds(len(self._steps))}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.tokens, self.earlier_seconds = state_dict["tokens"], state_dict["seconds"]


def _peak_memory(device: torch.device) -> int:
    """Bytes: PyTorch's allocations on a GPU, the process's resident memory on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
