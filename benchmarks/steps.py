"""Whole training steps through `train.py`, on real packed text, beside the plain-PyTorch baseline.

    python -m benchmarks.steps CORPUS [--cases ...] [--ops] [--warm N] [--chart FILE]

The runs take the GPU one after another. Each figure is the mean over the steps after the first 10.
"""

import json
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks.common import corpus_parser
from benchmarks.runs import Case, chosen_cases, run_in_turn
from capstan.config import RECIPE

TRITON = "model.attention.backend=triton"
HEADLINE = {
    "baseline": Case(None),
    "flex": Case(""),
    "triton": Case(TRITON),
    "triton-fp8": Case(f"{TRITON} model.fp8=true"),
    "baseline-8192": Case(None, 4, 8192),
    "triton-8192": Case(TRITON, 4, 8192),
    "triton-65536": Case(TRITON, 1, 65536, 30),
    "medium": Case(f"experiment=medium {TRITON}", steps=25),
    "large": Case(f"experiment=large {TRITON}", 8, steps=20),
}
SWITCHES = {
    "exact-tanh": Case("model.attention.approx_tanh=false"),
    "fla": Case("model.norm.backend=fla"),
    "no-callbacks": Case(f"{TRITON} callbacks=none"),
    "no-graph": Case(f"{TRITON} model.cuda_graph=false"),
    "fp16": Case("experiment=fp16", 2, steps=20),
    "learned-alibi": Case("experiment=learned_alibi", 1, steps=12),
}
BACKENDS = {
    f"no-cap-{name}": Case(
        f"experiment=sdpa model.attention.{setting}", 4 if name in ("math", "reference") else 16, steps=20
    )
    for name, setting in {
        **{name: f"backend={name}" for name in ("triton", "flex", "inductor", "reference")},
        **{name: f"sdpa_backends=[{name}]" for name in ("cudnn", "flash", "efficient", "math")},
    }.items()
}
CASES = HEADLINE | SWITCHES | BACKENDS


def print_row(name, results):
    case, result = CASES[name], results[name]
    speed, memory = result["perf/mean_tokens_per_s"], result["perf/peak_memory_mib"]
    row = f"| {name} | {case.rows} x {case.length} | {speed:,.0f} | {memory / 1024:.1f} |"
    row += f" {result['perf/mfu']:.1%} |" if "perf/mfu" in result else " |"
    base = results.get({(16, 2048): "baseline", (4, 8192): "baseline-8192"}.get((case.rows, case.length)))
    if base and "experiment=" not in (case.overrides or ""):
        row += f" {speed / base['perf/mean_tokens_per_s']:.3f} | {memory / base['perf/peak_memory_mib']:.2f} |"
    print(row, flush=True)


def print_ops(corpus):
    output = subprocess.check_output(
        [sys.executable, "-m", "benchmarks.ops", str(corpus.resolve())], cwd=RECIPE, text=True
    )
    print("\n| op | implementation | ms | extra MiB | speed-up over the first |\n| --- | --- | --- | --- | --- |")
    for op, results in json.loads(output.splitlines()[-1]).items():
        first = next(iter(results.values()))["ms"]
        for name, result in results.items():
            memory = f"{result['extra_mib']:.0f}" if "extra_mib" in result else ""
            print(f"| {op} | {name} | {result['ms']:.3f} | {memory} | {first / result['ms']:.2f} |")


def draw_chart(results, card, path):
    from matplotlib.figure import Figure

    names = [name for name in HEADLINE if name in results and name.startswith(("baseline", "flex", "triton"))]
    figure = Figure(figsize=(7, 0.9 + 0.35 * len(names)), layout="constrained")
    axes = figure.subplots()
    speeds = [results[name]["perf/mean_tokens_per_s"] / 1000 for name in names]
    colors = ["0.6" if CASES[name].overrides is None else "C0" for name in names]
    axes.bar_label(axes.barh(names, speeds, color=colors), fmt="%.0f", padding=3)
    axes.set(xlabel="thousand tokens per second", title=f"124M parameters on one {card}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=120)


def main():
    parser = corpus_parser(__doc__)
    parser.add_argument("--ops", action="store_true", help="also time single ops")
    parser.add_argument("--chart", type=Path)
    options, cases = chosen_cases(parser, CASES, HEADLINE)

    card, results = torch.cuda.get_device_name(), {}
    print(f"{card}, torch {torch.__version__}\n")
    print("| case | batch | tokens/s | peak GiB | MFU | speed / baseline | memory / baseline |\n" + "| --- " * 7 + "|")
    for name, result in run_in_turn(cases, options.corpus):
        results[name] = result
        print_row(name, results)
    if options.ops:
        print_ops(options.corpus)
    if options.chart:
        draw_chart(results, card, options.chart)
    sys.exit(len(results) < len(options.cases))


if __name__ == "__main__":
    main()
