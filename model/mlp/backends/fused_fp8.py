"""The MLP of fp8.py on the kernels of fused_fp8_kernel.py, for Hopper."""

from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from model.backends.fp8 import E4M3, E4M3_MAX, E5M2, product, quantize, quantize_normed
from model.backends.fp8_kernel import quantize_both_ways, transpose
from model.backends.hardware import multiprocessors
from model.mlp.backends.fp8 import add_fp8_mlp
from model.mlp.backends.fused import Tile, cap_arguments, fused_mlp, size_arguments
from model.mlp.backends.fused_fp8_kernel import fp8_activation_kernel, fp8_gradient_kernel

# Among the fastest on an H100. Two programs of either fit a multiprocessor.
FORWARD = Tile(rows=128, columns=64, depth=64, warps=4, stages=5)
BACKWARD = Tile(rows=128, columns=128, depth=64, warps=8, stages=4, registers=128)
STEEPEST_OPENING = 1.125  # no cap makes cap(gate) * sigmoid(gate) steeper than SiLU, whose slope reaches 1.1


def _tiled(x: Tensor, *block: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(x, list(block))  # no copy, since outputs are addressed through views


def _halves(x: Tensor) -> Tensor:
    """[tokens, 2 * hidden] as [2, tokens, hidden]"""
    return x.unflatten(1, (2, -1)).transpose(0, 1)


def _units(gate_cap: float, up_cap: float) -> tuple[float, float]:
    """Of the activation and of its slopes. They take the largest possible values to the top of e4m3."""
    return gate_cap * up_cap / E4M3_MAX, max(STEEPEST_OPENING * up_cap, gate_cap) / E4M3_MAX


@torch.library.custom_op("capstan::project_and_gate_fp8", mutates_args=())
def project_and_gate(
    x: Tensor, gate_up: Tensor, unit: Tensor, gate_cap: float, up_cap: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """x [tokens, width] and gate_up [2 * hidden, width] -> the activation, its transpose, its slopes, and x transposed.

    That last is made here, since Inductor would write x once for each op that reads it.
    """
    tile = FORWARD
    hidden = len(gate_up) // 2
    activation, transposed, slopes, _ = _empty_activations(x, gate_up)
    activation_unit, slope_unit = _units(gate_cap, up_cap)
    fp8_activation_kernel[(2 * multiprocessors(x.device),)](
        x=_tiled(x.contiguous(), tile.rows, tile.depth),
        gate_up=_tiled(gate_up.contiguous().unflatten(0, (2, hidden)), 2, tile.columns, tile.depth),
        unit_ptr=unit,
        activations=_tiled(activation, tile.rows, tile.columns),
        transposed=_tiled(transposed, tile.columns, tile.rows),
        slopes=_tiled(_halves(slopes), 1, tile.rows, tile.columns),
        SCALE=1 / activation_unit,
        SLOPE_SCALE=1 / slope_unit,
        **cap_arguments(gate_cap, up_cap, x.device),
        **size_arguments(x, hidden, tile),
    )
    return activation, transposed, slopes, transpose(x)


@torch.library.custom_op("capstan::gate_up_gradient_fp8", mutates_args=())
def gate_up_gradient(grad_out: Tensor, down: Tensor, unit: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
    """(grad_out @ down.T) * unit * slopes as [tokens, 2 * hidden], and transposed."""
    tile = BACKWARD
    hidden = len(down)
    grad, transposed = _empty_gradients(grad_out, down)
    fp8_gradient_kernel[(2 * multiprocessors(grad_out.device),)](
        grad_out=_tiled(grad_out.contiguous(), tile.rows, tile.depth),
        down=_tiled(down.contiguous(), tile.columns, tile.depth),
        unit_ptr=unit,
        slopes=_tiled(_halves(slopes), 1, tile.rows, tile.columns),
        grad=_tiled(_halves(grad), 1, tile.rows, tile.columns),
        transposed=_tiled(transposed.unflatten(0, (2, hidden)), 1, tile.columns, tile.rows),
        **size_arguments(grad_out, hidden, tile),
    )
    return grad, transposed


@project_and_gate.register_fake
def _empty_activations(x: Tensor, gate_up: Tensor, *rest: object) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    tokens, hidden = len(x), len(gate_up) // 2
    activation = x.new_empty(tokens, hidden, dtype=E4M3)
    transposed = x.new_empty(hidden, tokens, dtype=E4M3)
    slopes = x.new_empty(tokens, 2 * hidden, dtype=E4M3)
    return activation, transposed, slopes, x.new_empty(x.shape[::-1])


@gate_up_gradient.register_fake
def _empty_gradients(grad_out: Tensor, down: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    tokens, channels = len(grad_out), 2 * len(down)
    return grad_out.new_empty(tokens, channels, dtype=E5M2), grad_out.new_empty(channels, tokens, dtype=E5M2)


class _MLP(torch.autograd.Function):
    """On [tokens, width]. A name that ends in 8 holds fp8 values, which count in the unit beside them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gate_up: Tensor, down: Tensor, gate_cap: float, up_cap: float) -> Tensor:
        x8, x_unit = quantize_normed(x)
        gate_up8, gate_up_unit = quantize(gate_up)
        down8, down_unit = quantize(down)
        activation_unit, ctx.slope_unit = _units(gate_cap, up_cap)
        unit = torch.full_like(x_unit, activation_unit)

        outputs = project_and_gate(x8, gate_up8, x_unit * gate_up_unit, gate_cap, up_cap)
        activation8, transposed8, slopes8, x8_transposed = outputs
        weights = gate_up8, gate_up_unit, down8, down_unit
        ctx.save_for_backward(x8_transposed, x_unit, transposed8, unit, slopes8, *weights)
        return product(activation8, unit, down8, down_unit, x.dtype, fast=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        x8_transposed, x_unit, activation8_transposed, activation_unit, slopes8, *weights = ctx.saved_tensors
        gate_up8, gate_up_unit, down8, down_unit = weights
        grad8, grad8_transposed, unit = quantize_both_ways(grad)
        grad_hidden8, grad_hidden8_transposed = gate_up_gradient(
            grad8, down8.T.contiguous(), down_unit * ctx.slope_unit, slopes8
        )

        grad_x = product(grad_hidden8, unit, gate_up8.T, gate_up_unit, grad.dtype, fast=True)
        grad_gate_up = product(grad_hidden8_transposed, unit, x8_transposed, x_unit, torch.float32)
        grad_down = product(grad8_transposed, unit, activation8_transposed, activation_unit, torch.float32)
        return grad_x, grad_gate_up, grad_down, None, None


def fused_fp8_mlp(
    residual: Tensor, x: Tensor, gate_up: Tensor, down: Tensor, gate_cap: float | None, up_cap: float | None
) -> Tensor:
    """Without gradients it runs in x's dtype, so that validation scores the weights as a checkpoint's user will."""
    if not torch.is_grad_enabled():
        return fused_mlp(residual, x, gate_up, down, gate_cap, up_cap)
    return add_fp8_mlp(_MLP.apply, residual, x, gate_up, down, gate_cap, up_cap)
