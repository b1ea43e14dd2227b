"""Two ranks, as real processes, make the same collective calls in the same order, however the run goes.

NCCL hangs where they do not. test_multi_gpu.py records a stop and a resume.
"""

import re
import signal
import sys
import time
from unittest.mock import Mock

import pytest
import torch
from torch.distributed.launcher.api import LaunchConfig

from capstan.config import RECIPE
from capstan.refusal import Refusal
from capstan.run.parallel.agreement import agree_on_start
from capstan.run.storage.checkpoint_io import read_checkpoint
from tests.runs import recorder
from tests.runs.harness import TRAIN, assert_same_losses, free_port, meddle, summary
from tests.runs.recorder import callback

STRATEGIES = pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
SHORT = "trainer.max_steps=4", "data.batch_size=2"


def record(runner, strategy, *settings, code=0):
    ranks = "trainer.devices=2", f"trainer.strategy={strategy}", "rank_timeout_minutes=1", callback("Record")
    return runner.start("run", *ranks, *settings, env=recorder.ENVIRONMENT).finish(code)


def assert_one_ended_early(run, rank):
    """Until its exception it did as the other, and it began no collective after it."""
    failed, other = recorder.read(run)[rank], recorder.read(run)[1 - rank]
    end = failed.index("exception")
    assert failed[:end] == other[:end] and failed[end:] == ["exception", "wait"]


@STRATEGIES
def test_a_side_job_that_fails_on_rank_0_alone_and_a_time_limit(runner, strategy):
    (runner.folder / "run/samples.jsonl").mkdir(parents=True)
    often = "callbacks.samples.every_n_steps=2", "callbacks.health.every_n_steps=2"
    output = record(runner, strategy, *SHORT, *often, "+trainer.max_time={hours:1}")
    assert output.count("Warning: sampling failed") == 1 and "Finished at step 4" in output
    events = recorder.assert_left_together(runner.folder / "run")

    # What is not a float is for the host to read. In the group of the GPUs, that would make it wait for them.
    plain_step = events[events.index("step 3") + 1 : events.index("step 4")]
    assert all("Float" in event for event in plain_step if event.startswith("world"))


@pytest.mark.parametrize("strategy", ["ddp", pytest.param("fsdp2", marks=pytest.mark.slow)])
def test_experts_without_tokens_and_sparse_tables_in_a_run_that_is_given_a_time(runner, strategy):
    """A step has fewer tokens than there are experts. Rank 1 gets only padding, and its clock runs fast."""
    experts = "model.mlp.layer={_target_:experts,experts:64,active:1,hidden:8}", "data.seq_len=32", "optim.name=muon"
    timed = "minutes=0.05", "trainer.max_steps=null", "total_tokens=null", callback("FastClock")
    tables = (
        "model.attention.value_embeddings=[token,bigram]",
        "model.attention.bigram_rows=500",
        "optim.sparse_tables=true",
    )
    short_steps = "data.global_batch_size=1", "trainer.average_weights=if_better"
    output = record(runner, strategy, *experts, *tables, *timed, *short_steps)
    assert "Finished at step" in output and "Traceback" not in output
    events = recorder.assert_left_together(runner.folder / "run")
    assert summary(runner.folder / "run")["train/balance"] > 0
    assert any("world gloo:all_gather" in event for event in events[events.index("step 2") : events.index("step 3")])


@STRATEGIES
def test_an_error_on_one_rank(runner, strategy):
    output = record(runner, strategy, *SHORT, meddle("Crash", step=3, rank=1), code=1)
    assert "a planted bug" in output and "Error: Rank 1 died with exit code 1" in output
    assert_one_ended_early(runner.folder / "run", rank=1)


@pytest.mark.parametrize("job, at", [("samples", "gather"), pytest.param("health", "update", marks=pytest.mark.slow)])
def test_a_side_job_that_fails_while_others_wait_for_shards_ends_the_run(runner, job, at):
    settings = f"callbacks.{job}.every_n_steps=3", "callbacks.checkpoints.every_n_steps=2"
    output = record(runner, "fsdp2", *SHORT, *settings, callback("NoRoom", step=3, at=at), code=1)
    assert re.search(r"Error: On rank 1, (sampling|the health check) failed .*memory", output)
    assert "To resume from step 2" in output and "The run goes on" not in output and "Traceback" not in output
    assert_one_ended_early(runner.folder / "run", rank=1)


