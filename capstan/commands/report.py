"""Print the runs under a folder as a table, and draw their curves into report.png there.

Runs that differ only in their seed share a row, as mean +- sample standard deviation. With a baseline, every other
variant gets a verdict (better, worse or unclear), also in comparison.json and comparison.png. Runs of experiment=scaled
that differ in depth form a ladder: its loss is fitted against compute, into ladder.png and ladder.json.
"""

import json
from collections.abc import Sequence
from pathlib import Path

from capstan.commands.keys import Key, parse
from capstan.refusal import Refusal, require_integer, say
from capstan.report.baseline import find_baseline
from capstan.report.compare import compare
from capstan.report.ladder import describe, find_ladders, findings
from capstan.report.plots import X_AXES, plot_curves, plot_differences, plot_ladders, writing
from capstan.report.runs import (
    Run,
    code_differs,
    differing_settings,
    find_runs,
    group_seeds,
    group_variants,
    has_repeats,
    label,
)
from capstan.report.table import FORMATS, Groups, tabulate, validation_sets
from capstan.report.verdicts import describe_comparisons

KEYS = {
    "runs": Key("a folder with runs in it, at any depth", "outputs", "name"),
    "baseline": Key(
        "what to compare the other runs with: a run folder, or a setting such as optim.lr=3e-3", kind="name"
    ),
    "x": Key(f"the plots' horizontal axis: {', '.join(X_AXES)}", "tokens"),
    "format": Key(f"of the table: {', '.join(FORMATS)}", "markdown"),
    "predict": Key("the depth that a ladder predicts; by default half again its largest"),
}


def main(arguments: list[str]) -> None:
    options = parse("report", __doc__, KEYS, arguments)
    for key, choices in (("x", tuple(X_AXES)), ("format", tuple(FORMATS))):
        if options[key] not in choices:
            raise Refusal(f"{key}={options[key]} is not known. Choose from {', '.join(choices)}.")
    if options["predict"] is not None:
        require_integer("predict", options["predict"])
    folder = Path(options["runs"]).expanduser()
    runs = find_runs(folder)
    if not runs:
        raise Refusal(f"There is no run under {folder}. Set runs to a folder that holds run folders, such as outputs.")
    variants = group_variants(runs)
    baseline = None if options["baseline"] is None else find_baseline(variants, options["baseline"], folder)

    groups = group_seeds(runs)
    differing = differing_settings(runs)
    with_code = code_differs(runs)
    print(FORMATS[options["format"]](tabulate(groups, differing, with_code)))
    _warn(runs, groups)
    tell = print if options["format"] == "markdown" else say  # CSV and JSON have standard output to themselves

    if baseline:
        comparisons = compare(variants, baseline)
        tell("\n" + describe_comparisons(comparisons, baseline))
        _write_json([comparison.record() for comparison in comparisons], folder / "comparison.json")
        plot_differences(comparisons, options["x"], folder / "comparison.png")

    ladders = find_ladders(runs, predicting=options["predict"] is not None)
    if ladders:
        found = findings(ladders, options["predict"])
        tell("\n" + describe(found))
        _write_json(found, folder / "ladder.json")
        plot_ladders(ladders, found["ladders"], folder / "ladder.png")

    labels = [label(group[0], differing, with_code) for group in groups]
    plot_curves(groups, labels, options["x"], folder / "report.png")


def _warn(runs: Sequence[Run], groups: Groups) -> None:
    sampled = sum("train/sampled_softmax" in run.summary for run in runs)
    if sampled:
        say(f"In {sampled} of {len(runs)} runs, train/loss is from a sampled softmax. Compare validation losses.")
    if any(run.warning for run in runs):
        say("Warning: the losses of runs with an entry under `warning` cannot be compared. They are listed last.")
    if code_differs(runs):
        say("Warning: some runs have the same model settings but not the same code, and are kept apart.")
    if has_repeats(runs):
        say("Warning: some runs have the same settings and the same seed, and are kept apart.")
    sets = validation_sets(groups)
    if len(sets) > 1:
        say(
            f"Warning: these runs have {len(sets)} different validation sets (text, tokenizer or data.seq_len). "
            "Compare losses only within one."
        )


def _write_json(value: object, path: Path) -> None:
    with writing(path):
        path.write_text(json.dumps(value, indent=2) + "\n")
