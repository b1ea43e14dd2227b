"""The attention layer with the three products of its projection to q, k and v in fp8.

The backward kernels write that projection's gradient as e5m2 themselves, since a separate pass would cost half of the
gain. They are linear in the gradient that arrives, so scaling that one sets the range of theirs. The output projection
stays in bf16: it is a third the size, and needs as many bytes cast.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from model.attention.backends.triton_backend import Saved, Shape, Triton, launch_backward, triton_attention
from model.backends.fp8 import ALIGNMENT, E5M2, largest, pad_tokens, product, quantize, quantize_normed

# About the largest gradient of attention's output, in units. e5m2 goes 2^8 higher, for keys that many queries attend
# to, and 2^24 lower.
PEAK = 256.0


@torch.library.custom_op("capstan::attention_fp8_backward", mutates_args=())
def _gradients(
    grad_out: Tensor, qkv: Tensor, first: Tensor, last: Tensor, out: Tensor, lse: Tensor, furthest: Tensor,
    heads: int, cap: float, alibi: bool, cap_first: bool, approx_tanh: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The gradient of `qkv` as [tokens, channels], and transposed, with zeros for the tokens of `pad_tokens`."""
    grad, transposed = _empty_gradients(grad_out, qkv)
    transposed[:, len(grad) :].view(torch.uint8).zero_()
    saved = Saved(out, lse, furthest)
    shape = Shape(heads, cap, alibi, cap_first, approx_tanh)
    launch_backward(qkv, first, last, saved, grad_out, grad.view(qkv.shape), shape, transposed)
    return grad, transposed


@_gradients.register_fake
def _empty_gradients(grad_out: Tensor, qkv: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    rows, length, all_heads, head_dim = qkv.shape
    tokens = rows * length
    padded_tokens = tokens + -tokens % ALIGNMENT
    channels = all_heads * head_dim
    return qkv.new_empty(tokens, channels, dtype=E5M2), qkv.new_empty(channels, padded_tokens, dtype=E5M2)


def _gradient_unit(grad: Tensor, to_out: Tensor) -> Tensor:
    """The unit in which `grad @ to_out` reaches about PEAK. It is a power of 2, so that it rounds no weight."""
    column_norm = (to_out.square().sum() / to_out.shape[1]).sqrt()
    unit = largest(grad) * column_norm / PEAK
    return unit.clamp(min=1e-30).log2().round().exp2()


class _Attention(torch.autograd.Function):
    """[rows, length, width] -> [rows * length, width]. `to_out` is [width, heads * head_dim]."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, to_qkv: Tensor, to_out: Tensor, first: Tensor, last: Tensor, shape: Shape
    ) -> Tensor:
        rows, length, _ = x.shape
        tokens = rows * length
        head_dim = to_out.shape[1] // shape.heads

        x8, x_unit = quantize_normed(pad_tokens(x.flatten(0, 1)))
        weight8, weight_unit = quantize(to_qkv)
        qkv = product(x8[:tokens], x_unit, weight8, weight_unit, x.dtype, fast=True)
        qkv = qkv.view(rows, length, -1, head_dim)
        out, lse, furthest = triton_attention(qkv, first, last, *shape)

        ctx.save_for_backward(x8, x_unit, weight8, weight_unit, to_out, qkv, first, last, out, lse, furthest)
        ctx.shape = shape
        return F.linear(out.view(tokens, -1), to_out.to(x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None, None]:
        x8, x_unit, weight8, weight_unit, to_out, qkv, first, last, out, lse, furthest = ctx.saved_tensors
        rows, length = out.shape[:2]

        unit = _gradient_unit(grad, to_out)
        grad_out_in_units = (grad @ (to_out / unit).to(grad.dtype)).view(out.shape)
        grad_qkv, grad_qkv_transposed = _gradients(grad_out_in_units, qkv, first, last, out, lse, furthest, *ctx.shape)

        grad_x = product(grad_qkv, unit, weight8.T, weight_unit, grad.dtype, fast=True).view(rows, length, -1)
        grad_to_qkv = product(grad_qkv_transposed, unit, x8.T, x_unit, torch.float32)
        grad_to_out = (grad.T @ out.view(rows * length, -1)).to(to_out.dtype)
        return grad_x, grad_to_qkv, grad_to_out, None, None, None


def fp8_attention(x: Tensor, to_qkv: Tensor, to_out: Tensor, backend: Triton, plan: tuple[Tensor, Tensor]) -> Tensor:
    """The whole layer, [rows, length, width] -> the same."""
    first, last = plan
    return _Attention.apply(x, to_qkv, to_out, first, last, backend.shape).view(x.shape)
