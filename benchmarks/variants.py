"""`speedrun` beside its variants with another layer or objective, on 24.6M tokens: bits per byte and time a step.

    python -m benchmarks.variants CORPUS [--cases ...] [--add NAME OVERRIDES] [--base OVERRIDES] [--teacher RUN]

Needs a CUDA GPU. All runs compile at once, and then train one after another. Without --teacher, `distill` learns from
the run of `speedrun`, and so starts only when that has ended.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from lightning.pytorch import Callback

from benchmarks.common import corpus_parser, parse_for_a_gpu
from benchmarks.runs import Case
from capstan.config import RECIPE, text_override

CASES = {
    "speedrun": "",
    "delta": "model.mixer=[attention,attention,delta,attention]",  # two layers that have no value embeddings
    "experts": "model.mlp.layer=experts",
    "distill": "+recipe=distill",
}
COMPILING_STEPS = 3  # the second records the CUDA graph
READY = "ready\n"


class WaitForTurn(Callback):
    """Once everything is compiled, says so on stdout, and waits for a line on stdin."""

    def on_train_batch_end(self, trainer, *unused):
        if trainer.global_step == COMPILING_STEPS:
            print(READY, end="", flush=True)
            if not sys.stdin.readline():
                sys.exit("The benchmark has ended.")


def arguments(name, overrides, corpus, folder, steps):
    case = Case(f"experiment=speedrun {overrides}", steps=steps, validate_every=steps)
    given = case.arguments(corpus, folder)
    if name == "speedrun":  # the teacher
        given.remove("callbacks.checkpoints=null")
    given.append("trainer.validate_at_start=true")  # so that validation compiles with the rest
    given.append("+callbacks.turn._target_=benchmarks.variants.WaitForTurn")
    return given


class Run:
    def __init__(self, name, overrides, options, folder):
        self.name = name
        self.folder = folder / name
        self.log = folder / f"{name}.log"
        command = [sys.executable, *arguments(name, overrides, options.corpus, self.folder, options.steps)]
        if needs_teacher(overrides):
            command.append(text_override("teacher", options.teacher or folder / "speedrun"))
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, cwd=RECIPE, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log
            )

    def wait_until_compiled(self):
        for line in self.process.stdout:
            if line == READY:
                return

    def train(self):
        """Returns the bits per byte and the median milliseconds a step, or None after saying why not."""
        self.process.communicate("go\n")
        if self.process.returncode:
            print(f"{self.name} failed:\n{self.log.read_text()[-2500:]}", file=sys.stderr)
            return None
        summary = json.loads((self.folder / "summary.json").read_text())
        print(f"{self.name} ran on {summary['paths']}", file=sys.stderr)
        rows = map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines())
        tokens_per_s = statistics.median(row["perf/tokens_per_s"] for row in rows if "perf/tokens_per_s" in row)
        tokens_per_step = summary["tokens"] / summary["step"]
        return summary["val/bits_per_byte"], 1000 * tokens_per_step / tokens_per_s


def needs_teacher(overrides):
    return "+recipe=distill" in overrides


def train_in_turn(cases, options, folder):
    """Yields each case's name and result."""
    students = {name: each for name, each in cases.items() if needs_teacher(each) and not options.teacher}
    compiled = [Run(name, each, options, folder) for name, each in cases.items() if name not in students]
    for run in compiled:
        run.wait_until_compiled()

    compiling = []
    for run in compiled:
        yield run.name, run.train()
        if run.name == "speedrun":
            compiling = [Run(name, each, options, folder) for name, each in students.items()]
    for run in compiling:
        run.wait_until_compiled()
    for run in compiling:
        yield run.name, run.train()


def main():
    parser = corpus_parser(__doc__)
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES), help="speedrun is always one")
    parser.add_argument("--add", nargs=2, action="append", default=[], metavar=("NAME", "OVERRIDES"))
    parser.add_argument("--base", default="", metavar="OVERRIDES", help="for every case, before its own")
    parser.add_argument("--teacher", help="an absolute path, or a name on the Hugging Face Hub")
    parser.add_argument("--steps", type=int, default=750)
    options = parse_for_a_gpu(parser)
    cases = {name: CASES[name] for name in ("speedrun", *options.cases)} | dict(options.add)
    cases = {name: f"{options.base} {overrides}" for name, overrides in cases.items()}

    print("| case | bits per byte | median ms a step | step / speedrun's |\n| --- | --- | --- | --- |")
    step_ms = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, result in train_in_turn(cases, options, Path(folder)):
            if result is not None:
                bits_per_byte, step_ms[name] = result
                ratio = step_ms[name] / step_ms.get("speedrun", float("nan"))
                print(f"| {name} | {bits_per_byte:.4f} | {step_ms[name]:.2f} | {ratio:.2f} |", flush=True)
    sys.exit(len(step_ms) < len(cases))


if __name__ == "__main__":
    main()