@pytest.mark.slow
def test_unlike_cards_take_the_smaller_batch_and_hold_accumulated_gradients_once(runner):
    output = record(runner, "ddp", SHORT[0], "data.batch_size=auto", callback("UnlikeCards"), callback("OneCopy"))
    assert "2 micro-batch(es) a step" in output and "a device with data.batch_size=2" in output
    assert "the ranks run different backends" in output
    assert summary(runner.folder / "run")["paths"]["loss"] == "torch (chunked); on rank 1: other (chunked)"
    first, second = recorder.read(runner.folder / "run")
    assert first == second
    assert_same_losses(runner.folder / "run", runner.train("alone", *SHORT))


def test_unlike_devices_that_derive_other_settings_are_named_as_the_cause():
    def gather(start):
        return [start, start._replace(shared={"step": 0, "model.width": 128}, device="NVIDIA L4")]

    trainer = Mock(**{"requests.gather": gather, "strategy.root_device": torch.device("cpu")})
    trainer.folder.config = {"derived": {}, "data": {"batch_size": "auto"}}
    with pytest.raises(Refusal, match=r"model\.width\.\nexperiment=auto chooses by the device.* and NVIDIA L4"):
        agree_on_start(trainer, {"step": 0, "model.width": 64})


def test_ddp_names_the_strategy_for_a_weight_without_a_gradient(runner):
    settings = *SHORT, callback("SpareWeight")
    output = runner.start("refused", *settings, "trainer.strategy=ddp").finish(1)
    (advice,) = re.findall(r"got no gradient at step 1.*\nSet (\S+)\.", output)
    runner.start("run", *settings, advice).finish()


@pytest.mark.slow
@pytest.mark.parametrize("strategy, dead", [("ddp", 0), ("fsdp2", 1)])
def test_a_node_that_waits_for_a_dead_one_ends_within_a_minute_and_the_run_resumes(runner, strategy, dead):
    def start_nodes(*meddlers):
        settings = *SHORT, "trainer.num_nodes=2", f"trainer.strategy={strategy}", "resume=auto"
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        every = "callbacks.checkpoints.every_n_steps=2"
        return [runner.start("run", *settings, every, *meddlers, env=env | {"NODE_RANK": node}) for node in "01"]

    nodes = start_nodes(callback("Stuck", step=3, rank=1 - dead))
    nodes[dead].wait_until((runner.folder / "run/checkpoints/step-000002.ckpt").exists)
    time.sleep(2)
    nodes[dead].kill()
    assert nodes[1 - dead].wait(60) == 1
    assert f"Error: Rank {dead} has died" in nodes[1 - dead].output
    assert "To resume from step 2" in nodes[1 - dead].output

    for node in start_nodes():
        node.finish()
    assert_same_losses(runner.folder / "run", runner.train("alone", *SHORT))


def documented_patience():
    """The variable before `torchrun` in the manual."""
    return dict([re.search(r"(\w+)=(\d+) torchrun", (RECIPE / "docs/scaling.md").read_text()).groups()])


@pytest.mark.skipif(not hasattr(LaunchConfig, "shutdown_timeout"), reason="this torchrun always waits 30 s")
def test_the_documented_torchrun_waits_minutes_for_a_save(monkeypatch):
    for name, value in documented_patience().items():
        monkeypatch.setenv(name, value)
    assert LaunchConfig(min_nodes=1, max_nodes=1, nproc_per_node=1).shutdown_timeout >= 300


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(LaunchConfig, "shutdown_timeout"), reason="this torchrun always waits 30 s")
def test_under_the_documented_torchrun_a_save_of_35_seconds_ends(runner):
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    overrides = runner.overrides("run", meddle("WaitForSignal", step=3), callback("SlowSave", seconds=35))
    process = runner.spawn([*torchrun, TRAIN[1], *overrides], env=documented_patience())
    process.wait_until((runner.folder / "run/waiting").exists)
    process.send_signal(signal.SIGTERM)
    process.wait(200)
    assert read_checkpoint(runner.folder / "run")["global_step"] == 3
