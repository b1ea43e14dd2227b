"""Start runs, in this process or as real ones, and read what they left."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import pytest
import torch

from capstan.config import RECIPE, compose
from capstan.run.storage.checkpoint_io import read_checkpoint
from tests import forks
from train import train

TRAIN = [sys.executable, str(RECIPE / "train.py")]


class Runner:
    """Each run goes into `folder / name`, with the base overrides unless the caller gives the same key."""

    def __init__(self, base, folder):
        self.base, self.folder, self.processes = base, folder, []

    def overrides(self, name, *extra):
        given = {override.partition("=")[0].lstrip("+~") for override in extra}
        base = {**self.base, "run_dir": self.folder / name} if name else self.base
        kept = {key: value for key, value in base.items() if not any(f"{key}.".startswith(f"{g}.") for g in given)}
        return [*(f"{key}={value}" for key, value in kept.items()), *extra]

    def train(self, name, *extra):
        overrides = self.overrides(name, *extra)
        self.returned = train(compose(overrides), [*TRAIN, *overrides])
        return self.folder / name

    def train_until(self, step, name, *extra, number=signal.SIGTERM):
        with pytest.raises(SystemExit) as stop:
            self.train(name, *extra, meddle("SendSignal", step=step, number=int(number)))
        assert stop.value.code == 128 + number
        assert read_checkpoint(self.folder / name)["global_step"] == step
        return self.folder / name

    def start(self, name, *extra, **options):
        return self.spawn([*TRAIN, *self.overrides(name, *extra)], **options)

    def spawn(self, command, env=None, cwd=None, log=None, fresh=False):
        log = log or self.folder / f"process-{len(self.processes)}.log"
        process = Process(command, log, env or {}, cwd or self.folder, fresh)
        self.processes.append(process)
        return process

    def kill_all(self):
        for process in self.processes:
            if process.group_is_alive():
                process.signal_group(signal.SIGKILL)
            process.wait()


class Process:
    """The leader of its own process group, as a shell's job is. Unless `fresh`, it comes from the fork server."""

    def __init__(self, command, log, env, cwd, fresh=False):
        self.log = log
        env = {**os.environ, "OMP_NUM_THREADS": "1", **env}
        env.pop("WANDB_SERVICE", None)  # the helper process of an earlier run in this one
        self.process = forks.start(command, log, env, cwd, fresh)

    def __getattr__(self, name):
        return getattr(self.process, name)

    @property
    def output(self):
        return self.log.read_text(errors="replace") if self.log.is_file() else ""

    def signal_group(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def group_is_alive(self):
        try:
            os.killpg(self.pid, 0)
        except (ProcessLookupError, PermissionError):  # the second is macOS's answer for a group of zombies
            return False
        table = subprocess.run(["ps", "-A", "-o", "pgid=,stat="], capture_output=True, text=True, check=True).stdout
        return any(int(group) == self.pid and "Z" not in state for group, state in map(str.split, table.splitlines()))

    def wait_until(self, condition, pause=0.01):
        deadline = time.monotonic() + 300
        while not condition():
            assert self.poll() is None and time.monotonic() < deadline, self.output
            time.sleep(pause)

    def finish(self, code=0):
        """Wait for this exit code, and for every process that it started to be gone."""
        assert self.wait(500) == code, self.output
        deadline = time.monotonic() + 30
        while self.group_is_alive():
            assert time.monotonic() < deadline, f"a process was left behind\n{self.output}"
            time.sleep(0.02)
        return self.output


def meddle(name, **arguments):
    """The override that adds one of the callbacks in meddlers.py."""
    settings = "".join(f",{key}:{value}" for key, value in arguments.items())
    return f"+callbacks.{name}={{_target_:tests.runs.meddlers.{name}{settings}}}"


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def rows(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def logged_steps(run):
    """Of a live run that logs every step."""
    path = run / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def column(run, key):
    return [row[key] for row in rows(run) if key in row]


def summary(run):
    return json.loads((run / "summary.json").read_text())


def weights(source):
    return read_checkpoint(source)["state_dict"]


def assert_identical(run, other):
    """Bit for bit: weights, optimizer state, and every metric that is not a timing."""
    checkpoints = read_checkpoint(run), read_checkpoint(other)
    for key in ("state_dict", "optimizer_states", "gradient_guard"):
        torch.testing.assert_close(checkpoints[0][key], checkpoints[1][key], rtol=0, atol=0)
    untimed = [[{k: v for k, v in row.items() if not k.startswith("perf/")} for row in rows(r)] for r in (run, other)]
    assert untimed[0] == untimed[1]


def assert_same_losses(run, other):
    """Returns the largest difference."""
    assert column(run, "step") == column(other, "step")
    keys = ("train/loss", "val/loss", "val/bits_per_byte", "grad_norm")
    largest = max(abs(a - b) for key in keys for a, b in zip(column(run, key), column(other, key), strict=True))
    assert largest < 1e-4
    return largest
