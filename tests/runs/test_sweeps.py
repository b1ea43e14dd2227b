"""Hydra's multirun, as real processes."""

import itertools
import shlex
import signal

import pytest
from omegaconf import OmegaConf

from capstan.config import RECIPE, compose
from tests.runs import recorder
from tests.runs.harness import TRAIN, assert_identical, assert_same_losses, column, meddle, summary
from tests.runs.wandb_files import wandb_sessions

SHORT = "trainer.max_steps=6"


def sweep(runner, *overrides):
    return runner.spawn([*TRAIN, "-m", *runner.overrides("sweep", SHORT, *overrides)], cwd=RECIPE)


@pytest.mark.slow
def test_jobs_on_two_ranks_are_correct_runs_in_one_wandb_group(runner):
    sweep(runner, "trainer.devices=2", "logger=wandb", "optim.lr=1e-3,4e-3", "seed=0,1").finish()
    jobs, ids = list(itertools.product((0.001, 0.004), (0, 1))), set()
    assert {path.name for path in (runner.folder / "sweep").iterdir()} == {*map(str, range(len(jobs))), "multirun.yaml"}
    for job, (lr, seed) in enumerate(jobs):
        run = runner.folder / f"sweep/{job}"
        assert_same_losses(run, runner.train(f"alone-{job}", SHORT, f"optim.lr={lr}", f"seed={seed}"))
        (session,) = wandb_sessions(run)
        name = f"optim.lr={lr},seed={seed}"
        assert (session.name, session.group, session.exit_codes) == (name, "sweep", [0])
        assert [row["train/loss"] for row in session.history] == column(run, "train/loss")
        ids.add(session.id)
    assert len(ids) == len(jobs)


def test_a_failed_job_is_reported_at_once_and_a_stopped_sweep_goes_on_where_it_was(runner):
    process = sweep(runner, "optim.lr=-1,1e-3,2e-3", meddle("WaitForSignal", step=3))
    first, second = runner.folder / "sweep/1", runner.folder / "sweep/2"
    process.wait_until((first / "waiting").exists)
    assert "Job 0 (optim.lr=-1) failed with exit code 1" in process.output
    process.send_signal(signal.SIGTERM)  # to the parent alone
    output = process.finish(128 + signal.SIGTERM)
    assert summary(first)["step"] == 3 and not second.exists() and "Traceback" not in output

    command = shlex.split(output.split("To go on with all its jobs:\n")[1].splitlines()[0])
    output = runner.spawn([argument for argument in command if "WaitForSignal" not in argument]).finish(1)
    assert "Failed jobs: 0" in output and "Resuming at step 3" in output and "Traceback" not in output
    assert_identical(first, runner.train("first", SHORT, "optim.lr=1e-3"))
    assert_identical(second, runner.train("second", SHORT, "optim.lr=2e-3"))  # a late job equals that job alone


def test_a_job_whose_sweep_is_killed_saves_and_ends(runner):
    process = sweep(runner, "seed=0,1", meddle("WaitForSignal", step=3))
    process.wait_until((runner.folder / "sweep/0/waiting").exists)
    process.kill()
    assert "To resume from step 3" in process.finish(-signal.SIGKILL)


@pytest.mark.slow
def test_optuna_gets_the_validation_loss_and_outlives_a_failed_trial(runner):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    trials = "hydra.sweeper.n_trials=2", "hydra.sweeper.sampler.seed=0"  # this seed draws each choice once
    output = sweep(runner, "+search=optuna", *trials, "optim.lr=choice(-1.0,0.01)").finish(1)
    assert "Failed jobs" in output and "Traceback" not in output
    (finished,) = (runner.folder / "sweep").glob("*/summary.json")
    best = OmegaConf.load(runner.folder / "sweep/optimization_results.yaml")
    assert best.best_params == {"optim.lr": 0.01} and best.best_value == summary(finished.parent)["val/loss"]


@pytest.mark.slow
def test_submitit_runs_the_jobs_locally(runner):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    sweep(runner, "+launcher=local", "seed=0,1").finish()
    for seed in (0, 1):
        assert_identical(runner.folder / f"sweep/{seed}", runner.train(f"alone-{seed}", SHORT, f"seed={seed}"))
    assert compose(["+launcher=slurm"]).resume == "auto"


@pytest.mark.slow
def test_a_sweep_and_its_ranks_as_new_interpreters_start_and_exit(runner):
    """In the other tests they are forks that have Lightning imported, and end through `os._exit`."""
    overrides = runner.overrides("sweep", SHORT, "trainer.devices=2", recorder.callback("Record"))
    output = runner.spawn([*TRAIN, "-m", *overrides], recorder.ENVIRONMENT, fresh=True).finish()
    assert output.splitlines()[-1].startswith("Finished at step 6"), output
    recorder.assert_left_together(runner.folder / "sweep/0")
    assert_same_losses(runner.folder / "sweep/0", runner.train("alone", SHORT))
