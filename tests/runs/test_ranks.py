"""Two ranks over gloo, as real processes: started by Lightning and by torchrun."""

import shlex
import shutil
import signal
import sys

import pytest

from capstan.refusal import Refusal
from capstan.run.checkpoint_io import read_checkpoint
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


def test_a_failed_rank_ends_the_run_and_leaves_no_process(runner):
    process = runner.start("run", "trainer.devices=2", "data.num_workers=1", meddle("Crash", step=12, rank=1))
    assert process.wait(200) != 0
    assert "a planted bug" in process.finish(process.returncode)
    assert logged_steps(runner.folder / "run") == 11 and read_checkpoint(runner.folder / "run")["global_step"] == 10


@pytest.mark.parametrize(
    "env",
    [
        {"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": "4", "GROUP_WORLD_SIZE": "2"},
        {"SLURM_NTASKS": "4", "SLURM_NTASKS_PER_NODE": "2", "SLURM_NNODES": "2"},
    ],
    ids=["torchrun", "slurm"],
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
