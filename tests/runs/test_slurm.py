"""The batch script and the sweep launcher on a real Slurm. `make test-slurm` runs these, in a network of their own."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

from capstan.config import RECIPE
from capstan.run.storage.checkpoint_io import read_checkpoint
from tests.runs.harness import TRAIN, assert_identical, meddle, summary
from tests.runs.slurm_cluster import private_cluster

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

TWO_TASKS = "--parsable", "--ntasks-per-node=2", "--gpus-per-node=2"
WAIT = meddle("WaitForSignal", step=13)
CPU = "trainer.accelerator=cpu"


@pytest.fixture(scope="module")
def slurm():
    if not os.environ.get("CAPSTAN_TEST_SLURM"):
        pytest.skip("Slurm listens on every network, so only `make test-slurm` starts it")
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder, private_cluster(Path(folder)) as cluster:
        yield cluster


class Job:
    def __init__(self, slurm, runner, *arguments):
        self.slurm, self.log = slurm, runner.folder / "job.log"
        env = {"PYTHON": sys.executable, "RUN_DIR": str(runner.folder / "run")}
        self.log.touch()
        self.id = slurm.run("sbatch", *TWO_TASKS, f"--output={self.log}", *arguments, env=env, cwd=RECIPE)

    def wait_until(self, condition):
        self.slurm.wait_until(lambda: condition() or self.ended, self.log.read_text)
        assert condition(), self.log.read_text()

    @property
    def ended(self):
        return self.slurm.job(self.id)["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")

    def finish(self, state, restarts=0):
        self.wait_until(lambda: self.ended)
        job, output = self.slurm.job(self.id), self.log.read_text()
        assert (job["JobState"], int(job["Restarts"])) == (state, restarts) and "Traceback" not in output, output
        return output


def run_out_of_time(slurm, job, minutes):
    """Bring the limit so near that Slurm warns the job, and give its next run an hour."""
    slurm.run("scontrol", "update", f"JobId={job}", f"TimeLimit={minutes}")
    slurm.wait_until(lambda: slurm.job(job)["Restarts"] == "1" or slurm.job(job)["JobState"] != "RUNNING")
    slurm.wait_until(lambda: slurm.job(job)["JobState"] != "COMPLETING")
    assert slurm.job(job)["Restarts"] == "1", slurm.job(job)
    slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=60")


def test_a_run_requeued_at_its_time_limit_ends_identical(slurm, runner):
    """It is sharded, and goes on from another run's checkpoint, which the requeued job must not go back to."""
    settings = CPU, "trainer.strategy=fsdp2", "optim.name=muon", "model.attention.dropout=0.1", "data.batch_size=3"
    settings += (f"resume={runner.train_until(5, 'old', *settings[2:])}",)
    job = Job(slurm, runner, "scripts/train.sbatch", *runner.overrides("", *settings, WAIT))
    job.wait_until((runner.folder / "run/waiting").exists)
    run_out_of_time(slurm, job.id, minutes=5)
    output = job.finish("COMPLETED", restarts=1)
    assert "Stopped by SIGUSR1 at step 13" in output and "Resuming at step 13" in output and "2 x CPU" in output
    runner.start("unbroken", *settings, "trainer.devices=2").finish()
    assert_identical(runner.folder / "run", runner.folder / "unbroken")


def test_a_cancelled_job_saves_and_stays_cancelled(slurm, runner):
    job = Job(slurm, runner, "scripts/train.sbatch", *runner.overrides("", CPU, WAIT))
    job.wait_until((runner.folder / "run/waiting").exists)
    slurm.run("scancel", job.id)
    assert "Stopped by SIGTERM at step 13" in job.finish("CANCELLED")
    assert read_checkpoint(runner.folder / "run")["global_step"] == 13


def test_a_batch_shell_starts_its_own_ranks(slurm, runner):
    job = Job(slurm, runner, "--wrap", " ".join([*TRAIN, *runner.overrides("run", CPU, "trainer.devices=2")]))
    assert "2 x CPU" in job.finish("COMPLETED") and summary(runner.folder / "run")["step"] == 24


def test_a_sweep_runs_as_an_array_and_a_job_that_runs_out_of_time_goes_on(slurm, runner):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    overrides = runner.overrides("sweep", CPU, "+launcher=slurm", "hydra.launcher.mem_gb=1", "seed=0,1", WAIT)
    sweep = runner.spawn([*TRAIN, "-m", *overrides], slurm.env, cwd=RECIPE)
    runs = [runner.folder / f"sweep/{seed}" for seed in (0, 1)]
    sweep.wait_until(lambda: all((run / "waiting").exists() for run in runs), pause=0.3)
    for job in slurm.run("squeue", "--noheader", "--format=%i").split():
        run_out_of_time(slurm, job, minutes=2)
    sweep.finish()
    output = "".join(path.read_text() for path in (runner.folder / "sweep/.submitit").rglob("*.err"))
    assert output.count("Resuming at step 13") == 2, output
    for seed, run in enumerate(runs):
        assert_identical(run, runner.train(f"alone-{seed}", f"seed={seed}"))
