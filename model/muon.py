"""Muon: momentum, then each matrix's update made nearly orthogonal. Matrices of one shape are done as one batch."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from model.hardware import triton_obstacle

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Keller Jordan's coefficients, as in torch.optim.Muon
ITERATIONS = 5


def orthogonalize(updates: Tensor) -> Tensor:
    """Push the singular values of each of [matrices, rows, columns] towards 1."""
    tall = updates.shape[1] > updates.shape[2]
    x = updates / torch.linalg.matrix_norm(updates, keepdim=True).clamp(min=1e-7)
    a, b, c = NEWTON_SCHULZ
    for _ in range(ITERATIONS):
        gram = x.mT @ x if tall else x @ x.mT  # on the short side
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        polynomial.diagonal(dim1=1, dim2=2).add_(a)
        x = x @ polynomial if tall else polynomial @ x
    return x


class Muon(torch.optim.Optimizer):
    """`torch.optim.Muon` with Nesterov momentum and `adjust_lr_fn="match_rms_adamw"`, so AdamW's rates suit it.

    Like fused AdamW, it divides gradients by the tensor `grad_scale`, and changes nothing when the tensor `found_inf`
    is 1. That is how a step is clipped or skipped without waiting for the GPU.
    """

    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None

    def __init__(self, params: Iterable[Any], lr: float, weight_decay: float = 0.1, momentum: float = 0.95) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})
        if any(weight.ndim != 2 for group in self.param_groups for weight in group["params"]):
            raise ValueError("Muon takes only matrices.")

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[weight.shape].append(weight)
            for weights in by_shape.values():
                self._update(weights, group)
        return loss

    def _update(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        like = weights[0]
        scale = like.new_ones(()) if self.grad_scale is None else self.grad_scale
        taken = like.new_ones((), dtype=torch.bool) if self.found_inf is None else self.found_inf == 0
        grads = [weight.grad for weight in weights]
        momenta = [self.state[weight]["momentum_buffer"] for weight in weights]
        advance, apply = _passes(like.device)
        updates = orthogonalize(advance(grads, momenta, scale, taken, group["momentum"]))
        rate = taken * group["lr"]  # a tensor, so that a new rate compiles nothing
        apply([weight.data for weight in weights], updates, rate, group["weight_decay"])


def _advance(grads: list[Any], momenta: list[Tensor], scale: Tensor, taken: Tensor, momentum: float) -> Tensor:
    """Move the momenta, and return the Nesterov directions stacked, in bf16 on a GPU."""
    directions = []
    for grad, average in zip(grads, momenta, strict=True):
        grad = torch.where(taken, grad / scale, average)
        average.lerp_(grad, 1 - momentum)
        directions.append(grad.lerp(average, momentum).to(torch.bfloat16 if grad.is_cuda else grad.dtype))
    return torch.stack(directions)


def _apply(weights: list[Tensor], updates: Tensor, rate: Tensor, weight_decay: float) -> None:
    size = 0.2 * max(updates.shape[1:]) ** 0.5  # gives the update the RMS that AdamW's has
    for weight, update in zip(weights, updates, strict=True):
        weight.sub_(rate * (weight_decay * weight + size * update.to(weight.dtype)))


@functools.cache
def _passes(device: torch.device) -> tuple[Callable[..., Tensor], Callable[..., None]]:
    """`_advance` and `_apply`, each compiled into one pass over the weights where the device allows."""
    if triton_obstacle(device):
        return _advance, _apply
    return torch.compile(_advance, fullgraph=True, dynamic=False), torch.compile(_apply, fullgraph=True, dynamic=False)
