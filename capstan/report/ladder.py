"""Ladders: runs of experiment=scaled that differ only in depth and seed. What each predicts, and how two compare."""

import itertools
import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from capstan.config import run_length
from capstan.config.scaled import at_depth
from capstan.refusal import Refusal
from capstan.report.fit import COVERED, Fit, bounds, fit
from capstan.report.runs import Run, differing_settings, label, same_code

LEAST_DEPTHS = 3  # the law has three numbers
FREE = ("depth", "data.batch_size")  # within a ladder


@dataclass(frozen=True)
class Ladder:
    name: str
    metric: str
    runs: list[Run]  # by rising compute
    fit: Fit | None
    declined: str | None  # why there is no fit

    def figures(self, key: str) -> list[float]:
        return [float(run.summary[key]) for run in self.runs]


def find_ladders(runs: Sequence[Run], predicting: bool) -> list[Ladder]:
    """Only finished runs without a warning count. A lone depth is no ladder, unless a prediction was asked for."""
    scaled = [run for run in runs if "depth" in run.settings and run.finished and not run.warning]
    usable = [run for run in scaled if all(0 < (run.figure(key) or 0) < math.inf for key in ("flops", "val/loss"))]
    groups: dict[tuple[str, int], list[Run]] = {}
    models: dict[str, list[Run]] = {}  # for each set of settings, one run of each model that their code computes
    for run in sorted(usable, key=lambda run: run.summary["flops"]):
        shared = {key: value for key, value in run.settings.items() if key not in (*FREE, *run.derived)}
        identity = json.dumps([shared, run.summary.get("valid_data")], sort_keys=True)
        known = models.setdefault(identity, [])
        model = next((number for number, other in enumerate(known) if _same_code(run, other)), len(known))
        if model == len(known):
            known.append(run)
        groups.setdefault((identity, model), []).append(run)
    with_code = len(groups) > len(models)
    chosen = [group for group in groups.values() if predicting or len(_depths(group)) > 1]
    if predicting and not chosen:
        raise Refusal("predict needs finished runs of a ladder: python train.py -m experiment=scaled depth=4,6,8")
    keys = [key for key in differing_settings([group[0] for group in chosen]) if key not in FREE]
    metric = "val/bits_per_byte" if all(run.figure("val/bits_per_byte") for run in usable) else "val/loss"
    return [_ladder(number, label(group[0], keys, with_code), metric, group) for number, group in enumerate(chosen, 1)]


def _same_code(*runs: Run) -> bool:
    return same_code(*runs, fingerprints=("fingerprint_at_depth_3", "training_fingerprint_at_depth_3"))


def _depths(runs: Sequence[Run]) -> list[int]:
    return sorted({run.settings["depth"] for run in runs})


def _ladder(number: int, settings: str, metric: str, runs: list[Run]) -> Ladder:
    name = f"Ladder {number} ({settings})" if settings else f"Ladder {number}"
    flops, losses = ([run.summary[key] for run in runs] for key in ("flops", metric))
    if min(len(_depths(runs)), len(set(flops))) < LEAST_DEPTHS:
        return Ladder(name, metric, runs, None, f"too few points to fit, which takes {LEAST_DEPTHS} depths")
    if statistics.linear_regression([math.log(each) for each in flops], losses).slope >= 0:
        return Ladder(name, metric, runs, None, "no fit, since its loss does not fall with compute")
    return Ladder(name, metric, runs, fit(flops, losses, seed=number), None)


def findings(ladders: Sequence[Ladder], depth: int | None) -> dict[str, list[dict[str, Any]]]:
    pairs = itertools.combinations([ladder for ladder in ladders if ladder.fit], 2)
    return {
        "ladders": [_summarize(ladder, depth) for ladder in ladders],
        "comparisons": [_compare(*pair) for pair in pairs],
    }


def _summarize(ladder: Ladder, depth: int | None) -> dict[str, Any]:
    depths = _depths(ladder.runs)
    found = {"name": ladder.name, "metric": ladder.metric, "depths": depths}
    if ladder.fit is None:
        return found | {"declined": ladder.declined}
    depth = depth or math.ceil(1.5 * depths[-1])
    flops = _flops_at(ladder.runs[-1], depth)
    prediction = {
        "depth": depth,
        "flops": flops,
        "times_largest": flops / ladder.runs[-1].summary["flops"],
        "loss": ladder.fit.law.loss(flops),
        "loss_interval": ladder.fit.interval(flops),
    }
    return found | {"law": vars(ladder.fit.law), "prediction": prediction | _hours(ladder, flops)}


