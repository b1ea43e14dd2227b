"""`minutes=N`, and how often a short run validates."""

import math
import shutil
import time
from types import SimpleNamespace

import pytest

from capstan.config import compose
from capstan.refusal import Refusal
from capstan.run.length import validation_interval
from capstan.run.storage.checkpoint_io import read_checkpoint
from model.optim import OptimConfig
from tests.runs.harness import assert_identical, column, meddle, rows, summary
from train import train

TIMED = "trainer.max_steps=null", "trainer.val_check_interval=auto", "callbacks.samples=null", "callbacks.health=null"


@pytest.fixture
def clock(monkeypatch):
    """In place of the machine's load: a process's first step takes a minute, and each later one `seconds`."""
    clock = SimpleNamespace(now=0.0, seconds=1.0)

    def read(throughput):
        if throughput._mark is not None:
            clock.now += clock.seconds if throughput._steps or throughput._all.steps else 60
        return clock.now

    monkeypatch.setattr("callbacks.throughput.Throughput._now", read)
    return clock


def assert_decays_as_a_run_of_its_length(run):
    steps, optim = summary(run)["steps"], OptimConfig(lr=0.003)
    rates = [optim.lr * optim.factor(step, steps) for step in range(steps)]
    assert column(run, "lr")[steps // 2 :] == pytest.approx(rates[steps // 2 :])
    assert (summary(run)["status"], summary(run)["step"]) == ("finished", steps)


def test_a_run_ends_at_its_time_and_a_resume_follows_the_fixed_schedule(runner, clock, capsys):
    run = runner.train_until(25, "run", *TIMED, "minutes=0.6")
    said = capsys.readouterr().err
    assert "compiling, validation and saving do not count" in said and "the run ends at step 36" in said
    copy = shutil.copytree(run, runner.folder / "copy")
    runner.train("run", *TIMED, "minutes=0.6", "resume=auto")
    assert summary(run)["perf/train_seconds"] == pytest.approx(36)
    assert_decays_as_a_run_of_its_length(run)
    assert column(run, "lr")[5] == 0.003 and 5 <= len(column(run, "val/loss")) <= 12

    clock.seconds = 3
    assert_identical(runner.train("copy", *TIMED, "minutes=0.6", "resume=auto"), run)
    train(compose([f"resume={copy}"]))
    assert "has done its 36 steps. Raise minutes" in capsys.readouterr().err


@pytest.mark.slow
def test_a_resume_on_a_slower_machine_keeps_the_time_and_more_minutes_extend_it(runner, clock):
    runner.train_until(6, "run", *TIMED, "minutes=0.6")
    clock.seconds = 2
    run = runner.train("run", *TIMED, "minutes=0.6", "resume=auto")
    assert (summary(run)["steps"], summary(run)["perf/train_seconds"]) == (21, 36)
    assert_decays_as_a_run_of_its_length(run)
    with pytest.raises(Refusal, match=r"has trained for 0\.6 minutes already"):
        train(compose([f"resume={run}", "minutes=0.5"]))
    train(compose([f"resume={run}", "minutes=0.8"]))
    assert (summary(run)["steps"], summary(run)["perf/train_seconds"]) == (27, 48)
    train(compose([f"resume={run}", f"total_tokens={29 * 512}"]))
    assert summary(run)["steps"] == 29


@pytest.mark.parametrize(("step", "seconds"), [(20, 2), (70, 2), (70, 0.5)], ids=["early", "late", "faster"])
def test_the_length_follows_a_change_of_speed(runner, clock, monkeypatch, step, seconds):
    def change_speed(callback, trainer):
        clock.seconds = 1 if trainer.global_step < step else seconds

    monkeypatch.setattr("callbacks.progress.ProgressBar.on_step_end", change_speed)
    run = runner.train("run", *TIMED, "minutes=1.7", "data.global_batch_size=1", "trainer.limit_val_batches=0")
    assert summary(run)["perf/train_seconds"] == pytest.approx(102, rel=0.07)
    assert column(run, "lr")[-1] < 0.003 / 20


def test_as_an_upper_limit_the_time_only_shortens_a_run(runner, clock):
    planned = *TIMED, f"total_tokens={12 * 512}", "minutes_at_most=true"
    assert_identical(runner.train("fits", *planned, "minutes=1"), runner.train("untimed", *planned))
    assert summary(runner.train("shortened", *planned, "minutes=0.15"))["steps"] == 9
    assert_decays_as_a_run_of_its_length(runner.folder / "shortened")


@pytest.mark.parametrize("setting", ["minutes=0", "minutes=soon", "minutes=1 callbacks.throughput=null"])
def test_a_time_that_cannot_work_is_refused(runner, setting):
    with pytest.raises(Refusal, match="minutes"):
        runner.train("run", *setting.split())


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_real_processes_end_within_a_tenth_of_their_time_across_a_stop(runner, ranks):
    settings = *TIMED, "minutes=0.25", f"trainer.devices={ranks}", meddle("Dawdle", each=0.1, pause=0.5)
    runner.start("run", *settings, meddle("SendSignal", step=20, number=15)).finish(128 + 15)
    runner.start("run", *settings, "resume=auto").finish()
    run = runner.folder / "run"
    assert summary(run)["perf/train_seconds"] == pytest.approx(15, rel=0.1)
    assert read_checkpoint(run)["capstan"]["time_budget"]["fixed"] and column(run, "lr")[-1] < 0.003 / 10


@pytest.mark.gpu
def test_on_a_gpu_the_compile_does_not_count(runner, monkeypatch):
    """Also by this test's own clock, from the tenth step to the last."""
    times = []
    monkeypatch.setattr("callbacks.progress.ProgressBar.on_step_end", lambda *_: times.append(time.monotonic()))
    model = "model.width=256", "model.heads=4", "model.compile=true", "trainer.precision=bf16-mixed"
    quiet = (
        "trainer.val_check_interval=null",
        "trainer.log_every_n_steps=50",
        "callbacks.checkpoints.every_n_steps=null",
    )
    settings = *TIMED, *model, *quiet, "trainer.accelerator=cuda", "trainer.average_weights=if_better"
    run = runner.train("run", *settings, "minutes=0.15")
    print(summary(run)["perf/train_seconds"], times[-2] - times[9], summary(run)["paths"])
    assert summary(run)["perf/train_seconds"] == pytest.approx(9, rel=0.1)
    assert times[-2] - times[9] == pytest.approx(9, rel=0.1)
    last = rows(run)[-1]
    assert last["lr"] < 0.003 / 100
    assert last["val/loss"] == pytest.approx(min(last["val/loss_of_latest"], last["val/loss_of_average"]), rel=1e-3)


def test_a_short_run_validates_often_enough_for_a_curve_unless_that_takes_too_long():
    for steps in range(5, 6000):
        validations = math.ceil(steps / validation_interval(steps, 1024, 400))  # the last step has one too
        assert 5 <= validations <= 12
    assert validation_interval(10**6, 1024, 400) == 500
    assert validation_interval(100, 1024, 20_000) == 50
    assert validation_interval(100, 1024, 5_000_000) == 500


def test_a_run_that_has_reached_its_planned_length_says_what_extends_it(runner, clock, capsys):
    limited = *TIMED, "minutes_at_most=true", "trainer.max_steps=null", "data.global_batch_size=4", "data.seq_len=32"
    run = runner.train("run", *limited, "minutes=1", "total_tokens=768")
    runner.train("run", *limited, "minutes=2", "total_tokens=768", "resume=auto")
    assert summary(run)["step"] == 6 and "Raise minutes and total_tokens together" in capsys.readouterr().err
    runner.train("run", *limited, "minutes=2", "total_tokens=1280", "resume=auto")
    assert summary(run)["step"] == 10
