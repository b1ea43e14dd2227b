"""FSDP2 over NCCL on the Triton kernels, against one device. Each test's processes compile side by side."""

import signal

import pytest

from tests.runs.harness import column, free_port, meddle, summary
from tests.runs.test_gpu import GPU, distance

pytestmark = pytest.mark.gpu

SHORT = "trainer.max_steps=12", "trainer.val_check_interval=4", "data.batch_size=2", "data.num_workers=0"
FSDP2 = "trainer.strategy=fsdp2", "rank_timeout_minutes=3", meddle("Strict", after=4)


def settings(*extra):
    return *GPU, *SHORT, "model.attention.backend=triton", "model.cuda_graph=false", *extra


def assert_alike(runner, processes):
    for process in processes:
        assert "Warning:" not in process.finish().replace("UserWarning:", "")
    sharded, plain = runner.folder / "sharded", runner.folder / "plain"
    print(f"largest difference in loss: {distance(sharded, plain):.1e}")
    assert distance(sharded, plain) < 0.02  # about one bf16 step of a loss near 4
    assert column(sharded, "grad_norm")[0] == pytest.approx(column(plain, "grad_norm")[0], rel=0.01)
    assert summary(sharded)["health/weight_norm"] == pytest.approx(summary(plain)["health/weight_norm"], rel=0.01)
    assert summary(sharded)["paths"] == summary(plain)["paths"] | {"sharding": "fsdp2"}


@pytest.mark.parametrize(
    "precision", [pytest.param("model.fp8=true", marks=pytest.mark.hopper), "trainer.precision=16"]
)
def test_one_rank_matches_one_device_and_no_step_waits(runner, precision):
    both = settings(precision)
    assert_alike(runner, [runner.start("sharded", *both, *FSDP2), runner.start("plain", *both)])


def test_two_ranks_on_one_gpu_match_one_device(runner):
    """NCCL takes ranks with different host ids for two machines, and joins them over loopback."""
    both = settings("optim.name=muon", "optim.split_matrices=true", "optim.normuon=true", "model.layers=3")
    both += ("model.attention.value_residual=true",)  # rank 1's shard of its weight is empty
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "NCCL_IB_DISABLE": "1"}
    env |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    nodes = [
        runner.start("sharded", *both, *FSDP2, "trainer.num_nodes=2", env=env | {"NODE_RANK": n, "NCCL_HOSTID": n})
        for n in "01"
    ]
    assert_alike(runner, [*nodes, runner.start("plain", *both)])


def test_two_nccl_ranks_leave_together_and_one_outlives_the_other_by_less_than_a_minute(runner):
    def start_nodes(name, strategy, *more):
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "NCCL_IB_DISABLE": "1"}
        env |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
        both = "trainer.accelerator=cuda", "trainer.num_nodes=2", f"trainer.strategy={strategy}", "data.batch_size=2"
        both += "trainer.max_steps=6", "rank_timeout_minutes=3", "callbacks.samples=null"
        return [runner.start(name, *both, *more, env=env | {"NODE_RANK": n, "NCCL_HOSTID": n}) for n in "01"]

    never_waiting = "+trainer.max_time={hours:1}", "trainer.val_check_interval=3", meddle("Strict", after=3)
    finishing = start_nodes("finished", "ddp", *never_waiting)
    kill = meddle("SendSignal", step=3, number=int(signal.SIGKILL))
    killed, survivor = start_nodes("killed", "fsdp2", "model.attention.backend=reference", kill)
    assert killed.wait(200) == -signal.SIGKILL
    assert survivor.wait(60) == 1 and "has died" in survivor.output, survivor.output
    for node in finishing:
        assert "Traceback" not in node.finish()
