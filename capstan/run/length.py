"""`minutes=N`: fit a run's steps to a time. And how often a run of some length validates."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from capstan.refusal import Refusal, say
from capstan.run.base import RunCallback, require
from capstan.run.folder import passes
from capstan.run.metrics import Row
from model.settings import Positive

if TYPE_CHECKING:
    from capstan.run.trainer import RunTrainer

_FIRST_GUESS = 10_000  # steps, until the speed is known: long enough to keep the first rates low
_STEPS_TO_MEASURE = 4  # a process's first two may compile
_SETTLING_STEPS = 30  # until then, perf/train_seconds is still revising what it counts for the first ten
_REVIEWS = 50  # the most in a run's length. Each waits for the device
_MOST_DRIFT = 0.05  # the share of its time by which a run may head to miss it
_VALIDATION_INTERVALS = (1, 2, 5, 10, 25, 50, 125, 250, 500)
_FEWEST_VALIDATIONS = 5  # with the one after the last step


@dataclass(eq=False)
class TimeBudget(RunCallback):
    """Sets the run's last step so that `perf/train_seconds` ends at `minutes`.

    At first the last step is an estimate, which follows the measured speed, and the schedule follows it. It is fixed
    when the rate's decay begins, or at half time if that is later. The process that fixed it moves it again only if a
    change of speed would make the run miss its time. A resume follows a fixed last step, whatever its speed.

    Rank 0 measures, and the other ranks take its word.
    """

    minutes: float
    most_steps: int | None = None
    fixed: bool = False

    @classmethod
    def from_config(cls, config: Mapping[str, Any], planned_steps: int) -> "TimeBudget | None":
        minutes, at_most = config.get("minutes"), config.get("minutes_at_most", False)
        require("minutes", minutes, Positive | None)
        require("minutes_at_most", at_most, bool)
        if minutes is None:
            return None
        if not (config.get("callbacks") or {}).get("throughput"):
            raise Refusal("minutes= reads the time from callbacks.throughput, which is switched off. Leave it on.")
        return cls(minutes, planned_steps if at_most else config["trainer"]["max_steps"])

    def begin(self, resumed: Mapping[str, Any] | None) -> int:
        """The run's length as this process starts. With the same budget, that is the checkpoint's."""
        if resumed is None:
            return self.most_steps or _FIRST_GUESS
        record, step = resumed["capstan"], resumed["global_step"]
        saved = record.get("time_budget") or {}
        if (saved.get("minutes"), saved.get("most_steps")) == (self.minutes, self.most_steps):
            self.fixed = saved["fixed"] or step == record["steps"]
            return record["steps"]
        row = record["metrics"]
        if not row.get("perf/train_seconds"):
            return self._limited(step + _FIRST_GUESS)
        if self.seconds_left(row) <= 0:
            raise Refusal(
                f"Cannot resume: the run has trained for {row['perf/train_seconds'] / 60:.3g} minutes already, and "
                f"minutes={self.minutes:g} counts from its start.\nRaise minutes."
            )
        return self._estimate(row, step, row["perf/train_seconds"] / row["step"])

    def describe(self) -> str:
        limit = f", in at most {self.most_steps:,} steps" if self.most_steps else ""
        return f"{self.minutes:g} minute(s) of training{limit}; start-up, compiling, validation and saving do not count"

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._next_review = None if self.fixed else trainer.global_step + _STEPS_TO_MEASURE
        self._reviewed: list[tuple[int, float]] = []  # steps, and the seconds of training at each

    def _review_is_due(self, trainer: "RunTrainer") -> bool:
        return trainer.global_step == self._next_review and not trainer.at_last_step

    def on_before_row(self, trainer: "RunTrainer") -> None:
        if self._review_is_due(trainer):
            trainer.collect({"perf/estimated_steps": trainer.max_steps})  # so this step has a row, with its time

    def on_step_end(self, trainer: "RunTrainer") -> None:
        if not self._review_is_due(trainer):
            return
        trainer.deliver_rows(wait=True)
        decision = self._decide(trainer) if trainer.is_global_zero else None
        steps, fixed = trainer.requests.broadcast(decision)
        is_news = fixed and (not self.fixed or steps != trainer.max_steps)
        self.fixed = fixed
        trainer.set_length(steps)
        steps_measured = trainer.global_step - trainer.folder.first_step
        self._next_review = trainer.global_step + max(1, min(steps_measured, steps // _REVIEWS))
        if is_news and trainer.is_global_zero and steps != self.most_steps:
            say(f"To fit its time, the run ends at step {steps:,}, after {passes(trainer, steps):.2f} epochs.")
            for warning in trainer.folder.warnings(trainer):
                say(warning)

    def _decide(self, trainer: "RunTrainer") -> tuple[int, bool]:
        """The last step, and whether it is fixed."""
        step, row = trainer.global_step, trainer.folder.latest
        step_seconds = self._recent_step_seconds(row, trainer.folder.first_step)
        steps = self._estimate(row, step, step_seconds)
        if self.fixed:
            drift = abs(steps - trainer.max_steps) * step_seconds / (60 * self.minutes)
            return (steps if drift > _MOST_DRIFT else trainer.max_steps), True

        optim = trainer.module.optim
        decay_begins = 1 - optim.decay if optim.schedule == "wsd" else 0
        share = min(max(decay_begins, 0.5), 0.9)
        in_time = step + max(1, steps // _REVIEWS) > share * steps  # the next review would be too late
        speed_is_known = 4 * (step - trainer.folder.first_step) >= steps - step  # not just after a resume
        return steps, in_time and speed_is_known

    def _recent_step_seconds(self, row: Row, first_step: int) -> float:
        """Over the later half of this process's steps, since a machine slows down as it warms up."""
        middle = (first_step + row["step"]) / 2
        earlier = [
            (step, seconds) for step, seconds in self._reviewed if first_step + _SETTLING_STEPS <= step <= middle
        ]
        self._reviewed.append((row["step"], row["perf/train_seconds"]))
        if not earlier:
            return row["perf/seconds_per_step"]
        step, seconds = earlier[-1]
        return (row["perf/train_seconds"] - seconds) / (row["step"] - step)

    def _estimate(self, row: Row, step: int, step_seconds: float) -> int:
        """One more step at the least, so that the run ends as any other does."""
        steps = row["step"] + round(self.seconds_left(row) / step_seconds)
        return self._limited(max(steps, step + 1))

    def seconds_left(self, row: Row) -> float:
        return 60 * self.minutes - row["perf/train_seconds"]

    def _limited(self, steps: int) -> int:
        return min(steps, self.most_steps or steps)


def validation_interval(steps: int, step_tokens: int, validation_tokens: int) -> int:
    """`trainer.val_check_interval=auto`: every 500 steps, or often enough to give a short run a curve.

    For that, validation reads at most half as many tokens as training does.
    """
    often_enough = (each for each in _VALIDATION_INTERVALS if math.ceil(steps / each) >= _FEWEST_VALIDATIONS)
    for_a_curve = max(often_enough, default=1)
    affordable = (each for each in _VALIDATION_INTERVALS if each * step_tokens >= 2 * validation_tokens)
    return max(for_a_curve, min(affordable, default=_VALIDATION_INTERVALS[-1]))
