"""Optimizers and schedules that the config names by `_target_`."""

import copy
import io
import math

import pytest
import torch

from model import Decoder, SettingError
from model.optim import DecoderOptimizer, OptimConfig, check_targets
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
