"""Runs with `optim.sparse_tables`, against the same optimizer on autograd's dense gradients."""

import pytest
import torch
from lightning.pytorch import Callback

from capstan.run.storage.checkpoint_io import read_checkpoint
from model import DecoderConfig, SettingError
from model.checks.footprint import Extras, bytes_sent
from model.decoder import outline
from model.optim.weights import value_tables
from tests.accuracy import relative_error
from tests.runs.gauges import gauge, read
from tests.runs.harness import assert_identical, assert_same_losses, column, meddle, rows, summary, weights

# Several micro-batches, clipping at every step, and stacks of matrices for Muon.
SPARSE = (
    *("optim.sparse_tables=true", "optim.value_embedding_lr=0.02", "optim.grad_clip=0.1", "trainer.max_steps=6"),
    *("model.attention.value_embeddings=[token,bigram]", "model.attention.bigram_rows=2000"),
    *("data.batch_size=2", "data.global_batch_size=8", "data.seq_len=32"),
)
EXPERTS = (
    *("model.mlp.layer={_target_:experts,balance:0.0}", "optim.name=muon"),
    *("optim.split_matrices=true", "optim.normuon=true"),
)
GPU = (
    *("trainer.accelerator=cuda", "model.compile=true", "model.width=128", "model.heads=2", "model.mlp.width=256"),
    *("trainer.max_steps=12", "trainer.val_check_interval=4", "optim.spike_factor=10"),
)


class NoDenseGradients(Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        assert all(table.grad is None for table in value_tables(module.decoder))


class PenalizeTables(Callback):
    def on_after_backward(self, trainer, module):
        value_tables(module.decoder)[0].square().sum().backward()


def callback(kind):
    return f"+callbacks.{kind.__name__}._target_={__name__}.{kind.__name__}"


def train_dense(runner, *settings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("model.optim.tables.sparse_tables", lambda *arguments: [])
        return runner.train("dense", *settings)


def table_error(run, other):
    ours, theirs = weights(run), weights(other)
    return max(relative_error(ours[name], theirs[name]) for name in theirs if ".table." in name)


def health(run):
    return {key: value for key, value in rows(run)[-1].items() if key.startswith("health/")}


def assert_same_run(run, dense):
    print(f"tables {table_error(run, dense):.1e}, losses {assert_same_losses(run, dense):.1e}")
    assert table_error(run, dense) < 1e-4 and assert_same_losses(run, dense) < 1e-5
    assert column(run, "grad_norm") == pytest.approx(column(dense, "grad_norm"), rel=1e-4)
    assert health(run) and health(run) == pytest.approx(health(dense), rel=1e-3)
    states = [read_checkpoint(each)["optimizer_states"] for each in (run, dense)]
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-6)


def test_one_process_equals_the_dense_update_and_resumes_exactly(runner):
    settings = *SPARSE, "model.activation_checkpointing=true"
    run = runner.train("run", *settings, callback(NoDenseGradients))
    assert "sparse gradients for 2 of 2 (torch)" in summary(run)["paths"]["tables"]
    assert_same_run(run, train_dense(runner, *settings))
    runner.train_until(3, "resumed", *settings)
    assert_identical(runner.train("resumed", *settings, "resume=auto"), run)


@pytest.mark.parametrize(("strategy", "ranks"), [("ddp", 2), pytest.param("fsdp2", 3, marks=pytest.mark.slow)])
def test_ranks_equal_the_dense_update_in_one_process(runner, strategy, ranks):
    settings = *SPARSE, *EXPERTS
    parallel = f"trainer.strategy={strategy}", f"trainer.devices={ranks}", gauge("Traffic", step=4)
    runner.start("run", *settings, *parallel).finish()
    run = runner.folder / "run"
    assert_same_run(run, train_dense(runner, *settings))
    assert read_checkpoint(run)["optimizer_states"][0]["state"]["blocks.0.mlp.gate_up"]["mean_squares"].shape[0] == 16

    if strategy == "ddp":
        decoder = outline(DecoderConfig.from_dict(read_checkpoint(run)["capstan"]["model"]))
        sent = sum(each["bytes"] for each in read(run, "Traffic", ranks)) / ranks
        before = bytes_sent(decoder, torch.float32, "muon", 2, ranks)
        after = bytes_sent(decoder, torch.float32, "muon", 2, ranks, extras=Extras(sparse_step=8 * 32))
        print(f"bytes sent: {sent:.0f}; by the formula {after}, and {before} with dense gradients")
        assert sent == pytest.approx(after, rel=0.03) and after < 0.8 * before


def test_a_small_table_keeps_its_dense_gradient_and_fp16_scales_both_kinds(runner):
    settings = *SPARSE, "model.attention.bigram_rows=100", "trainer.precision=16-mixed", "trainer.max_steps=3"
    run, dense = runner.train("run", *settings), train_dense(runner, *settings)
    assert "1 of 2 (torch), since a dense gradient is smaller" in summary(run)["paths"]["tables"]
    assert column(run, "train/loss_scale") == column(dense, "train/loss_scale")
    assert table_error(run, dense) < 0.01


def test_a_gradient_that_would_be_lost_is_refused(runner):
    with pytest.raises(SettingError, match=r"optim\.sparse_tables=false"):
        runner.train("run", *SPARSE, callback(PenalizeTables))


@pytest.mark.slow
def test_compiled_blocks_give_the_same_update(runner):
    torch.compiler.reset()
    run = runner.train("run", *SPARSE, "model.compile=true", callback(NoDenseGradients))
    assert_same_run(run, train_dense(runner, *SPARSE))


@pytest.mark.gpu
def test_in_a_cuda_graph_it_follows_the_dense_update_and_never_waits(runner):
    settings = *SPARSE, *GPU, "trainer.precision=bf16-mixed"
    torch.compiler.reset()
    run = runner.train("run", *settings, callback(NoDenseGradients), meddle("Strict", after=4))
    paths = summary(run)["paths"]
    assert paths["step"] == "cuda graph" and "2 of 2 (triton)" in paths["tables"]
    dense = train_dense(runner, *settings)
    runner.train_until(6, "resumed", *settings)
    resumed = runner.train("resumed", *settings, "resume=auto")
    print(f"against dense {table_error(run, dense):.1e}, resumed {table_error(resumed, run):.1e}")
    assert table_error(run, dense) < 0.1 and table_error(resumed, run) < 0.1
    assert column(run, "train/loss") == pytest.approx(column(dense, "train/loss"), abs=0.01)
