"""Validation loss against training time, over one pass of the corpus: `speedrun`, and what it is measured against.

    python -m benchmarks.learn CORPUS [--cases ...] [--warm N] [--chart FILE]

Needs a CUDA GPU. By default it trains `muon`, which is `small` with Muon and fp8, and two seeds of `speedrun`.
`baseline` is plain PyTorch. Seconds leave out the compile, which is printed beside them, and validation.
"""

import json
import sys
from pathlib import Path

import torch

from benchmarks.common import corpus_parser
from benchmarks.runs import Case, chosen_cases, run_in_turn

# `small` with the switches that pay on runs of a few seconds, and fp8 only in the unfused MLPs and the head.
MUON = """
    data.batch_size=16 model.fp8=true model.attention.backend=triton model.attention.value_residual=true
    model.attention.key_shift=true optim.name=muon optim.lr=2e-3 optim.embedding_lr=4e-3 optim.weight_decay=0.3
    optim.embedding_weight_decay=0.0 optim.betas=[0.8,0.99] optim.momentum=0.9 optim.warmup=0.05 optim.decay=0.6
    model.attention.fp8=false model.mlp.backend=triton
"""
ONE_PASS = {"rows": 16, "steps": 3000, "validate_every": 600}
SPEEDRUN = {"rows": 20, "steps": 2330, "validate_every": 500}
CASES = {
    "muon": Case(MUON, rows=32, steps=1500, validate_every=300),
    "speedrun": Case("experiment=speedrun", **SPEEDRUN),
    "speedrun-seed-1": Case("experiment=speedrun seed=1", **SPEEDRUN),
    "small": Case("", **ONE_PASS),
    "baseline": Case(None, **ONE_PASS),
}
LINES = {
    "baseline": ("plain PyTorch", "0.5"),
    "small": ("small", "C2"),
    "muon": ("small with Muon and fp8", "C0"),
    "speedrun": ("speedrun", "C3"),
    "speedrun-seed-1": ("speedrun seed=1", "C1"),
}


def draw_chart(results, card, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.3), layout="constrained")
    axes = figure.subplots()
    for name, (label, color) in LINES.items():
        if name in results:
            seconds, losses = zip(*results[name]["curve"], strict=True)
            axes.plot(seconds, losses, ".-", color=color, label=f"{label}: {losses[-1]:.3f} in {seconds[-1]:.0f} s")
    axes.set(
        xlabel="seconds of training", ylabel="validation bits per byte", title=f"One pass over Wikipedia on one {card}"
    )
    axes.set(xlim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=120)


def update_chart(name, result, card, path):
    """Curves from another card or another validation set give way."""
    file = path.with_suffix(".json")
    kept = json.loads(file.read_bytes()) if file.is_file() else {}
    setting = {"card": card, "valid_data": result.get("valid_data", kept.get("valid_data"))}
    curves = (kept["curves"] if kept.items() >= setting.items() else {}) | {name: result["curve"]}
    file.write_text(json.dumps(setting | {"curves": curves}) + "\n")
    draw_chart({name: {"curve": curve} for name, curve in curves.items()}, card, path)


def main():
    parser = corpus_parser(__doc__)
    parser.add_argument("--chart", type=Path, help="a PNG; its curves are kept as JSON, and later cases join them")
    options, cases = chosen_cases(parser, CASES, ("muon", "speedrun", "speedrun-seed-1"))

    done = 0
    print("| case | bits per byte | seconds | compile seconds | peak GiB |\n" + "| --- " * 5 + "|")
    for name, result in run_in_turn(cases, options.corpus):
        done, (seconds, loss) = done + 1, result["curve"][-1]
        warmup, memory = result["perf/warmup_seconds"], result["perf/peak_memory_mib"] / 1024
        print(f"| {name} | {loss:.4f} | {seconds:.1f} | {warmup:.0f} | {memory:.1f} |", flush=True)
        if options.chart:
            update_chart(name, result, torch.cuda.get_device_name(), options.chart)
    sys.exit(done < len(cases))


if __name__ == "__main__":
    main()
