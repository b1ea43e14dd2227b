"""SIGKILL at any moment loses nothing but the steps since the last save."""

import random
import signal
import time

import pytest

from tests.runs.harness import assert_identical, logged_steps

STEPS_PER_KILL = 12


def kill_during_a_save(process, partial):
    """Freeze the run as a checkpoint appears, and kill it only if that one is still unfinished."""
    while True:
        process.wait_until(partial.exists, pause=0)
        process.signal_group(signal.SIGSTOP)
        time.sleep(0.1)
        if partial.exists():
            return process.signal_group(signal.SIGKILL)
        process.signal_group(signal.SIGCONT)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "kills, ranks, background",
    [
        (3, 1, False),
        *(pytest.param(20, *case, marks=pytest.mark.slow) for case in ((1, False), (1, True), (2, False), (2, True))),
    ],
)
def test_a_run_killed_again_and_again_ends_identical(runner, kills, ranks, background):
    settings = (
        *(f"trainer.devices={ranks}", f"trainer.strategy={'fsdp2' if ranks > 1 else 'auto'}"),
        f"trainer.max_steps={kills * STEPS_PER_KILL + 40}",
        *("model.attention.dropout=0.1", "data.batch_size=3", "data.num_workers=1", "optim.name=muon"),
        *("callbacks.checkpoints.every_n_steps=2", f"callbacks.checkpoints.background={background}", "resume=auto"),
    )
    run, draw = runner.folder / "killed", random.Random(kills)
    partial = run / "checkpoints/.last.ckpt.partial"
    for kill in range(kills):
        process = runner.start("killed", *settings)
        if kill % 10 == 9:  # while the resume tidies the folder
            process.wait_until(lambda process=process: "Resuming at step" in process.output, pause=0)
        else:
            step = max(logged_steps(run) + 1, kill * STEPS_PER_KILL) + draw.randint(2, STEPS_PER_KILL - 2)
            process.wait_until(lambda step=step: logged_steps(run) >= step)
            time.sleep(draw.uniform(0, 0.05))
        if kill % 3 == 1 and kill % 10 != 9:
            kill_during_a_save(process, partial)
        else:
            process.signal_group(signal.SIGKILL)
        output = process.finish(-signal.SIGKILL)
        assert ("Resuming at step" in output) == (kill > 0) and "Warning" not in output
        print(f"kill {kill + 1} after step {logged_steps(run)}{', during a save' * partial.exists()}")
    for name in ("killed", "unbroken"):
        runner.start(name, *settings).finish() if ranks > 1 else runner.train(name, *settings)
    assert_identical(run, runner.folder / "unbroken")
    assert not list(run.rglob("*.partial"))
