"""A tanh that Inductor lowers to the PTX instruction `tanh.approx.f32`, whose relative error is 2^-11.

It is the exact tanh in uncompiled code, and in compiled code for any device but an NVIDIA GPU.
"""

from typing import Any

import torch
from torch import Tensor
from torch._inductor.lowering import make_pointwise, register_lowering
from torch._inductor.virtualized import ops


@torch.library.custom_op("capstan::approx_tanh", mutates_args=())
def _op(x: Tensor) -> Tensor:
    return torch.tanh(x)


@_op.register_fake
def _empty_output(x: Tensor) -> Tensor:
    return torch.empty_like(x)


@_op.register_vmap
def _batched(info: object, in_dims: tuple[int | None], x: Tensor) -> tuple[Tensor, int | None]:
    return torch.tanh(x), in_dims[0]


@register_lowering(torch.ops.capstan.approx_tanh)
def _lower(x: Any) -> Any:
    """The op in Inductor's own terms."""

    def instruction(value: Any) -> Any:
        return ops.inline_asm_elementwise(value, asm="tanh.approx.f32 $0, $1;")

    on_nvidia = x.get_device().type == "cuda" and torch.version.hip is None
    return make_pointwise(instruction if on_nvidia else ops.tanh)(x)


class _ApproxTanh(torch.autograd.Function):
    """Flex maps score mods with vmap, which a custom op's own autograd formula does not support."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return torch.ops.capstan.approx_tanh(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (y,) = ctx.saved_tensors
        return grad * (1 - y * y)


def approx_tanh(x: Tensor) -> Tensor:
    return _ApproxTanh.apply(x)