def _flops_at(run: Run, depth: int) -> float:
    """The run's own flops, times what the other depth multiplies them by."""
    from model import DecoderConfig  # imports torch, which the rest of a report has no use for
    from model.checks.flops import sequence_flops

    def count(config: dict[str, Any]) -> float:
        # Counting builds the model, and a class that a run's folder names is not imported unasked.
        parts = {"attention": config["model"]["attention"] | {"score_mod": None}, "mlp": dict(config["model"]["mlp"])}
        if not isinstance(parts["mlp"]["activation"], str):
            del parts["mlp"]["activation"]
        model = DecoderConfig.from_dict(config["model"] | parts | {"vocab_size": run.summary["vocab_size"]})
        tokens = 1 if config.get("epochs") and not config["trainer"]["max_steps"] else run_length(config)[1]
        return tokens * sequence_flops(model, config["data"]["seq_len"], config["loss"]["sampled_softmax"])

    return run.summary["flops"] * count(at_depth(run.config, depth)) / count(run.config)


def _hours(ladder: Ladder, flops: float) -> dict[str, Any]:
    """At the largest run's FLOP/s. Larger models use a GPU better: the interval reaches to the ladder's trend."""
    if not all(run.figure("perf/train_seconds") for run in ladder.runs):
        return {}
    hours = [run.summary["perf/train_seconds"] * run.summary.get("devices", 1) / 3600 for run in ladder.runs]
    spent = ladder.figures("flops")
    power = statistics.linear_regression([*map(math.log, spent)], [*map(math.log, hours)]).slope
    steady, trend = (hours[-1] * (flops / spent[-1]) ** each for each in (1, power))
    return {"gpu_hours": steady, "gpu_hours_interval": sorted([steady, trend])}


def _compare(*pair: Ladder) -> dict[str, Any]:
    """At the lowest loss that both have reached."""
    if len({ladder.runs[0].summary.get("valid_data") for ladder in pair}) > 1:
        return {"ladders": [ladder.name for ladder in pair], "declined": "their validation sets differ"}
    fits = {ladder.name: ladder.fit for ladder in pair if ladder.fit}
    loss = max(each.law.loss(each.law.unit) for each in fits.values())
    if any(loss > fits[ladder.name].law.loss(ladder.figures("flops")[0]) for ladder in pair):
        return {"ladders": [*fits], "declined": "their losses do not overlap, so add a depth to either"}
    names = sorted(fits, key=lambda name: fits[name].law.flops(loss))
    better, worse = (fits[name] for name in names)
    costs = [(a.flops(loss), b.flops(loss)) for a, b in zip(better.refits, worse.refits, strict=True)]
    shares = [a / b for a, b in costs if a < math.inf and b > 0]
    share = better.law.flops(loss) / worse.law.flops(loss)
    return {"ladders": names, "loss": loss, "compute_share": share, "compute_share_interval": bounds(shares)}


def describe(found: dict[str, list[dict[str, Any]]]) -> str:
    lines = []
    for ladder in found["ladders"]:
        title = f"{ladder['name']}, depths {', '.join(map(str, ladder['depths']))}"
        if "declined" in ladder:
            lines.append(f"{title}: {ladder['declined']}.")
            continue
        lines.append(f"{title}: {ladder['metric']} = " + _LAW.format(**ladder["law"]))
        form = _PREDICTION + _HOURS if "gpu_hours" in ladder["prediction"] else _PREDICTION
        lines.append(form.format(**ladder["prediction"], covered=COVERED) + ".")
    for pair in found["comparisons"]:
        if "declined" in pair:
            lines.append(_NOT_COMPARED.format(**pair))
            continue
        lines.append(_SAVING.format(**pair, saved=1 - pair["compute_share"], covered=COVERED))
        if pair["compute_share_interval"][1] >= 1:
            lines[-1] += " That may be a tie."
    return "\n".join(lines)


_LAW = "{floor:.4f} + {excess:.4f} (flops / {unit:.3g})^-{power:.3f}"
_PREDICTION = (
    "- Predicted at depth={depth}, with {flops:.3g} flops ({times_largest:.1f} times its largest run): {loss:.4f} "
    "({covered:.0%} interval {loss_interval[0]:.4f} to {loss_interval[1]:.4f})"
)
_HOURS = ", in {gpu_hours:.3g} GPU hours ({gpu_hours_interval[0]:.3g} to {gpu_hours_interval[1]:.3g})"
_SAVING = (
    "{ladders[0]} saves {saved:.0%} of the compute of {ladders[1]}: it reaches {loss:.4f} with {compute_share:.2f} "
    "times the flops ({covered:.0%} interval {compute_share_interval[0]:.2f} to {compute_share_interval[1]:.2f})."
)
_NOT_COMPARED = "{ladders[0]} and {ladders[1]} are not compared: {declined}."
