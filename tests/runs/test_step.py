"""The optimizer step: its schedule, its arithmetic, and the steps that it must not take."""

import copy
import math

import pytest
import torch
from omegaconf import OmegaConf

from capstan.config import RECIPE, compose, resolve
from capstan.refusal import Refusal
from capstan.run.storage.checkpoint_io import read_checkpoint
from model import Decoder, DecoderConfig
from model.optim import DecoderOptimizer, OptimConfig
from model.optim.guard import GradientGuard
from tests.runs.harness import assert_identical, assert_same_losses, column, meddle, rows, summary, weights

CPU = torch.device("cpu")


def small_decoder(**changes):
    torch.manual_seed(0)
    return Decoder(
        DecoderConfig.from_dict({**resolve(compose(["experiment=smoke"]))["model"], "vocab_size": 50, **changes})
    )


def test_the_config_file_and_the_class_have_the_same_defaults():
    settings = OmegaConf.to_container(OmegaConf.load(RECIPE / "configs/optim/default.yaml"))
    assert {**settings, "betas": tuple(settings["betas"])} == vars(OptimConfig())


@pytest.mark.parametrize("steps", [1, 7, 1104])
def test_wsd_is_its_closed_form(steps):
    expected = [min((s + 1) / (0.1 * steps), 1, (steps - s) / (0.4 * steps)) for s in range(steps)]
    assert [OptimConfig().factor(step, steps) for step in range(steps)] == expected


def test_cosine_rises_then_falls_to_its_floor():
    config = OptimConfig(schedule="cosine", warmup=0.2, min_lr_share=0.1)
    assert [config.factor(step, 100) for step in (0, 19, 20, 60, 100)] == pytest.approx([0.05, 1, 1, 0.55, 0.1])


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_each_parameter_has_one_optimizer_and_its_own_rate_and_decay(name):
    decoder = small_decoder(tie_embeddings=False)
    config = OptimConfig(name=name, lr=0.01, embedding_lr=0.3, embedding_weight_decay=0.02)
    optimizer = DecoderOptimizer(decoder, config)
    optimizer.set_rate(0.5)
    for key, weight in decoder.named_parameters():
        found = [
            (type(part).__name__.lower(), group["lr"], group["weight_decay"])
            for part in optimizer.parts
            for group in part.param_groups
            if any(weight is p for p in group["params"])
        ]
        if weight.ndim < 2:
            assert found == [("adamw", 0.005, 0)], key
        else:
            assert found == [(name, 0.005, 0.1) if key.startswith("blocks.") else ("adamw", 0.15, 0.02)], key


@pytest.mark.parametrize("scale_loss", [False, True])
def test_clipping_inside_the_optimizer_equals_plain_clipping_and_adamw(scale_loss):
    ours = small_decoder()
    plain = copy.deepcopy(ours)
    optimizer, guard = DecoderOptimizer(ours, OptimConfig()), GradientGuard(1.0, None, scale_loss, CPU)
    groups = [{"params": [p for p in plain.parameters() if p.ndim == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)]
    reference = torch.optim.AdamW(groups, 1e-3, betas=(0.9, 0.95))
    for size in (1e-4, 1.0, 1e-3, 30.0):  # below and above the clip
        for a, b in zip(ours.parameters(), plain.parameters(), strict=True):
            b.grad = size * torch.randn_like(b)
            a.grad = b.grad * (guard.loss_scale if scale_loss else 1)
        norm, divisor, skip = guard([p.grad for p in ours.parameters()])
        optimizer.step(divisor=divisor, skip=skip)
        torch.testing.assert_close(norm, torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0))
        reference.step()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), rtol=0, atol=1e-7)


def test_a_spike_is_skipped_and_a_lasting_rise_is_accepted():
    guard = GradientGuard(None, 3.0, False, CPU)
    norms = [1.0] * 25 + [100.0, math.nan, 2.0] + [6.0] * 12
    skips = [int(guard([torch.tensor([norm])])[2]) for norm in norms]
    assert skips[:28] == [0] * 25 + [1, 1, 0]
    assert skips[28] == 1 and skips[-1] == 0
    assert guard.skipped == sum(skips)


def test_the_loss_scale_halves_at_an_overflow_and_doubles_after_2000_good_steps():
    guard = GradientGuard(1.0, None, True, CPU)
    guard([torch.tensor([math.inf])])
    for _ in range(1999):
        guard([torch.ones(1)])
    assert guard.loss_scale == 2**15
    guard([torch.ones(1)])
    assert guard.loss_scale == 2**16


