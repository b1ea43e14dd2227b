"""Linear cross-entropy with z-loss, and token log-probabilities, on top of the chunked pass over the head."""

from typing import Any

import torch
from torch import Tensor

from losses.backends import default_path
from losses.backends.chunked import head_pass
from losses.reference import IGNORE_INDEX

CHUNK_ROWS = 4096  # smaller chunks leave an H100's products short of full speed
FP16_BOOST = 1024.0  # a probability of 1 / 50304 is below fp16's smallest normal number


def linear_cross_entropy(
    states: Tensor,
    weight: Tensor,
    targets: Tensor,
    z_loss_coefficient: float = 1e-4,
    ignore_index: int = IGNORE_INDEX,
    *,
    divisor: Tensor | float | None = None,
    chunk_rows: int = CHUNK_ROWS,
    path: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """(objective, cross_entropy, z_loss) of `logits = states @ weight.T`; the last two are detached.

    cross_entropy = mean(lse - logits[target]), z_loss = mean(lse^2), objective = cross_entropy + coefficient * z_loss.
    The means are over the valid targets, or else sums over `divisor`. The products run in the dtype of `states`.
    `path` names a backend; by default it is the fastest that runs here.
    """
    rows, flat_targets, valid = _as_rows(states, targets, ignore_index)
    needs_gradients = torch.is_grad_enabled() and (states.requires_grad or weight.requires_grad)
    path = path or default_path(states.device, states.dtype)
    objective, cross_entropy, z_loss = _LossSums.apply(
        rows, weight, flat_targets, valid, float(z_loss_coefficient), chunk_rows, path, needs_gradients
    )
    if divisor is None:
        divisor = valid.sum().clamp(min=1)
    return objective / divisor, cross_entropy.detach() / divisor, z_loss.detach() / divisor


def linear_token_logprobs(
    states: Tensor,
    weight: Tensor,
    targets: Tensor,
    ignore_index: int = IGNORE_INDEX,
    *,
    chunk_rows: int = CHUNK_ROWS,
    path: str | None = None,
) -> Tensor:
    """`logits[target] - lse` in fp32, in the shape of `targets`, and 0 where they are ignored. Differentiable."""
    rows, flat_targets, valid = _as_rows(states, targets, ignore_index)
    path = path or default_path(states.device, states.dtype)
    logprobs = _TokenLogprobs.apply(rows, weight, flat_targets, valid, chunk_rows, path)
    return logprobs.view(targets.shape)


def gradient_boost(dtype: torch.dtype) -> float:
    """What the logits' gradient is multiplied by while it is held in `dtype`."""
    return FP16_BOOST if dtype == torch.float16 else 1.0


def scale_gradients(grad_states: Tensor, grad_weight: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    # With no dimension, `scale` would be rounded to the states' dtype before the product.
    scaled_states = torch.mul(grad_states, scale.view(1), out=torch.empty_like(grad_states))
    return scaled_states, grad_weight * scale


def _as_rows(states: Tensor, targets: Tensor, ignore_index: int) -> tuple[Tensor, Tensor, Tensor]:
    """States [rows, width], targets with 0 in place of the ignored ones, and which are valid."""
    if states.shape[:-1] != targets.shape:
        raise ValueError(f"States {tuple(states.shape)} need one target each, not {tuple(targets.shape)}.")
    targets = targets.flatten()
    valid = targets != ignore_index
    return states.reshape(-1, states.shape[-1]), targets.long() * valid, valid


class _LossSums(torch.autograd.Function):
    """Sums over the valid rows. The gradients are made in the forward pass, while each chunk's logits are there."""

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        targets: Tensor,
        valid: Tensor,
        z: float,
        chunk_rows: int,
        path: str,
        needs_gradients: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.boost = gradient_boost(states.dtype)
        row_weights = None
        if needs_gradients:
            row_weights = valid.to(torch.promote_types(states.dtype, torch.float32)) * ctx.boost
        lse, picked, grad_states, grad_weight = head_pass(states, weight, targets, row_weights, z, chunk_rows, path)
        ctx.save_for_backward(grad_states, grad_weight)

        cross_entropy = torch.where(valid, lse - picked, 0).sum()
        z_loss = torch.where(valid, lse.square(), 0).sum() if z else torch.zeros_like(cross_entropy)
        ctx.mark_non_differentiable(cross_entropy, z_loss)
        return cross_entropy + z * z_loss, cross_entropy, z_loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
        grad_states, grad_weight = ctx.saved_tensors
        grad_states, grad_weight = scale_gradients(grad_states, grad_weight, grad / ctx.boost)
        return grad_states, grad_weight, None, None, None, None, None, None


class _TokenLogprobs(torch.autograd.Function):
    """Each row has its own upstream gradient, so the backward pass makes the logits again."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, targets: Tensor, valid: Tensor, chunk_rows: int, path: str
    ) -> Tensor:
        ctx.save_for_backward(states, weight, targets, valid)
        ctx.chunk_rows = chunk_rows
        ctx.path = path
        lse, picked, _, _ = head_pass(states, weight, targets, None, 0.0, chunk_rows, path)
        return torch.where(valid, picked - lse, 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, targets, valid = ctx.saved_tensors
        grad = torch.where(valid, grad, 0)
        # The pass holds the logits' gradient in the states' dtype, so its row weights are brought into that range.
        scale = grad.abs().max().clamp(min=1e-30) / gradient_boost(states.dtype)
        row_weights = -grad / scale
        _, _, grad_states, grad_weight = head_pass(states, weight, targets, row_weights, 0.0, ctx.chunk_rows, ctx.path)
        grad_states, grad_weight = scale_gradients(grad_states, grad_weight, scale)
        return grad_states, grad_weight, None, None, None, None
