"""SiTU-GLU alone on the Triton kernels, for layers that have products of their own."""

from typing import Any

import torch
from torch import Tensor

from model.mlp.backends.glu import situ_glu_backward, situ_glu_forward


class _SituGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, gate_cap: float, up_cap: float) -> Tensor:
        ctx.save_for_backward(gate_up)
        ctx.caps = (gate_cap, up_cap)
        return situ_glu_forward(gate_up, gate_cap, up_cap)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (gate_up,) = ctx.saved_tensors
        grad_gate_up, _ = situ_glu_backward(gate_up, grad, *ctx.caps)
        return grad_gate_up, None, None


def triton_situ_glu(gate_up: Tensor, gate_cap: float | None, up_cap: float | None) -> Tensor:
    """[tokens, 2 * width] -> [tokens, width]"""
    return _SituGLU.apply(gate_up, float(gate_cap or 0), float(up_cap or 0))
