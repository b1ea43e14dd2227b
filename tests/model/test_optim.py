"""Which optimizer trains which weight, and the optimizers and schedules that the config names by `_target_`."""

import copy
import io
import math

import pytest
import torch
from lightning.pytorch.callbacks import LearningRateMonitor
from torch import nn

from capstan.config import compose, resolve
from model import Decoder, SettingError
from model.optim import DecoderOptimizer, OptimConfig, check_targets, muon_weights
from model.optim.guard import GradientGuard
from tests.model.cases import CPU, CUDA, config


class Counting(torch.optim.SGD):
    """Keeps a counter in its groups, as some published optimizers do."""

    def step(self):
        for group in self.param_groups:
            group["k"] = group.get("k", 0) + 1
            for weight in group["params"]:
                weight.grad /= group["k"]
        super().step()


def inverse_root(step, steps, start=1):
    return (start / (step + start)) ** 0.5


def take(decoder, optimizer, guard, sizes, first=0):
    for step, size in enumerate(sizes, first):
        torch.manual_seed(step)
        for weight in decoder.parameters():
            weight.grad = size * torch.randn(weight.shape).to(weight)
        _, divisor, skip = guard([weight.grad for weight in decoder.parameters()])
        optimizer.set_rate(1 / (1 + step))
        optimizer.step(divisor=divisor, skip=skip)


@pytest.mark.parametrize("name", ["NAdam", "SGD", "RMSprop", "Adafactor"])
def test_any_optimizer_is_clipped_decayed_and_skips_a_bad_gradient(name):
    ours = Decoder(config(layers=1))
    plain, settings = copy.deepcopy(ours), OptimConfig(lr=0.01, optimizer={"_target_": f"torch.optim.{name}"})
    sizes = [1e-4, math.nan, 30.0, 1e-3]
    take(ours, DecoderOptimizer(ours, settings), GradientGuard(1.0, None, False, CPU), sizes)

    reference = getattr(torch.optim, name)(
        plain.parameters(), 0.01, **({"betas": (0.9, 0.95)} if name == "NAdam" else {})
    )
    for step, size in enumerate(sizes):
        torch.manual_seed(step)
        reference.param_groups[0]["lr"] = rate = 0.01 / (1 + step)
        for weight in plain.parameters():
            weight.grad = size * torch.randn_like(weight)
        if torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0).isfinite():
            for weight in plain.parameters():
                weight.data *= 1 - rate * 0.1 * (weight.ndim > 1)
            reference.step()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), atol=1e-6, rtol=0)


@pytest.mark.parametrize("where", [CPU, pytest.param(CUDA, marks=pytest.mark.gpu)], ids=str)
@pytest.mark.parametrize(
    ("name", "target"),
    [("adamw", "torch.optim.NAdam"), ("muon", "torch.optim.ASGD"), ("adamw", f"{__name__}.Counting")],
)
def test_any_optimizer_resumes_exactly(name, target, where):
    settings, guard = OptimConfig(name, optimizer={"_target_": target}), GradientGuard(1.0, None, False, where)
    unbroken = Decoder(config(layers=1)).to(where)
    take(unbroken, optimizer := DecoderOptimizer(unbroken, settings), guard, [1.0] * 3)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    resumed = copy.deepcopy(unbroken)
    again = DecoderOptimizer(resumed, settings)
    again.load_state_dict(torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True))
    take(unbroken, optimizer, guard, [1.0] * 3, first=3)
    take(resumed, again, guard, [1.0] * 3, first=3)
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), atol=0, rtol=0)


def test_a_schedule_is_a_function_or_one_of_torchs_and_the_warmup_applies_to_both():
    own = OptimConfig(schedule={"_target_": f"{__name__}.inverse_root", "start": 4}, warmup_steps=4)
    assert [own.factor(step, 1000) for step in (0, 1, 12, 60)] == [0.25, 0.5, 0.5, 0.25]
    stock = OptimConfig(schedule={"_target_": "torch.optim.lr_scheduler.CosineAnnealingLR", "eta_min": 1e-4}, warmup=0)
    assert [stock.factor(step, 100) for step in (50, 0)] == pytest.approx([0.55, 1.0])
    assert OptimConfig(warmup_steps=7).describe(100).startswith("warmup to step 7,")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"optimizer": {"_target_": "torch.optim.Best"}}, "cannot be imported"),
        ({"optimizer": {"_target_": "torch.nn.ReLU"}}, "subclass of torch.optim.Optimizer"),
        ({"optimizer": {"_target_": "torch.optim.SGD", "lr": 0.1}}, "Set optim.lr"),
        ({"optimizer": {"_target_": "torch.optim.SGD", "speed": 3}}, "speed"),
        ({"optimizer": {"_target_": "torch.optim.LBFGS"}}, "closure"),
        ({"optimizer": "sgd"}, "_target_"),
        ({"schedule": {"_target_": "torch.optim.lr_scheduler.ReduceLROnPlateau"}}, "metrics"),
        ({"schedule": {"_target_": "math.sqrt"}}, "optim.schedule"),
        ({"warmup_steps": 0.5}, "whole number"),
    ],
)
def test_refusals(settings, words):
    with pytest.raises(SettingError, match=words):
        check_targets(OptimConfig(**settings), 10)


