"""FSDP2 over gloo, as real processes, against one process."""

import json
import shutil
import signal

import pytest
import torch
from torch import nn

from capstan.__main__ import main
from capstan.config import compose
from capstan.refusal import Refusal
from capstan.run.storage.checkpoint_io import read_checkpoint
from model import Decoder, DecoderConfig, SettingError
from model.backends.sharding import shard
from model.checks.footprint import bytes_sent, state_memory
from tests.accuracy import relative_error
from tests.runs.gauges import gauge, read
from tests.runs.harness import assert_identical, assert_same_losses, column, meddle, rows, summary, weights

FSDP2 = "trainer.strategy=fsdp2"
# Several micro-batches, clipping at every step, and a weight of one row, which leaves most ranks an empty shard.
COMMON = "trainer.max_steps=8", "data.batch_size=2", "optim.grad_clip=0.1", "model.attention.value_residual=true"
OPTIMIZERS = {
    "adamw": (),
    "muon": ("optim.name=muon",),
    "normuon": (
        *("optim.name=muon", "optim.split_matrices=true", "optim.normuon=true", "optim.cautious_decay=true"),
        *("model.attention.value_embeddings=[token,bigram]", "model.attention.bigram_rows=500"),
        *("model.attention.output_gate=true", "model.tie_embeddings=false", "model.activation_checkpointing=true"),
    ),
    "nadam": ("optim.optimizer={_target_:torch.optim.NAdam}",),
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def decoder_of(run):
    with torch.device("meta"):
        return Decoder(DecoderConfig.from_dict(read_checkpoint(run)["capstan"]["model"]))


@pytest.mark.parametrize(
    "strategy, ranks, optimizer",
    [
        *(("fsdp2", 3, "normuon"), slow("ddp", 3, "normuon"), slow("fsdp2", 2, "adamw")),
        *(slow("fsdp2", 3, "adamw"), slow("fsdp2", 2, "muon"), slow("fsdp2", 3, "muon"), slow("fsdp2", 2, "nadam")),
    ],
)
def test_ranks_match_one_process_and_hold_and_send_what_the_formulas_say(runner, strategy, ranks, optimizer):
    settings = *COMMON, *OPTIMIZERS[optimizer], gauge("Holdings", step=3), gauge("Traffic", step=4)
    output = runner.start("ranks", *settings, f"trainer.strategy={strategy}", f"trainer.devices={ranks}").finish()
    run, alone, sharded = runner.folder / "ranks", runner.train("alone", *settings), strategy == "fsdp2"
    assert "Warning" not in output and (summary(run)["paths"].get("sharding") == "fsdp2") == sharded

    held, (whole,) = read(run, "Holdings", ranks), read(alone, "Holdings", 1)
    error = max(relative_error(held[0]["gradients"][name], truth) for name, truth in whole["gradients"].items())
    losses = assert_same_losses(run, alone)
    assert error < 1e-5 and losses < 1e-5
    health = [{key: value for key, value in rows(r)[-1].items() if key.startswith("health/")} for r in (run, alone)]
    assert health[0] and health[0] == pytest.approx(health[1], rel=1e-4)
    assert (run / "samples.jsonl").read_text() == (alone / "samples.jsonl").read_text()
    states = [read_checkpoint(each)["optimizer_states"] for each in (run, alone)]
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-6)

    decoder, name = decoder_of(run), compose(runner.overrides("", *settings)).optim.name
    share = max(each["bytes"] for each in held) / state_memory(decoder, name, ranks, sharded)
    traffic, (unshared,) = read(run, "Traffic", ranks), read(alone, "Traffic", 1)
    sent = sum(each["bytes"] for each in traffic) / ranks / bytes_sent(decoder, torch.float32, name, 2, ranks, sharded)
    print(f"gradients {error:.1e}, losses {losses:.1e}; of the formula: state {share:.3f}, sent {sent:.3f}")
    assert share == pytest.approx(1, abs=0.03) and sent == pytest.approx(1, abs=0.03)
    assert not any("barrier" in each["calls"] for each in traffic)
    assert sum(each["matrices"] for each in traffic) == unshared["matrices"]
    assert name != "muon" or max(each["matrices"] for each in traffic) <= unshared["matrices"] / 2


