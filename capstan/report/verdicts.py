"""The comparisons, in words that need no statistics."""

import math
from collections.abc import Sequence

from capstan.report.baseline import Group
from capstan.report.compare import Comparison, folders
from capstan.report.paired import MOST_SEEDS, NEGLIGIBLE, Estimate
from capstan.run.overfitting import clearly_worse

UNITS = {"val/bits_per_byte": "bits per byte", "val/loss": "nats per token"}
COST_NAMES = {"step_time": "the time a step", "memory": "the memory", "parameters": "the parameters"}
# A smaller difference in tokens comes from padding, and one in time from the machine.
BUDGETS = {"tokens": ("the tokens", 0.01), "training_time": ("the training time", 0.05)}


def describe_comparisons(comparisons: Sequence[Comparison], baseline: Group) -> str:
    if not comparisons:
        return "All these runs are seeds of the baseline, so there is nothing to compare with it."
    lines = [f"Against the baseline (runs {folders(baseline)}):"]
    for comparison in comparisons:
        if comparison.estimate is None:
            lines.append(f"- {comparison.variant} gets no verdict, because {comparison.reason}.")
            continue
        lines.append(f"- {comparison.variant} {_finding(comparison, comparison.estimate)}")
        lines += [f"  {remark}" for remark in _remarks(comparison, baseline)]
    return "\n".join(lines)


def _finding(comparison: Comparison, found: Estimate) -> str:
    unit = UNITS[comparison.metric]
    change = f"its loss is {_amount(found.difference)} ({unit})"
    if found.low is None or found.high is None:
        return f"is unclear: {change}, but with one seed that may be luck. Run at least {found.seeds_needed} seeds."
    over = f"over {len(comparison.pairs)} seeds"
    if found.negligible:
        return f"is unclear: {over} it changes the loss by less than {NEGLIGIBLE} {unit}, too little to matter."
    bounds = f"between {_amount(found.low)} and {_amount(found.high)}"
    if found.verdict != "unclear":
        return f"is {found.verdict}: {over} {change}, and very likely {bounds}."
    advice = f"About {found.seeds_needed} seeds in all would settle it."
    if found.seeds_needed is None:
        advice = f"Even {MOST_SEEDS} seeds may not settle it."
    return f"is unclear: {over} {change}, but it could be anywhere {bounds}. {advice}"


def _amount(difference: float) -> str:
    return f"{abs(difference):.4f} {'lower' if difference < 0 else 'higher'}"


def _remarks(comparison: Comparison, baseline: Group) -> list[str]:
    remarks = []
    ratios = comparison.ratios
    costs = [f"{ratios[cost]:.2f}x {name}" for cost, name in COST_NAMES.items() if ratios[cost]]
    if costs:
        remarks.append(f"It takes {', '.join(costs)}.")
    unequal = [
        f"{ratios[budget]:.2f}x {name}"
        for budget, (name, tolerance) in BUDGETS.items()
        if abs((ratios[budget] or 1) - 1) > tolerance
    ]
    if unequal:
        remarks.append(f"The budgets are unequal: it had {' and '.join(unequal)}.")
    if comparison.worth:
        remarks.append(
            f"If the difference holds, the baseline takes about {comparison.worth:.2f}x as long to reach the same loss."
        )
    for side, runs in (("It", comparison.runs), ("The baseline", baseline)):
        if any(clearly_worse(run.summary["val/loss"], run.figure("best_val_loss") or math.inf) for run in runs):
            remarks.append(f"{side} ended clearly above its best validation loss, and is judged by its last.")
    paired = {run.seed for run, _ in comparison.pairs}
    unpaired = [str(run.seed) for run in comparison.runs + baseline if run.seed not in paired]
    if unpaired:
        remarks.append(f"Only one side has seed {', '.join(unpaired)}, which is not counted.")
    return remarks
