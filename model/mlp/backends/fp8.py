"""The MLP with all six of its products in fp8.

A separate pass to scale and cast the wide tensors costs more than fp8 gains, so their scales must be known before they
exist, and the SiTU-GLU kernels write fp8 themselves. The activation is bounded by the product of the two caps. Its
gradient shares the scale of the gradient that arrives, and is stored as e5m2, whose range has room on both sides.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from model.backends.fp8 import E4M3, E4M3_MAX, E5M2, product, quantize, quantize_normed
from model.backends.fp8 import INPUT_SCALE as INPUT_SCALE
from model.mlp.backends.glu import TILE, launch, triton_mlp
from model.mlp.backends.glu_kernel import situ_glu_backward_kernel, situ_glu_kernel

TRANSPOSING_TILE = (64, 64, 8)


@torch.library.custom_op("capstan::situ_glu_fp8", mutates_args=())
def _activation(gate_up: Tensor, gate_cap: float, up_cap: float) -> Tensor:
    out = _empty_activation(gate_up)
    launch(situ_glu_kernel, gate_up, (out,), (gate_cap, up_cap), E4M3_MAX / (gate_cap * up_cap), TILE)
    return out


@torch.library.custom_op("capstan::situ_glu_fp8_backward", mutates_args=())
def _gradients(gate_up: Tensor, grad_out: Tensor, gate_cap: float, up_cap: float) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient of `gate_up`, the activation transposed, and the gradient transposed."""
    outputs, scale = _empty_gradients(gate_up), E4M3_MAX / (gate_cap * up_cap)
    launch(
        situ_glu_backward_kernel,
        gate_up,
        (grad_out.contiguous(), *outputs),
        (gate_cap, up_cap),
        scale,
        TRANSPOSING_TILE,
    )
    return outputs


@_activation.register_fake
def _empty_activation(gate_up: Tensor, *rest: object) -> Tensor:
    return gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2, dtype=E4M3)


@_gradients.register_fake
def _empty_gradients(gate_up: Tensor, *rest: object) -> tuple[Tensor, Tensor, Tensor]:
    tokens, both = gate_up.shape
    grad, transposed = gate_up.new_empty(tokens, both, dtype=E5M2), gate_up.new_empty(both, tokens, dtype=E5M2)
    return grad, gate_up.new_empty(both // 2, tokens, dtype=E4M3), transposed


class _MLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate_up: Tensor, down: Tensor, gate_cap: float, up_cap: float) -> Tensor:
        (x8, x_unit), hidden_unit = quantize_normed(x), gate_up.new_full((), gate_cap * up_cap / E4M3_MAX)
        (gate_up8, gate_up_unit), (down8, down_unit) = quantize(gate_up), quantize(down)
        hidden = product(x8, x_unit, gate_up8, gate_up_unit, x.dtype, fast=True)
        ctx.save_for_backward(x8, x_unit, hidden, hidden_unit, gate_up8, gate_up_unit, down8, down_unit)
        ctx.caps = gate_cap, up_cap
        return product(_activation(hidden, gate_cap, up_cap), hidden_unit, down8, down_unit, x.dtype, fast=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        x8, x_unit, hidden, hidden_unit, gate_up8, gate_up_unit, down8, down_unit = ctx.saved_tensors
        grad8, unit = quantize(grad)
        in_units = product(grad8, torch.ones_like(unit), down8.T, down_unit, grad.dtype, fast=True)
        grad_hidden, activation_t, grad_hidden_t = _gradients(hidden, in_units, *ctx.caps)
        return (
            product(grad_hidden, unit, gate_up8.T, gate_up_unit, grad.dtype, fast=True),
            product(grad_hidden_t, unit, x8.T, x_unit, torch.float32),
            product(grad8.T, unit, activation_t, hidden_unit, torch.float32),
            None,
            None,
        )


def fp8_mlp(
    residual: Tensor, x: Tensor, gate_up: Tensor, down: Tensor, gate_cap: float | None, up_cap: float | None
) -> Tensor:
    """Without gradients it runs in x's dtype, so that validation scores the weights as a checkpoint's user will."""
    if not torch.is_grad_enabled():
        return triton_mlp(residual, x, gate_up, down, gate_cap, up_cap)
    assert gate_cap and up_cap
    rows = x.flatten(0, -2)
    padded = F.pad(rows, (0, 0, 0, -len(rows) % 16)) if len(rows) % 16 else rows
    return residual + _MLP.apply(padded, gate_up, down, float(gate_cap), float(up_cap))[: len(rows)].view(x.shape)
