"""Which checkpoints a run keeps, how they are written, and what reading one refuses."""

import errno
import os
import time
from itertools import pairwise
from pathlib import Path

import pytest
import torch

from capstan.refusal import Refusal
from capstan.run.storage.checkpoint_io import CheckpointError, link, read_checkpoint, write_checkpoint
from capstan.run.trainer import RunTrainer
from tests.runs.harness import assert_identical, column, meddle


def saved_steps(run):
    return {path.name: read_checkpoint(path)["global_step"] for path in (run / "checkpoints").iterdir()}


BACKGROUND = "callbacks.checkpoints.background=true"


@pytest.fixture
def slow_disk(monkeypatch):
    """Each write begins only when training has gone on, or after a second if it cannot."""
    steps, waited = [0], []

    def write(checkpoint, path):
        deadline = time.monotonic() + 1
        while steps[0] <= checkpoint["global_step"] and time.monotonic() < deadline:
            time.sleep(0.005)
        waited.append(steps[0] > checkpoint["global_step"])
        write_checkpoint(checkpoint, path)

    def end_step(trainer, original=RunTrainer.end_step):
        steps[0] = trainer.global_step
        original(trainer)

    monkeypatch.setattr("capstan.run.storage.saver.write_checkpoint", write)
    monkeypatch.setattr(RunTrainer, "end_step", end_step)
    return waited


def test_a_checkpoint_that_is_written_while_training_goes_on_is_that_of_its_step(runner, request):
    settings = "callbacks.checkpoints.every_n_steps=4", "trainer.max_steps=14", "callbacks.checkpoints.keep_last=9"
    plain = runner.train("plain", *settings)
    overlapped = request.getfixturevalue("slow_disk")
    run = runner.train("run", *settings, BACKGROUND)
    assert overlapped == [True, True, True, True, False] and saved_steps(run) == saved_steps(plain)
    for name in saved_steps(run):
        ours, theirs = (read_checkpoint(each / "checkpoints" / name) for each in (run, plain))
        for key in ("state_dict", "optimizer_states", "gradient_guard"):
            torch.testing.assert_close(ours[key], theirs[key], rtol=0, atol=0)
        assert ours["capstan"]["metrics"]["train/loss"] == theirs["capstan"]["metrics"]["train/loss"]


def test_a_crash_waits_for_the_checkpoint_that_is_being_written(runner, slow_disk):
    with pytest.raises(RuntimeError, match="planted"):
        runner.train("run", BACKGROUND, meddle("Crash", step=11))
    assert saved_steps(runner.folder / "run") == {"last.ckpt": 10, "step-000010.ckpt": 10, "best.ckpt": 10}


def test_a_full_disk_in_the_background_ends_the_run_too(runner):
    with pytest.raises(Refusal, match=r"Could not write .*: File too large.\n.*To resume from step 10"):
        runner.train("run", BACKGROUND, meddle("FillDisk", step=20))
    assert saved_steps(runner.folder / "run") == {"last.ckpt": 10, "step-000010.ckpt": 10, "best.ckpt": 10}
    assert_identical(runner.train("run", BACKGROUND, "resume=auto"), runner.train("unbroken"))


def test_the_last_few_the_best_and_the_permanent_ones_are_kept_while_validation_worsens(runner):
    settings = [f"callbacks.checkpoints.{text}" for text in ("every_n_steps=4", "keep_last=2", "keep_every_n_steps=9")]
    settings += ["trainer.max_steps=23", meddle("Wreck", step=12)]
    runner.train_until(15, "run", *settings)
    run = runner.train("run", *settings, "resume=auto")
    assert column(run, "val/loss")[0] < min(column(run, "val/loss")[1:])
    assert saved_steps(run) == {
        "last.ckpt": 23,
        "step-000023.ckpt": 23,
        "step-000020.ckpt": 20,
        "best.ckpt": 10,
        "keep-000009.ckpt": 9,
        "keep-000018.ckpt": 18,
    }
    plain = torch.load(run / "checkpoints/last.ckpt", weights_only=True)
    assert plain["capstan"]["format_version"] == 1 and plain["capstan"]["tokenizer"] == {"kind": "bytes"}
    assert all(key.startswith("decoder.") for key in plain["state_dict"])


