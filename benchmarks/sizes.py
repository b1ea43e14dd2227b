"""Validation loss against the size of the corpus, for `auto` and `speedrun`.

    python -m benchmarks.sizes CORPUS [--documents N ...] [--cases ...] [--chart FILE] [--overrides KEY=VALUE ...]

Each run trains on the corpus's first N documents, and is scored on all of its validation file. `speedrun` needs a
CUDA GPU. It makes two passes, since more make it worse on little text.
"""

import itertools
import json
import lzma
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import corpus_parser, corpus_settings
from capstan.config import RECIPE, text_override

CASES = {"auto": ["experiment=auto"], "speedrun": ["experiment=speedrun", "epochs=2"]}
UNNEEDED = ["logger=none", "callbacks.checkpoints=null", "callbacks.samples=null", "callbacks.local_metrics.plot=false"]


def training_lines(corpus):
    for name in sorted(corpus.glob("train*.jsonl.xz")):
        with lzma.open(name) as lines:
            yield from lines


def measure(case, corpus, documents, overrides):
    """One point of the chart, or None if its run fails."""
    lines = list(itertools.islice(training_lines(corpus), documents))
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "train.jsonl")
        text.write_bytes(b"".join(lines))
        data = corpus_settings(corpus) | {"path": text}
        if case == "auto":
            del data["tokenizer"]
        places = [text_override(f"data.{key}", path) for key, path in data.items()]
        places.append(text_override("run_dir", Path(folder, "run")))
        command = [sys.executable, RECIPE / "train.py", *CASES[case], *places, *UNNEEDED, *overrides]
        if subprocess.run(command, stdout=sys.stderr).returncode:
            return None
        summary = json.loads(Path(folder, "run", "summary.json").read_bytes())
    return {
        "case": case,
        "documents": len(lines),
        "megabytes": sum(len(json.loads(line)["text"].encode()) for line in lines) / 1e6,
        "bits_per_byte": summary["val/bits_per_byte"],
        "seconds": summary.get("perf/train_seconds", 0.0),
    }


def draw_chart(points, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.3), layout="constrained")
    axes = figure.subplots()
    for case in CASES:
        line = sorted((point["megabytes"], point["bits_per_byte"]) for point in points if point["case"] == case)
        if line:
            axes.plot(*zip(*line, strict=True), "o-", label=case)
        for megabytes, loss in line:
            axes.annotate(f"{loss:.3f}", (megabytes, loss), (4, 5), textcoords="offset points", fontsize=8)
    axes.set(xscale="log", xlabel="megabytes of training text", ylabel="validation bits per byte")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=120)


def main(arguments=None):
    parser = corpus_parser(__doc__)
    parser.add_argument("--documents", type=int, nargs="+", default=[160, 720, 3600], metavar="N")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--chart", type=Path, help="a PNG")
    parser.add_argument("--overrides", nargs="+", default=[], metavar="KEY=VALUE", help="for every run")
    options = parser.parse_args(arguments)
    if not next(training_lines(options.corpus), None):
        parser.error(f"{options.corpus} has no train*.jsonl.xz")

    runs = list(itertools.product(options.documents, options.cases))
    points = []
    print("| case | documents | MB | bits per byte | seconds |\n" + "| --- " * 5 + "|")
    for documents, case in runs:
        point = measure(case, options.corpus, documents, options.overrides)
        if point is None:
            continue
        points.append(point)
        print(
            "| {case} | {documents} | {megabytes:.2f} | {bits_per_byte:.4f} | {seconds:.1f} |".format(**point),
            flush=True,
        )
        if options.chart:
            draw_chart(points, options.chart)
    sys.exit(len(points) < len(runs))


if __name__ == "__main__":
    main()
