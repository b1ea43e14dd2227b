"""Two ranks over gloo, as real processes: started by Lightning and by torchrun."""

import shlex
import shutil
import signal
import sys

import pytest
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment

from capstan.refusal import Refusal
from capstan.run.parallel.strategy import choose_hardware
from capstan.run.storage.checkpoint_io import read_checkpoint
from tests.runs.gauges import gauge
from tests.runs.harness import (
    TRAIN,
    assert_identical,
    assert_same_losses,
    free_port,
    logged_steps,
    meddle,
    summary,
    weights,
)


def test_two_ranks_stopped_twice_end_identical(runner):
    settings = "trainer.devices=2", "model.attention.dropout=0.1", "data.batch_size=3", "optim.name=muon"
    runner.start("unbroken", *settings).finish()

    # To the whole process group, loader workers included; then to rank 1 alone.
    to_all = meddle("SendSignal", step=7, number=int(signal.SIGTERM), group="true")
    output = runner.start("stopped", *settings, "data.num_workers=1", to_all).finish(128 + signal.SIGTERM)
    assert "Stopped by SIGTERM at step 7" in output and "Traceback" not in output
    to_one = meddle("SendSignal", step=17, number=int(signal.SIGUSR1), rank=1)
    output = runner.start("stopped", *settings, to_one, "resume=auto").finish(128 + signal.SIGUSR1)
    assert read_checkpoint(runner.folder / "stopped")["global_step"] == 17

    runner.spawn(shlex.split(output.splitlines()[-1])).finish()
    assert_identical(runner.folder / "stopped", runner.folder / "unbroken")


@pytest.mark.slow
def test_two_torchrun_nodes_share_one_new_folder_and_match_one_rank(runner):
    """Validation is one batch, so rank 1 has only empty rows. Each node's clock would name another folder."""
    port, nodes = free_port(), []
    for node in (0, 1):
        torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1", f"--node-rank={node}"]
        torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
        overrides = runner.overrides("", "trainer.num_nodes=2", "optim.name=muon", "run_dir=runs/${now:%S_%f}")
        nodes.append(runner.spawn([sys.executable, *torchrun, TRAIN[1], *overrides]))
    for node in nodes:
        node.finish()
    (run,) = (runner.folder / "runs").iterdir()
    print(f"two ranks differ from one by {assert_same_losses(run, runner.train('alone', 'optim.name=muon')):.1e}")


def test_a_sigterm_while_a_stopped_run_exits_leaves_its_exit_code(runner):
    """The batch script requeues at 138, and srun sends SIGTERM as soon as one rank is out."""
    process = runner.start("run", meddle("SendSignal", step=3, number=int(signal.SIGUSR1)), gauge("Linger"))
    process.wait_until((runner.folder / "run/exiting").exists)
    process.send_signal(signal.SIGTERM)
    process.finish(128 + signal.SIGUSR1)


@pytest.mark.slow
def test_a_requeued_job_that_began_from_another_run_goes_on_in_its_own_folder(runner):
    """The batch script gives resume=auto, and its user resume=OLD. The first attempt ends before any checkpoint."""
    script = "resume=auto", f"resume={runner.train_until(3, 'old')}"
    with pytest.raises(RuntimeError, match="a planted bug"):
        runner.train("new", *script, meddle("Crash", step=6))
    with pytest.raises(Refusal, match="already holds a run"):
        runner.train("new", f"resume={runner.train_until(2, 'other')}")
    for step in (7, 14):
        runner.train_until(step, "new", *script)
    assert_identical(runner.train("new", *script), runner.train("unbroken"))
    assert read_checkpoint(runner.folder / "old")["global_step"] == 3


@pytest.mark.parametrize(
    "step, started_by", [(None, LightningEnvironment), ("4294967290", LightningEnvironment), ("0", SLURMEnvironment)]
)
def test_only_srun_counts_as_having_started_the_ranks(monkeypatch, step, started_by):
    job = {"NTASKS": "2", "NTASKS_PER_NODE": "2", "NNODES": "1", "PROCID": "0", "LOCALID": "0", "STEP_ID": step}
    for key, value in job.items():
        monkeypatch.setenv(f"SLURM_{key}", value) if value else monkeypatch.delenv(f"SLURM_{key}", raising=False)
    trainer = {"precision": 32, "accelerator": "cpu", "devices": 2, "num_nodes": 1}
    assert type(choose_hardware(trainer).environment) is started_by


def test_tasks_without_a_count_for_each_node_are_refused(runner, monkeypatch):
    for key, value in {"NTASKS": "4", "NNODES": "2", "STEP_ID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{key}", value)
    with pytest.raises(Refusal, match="--ntasks-per-node=2"):
        runner.train("run")


def test_ranks_that_gloo_cannot_join_are_told_which_variable_to_set(runner):
    output = runner.start("run", "trainer.devices=2", env={"GLOO_SOCKET_IFNAME": "missing0"}).finish(1)
    assert "Set GLOO_SOCKET_IFNAME" in output and "Traceback" not in output


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_a_rank_waits_for_a_late_node_as_long_as_the_setting_says(runner, strategy):
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "NODE_RANK": "0"}
    settings = "trainer.num_nodes=2", f"trainer.strategy={strategy}", "rank_timeout_minutes=0.01"
    output = runner.start("run", *settings, env=env).finish(1)
    assert "raise rank_timeout_minutes" in output and "Traceback" not in output


def test_a_failed_rank_ends_the_run_and_leaves_no_process(runner):
    process = runner.start("run", "trainer.devices=2", "data.num_workers=1", meddle("Crash", step=12, rank=1))
    assert process.wait(200) != 0
    assert "a planted bug" in process.finish(process.returncode)
    assert logged_steps(runner.folder / "run") == 11 and read_checkpoint(runner.folder / "run")["global_step"] == 10


@pytest.mark.parametrize(
    "env",
    [
        {"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": "4", "GROUP_WORLD_SIZE": "2"},
        {"SLURM_NTASKS": "4", "SLURM_NTASKS_PER_NODE": "2", "SLURM_NNODES": "2", "SLURM_STEP_ID": "0"},
        {"SLURM_NTASKS": "4", "SLURM_NTASKS_PER_NODE": "2", "SLURM_NNODES": "2"},
    ],
    ids=["torchrun", "srun", "batch shell"],
)
def test_a_launcher_that_started_other_ranks_than_the_config_names_is_refused(runner, monkeypatch, env):
    for key, value in env.items():
        monkeypatch.setenv(key, value)
    with pytest.raises(Refusal, match=r"set trainer\.devices=2 trainer\.num_nodes=2"):
        runner.train("run")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("c++"), reason="Inductor needs a C++ compiler on the CPU")
def test_compiled_blocks_on_two_ranks_match_plain_ones_on_one(runner):
    settings = "trainer.devices=2", "model.compile=true", "data.batch_size=2", meddle("Strict", after=10)
    runner.start("compiled", *settings).finish()
    compiled, plain = runner.folder / "compiled", runner.train("plain")
    assert_same_losses(compiled, plain)
    assert weights(compiled).keys() == weights(plain).keys() and summary(compiled)["status"] == "finished"