@pytest.mark.slow
def test_a_checkpoint_goes_from_two_ranks_to_one_device_and_to_three_ranks(runner):
    settings = *COMMON, *OPTIMIZERS["normuon"]
    stop = meddle("SendSignal", step=3, number=int(signal.SIGTERM))
    runner.start("two", *settings, FSDP2, "trainer.devices=2", stop).finish(128 + signal.SIGTERM)
    for name in ("one", "three"):
        shutil.copytree(runner.folder / "two", runner.folder / name)
    runner.start("three", *settings, FSDP2, "trainer.devices=3", "resume=auto").finish()
    alone = runner.train("alone", *settings)
    for run in (runner.train("one", *settings, "resume=auto"), runner.folder / "three"):
        assert assert_same_losses(run, alone) < 1e-5
        torch.testing.assert_close(weights(run), weights(alone), rtol=0, atol=1e-4)


@pytest.mark.slow
def test_a_nan_in_one_shard_makes_every_rank_skip_and_a_resume_is_exact(runner):
    settings = *COMMON, FSDP2, "trainer.devices=2", "optim.name=muon", "model.attention.dropout=0.1"
    settings += gauge("SpoilOneShard", step=2), "callbacks.checkpoints.keep_every_n_steps=1"
    runner.start("run", *settings).finish()
    run = runner.folder / "run"
    assert column(run, "train/skipped_steps") == [0] + [1] * 7
    first, second = (weights(run / f"checkpoints/keep-00000{step}.ckpt") for step in (1, 2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    runner.start("branch", *settings, f"resume={run}/checkpoints/keep-000005.ckpt").finish()
    assert_identical(runner.folder / "branch", run)


@pytest.mark.slow
def test_a_sharded_run_starts_from_another_and_takes_a_sampled_softmax_and_stock_callbacks(runner, capsys):
    """On one rank, since the softmax's sample depends on the rank."""
    settings = *COMMON, "optim.name=muon", "loss.sampled_softmax=256", "trainer.validate_at_start=true"
    settings += f"init_from={runner.train('first', *COMMON, 'optim.name=muon')}", "init_optimizer=true"
    stock = "+callbacks.{0}._target_=lightning.pytorch.callbacks.{0}".format
    runner.start("run", *settings, FSDP2, stock("ModelSummary"), stock("ModelCheckpoint")).finish()
    run = runner.folder / "run"
    assert assert_same_losses(run, runner.train("alone", *settings)) < 1e-5
    capsys.readouterr()
    main(["eval", f"checkpoint={run}", f"data.path={runner.base['data.valid_path']}"])
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(summary(run)["val/loss"], abs=1e-5)


@pytest.mark.parametrize(
    "setting, error, message",
    [
        ("optim.optimizer={_target_:torch.optim.Adafactor}", SettingError, "Adafactor needs whole weights"),
        ("+callbacks.mean._target_=lightning.pytorch.callbacks.WeightAveraging", Refusal, "copies the model"),
        ("model.cuda_graph=true", SettingError, "model.cuda_graph=false"),
    ],
)
def test_what_needs_whole_weights_is_refused_before_any_rank_starts(runner, setting, error, message):
    with pytest.raises(error, match=message):
        runner.train("run", FSDP2, "trainer.devices=2", setting)
    assert not (runner.folder / "run").exists()


def test_weights_that_have_no_rows_or_are_in_several_blocks_are_refused():
    decoder = Decoder(DecoderConfig(vocab_size=8, layers=2, width=8, heads=1))
    decoder.blocks[0].gain = nn.Parameter(torch.ones(()))
    with pytest.raises(SettingError, match=r"blocks\.0\.gain, which has no rows"):
        shard(decoder, mesh=None)
    decoder.blocks[0].gain = decoder.blocks[1].gain = nn.Parameter(torch.ones(1))
    with pytest.raises(SettingError, match=r"blocks\.0\.gain, which is in several blocks"):
        shard(decoder, mesh=None)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("c++"), reason="Inductor needs a C++ compiler on the CPU")
def test_sharded_blocks_share_their_compiled_code_and_match_plain_ones(runner):
    settings = "model.layers=10", "data.batch_size=2", "trainer.max_steps=14"  # Dynamo allows 8 compiles of a function
    runner.start(
        "run", *settings, FSDP2, "trainer.devices=2", "model.compile=true", meddle("Strict", after=10)
    ).finish()
    assert_same_losses(runner.folder / "run", runner.train("plain", *settings))
