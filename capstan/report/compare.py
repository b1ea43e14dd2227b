"""Compare each variant with the baseline: whether that is fair, what it gains, and what it costs."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from capstan.report.baseline import Group, same_recipe
from capstan.report.paired import Estimate, estimate
from capstan.report.runs import Run, differing_settings, label, show

DIVERGED = 1.25  # times the loss of a uniform guess. An untrained model starts a little above that guess
LEAST_STRETCH = 1.2  # two lengths must differ by this factor to give a slope
FARTHEST_WORTH = 10  # a slope says little about this many times the tokens


@dataclass(frozen=True)
class Comparison:
    variant: str
    runs: Group
    pairs: list[tuple[Run, Run]]  # the variant's run and the baseline's, for each seed that both have
    metric: str
    ratios: dict[str, float | None]  # the variant's costs over the baseline's
    reason: str | None  # why a verdict would be unfair
    estimate: Estimate | None = None  # where it is fair
    worth: float | None = None  # the baseline needs this many times the variant's training time for the same loss

    def record(self) -> dict[str, Any]:
        """Its entry in comparison.json."""
        found = {key: getattr(self.estimate, key, None) for key in ("difference", "low", "high", "verdict")}
        return {
            "variant": self.variant,
            "seeds": len(self.pairs),
            **found,
            "reason": self.reason,
            "seeds_needed": getattr(self.estimate, "seeds_needed", None),
            "metric": self.metric,
            "ratios": self.ratios,
            "worth_in_time": self.worth,
            "runs": [run.name for run in self.runs],
        }


def compare(groups: Sequence[Group], baseline: Group) -> list[Comparison]:
    variants = [group for group in groups if group is not baseline]
    reasons = [_why_unfair(group, baseline) for group in variants]
    fair = [group for group, reason in zip(variants, reasons, strict=True) if not reason]
    intervals = sum(len(_pair(group, baseline)) > 1 for group in fair)
    other_lengths = [group for group in fair if same_recipe(group, baseline)]
    comparisons = []
    for group, name, reason in zip(variants, _names(variants, baseline), reasons, strict=True):
        pairs = _pair(group, baseline)
        metric = _metric(group + baseline)
        ratios = {cost: _ratio(group, baseline, measure) for cost, measure in _COSTS.items()}
        found = worth = None
        if not reason:
            found = estimate(_differences(pairs, metric), intervals)
            if not same_recipe(group, baseline):
                worth = _worth(found.difference, _slope(other_lengths, baseline, metric), ratios["training_time"])
        comparisons.append(Comparison(name, group, pairs, metric, ratios, reason, found, worth))
    return comparisons


def _pair(group: Group, baseline: Group) -> list[tuple[Run, Run]]:
    by_seed = {run.seed: run for run in baseline}
    return [(run, by_seed[run.seed]) for run in group if run.seed in by_seed]


def _metric(runs: Sequence[Run]) -> str:
    return "val/bits_per_byte" if all("val/bits_per_byte" in run.summary for run in runs) else "val/loss"


def _differences(pairs: Sequence[tuple[Run, Run]], metric: str) -> np.ndarray:
    return np.array([run.summary[metric] - base.summary[metric] for run, base in pairs])


def _names(variants: Sequence[Group], baseline: Group) -> list[str]:
    """What sets each apart from the baseline. Where no setting or code does that, its folders."""
    base = baseline[0]
    names = []
    for run, *_ in variants:
        keys = differing_settings([base, run])
        own_keys = [key for key in keys if key in run.settings]
        parts = [label(run, own_keys or keys, with_code=False)] if keys else []
        if run.code != base.code:
            parts.append(f"code {show(run.code)}")
        names.append(", ".join(parts))
    return [
        name if name and names.count(name) == 1 else f"{name or 'a repeat'} in {folders(group)}"
        for name, group in zip(names, variants, strict=True)
    ]


def folders(runs: Sequence[Run]) -> str:
    return show(", ".join(run.name for run in runs))


def _why_unfair(group: Group, baseline: Group) -> str | None:
    """Seeds without a partner count too: to drop one that went wrong would flatter its side."""
    faults = []
    for whose, runs in (("seed", group), ("the baseline's seed", baseline)):
        for run in runs:
            fault = _fault(run)
            if fault:
                faults.append(f"{whose} {run.seed} ({show(run.name)}) {fault}")
    if faults:
        return "; ".join(faults)
    if len({_scored_text(run) for run in group + baseline}) > 1:
        return "the runs have different validation sets (text, tokenizer, data.seq_len or trainer.limit_val_batches)"
    if not _pair(group, baseline):
        return "it has no seed in common with the baseline"
    return None


def _fault(run: Run) -> str | None:
    if run.warning:
        return f"had the warning that {show(run.warning)}"
    losses = [run.figure(key) for key in ("val/loss", "val/bits_per_byte", "train/loss")]
    if any(loss is not None and not math.isfinite(loss) for loss in losses):
        return "diverged: its loss is not finite"
    if not run.finished:
        return f"is unfinished: {show(run.summary['status'])} at step {run.summary['step']}"
    loss = run.figure("val/loss")
    if loss is None:
        return "has no validation loss"
    if loss > DIVERGED * math.log(run.summary.get("vocab_size", math.inf)):
        return f"diverged: its validation loss of {loss:.3g} is far worse than guessing"
    return None


def _scored_text(run: Run) -> tuple[Any, ...]:
    limit = run.settings.get("trainer.limit_val_batches")
    if "valid_data" not in run.summary:
        return limit, show(run.config.get("data"))
    if limit is None or "val/bits_per_byte" in run.summary:  # which a run has only for the whole text
        return (run.summary.get("valid_data"),)
    batch = [run.settings.get(key) for key in ("data.batch_size", "data.global_batch_size")]
    return (run.summary.get("valid_data"), limit, *batch, run.summary.get("devices"))


_COSTS: dict[str, Callable[[Run], float | None]] = {
    "step_time": lambda run: (run.figure("perf/train_seconds") or 0) / max(run.summary["step"], 1),
    "memory": lambda run: run.figure("perf/peak_memory_mib"),
    "parameters": lambda run: run.figure("parameters"),
    "tokens": lambda run: run.figure("tokens"),
    "training_time": lambda run: run.figure("perf/train_seconds"),
}


def _ratio(group: Group, baseline: Group, measure: Callable[[Run], float | None]) -> float | None:
    """Of the medians, which one run on a busy machine does not move."""
    medians = []
    for runs in (group, baseline):
        known = [value for value in map(measure, runs) if value and math.isfinite(value)]
        if not known:
            return None
        medians.append(statistics.median(known))
    return medians[0] / medians[1]


def _slope(other_lengths: Sequence[Group], baseline: Group, metric: str) -> float | None:
    """How far the baseline's loss falls for each factor e of tokens, towards the nearest other length.

    It takes finished runs of both lengths, since one run's curve is bent by its schedule.
    """
    slopes = {}
    for group in other_lengths:
        stretch = math.log(_ratio(group, baseline, _COSTS["tokens"]) or 1)
        if abs(stretch) >= math.log(LEAST_STRETCH) and all(metric in run.summary for run in group):
            slopes[abs(stretch)] = -float(_differences(_pair(group, baseline), metric).mean()) / stretch
    return slopes[min(slopes)] if slopes else None


def _worth(difference: float, slope: float | None, time_ratio: float | None) -> float | None:
    if slope is None or time_ratio is None or abs(difference) >= slope * math.log(FARTHEST_WORTH):
        return None
    return math.exp(-difference / slope) / time_ratio