def test_n_steps_are_n_updates_at_the_logged_rate_with_accumulation_and_two_optimizers(runner):
    run = runner.train(
        "run",
        *("optim.name=muon", "optim.lr=0.002", "optim.embedding_lr=0.02", "data.batch_size=3"),
        *("trainer.precision=bf16-mixed", "trainer.max_steps=13", "trainer.val_check_interval=5", meddle("Observe")),
    )
    rates = [0.002 * min((s + 1) / 1.3, 1, (13 - s) / 5.2) for s in range(13)]
    assert column(run, "step") == list(range(1, 14))
    assert column(run, "lr") == pytest.approx(rates, rel=1e-12)
    for group, multiple in enumerate((1, 10, 1)):  # Muon, the embedding, the norms
        used = [math.exp(value) / multiple for value in column(run, f"seen/log_lr_{group}")]
        assert used == pytest.approx(rates, rel=1e-5)
    assert set(column(run, "seen/micro_batches")) == {3} and set(column(run, "seen/autocast")) == {0}
    assert len(set(column(run, "seen/random"))) == 13
    assert [row["step"] for row in rows(run) if "val/loss" in row] == [5, 10, 13]

    checkpoint = read_checkpoint(run)
    assert checkpoint["optimizer_states"][0]["state"]["embedding.weight"]["step"] == 13
    assert checkpoint["capstan"]["metrics"]["val/loss"] == rows(run)[-1]["val/loss"] == runner.returned


def test_micro_batches_give_the_losses_of_the_whole_batch_also_when_the_split_changes_at_a_resume(runner):
    whole = runner.train("whole", meddle("Observe"))
    assert min(column(whole, "seen/padding")) > 0.05
    assert_same_losses(whole, runner.train("pairs", "data.batch_size=2"))
    runner.train_until(7, "changed", "data.batch_size=2")
    assert_same_losses(whole, runner.train("changed", "data.batch_size=3", "resume=auto"))


@pytest.mark.parametrize(("name", "factor"), [("adamw", "nan"), ("muon", "inf"), ("adamw", "1e4")])
def test_a_bad_gradient_changes_neither_weights_nor_optimizer_state(runner, name, factor):
    overrides = f"optim.name={name}", "optim.spike_factor=5", "callbacks.checkpoints.every_n_steps=1"
    run = runner.train("run", *overrides, meddle("ScaleGradient", step=23, factor=factor))
    before, skipped, after = (read_checkpoint(run / f"checkpoints/step-0000{step}.ckpt") for step in (22, 23, 24))
    for key in ("state_dict", "optimizer_states"):
        torch.testing.assert_close(skipped[key], before[key], rtol=0, atol=0)
    assert all(w.isfinite().all() and not w.equal(before["state_dict"][k]) for k, w in after["state_dict"].items())
    assert column(run, "train/skipped_steps") == [0] * 22 + [1, 1]
    assert "NaN" not in (run / "metrics.jsonl").read_text() and "Infinity" not in (run / "metrics.jsonl").read_text()


def test_a_run_that_only_skips_ends_with_a_message(runner):
    with pytest.raises(Refusal, match=r"step 7: its last 4 steps were all skipped.* not finite"):
        runner.train("run", "optim.max_skips_in_a_row=4", meddle("ScaleGradient", step=4, last=24, factor="nan"))
    assert summary(runner.folder / "run")["status"] == "failed"


def test_fp16_follows_fp32_and_resumes_with_its_loss_scale(runner):
    half, short = "trainer.precision=16-mixed", "trainer.max_steps=8"
    full, scaled = runner.train("full"), runner.train("scaled", half)
    assert summary(scaled)["train/loss_scale"] == 2**16
    assert column(scaled, "train/loss") == pytest.approx(column(full, "train/loss"), abs=2e-3)
    assert column(scaled, "grad_norm") == pytest.approx(column(full, "grad_norm"), rel=1e-2)
    assert not weights(scaled)["decoder.norm.weight"].equal(weights(full)["decoder.norm.weight"])

    overflow = meddle("ScaleGradient", step=3, last=4, factor="inf")
    unbroken = runner.train("unbroken", half, short, overflow)
    assert column(unbroken, "train/loss_scale")[:6] == [2**16, 2**16, 2**15, 2**14, 2**14, 2**14]
    runner.train_until(6, "resumed", half, short, overflow)
    assert_identical(runner.train("resumed", half, short, "resume=auto"), unbroken)
