"""The MLP on the kernels of fused_kernel.py, for bf16 on Hopper."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from model.backends.hardware import is_nvidia, multiprocessors
from model.mlp.backends.fused_kernel import activation_kernel, gradient_kernel


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    registers: int | None = None


# Among the fastest on an H200. Two programs of either fit a multiprocessor.
FORWARD, BACKWARD = Tile(128, 64, 64, 4, 3), Tile(128, 128, 64, 8, 3, 128)


def _tiled(x: Tensor, *block: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(x.contiguous(), list(block))


def _launch(kernel: Any, tensors: tuple[Any, ...], x: Tensor, hidden: int, caps: tuple[float, ...], tile: Tile) -> None:
    kernel(
        *(*tensors, *x.shape, hidden, *caps, is_nvidia(x.device), tile.rows, tile.columns, tile.depth),
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=tile.registers,
    )


@torch.library.custom_op("capstan::project_and_gate", mutates_args=())
def project_and_gate(x: Tensor, gate_up: Tensor, gate_cap: float, up_cap: float) -> tuple[Tensor, Tensor]:
    """x [tokens, width] and gate_up [2 * hidden, width] -> the gate and the activation. A cap of 0 is no cap."""
    outputs, (rows, columns, depth, *_) = _gate_and_activation(x, gate_up), FORWARD
    tensors = _tiled(x, rows, depth), _tiled(gate_up.unflatten(0, (2, -1)), 2, columns, depth)
    tensors += tuple(_tiled(out, rows, columns) for out in outputs)
    programs = 2 * multiprocessors(x.device)
    _launch(activation_kernel[(programs,)], tensors, x, len(gate_up) // 2, (gate_cap, up_cap), FORWARD)
    return outputs


@torch.library.custom_op("capstan::gate_up_gradient", mutates_args=())
def gate_up_gradient(
    grad_out: Tensor, down: Tensor, gate: Tensor, activation: Tensor, gate_cap: float, up_cap: float
) -> Tensor:
    """The gradient of `x @ gate_up.T`, given that of `activation @ down.T`."""
    grad, (rows, columns, depth, *_) = _gradient(grad_out, down), BACKWARD
    tensors = _tiled(grad_out, rows, depth), _tiled(down, depth, columns), gate, activation, grad
    tiles = triton.cdiv(len(gate), rows) * triton.cdiv(gate.shape[1], columns)
    _launch(gradient_kernel[(tiles,)], tensors, grad_out, down.shape[1], (gate_cap, up_cap), BACKWARD)
    return grad


@torch.library.custom_op("capstan::project_and_subtract", mutates_args=("total",))
def _project_and_subtract(total: Tensor, x: Tensor, weight: Tensor) -> None:
    """total = x @ weight.T - total. In place it costs no pass of its own; for a plain addmm, Inductor would copy."""
    total.view(len(x), -1).addmm_(x, weight.T, beta=-1)


@project_and_gate.register_fake
def _gate_and_activation(x: Tensor, gate_up: Tensor, *caps: float) -> tuple[Tensor, Tensor]:
    return x.new_empty(len(x), len(gate_up) // 2), x.new_empty(len(x), len(gate_up) // 2)


@gate_up_gradient.register_fake
def _gradient(grad_out: Tensor, down: Tensor, *rest: object) -> Tensor:
    return grad_out.new_empty(len(grad_out), 2 * down.shape[1])


class _MLP(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, residual: Tensor, x: Tensor, gate_up: Tensor, down: Tensor, gate_cap: float, up_cap: float
    ) -> Tensor:
        gate, activation = project_and_gate(x, gate_up, gate_cap, up_cap)
        ctx.save_for_backward(x, gate_up, down, gate, activation)
        ctx.caps = gate_cap, up_cap
        # Inductor has the norm's kernel write this. A clone it would drop, and then not fuse the norm with its input.
        total = -residual.contiguous()
        _project_and_subtract(total, activation, down)
        return total  # no view of it: Inductor would copy, and torch 2.11 compiles an alias to a gradient of 0

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, None, None]:
        x, gate_up, down, gate, activation = ctx.saved_tensors
        rows = grad.flatten(0, -2)
        grad_hidden = gate_up_gradient(rows, down, gate, activation, *ctx.caps)
        return grad, grad_hidden @ gate_up, grad_hidden.T @ x, rows.T @ activation, None, None


def fused_mlp(
    residual: Tensor, x: Tensor, gate_up: Tensor, down: Tensor, gate_cap: float | None, up_cap: float | None
) -> Tensor:
    """Both widths must be multiples of 8. fp16 has too little range for the division in the backward pass."""
    weights = gate_up.to(x.dtype), down.to(x.dtype)
    return _MLP.apply(residual, x.flatten(0, -2), *weights, float(gate_cap or 0), float(up_cap or 0))
