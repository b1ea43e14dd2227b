"""Print the runs under a folder as a table, and draw their curves into report.png there.

Runs that differ only in their seed share a row, as mean +- sample standard deviation. Runs of experiment=scaled that
differ in depth form a ladder: its loss is fitted against compute, into ladder.png and ladder.json.
"""

import json
from pathlib import Path

from capstan.commands.keys import Key, parse
from capstan.refusal import Refusal, require_integer, say
from capstan.report.ladder import describe, find_ladders, findings
from capstan.report.plots import X_AXES, plot_curves, plot_ladders, writing
from capstan.report.runs import code_differs, differing_settings, find_runs, group_seeds, label
from capstan.report.table import FORMATS, tabulate, validation_sets

KEYS = {
    "runs": Key("a folder with runs in it, at any depth", "outputs", "name"),
    "x": Key(f"the plot's horizontal axis: {', '.join(X_AXES)}", "tokens"),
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

    groups, differing, with_code = group_seeds(runs), differing_settings(runs), code_differs(runs)
    print(FORMATS[options["format"]](tabulate(groups, differing, with_code)))
    if sampled := sum("train/sampled_softmax" in run.summary for run in runs):
        say(f"In {sampled} of {len(runs)} runs, train/loss is from a sampled softmax. Compare validation losses.")
    if with_code:
        say("Warning: some runs have the same model settings but not the same code, and are kept apart.")
    if len(sets := validation_sets(groups)) > 1:
        say(
            f"Warning: these runs have {len(sets)} different validation sets (text, tokenizer or data.seq_len). "
            "Compare losses only within one."
        )
    ladders = find_ladders(runs, predicting=options["predict"] is not None)
    if ladders:
        found = findings(ladders, options["predict"])
        (print if options["format"] == "markdown" else say)("\n" + describe(found))
        with writing(folder / "ladder.json") as path:
            path.write_text(json.dumps(found, indent=2) + "\n")
        plot_ladders(ladders, found["ladders"], folder / "ladder.png")
    labels = [label(group[0], differing, with_code) for group in groups]
    plot_curves(groups, labels, options["x"], folder / "report.png")
