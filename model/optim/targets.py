"""Build AdamW, or the optimizer that `optim.optimizer` names, and check that it can work."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from model.optim.config import OptimConfig
from model.settings import SettingError, bind, build

Group = dict[str, Any]  # one of an optimizer's `param_groups`


def build_optimizer(groups: list[Group], config: OptimConfig) -> Optimizer:
    """The optimizer of every weight that Muon does not take."""
    betas = (float(config.betas[0]), float(config.betas[1]))
    if config.optimizer is None:
        return torch.optim.AdamW(groups, config.lr, betas, config.eps, fused=True)

    target = bind("optim.optimizer", config.optimizer)
    if not (isinstance(target.func, type) and issubclass(target.func, Optimizer)):
        raise SettingError(f"optim.optimizer._target_={config.label} must be a subclass of torch.optim.Optimizer.")
    if "lr" in target.keywords:
        raise SettingError("optim.optimizer.lr would be ignored. Set optim.lr instead.")

    for group in groups:
        if "weight_decay" in target.keywords:
            holds_vectors = group["params"][0].ndim < 2
            group["weight_decay"] = 0.0 if holds_vectors else target.keywords["weight_decay"]
        else:
            # Most optimizers add it to the gradient, where AdamW's 0.1 would ruin a run. DecoderOptimizer applies it.
            group["decoupled_decay"] = group["weight_decay"]
            group["weight_decay"] = 0.0

    offered: dict[str, object] = {"lr": config.lr}
    if target.func.__name__ != "Adafactor":  # whose eps is a pair
        offered |= {"betas": betas, "eps": config.eps}
    return build("optim.optimizer", target, groups, **offered)


def check_targets(config: OptimConfig, steps: int) -> None:
    """Try the optimizer and the schedule that the config names, before a download or a compile."""
    weights = [nn.Parameter(torch.ones(2, 2)), nn.Parameter(torch.ones(2))]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    trials: dict[str, Callable[[], object]] = {
        "optimizer": lambda: build_optimizer([{"params": weights, "weight_decay": 0.0}], config).step(),
        "schedule": lambda: float(config.factor(0, steps)),
    }
    for key, trial in trials.items():
        try:
            trial()
        except (ArithmeticError, TypeError, RuntimeError) as error:
            raise SettingError(f"optim.{key} fails at step 0, the first: {error}") from error


def require_elementwise(config: OptimConfig) -> None:
    """Under FSDP2 the optimizer sees a rank's rows as if they were the weight, which must make no difference."""
    drawn = torch.randn(9, 5, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    start, gradients = drawn[0], drawn[1:]

    whole, state_has_its_shape = _train(start, gradients, config)
    upper, upper_state_has_its_shape = _train(start[:2], gradients[:, :2], config)
    lower, _ = _train(start[2:], gradients[:, 2:], config)

    difference = (torch.cat([upper, lower]) - whole).norm()
    moves_alike = difference <= 1e-6 * (whole - start).norm()
    if not (moves_alike and state_has_its_shape and upper_state_has_its_shape):
        raise SettingError(
            f"{config.label} needs whole weights, and under trainer.strategy=fsdp2 a rank has only some rows.\n"
            "Name an optimizer that works element by element, or set trainer.strategy=ddp."
        )


def _train(start: Tensor, gradients: Tensor, config: OptimConfig) -> tuple[Tensor, bool]:
    """The weight after a step with each gradient, and whether all its state but the scalars has its shape."""
    weight = nn.Parameter(start.clone())
    optimizer = build_optimizer([{"params": [weight], "weight_decay": 0.0}], config)
    for gradient in gradients:
        weight.grad = gradient.clone()
        optimizer.step()
    state = [value for value in optimizer.state[weight].values() if isinstance(value, Tensor) and value.ndim > 0]
    return weight.detach(), all(value.shape == weight.shape for value in state)
