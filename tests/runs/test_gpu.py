"""Whole runs on a GPU. All share one very small shape, so that they share a compile cache."""

import signal

import pytest
import torch

from capstan.refusal import Refusal
from tests.runs.harness import column, meddle, summary, weights

pytestmark = pytest.mark.gpu

GPU = (
    *("trainer.accelerator=cuda", "trainer.precision=bf16-mixed", "model.compile=true"),
    *("model.width=128", "model.heads=2", "model.mlp.width=256"),
    *("data.path=null", "data.valid_path=null", "data.seq_len=256", "data.batch_size=4", "data.num_workers=1"),
    *("trainer.max_steps=70", "trainer.val_check_interval=20", "optim.spike_factor=10"),
)


def train(runner, name, *extra):
    torch.compiler.reset()  # as in a new process
    return runner.train(name, *GPU, *extra)


def distance(run, other):
    return max(abs(a - b) for a, b in zip(column(run, "train/loss"), column(other, "train/loss"), strict=True))


def test_steps_never_wait_or_compile_and_a_resumed_run_follows_the_unbroken_one(runner):
    # The warm-up is 20 steps and the first validation. 50 differently packed batches and three validations follow.
    unbroken = train(runner, "unbroken", meddle("Strict", after=20))
    last = summary(unbroken)
    assert last["seen/strict_steps"] == 50 and column(unbroken, "step") == list(range(1, 71))
    assert last["val/loss"] < 3.5 and last["train/skipped_steps"] == 0 and last["health/log_partition"] > 0
    assert last["perf/peak_memory_mib"] > 1
    assert last["perf/mean_tokens_per_s"] == pytest.approx(last["tokens"] / last["perf/train_seconds"], rel=0.1)
    assert not any("_orig_mod" in key for key in weights(unbroken))

    noise = distance(train(runner, "again"), unbroken)
    with pytest.raises(SystemExit):
        train(runner, "resumed", meddle("SendSignal", step=27, number=int(signal.SIGTERM)))
    drift = distance(train(runner, "resumed", "resume=auto"), unbroken)
    print(f"largest difference in loss: {noise:.1e} between two runs, {drift:.1e} after a resume")
    assert drift <= max(3 * noise, 1e-3)  # one repeat may happen to show no noise at all


def test_a_bad_gradient_is_skipped_and_out_of_memory_is_explained(runner):
    with pytest.raises(Refusal, match=r"(?s)Out of memory on cuda:0 at step 23.*data\.batch_size=2"):
        train(runner, "run", meddle("ScaleGradient", step=5, factor="nan"), meddle("ExhaustMemory", step=23))
    run = runner.folder / "run"
    assert all(weight.isfinite().all() for weight in weights(run).values())
    assert column(run, "train/skipped_steps")[:20] == [0] * 4 + [1] * 16


def test_a_cuda_graph_trains_as_launches_do_and_gives_way_to_hooks_and_ddp(runner):
    graphed, plain = train(runner, "graphed"), train(runner, "plain", meddle("Observe"))
    assert summary(graphed)["paths"]["step"] == "cuda graph" and "step" not in summary(plain)["paths"]
    assert distance(graphed, plain) < 0.02  # about one bf16 step of a loss near 4
    with pytest.raises(Refusal, match="without DDP"):
        train(runner, "ddp", "model.cuda_graph=true", "trainer.strategy=ddp")


def test_stock_loggers_make_no_step_wait_and_weight_averaging_works_with_a_cuda_graph(runner):
    logged = train(runner, "logged", "logger=csv", meddle("Strict", after=20))
    assert summary(logged)["seen/strict_steps"] == 50 and (logged / "csv/version_0/metrics.csv").is_file()
    averaged = train(runner, "averaged", "+callbacks.mean._target_=lightning.pytorch.callbacks.WeightAveraging")
    assert summary(averaged)["paths"]["step"] == "cuda graph" and distance(averaged, logged) < 0.02
    assert summary(logged)["val/loss"] < summary(averaged)["val/loss"] < 4  # this early, the mean lags


def test_ddp_over_nccl_with_one_rank_matches_one_device(runner):
    runner.start("ddp", *GPU, "trainer.strategy=ddp", meddle("Strict", after=20)).finish()
    ddp, plain = runner.folder / "ddp", train(runner, "plain")
    print(f"largest difference in loss: {distance(ddp, plain):.1e}")
    assert distance(ddp, plain) < 0.02  # about one bf16 step of a loss near 4
    assert summary(ddp)["val/loss"] == pytest.approx(summary(plain)["val/loss"], abs=0.02)
