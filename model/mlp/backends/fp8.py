"""The MLP with all six of its products in fp8.

A separate pass to scale and cast the wide tensors costs more than fp8 gains, so their scales must be known before they
exist, and the SiTU-GLU kernels write fp8 themselves. The activation is bounded by the product of the two caps. Its
gradient shares the scale of the gradient that arrives, and is stored as e5m2, whose range has room on both sides.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from model.backends.fp8 import E4M3, E4M3_MAX, E5M2, pad_tokens, product, quantize, quantize_normed
from model.backends.fp8 import INPUT_SCALE as INPUT_SCALE
from model.mlp.backends.glu import TILE, launch, triton_mlp
from model.mlp.backends.glu_kernel import situ_glu_backward_kernel, situ_glu_kernel

TRANSPOSING_TILE = (64, 64, 8)  # rows, columns, warps


def _activation_scale(gate_cap: float, up_cap: float) -> float:
    """It takes the largest possible activation to the top of e4m3."""
    return E4M3_MAX / (gate_cap * up_cap)


@torch.library.custom_op("capstan::situ_glu_fp8", mutates_args=())
def _activation(gate_up: Tensor, gate_cap: float, up_cap: float) -> Tensor:
    out = _empty_activation(gate_up)
    launch(situ_glu_kernel, gate_up, (out,), (gate_cap, up_cap), _activation_scale(gate_cap, up_cap), TILE)
    return out


@torch.library.custom_op("capstan::situ_glu_fp8_backward", mutates_args=())
def _gradients(gate_up: Tensor, grad_out: Tensor, gate_cap: float, up_cap: float) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient of `gate_up`, the activation transposed, and the gradient transposed."""
    outputs = _empty_gradients(gate_up)
    others = (grad_out.contiguous(), *outputs)
    scale = _activation_scale(gate_cap, up_cap)
    launch(situ_glu_backward_kernel, gate_up, others, (gate_cap, up_cap), scale, TRANSPOSING_TILE)
    return outputs


@_activation.register_fake
def _empty_activation(gate_up: Tensor, *rest: object) -> Tensor:
    return gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2, dtype=E4M3)


@_gradients.register_fake
def _empty_gradients(gate_up: Tensor, *rest: object) -> tuple[Tensor, Tensor, Tensor]:
    tokens, channels = gate_up.shape
    grad = gate_up.new_empty(tokens, channels, dtype=E5M2)
    grad_transposed = gate_up.new_empty(channels, tokens, dtype=E5M2)
    activation_transposed = gate_up.new_empty(channels // 2, tokens, dtype=E4M3)
    return grad, activation_transposed, grad_transposed


class _MLP(torch.autograd.Function):
    """On [tokens, width]. A name that ends in 8 holds fp8 values, which count in the unit beside them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gate_up: Tensor, down: Tensor, gate_cap: float, up_cap: float) -> Tensor:
        x8, x_unit = quantize_normed(x)
        activation_unit = gate_up.new_full((), gate_cap * up_cap / E4M3_MAX)
        gate_up8, gate_up_unit = quantize(gate_up)
        down8, down_unit = quantize(down)

        hidden = product(x8, x_unit, gate_up8, gate_up_unit, x.dtype, fast=True)
        activation8 = _activation(hidden, gate_cap, up_cap)
        ctx.save_for_backward(x8, x_unit, hidden, activation_unit, gate_up8, gate_up_unit, down8, down_unit)
        ctx.caps = gate_cap, up_cap
        return product(activation8, activation_unit, down8, down_unit, x.dtype, fast=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        x8, x_unit, hidden, activation_unit, gate_up8, gate_up_unit, down8, down_unit = ctx.saved_tensors
        grad8, unit = quantize(grad)
        grad_activation_in_units = product(grad8, torch.ones_like(unit), down8.T, down_unit, grad.dtype, fast=True)
        grad_hidden8, activation8_transposed, grad_hidden8_transposed = _gradients(
            hidden, grad_activation_in_units, *ctx.caps
        )

        grad_x = product(grad_hidden8, unit, gate_up8.T, gate_up_unit, grad.dtype, fast=True)
        grad_gate_up = product(grad_hidden8_transposed, unit, x8.T, x_unit, torch.float32)
        grad_down = product(grad8.T, unit, activation8_transposed, activation_unit, torch.float32)
        return grad_x, grad_gate_up, grad_down, None, None


def fp8_mlp(
    residual: Tensor, x: Tensor, gate_up: Tensor, down: Tensor, gate_cap: float | None, up_cap: float | None
) -> Tensor:
    """Without gradients it runs in x's dtype, so that validation scores the weights as a checkpoint's user will."""
    if not torch.is_grad_enabled():
        return triton_mlp(residual, x, gate_up, down, gate_cap, up_cap)
    return add_fp8_mlp(_MLP.apply, residual, x, gate_up, down, gate_cap, up_cap)


def add_fp8_mlp(
    mlp: Callable[..., Tensor],
    residual: Tensor,
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_cap: float | None,
    up_cap: float | None,
) -> Tensor:
    """residual + mlp(x), where `mlp` takes [tokens, width] with as many tokens as fp8 products can sum over."""
    assert gate_cap and up_cap
    tokens = x.flatten(0, -2)
    out = mlp(pad_tokens(tokens), gate_up, down, float(gate_cap), float(up_cap))
    return residual + out[: len(tokens)].view(x.shape)
