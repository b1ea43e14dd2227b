"""The `optim` group, and the schedule of the rate. configs/optim/default.yaml explains each key."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Annotated, Literal

import torch
from torch.optim.lr_scheduler import LRScheduler

from model.settings import Fraction, NonNegative, Positive, Rule, Settings, Target, Whole, bind, build

Share = Annotated[float, Rule("a share of the run, from 0 to 1", ge=0, le=1)]
Betas = Annotated[tuple[Fraction, ...], Rule("two numbers from 0 to below 1, such as [0.9,0.95]", min_len=2, max_len=2)]

_MUON_KEYS = ("momentum", "split_matrices", "normuon", "cautious_decay")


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
    warmup: Share | None = 0.1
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
    ignore_warmup_steps: bool = False
    sparse_tables: bool = False
    vector_lr_factor: Positive = 1.0

    @property
    def label(self) -> str:
        """Names the optimizers. Two runs with one label keep the same kind of state."""
        if not self.optimizer:
            return self.name
        other = str(self.optimizer.get("_target_"))
        return f"muon with {other}" if self.name == "muon" else other

    @property
    def embedding_rate(self) -> float:
        return self.lr if self.embedding_lr is None else self.embedding_lr

    @property
    def value_embedding_rate(self) -> float:
        return self.embedding_rate if self.value_embedding_lr is None else self.value_embedding_lr

    @property
    def embedding_decay(self) -> float:
        return self.weight_decay if self.embedding_weight_decay is None else self.embedding_weight_decay

    def notices(self) -> list[str]:
        """For a run's opening lines: the settings that were given, and have no effect."""
        notices = []
        changed = [f"optim.{key}" for key in _MUON_KEYS if getattr(self, key) != getattr(OptimConfig, key)]
        if changed and self.name != "muon":
            notices.append(f"Without optim.name=muon, these have no effect: {', '.join(changed)}.")
        if self.warmup_steps and self.ignore_warmup_steps:
            notices.append(
                f"optim.warmup_steps={self.warmup_steps} has no effect. To use it, set optim.ignore_warmup_steps=false."
            )
        return notices

    def factor(self, step: int, steps: int) -> float:
        """The share of the full rate that the update after `step` finished ones uses.

        It is the smaller of the warmup's (step + 1) / warmup, and the schedule, which `min_lr_share` lifts from 0.
        """
        warmup = self._warmup(steps)
        rise = (step + 1) / warmup if warmup else math.inf
        if isinstance(self.schedule, Mapping):
            fall = self._own_schedule(step, steps)
        else:
            fall = SCHEDULES[self.schedule](step, steps, warmup, self.decay * steps)
        return min(rise, self.min_lr_share + (1 - self.min_lr_share) * fall)

    def describe(self, steps: int) -> str:
        """The schedule of a run of that length, in words."""
        if isinstance(self.schedule, Mapping):
            fall = f"then {self.schedule.get('_target_')}"
        elif self.schedule == "cosine":
            fall = "then cosine decay"
        else:
            fall = f"linear decay from step {round((1 - self.decay) * steps)}"
        return f"warmup to step {round(self._warmup(steps))}, {fall}"

    def _warmup(self, steps: int) -> float:
        """Its length in steps."""
        if self.warmup_steps is None or self.ignore_warmup_steps:
            return (self.warmup or 0) * steps
        return self.warmup_steps

    @cached_property
    def _own_schedule(self) -> Callable[[int, int], float]:
        """A function of (step, steps), a class whose instances are such functions, or one of torch's schedulers."""
        assert isinstance(self.schedule, Mapping)
        target = bind("optim.schedule", self.schedule)
        if not isinstance(target.func, type):
            return partial(build, "optim.schedule", target)
        if issubclass(target.func, LRScheduler):
            return _ReplayedScheduler(target, self.lr)
        return build("optim.schedule", target)


def wsd(step: int, steps: int, warmup: float, decay: float) -> float:
    """Stable, then a line that reaches 0 at `steps`."""
    if not decay:
        return 1.0
    return min(1.0, (steps - step) / decay)


def cosine(step: int, steps: int, warmup: float, decay: float) -> float:
    """Half a cosine wave from the warmup's end, which reaches 0 at `steps`."""
    if step <= warmup:
        return 1.0
    angle = math.pi * (step - warmup) / (steps - warmup)
    return (1 + math.cos(angle)) / 2


SCHEDULES = {"wsd": wsd, "cosine": cosine}


class _ReplayedScheduler:
    """A torch scheduler as a function of the step. It drives a stand-in from step 0, so a resume needs no state."""

    def __init__(self, target: partial[LRScheduler], lr: float) -> None:
        self.target = target
        self.lr = lr
        self.shares_by_length: dict[int, list[float]] = {}

    def __call__(self, step: int, steps: int) -> float:
        if steps not in self.shares_by_length:
            self.shares_by_length[steps] = self._replay(steps)
        return self.shares_by_length[steps][min(step, steps - 1)]

    def _replay(self, steps: int) -> list[float]:
        """The share of the full rate at each step."""
        stand_in = torch.optim.SGD([torch.zeros(())], self.lr)
        scheduler = build("optim.schedule", self.target, stand_in, T_max=steps, total_steps=steps, total_iters=steps)
        shares = []
        for _ in range(steps):
            shares.append(stand_in.param_groups[0]["lr"] / self.lr)
            stand_in.step()
            scheduler.step()
        return shares
