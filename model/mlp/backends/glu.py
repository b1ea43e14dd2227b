"""The MLP on the Triton SiTU-GLU kernels."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from model.backends.hardware import is_nvidia
from model.mlp.backends.glu_kernel import situ_glu_backward_kernel, situ_glu_kernel

TILE = (2, 512, 4)  # rows, columns, warps


def launch(
    kernel: triton.KernelInterface,
    gate_up: Tensor,
    others: tuple[Tensor | None, ...],
    caps: tuple[float, float],
    out_scale: float,
    tile: tuple[int, int, int],
) -> None:
    """Run a kernel of glu_kernel.py. `others` are its tensors after `gate_up`, and `caps` the gate's and the up's."""
    tokens = len(gate_up)
    width = gate_up.shape[1] // 2
    rows, columns, warps = tile
    grid = (triton.cdiv(tokens, rows) * triton.cdiv(width, columns),)
    writes_fp8 = any(other is not None and other.itemsize == 1 for other in others)
    approx = writes_fp8 and is_nvidia(gate_up.device)
    kernel[grid](gate_up.contiguous(), *others, tokens, width, *caps, out_scale, rows, columns, approx, num_warps=warps)


@torch.library.custom_op("capstan::situ_glu", mutates_args=())
def situ_glu_forward(gate_up: Tensor, gate_cap: float, up_cap: float) -> Tensor:
    """[tokens, 2 * width] -> [tokens, width]. A cap of 0 is no cap."""
    out = _empty_output(gate_up)
    launch(situ_glu_kernel, gate_up, (out,), (gate_cap, up_cap), 1.0, TILE)
    return out


@torch.library.custom_op("capstan::situ_glu_backward", mutates_args=())
def situ_glu_backward(gate_up: Tensor, grad_out: Tensor, gate_cap: float, up_cap: float) -> tuple[Tensor, Tensor]:
    """The gradient of `gate_up`, and the forward output once more."""
    grad, out = _empty_gradient_and_output(gate_up)
    others = (grad_out.contiguous(), grad, out, None)  # no transposed copy
    launch(situ_glu_backward_kernel, gate_up, others, (gate_cap, up_cap), 1.0, TILE)
    return grad, out


@situ_glu_forward.register_fake
def _empty_output(gate_up: Tensor, *rest: object) -> Tensor:
    return gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)


@situ_glu_backward.register_fake
def _empty_gradient_and_output(gate_up: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    return gate_up.new_empty(gate_up.shape), _empty_output(gate_up)


class _GateAndProject(torch.autograd.Function):
    """SiTU-GLU together with the down projection, which would otherwise keep the activation for its gradient."""

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, down: Tensor, gate_cap: float, up_cap: float) -> Tensor:
        ctx.save_for_backward(gate_up, down)
        ctx.caps = gate_cap, up_cap
        return F.linear(situ_glu_forward(gate_up, gate_cap, up_cap), down)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        gate_up, down = ctx.saved_tensors
        grad_gate_up, activation = situ_glu_backward(gate_up, grad @ down, *ctx.caps)
        grad_down = grad.T @ activation
        return grad_gate_up, grad_down, None, None


def triton_mlp(
    residual: Tensor, x: Tensor, gate_up: Tensor, down: Tensor, gate_cap: float | None, up_cap: float | None
) -> Tensor:
    hidden = F.linear(x.flatten(0, -2), gate_up.to(x.dtype))
    out = _GateAndProject.apply(hidden, down.to(x.dtype), float(gate_cap or 0), float(up_cap or 0))
    return residual + out.view(x.shape)
