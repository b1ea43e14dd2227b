"""The attention layer with the three products of its projection to q, k and v in fp8.

The backward kernels write that projection's gradient as e5m2 themselves, since a separate pass would cost half of the
gain. They are linear in the gradient that arrives, so scaling that one sets the range of theirs. The output projection
stays in bf16: it is a third the size, and needs as many bytes cast.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from model.attention.backends.triton_backend import Saved, Shape, launch_backward, triton_attention
from model.backends.fp8 import E5M2, largest, product, quantize, quantize_normed

# About the largest gradient of attention's output, in units. e5m2 goes 2^8 higher, for keys that many queries attend
# to, and 2^24 lower.
PEAK = 256.0


@torch.library.custom_op("capstan::attention_fp8_backward", mutates_args=())
def _gradients(
    grad_out: Tensor, qkv: Tensor, first: Tensor, last: Tensor, out: Tensor, lse: Tensor, furthest: Tensor,
    heads: int, cap: float, alibi: bool, cap_first: bool, approx_tanh: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The gradient of `qkv` as [tokens, channels], and transposed, with zeros up to a multiple of 16 tokens."""
    grad, transposed = _empty_gradients(grad_out, qkv)
    transposed[:, len(grad) :].view(torch.uint8).zero_()
    saved, shape = Saved(out, lse, furthest), Shape(heads, cap, alibi, cap_first, approx_tanh)
    launch_backward(qkv, first, last, saved, grad_out, grad.view(qkv.shape), shape, transposed)
    return grad, transposed


@_gradients.register_fake
def _empty_gradients(grad_out: Tensor, qkv: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    tokens, channels = qkv.shape[0] * qkv.shape[1], qkv.shape[2] * qkv.shape[3]
    return qkv.new_empty(tokens, channels, dtype=E5M2), qkv.new_empty(channels, tokens + -tokens % 16, dtype=E5M2)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, to_qkv: Tensor, to_out: Tensor, first: Tensor, last: Tensor, shape: Shape
    ) -> Tensor:
        (rows, length, width), tokens = x.shape, x.flatten(0, 1)
        padded = F.pad(tokens, (0, 0, 0, -len(tokens) % 16)) if len(tokens) % 16 else tokens
        (x8, x_unit), (weight8, weight_unit) = quantize_normed(padded), quantize(to_qkv)
        qkv = product(x8[: len(tokens)], x_unit, weight8, weight_unit, x.dtype, fast=True)
        qkv = qkv.view(rows, length, -1, width // shape.heads)
        saved = triton_attention(qkv, first, last, *shape)
        ctx.save_for_backward(x8, x_unit, weight8, weight_unit, to_out, qkv, first, last, *saved)
        ctx.shape = shape
        return F.linear(saved[0].view(-1, width), to_out.to(x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None, None]:
        x8, x_unit, weight8, weight_unit, to_out, qkv, first, last, out, lse, furthest = ctx.saved_tensors
        column = (to_out.square().sum() / len(to_out)).sqrt()
        unit = (largest(grad) * column / PEAK).clamp(min=1e-30).log2().round().exp2()  # so that it rounds no weight
        in_units = (grad @ (to_out / unit).to(grad.dtype)).view(out.shape)
        grad8, grad8_t = _gradients(in_units, qkv, first, last, out, lse, furthest, *ctx.shape)
        return (
            product(grad8, unit, weight8.T, weight_unit, grad.dtype, fast=True).view(*out.shape[:2], -1),
            product(grad8_t, unit, x8.T, x_unit, torch.float32),
            (grad.T @ out.view(grad.shape)).to(to_out.dtype),
            None,
            None,
            None,
        )


def fp8_attention(x: Tensor, to_qkv: Tensor, to_out: Tensor, backend: Any, plan: tuple[Tensor, Tensor]) -> Tensor:
    return _Attention.apply(x, to_qkv, to_out, *plan, backend.shape).view(x.shape)
