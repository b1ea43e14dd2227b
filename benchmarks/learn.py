"""Validation loss against training time: the plain-PyTorch baseline, `small` and `speedrun`.

    python -m benchmarks.learn CORPUS [--cases ...] [--warm N] [--chart FILE]

Seconds leave out the compile, which is printed beside them, and validation. One pass is of 18.1M tokens.
"""

import json
import sys
from pathlib import Path

import torch

from benchmarks.common import corpus_parser
from benchmarks.runs import Case, chosen_cases, run_in_turn

ONE_PASS = {"rows": 8, "steps": 1104, "validate_every": 100}
SHORT = {"rows": 8, "steps": 420, "validate_every": 35}
CASES = {
    "baseline": Case(None, **ONE_PASS),
    "small": Case("", **ONE_PASS),
    "speedrun": Case("experiment=speedrun", **SHORT),
    "speedrun-seed-1": Case("experiment=speedrun seed=1", **SHORT),
    "speedrun-one-pass": Case("experiment=speedrun", **ONE_PASS),
    "triton": Case("model.attention.backend=triton", **ONE_PASS),
    "triton-fp8": Case("model.attention.backend=triton model.fp8=true", **ONE_PASS),
}
STYLES = {"baseline": "0.5", "small": "C0", "speedrun": "C3", "speedrun-one-pass": "C1"}


def draw_chart(results, card, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.3), layout="constrained")
    axes = figure.subplots()
    for name, color in STYLES.items():
        if name in results:
            seconds, losses = zip(*results[name]["curve"], strict=True)
            label = f"{name.replace('baseline', 'plain PyTorch')}: {losses[-1]:.2f} in {seconds[-1]:.0f} s"
            axes.plot(seconds, losses, "o-", color=color, markevery=[-1], label=label)
    axes.set(xlabel="seconds of training", ylabel="validation bits per byte", title=f"124M parameters on one {card}")
    axes.set(xlim=(0, None), ylim=(None, 2.1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=120)


def main():
    parser = corpus_parser(__doc__)
    parser.add_argument("--chart", type=Path, help="the curves go beside it, as JSON")
    options, cases = chosen_cases(parser, CASES, CASES)

    results = {}
    print("| case | bits per byte | seconds | compile seconds |\n" + "| --- " * 4 + "|")
    for name, result in run_in_turn(cases, options.corpus):
        results[name], (seconds, loss) = result, result["curve"][-1]
        print(f"| {name} | {loss:.4f} | {seconds:.1f} | {result['perf/warmup_seconds']:.0f} |", flush=True)
        if options.chart:
            options.chart.with_suffix(".json").write_text(json.dumps({k: v["curve"] for k, v in results.items()}))
    if options.chart:
        draw_chart(results, torch.cuda.get_device_name(), options.chart)
    sys.exit(len(results) < len(cases))


if __name__ == "__main__":
    main()