def test_the_clock_brings_a_save(runner):
    settings = "trainer.max_steps=9", "trainer.limit_val_batches=0", "callbacks.checkpoints.keep_last=9"
    run = runner.train(
        "run", *settings, "callbacks.checkpoints.every_n_minutes=0.005", meddle("Dawdle", each=0.1, pause=0)
    )
    steps = sorted({0, *saved_steps(run).values()})
    assert steps[-1] == 9 and max(b - a for a, b in pairwise(steps)) <= 4
    assert set(saved_steps(runner.train("unhurried", *settings)).values()) == {9}


def test_lightning_s_time_limit_validates_and_saves(runner):
    run = runner.train("run", "+trainer.max_time={seconds:0.2}", meddle("Dawdle", each=0.1, pause=0))
    checkpoint = read_checkpoint(run)
    assert checkpoint["global_step"] == column(run, "step")[-1] < 10 and "val/loss" in checkpoint["capstan"]["metrics"]


def test_a_full_disk_leaves_the_old_checkpoint_whole_and_says_so(runner):
    with pytest.raises(Refusal, match=r"Could not write .* at step 20: File too large.\n.*To resume from step 10"):
        runner.train("run", meddle("FillDisk", step=20))
    assert saved_steps(runner.folder / "run") == {"last.ckpt": 10, "step-000010.ckpt": 10, "best.ckpt": 10}
    assert_identical(runner.train("run", "resume=auto"), runner.train("unbroken"))


def test_a_resume_finishes_the_naming_that_a_kill_interrupted(runner):
    folder = runner.train_until(10, "run", "callbacks.checkpoints.keep_every_n_steps=10") / "checkpoints"
    for name in ("step-000010.ckpt", "keep-000010.ckpt"):
        (folder / name).unlink()
    (folder / "best.ckpt").rename(folder / ".best.ckpt.partial")
    run = runner.train_until(11, "run", "callbacks.checkpoints.keep_every_n_steps=10", "resume=auto")
    older = dict.fromkeys(("step-000010.ckpt", "keep-000010.ckpt", "best.ckpt"), 10)
    assert saved_steps(run) == {**older, "last.ckpt": 11, "step-000011.ckpt": 11}


def test_a_file_system_without_hard_links_gets_copies(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    (tmp_path / "a").write_bytes(b"weights")
    link(tmp_path / "a", tmp_path / "b")
    assert (tmp_path / "b").read_bytes() == b"weights" and not (tmp_path / "b").samefile(tmp_path / "a")


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_missing_truncated_foreign_and_newer_files_are_refused_and_no_code_runs(tmp_path):
    torch.save({"capstan": {"format_version": 2}}, tmp_path / "newer.ckpt")
    torch.save({"state_dict": {}}, tmp_path / "foreign.ckpt")
    torch.save({"capstan": {"format_version": 1}, "extra": Touches(tmp_path / "ran")}, tmp_path / "code.ckpt")
    (tmp_path / "short.ckpt").write_bytes((tmp_path / "newer.ckpt").read_bytes()[:300])
    (tmp_path / "empty").mkdir()
    messages = {
        "absent": "does not exist",
        "empty": "holds no checkpoint",
        "short.ckpt": "truncated",
        "foreign.ckpt": "not a Capstan checkpoint",
        "code.ckpt": "could run code",
        "newer.ckpt": "format version 2",
    }
    for name, message in messages.items():
        with pytest.raises(CheckpointError, match=message):
            read_checkpoint(tmp_path / name)
    assert not (tmp_path / "ran").exists()