class Assorted(nn.Module):
    """Holds each kind of weight that a user's layer may have."""

    def __init__(self):
        super().__init__()
        self.weight_parts = {"gate_up": 2}
        self.gate_up = nn.Parameter(torch.randn(3, 16, 8))
        self.down = nn.Parameter(torch.randn(3, 8, 8))
        self.router = nn.Linear(8, 3)
        self.taps = nn.Parameter(torch.randn(8, 1, 4))
        self.convolution = nn.Conv1d(8, 8, 4)
        self.frozen = nn.Parameter(torch.randn(8, 8), requires_grad=False)


def assorted_decoder():
    """It has no attention."""
    torch.manual_seed(0)
    decoder = Decoder(config(layers=1))
    decoder.blocks[0] = Assorted()
    return decoder


def names(decoder, weights):
    return {name.removeprefix("blocks.0.") for name, weight in decoder.named_parameters() if weight in set(weights)}


def test_muon_takes_matrices_and_stacks_but_no_kernel_and_nothing_frozen():
    decoder = assorted_decoder()
    assert names(decoder, muon_weights(decoder)) == {"gate_up", "down", "router.weight"}
    muon, adamw = DecoderOptimizer(decoder, OptimConfig("muon", split_matrices=True)).parts
    by_parts = {group["parts"]: names(decoder, group["params"]) for group in muon.param_groups}
    assert by_parts == {1: {"down", "router.weight"}, 2: {"gate_up"}}
    assert names(decoder, adamw.param_groups[0]["params"]) == {"taps", "convolution.weight"}


@pytest.mark.parametrize("trained", ["gate_up", "taps"])
def test_one_trained_weight_will_do_and_one_without_a_gradient_stays(trained):
    decoder = assorted_decoder().requires_grad_(False)
    block = decoder.blocks[0]
    weight, idle = getattr(block, trained).requires_grad_(), copy.deepcopy(getattr(block, trained))
    block.idle = idle
    before = copy.deepcopy(decoder.state_dict())
    optimizer = DecoderOptimizer(decoder, OptimConfig("muon", normuon=True))
    weight.grad = torch.randn_like(weight)
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    moved = {name for name, value in decoder.state_dict().items() if not torch.equal(value, before[name])}
    assert moved == {f"blocks.0.{trained}"}


def test_a_stack_that_began_with_adamw_resumes_with_it():
    """Earlier releases gave Muon only what has two dimensions."""
    guard, unbroken = GradientGuard(1.0, None, False, CPU), assorted_decoder().requires_grad_()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("model.optim.weights._holds_matrices", lambda weight: weight.ndim == 2)
        earlier = DecoderOptimizer(unbroken, OptimConfig("muon"))
    take(unbroken, earlier, guard, [1.0] * 2)
    resumed = copy.deepcopy(unbroken)
    again = DecoderOptimizer(resumed, OptimConfig("muon"))
    again.load_state_dict(earlier.state_dict())
    take(unbroken, earlier, guard, [1.0] * 2, first=2)
    take(resumed, again, guard, [1.0] * 2, first=2)
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(("name", "expected"), [("adamw", [0.8, 0.8, 0.8]), ("muon", [0.95, 0.8, 0.8])])
def test_the_learning_rate_monitor_finds_each_groups_momentum(name, expected):
    optimizer = DecoderOptimizer(Decoder(config(layers=1)), OptimConfig(name, betas=(0.8, 0.99)))
    monitor = LearningRateMonitor(log_momentum=True)
    monitor.lrs = {group: [] for group in "abc"}
    logged = monitor._get_optimizer_stats(optimizer, list("abc"))
    assert [logged[f"{group}-momentum"] for group in "abc"] == expected
    assert "momentum" in optimizer.defaults and optimizer.state_dict().keys() == {"state"}


def test_muons_switches_get_a_notice_under_adamw():
    switches = {"momentum": 0.9, "split_matrices": True, "normuon": True, "cautious_decay": True}
    for key, value in switches.items():
        (notice,) = OptimConfig(**{key: value}).notices()
        assert f"no effect: optim.{key}." in notice
    assert OptimConfig().notices() == OptimConfig("muon", **switches).notices() == []


def test_annealing_does_not_warm_up_again():
    overrides = ["experiment=smoke", "optim.warmup_steps=200", "+recipe=anneal"]
    optim = OptimConfig.from_dict(resolve(compose(overrides))["optim"])
    assert optim.factor(0, 1000) == 1 and "warmup_steps=200 has no effect" in optim.notices()[0]
