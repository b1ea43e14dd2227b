"""The `optim` group, and the schedule of the rate. configs/optim/default.yaml explains each key."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Annotated, Any, Literal

import torch
from torch.optim.lr_scheduler import LRScheduler

from model.settings import (
    Fraction,
    NonNegative,
    Positive,
    Rule,
    Settings,
    Target,
    Whole,
    bind,
    build,
)

Share = Annotated[float, Rule("a share of the run, from 0 to 1", ge=0, le=1)]
Betas = Annotated[tuple[Fraction, ...], Rule("two numbers from 0 to below 1, such as [0.9,0.95]", min_len=2, max_len=2)]


@dataclass(frozen=True)
class OptimConfig(Settings):
    """Making one imports nothing that it names, so it may come from anybody's checkpoint."""

    prefix = "optim."

    name: Literal["adamw", "muon"] = "adamw"
    lr: Positive = 1e-3
    embedding_lr: Positive | None = None
    weight_decay: NonNegative = 0.1
    embedding_weight_decay: NonNegative | None = None
    betas: Betas = (0.9, 0.95)
    eps: Positive = 1e-8
    momentum: Fraction = 0.95
    schedule: Literal["wsd", "cosine"] | Target = "wsd"
    warmup: Share = 0.1
    decay: Share = 0.4
    min_lr_share: Annotated[float, Rule("a share of the rate, from 0 to 1", ge=0, le=1)] = 0.0
    grad_clip: Positive | None = 1.0
    spike_factor: Annotated[float, Rule("a number above 1", gt=1)] | None = None
    max_skips_in_a_row: Positive | None = 50
    optimizer: Target | None = None
    warmup_steps: Whole | None = None
    value_embedding_lr: Positive | None = None
    split_matrices: bool = False
    normuon: bool = False
    cautious_decay: bool = False

    @property
    def label(self) -> str:
        """Names the optimizers. Two runs with one label keep the same kind of state."""
        other = self.optimizer and str(self.optimizer.get("_target_"))
        return self.name if not other else f"muon with {other}" if self.name == "muon" else other

    def factor(self, step: int, steps: int) -> float:
        """The share of the full rate that the update after `step` finished ones uses.

        It is the smaller of the warmup's (step + 1) / warmup, and the schedule, which `min_lr_share` lifts from 0.
        """
        warmup = self._warmup(steps)
        if isinstance(self.schedule, Mapping):
            fall = self._own_schedule(step, steps)
        else:
            fall = SCHEDULES[self.schedule](step, steps, warmup, self.decay * steps)
        return min((step + 1) / warmup if warmup else math.inf, self.min_lr_share + (1 - self.min_lr_share) * fall)

    def describe(self, steps: int) -> str:
        words = {"wsd": f"linear decay from step {round((1 - self.decay) * steps)}", "cosine": "then cosine decay"}
        rest = f"then {self.schedule.get('_target_')}" if isinstance(self.schedule, Mapping) else words[self.schedule]
        return f"warmup to step {round(self._warmup(steps))}, {rest}"

    def _warmup(self, steps: int) -> float:
        return self.warmup * steps if self.warmup_steps is None else self.warmup_steps

    @cached_property
    def _own_schedule(self) -> Callable[[int, int], float]:
        """A function of (step, steps), a class whose instances are such functions, or one of torch's schedulers."""
        assert isinstance(self.schedule, Mapping)
        target = bind("optim.schedule", self.schedule)
        if not isinstance(target.func, type):
            return partial(build, "optim.schedule", target)
        if issubclass(target.func, LRScheduler):
            return _Replayed(target, self.lr)
        return build("optim.schedule", target)


def wsd(step: int, steps: int, warmup: float, decay: float) -> float:
    """Stable, then a line that reaches 0 at `steps`."""
    return min(1.0, (steps - step) / decay) if decay else 1.0


def cosine(step: int, steps: int, warmup: float, decay: float) -> float:
    """Half a cosine wave from the warmup's end, which reaches 0 at `steps`."""
    return (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2 if step > warmup else 1.0


SCHEDULES = {"wsd": wsd, "cosine": cosine}


class _Replayed:
    """A torch scheduler as a function of the step. It drives a stand-in from step 0, so a resume needs no state."""

    def __init__(self, target: partial[Any], lr: float) -> None:
        self.target, self.lr = target, lr
        self.shares: dict[int, list[float]] = {}

    def __call__(self, step: int, steps: int) -> float:
        if steps not in self.shares:
            stand_in, shares = torch.optim.SGD([torch.zeros(())], self.lr), []
            lengths = dict.fromkeys(("T_max", "total_steps", "total_iters"), steps)
            scheduler = build("optim.schedule", self.target, stand_in, **lengths)
            for _ in range(steps):
                shares.append(stand_in.param_groups[0]["lr"] / self.lr)
                stand_in.step()
                scheduler.step()
            self.shares[steps] = shares
        return self.shares[steps][min(step, steps - 1)]
