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
FORWARD = Tile(rows=128, columns=64, depth=64, warps=4, stages=3)
BACKWARD = Tile(rows=128, columns=128, depth=64, warps=8, stages=3, registers=128)


def _tiled(x: Tensor, *block: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(x.contiguous(), list(block))


def size_arguments(x: Tensor, hidden: int, tile: Tile) -> dict[str, int | None]:
    """The arguments that every fused kernel takes, those in fp8 too."""
    tokens, width = x.shape
    return {
        "tokens": tokens,
        "WIDTH": width,
        "HIDDEN": hidden,
        "ROWS": tile.rows,
        "COLUMNS": tile.columns,
        "DEPTH": tile.depth,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        "maxnreg": tile.registers,
    }


def cap_arguments(gate_cap: float, up_cap: float, device: torch.device) -> dict[str, float]:
    """The arguments of those that compute SiTU-GLU."""
    return {"GATE_CAP": gate_cap, "UP_CAP": up_cap, "APPROX": is_nvidia(device)}


@torch.library.custom_op("capstan::project_and_gate", mutates_args=())
def project_and_gate(x: Tensor, gate_up: Tensor, gate_cap: float, up_cap: float) -> tuple[Tensor, Tensor]:
    """x [tokens, width] and gate_up [2 * hidden, width] -> the gate and the activation. A cap of 0 is no cap."""
    tile = FORWARD
    hidden = len(gate_up) // 2
    gate, activation = _empty_gate_and_activation(x, gate_up)
    programs = 2 * multiprocessors(x.device)
    activation_kernel[(programs,)](
        x=_tiled(x, tile.rows, tile.depth),
        gate_up=_tiled(gate_up.unflatten(0, (2, hidden)), 2, tile.columns, tile.depth),
        gates=_tiled(gate, tile.rows, tile.columns),
        activations=_tiled(activation, tile.rows, tile.columns),
        **cap_arguments(gate_cap, up_cap, x.device),
        **size_arguments(x, hidden, tile),
    )
    return gate, activation


@torch.library.custom_op("capstan::gate_up_gradient", mutates_args=())
def gate_up_gradient(
    grad_out: Tensor, down: Tensor, gate: Tensor, activation: Tensor, gate_cap: float, up_cap: float
) -> Tensor:
    """The gradient of `x @ gate_up.T`, given that of `activation @ down.T`."""
    tile = BACKWARD
    tokens, hidden = gate.shape
    grad = _empty_gradient(grad_out, down)
    programs = triton.cdiv(tokens, tile.rows) * triton.cdiv(hidden, tile.columns)
    gradient_kernel[(programs,)](
        grad_out=_tiled(grad_out, tile.rows, tile.depth),
        down=_tiled(down, tile.depth, tile.columns),
        gates_ptr=gate,
        activations_ptr=activation,
        grad_ptr=grad,
        **cap_arguments(gate_cap, up_cap, grad_out.device),
        **size_arguments(grad_out, hidden, tile),
    )
    return grad


@torch.library.custom_op("capstan::project_and_subtract", mutates_args=("total",))
def _project_and_subtract(total: Tensor, x: Tensor, weight: Tensor) -> None:
    """total = x @ weight.T - total. In place it costs no pass of its own; for a plain addmm, Inductor would copy."""
    total.view(len(x), -1).addmm_(x, weight.T, beta=-1)


@project_and_gate.register_fake
def _empty_gate_and_activation(x: Tensor, gate_up: Tensor, *caps: float) -> tuple[Tensor, Tensor]:
    shape = (len(x), len(gate_up) // 2)
    return x.new_empty(shape), x.new_empty(shape)


@gate_up_gradient.register_fake
def _empty_gradient(grad_out: Tensor, down: Tensor, *rest: object) -> Tensor:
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
        grad_out = grad.flatten(0, -2)
        grad_hidden = gate_up_gradient(grad_out, down, gate, activation, *ctx.caps)
        grad_x = grad_hidden @ gate_up
        grad_gate_up = grad_hidden.T @ x
        grad_down = grad_out.T @ activation
        return grad, grad_x, grad_gate_up, grad_down, None, None


def fused_mlp(
    residual: Tensor, x: Tensor, gate_up: Tensor, down: Tensor, gate_cap: float | None, up_cap: float | None
) -> Tensor:
    """Both widths must be multiples of 8. fp16 has too little range for the division in the backward pass."""
    gate_up = gate_up.to(x.dtype)
    down = down.to(x.dtype)
    return _MLP.apply(residual, x.flatten(0, -2), gate_up, down, float(gate_cap or 0), float(up_cap or 0))
