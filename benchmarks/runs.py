"""Run `train.py` or the baseline on the corpus, one process on the GPU at a time."""

import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.common import corpus_settings, parse_for_a_gpu
from capstan.config import RECIPE, text_override

# Starting takes longer than a timed run, so each process starts while the one before it runs, and waits where it would
# first put something on the GPU.
STAND_BY = """
import runpy, sys, lightning, torch._inductor.compile_fx
def wait():
    sys.stdin.read() or sys.exit()
def fit(*args, start=lightning.Trainer.fit, **options):
    wait()
    return start(*args, **options)
del sys.argv[0]
lightning.Trainer.fit = fit
if sys.argv[0].endswith("baseline.py"):
    wait()
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@dataclass
class Case:
    overrides: str | None  # on top of experiment=small, unless they name another; None: the baseline
    rows: int = 16
    length: int = 2048
    steps: int = 60
    validate_every: int = 0

    def shortened(self):
        """Enough to fill the compile cache, in little memory: four layers have every kind of block."""
        overrides = None if self.overrides is None else f"{self.overrides} model.layers=4"
        return replace(self, overrides=overrides, steps=2)

    def arguments(self, corpus, folder):
        if self.overrides is None:
            sizes = [f"--rows={self.rows}", f"--length={self.length}", f"--steps={self.steps}"]
            return ["benchmarks/baseline.py", str(corpus.resolve()), *sizes, f"--validate-every={self.validate_every}"]
        given = [] if "experiment=" in self.overrides else ["experiment=small"]
        given += [text_override(f"data.{key}", path) for key, path in corpus_settings(corpus).items()]
        given += [f"data.global_batch_size={self.rows}", f"data.batch_size={self.rows}", f"data.seq_len={self.length}"]
        given += [f"trainer.max_steps={self.steps}", "logger=none", text_override("run_dir", folder)]
        every = self.validate_every
        given.append(f"trainer.val_check_interval={every}" if every else "trainer.limit_val_batches=0")
        if "callbacks=none" not in self.overrides:  # these work off the clock
            given += ["callbacks.checkpoints=null", "callbacks.samples=null", "callbacks.local_metrics.plot=false"]
        return [str(RECIPE / "train.py"), *given, *self.overrides.split()]


class Run:
    def __init__(self, name, case, corpus):
        self.name, self.case, self.folder = name, case, tempfile.TemporaryDirectory()
        command = [sys.executable, "-c", STAND_BY, *case.arguments(corpus, self.folder.name)]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.process = subprocess.Popen(command, cwd=RECIPE, text=True, **pipes)

    def result(self):
        """Let it run. Returns its summary with a `curve` of (seconds, bits per byte), or None after saying why not."""
        with self.folder:
            out, errors = self.process.communicate("go")
            if self.process.returncode:
                print(f"{self.name} failed:\n{errors[-1500:]}", file=sys.stderr)
                return None
            if self.case.overrides is None:
                return json.loads(out)
            result = json.loads(Path(self.folder.name, "summary.json").read_text())
            if self.case.validate_every:
                rows = map(json.loads, Path(self.folder.name, "metrics.jsonl").read_text().splitlines())
                result["curve"] = [(r["perf/train_seconds"], r["val/bits_per_byte"]) for r in rows if "val/loss" in r]
            return result


def run_in_turn(cases, corpus):
    """Yields (name, result) for each case that succeeds."""
    runs = (Run(name, case, corpus) for name, case in cases.items())
    following = next(runs, None)
    while run := following:
        following = next(runs, None)
        if result := run.result():
            yield run.name, result


def chosen_cases(parser, cases, default):
    """Parse the command line, and fill the compile cache if it asks. Returns the options and the cases to run."""
    parser.add_argument("--cases", nargs="*", choices=cases, default=list(default), metavar="X", help=" ".join(cases))
    parser.add_argument("--warm", type=int, metavar="N", help="first fill the compile cache, N runs at a time")
    options = parse_for_a_gpu(parser)
    chosen = {name: cases[name] for name in options.cases}
    if options.warm:
        with ThreadPoolExecutor(options.warm) as pool:
            list(pool.map(lambda name: Run(name, cases[name].shortened(), options.corpus).result(), chosen))
    return options, chosen
