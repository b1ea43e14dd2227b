"""The attention layer with the three products of its projection to q, k and v in fp8.

The backward kernels write that projection's gradient as e5m2 themselves, since a separate pass would cost half of the
gain. They are linear in the gradient that arrives, so scaling that one sets the range of theirs. The output projection
stays in bf16: it is a third the size, and needs as many bytes cast.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from model.attention.backends import triton_backend
from model.attention.backends.projection import NO_SWITCHES, Switches, switched
from model.attention.backends.shift_kernel import shift_back
from model.attention.backends.tiles import triton_tiles
from model.attention.backends.triton_backend import Parts, Saved, Shape, Triton, empty_outputs, split_heads
from model.attention.backends.triton_backend import triton_attention as triton_attention
from model.backends.fp8 import ALIGNMENT, E5M2, largest, pad_tokens, product, quantize, quantize_normed
from model.backends.fp8_kernel import transpose

# About the largest gradient of attention's output, in units. e5m2 goes 2^8 higher, for keys that many queries attend
# to, and 2^24 lower.
PEAK = 256.0


@torch.library.custom_op("capstan::gated_attention", mutates_args=())
def _attend(
    q: Tensor, k: Tensor, v: Tensor, first: Tensor, gate: Tensor | None,
    heads: int, cap: float, alibi: bool, cap_first: bool, approx_tanh: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    out, lse, furthest = _empty_outputs(q, k, v, first)
    shape = Shape(heads, cap, alibi, cap_first, approx_tanh)
    tiles = triton_tiles(q.device, q.dtype, q.shape[3])
    triton_backend.launch_forward(Parts(q, k, v), first, Saved(out, lse, furthest, gate), shape, tiles.forward)
    return out, lse, furthest


@torch.library.custom_op("capstan::gated_attention_backward", mutates_args=())
def _attend_backward(
    grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, first: Tensor, last: Tensor,
    out: Tensor, lse: Tensor, furthest: Tensor, gate: Tensor | None, follows: Tensor | None,
    heads: int, cap: float, alibi: bool, cap_first: bool, approx_tanh: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The projection's gradient, that as [channels, tokens] with zeros for those of `pad_tokens`, and the gate's."""
    grad, transposed, _ = _empty_gradients(grad_out, q, k, v, first)
    transposed[:, first.numel() :].view(torch.uint8).zero_()
    saved = Saved(out, lse, furthest, gate)
    shape = Shape(heads, cap, alibi, cap_first, approx_tanh)
    grad_gate = triton_backend.launch_backward(Parts(q, k, v), first, last, saved, grad_out, grad, shape, transposed)
    if follows is not None:
        shift_back(grad, transposed, follows, heads)
    return grad, transposed, grad_gate


@_attend.register_fake
def _empty_outputs(q: Tensor, k: Tensor, v: Tensor, first: Tensor, *rest: object) -> tuple[Tensor, Tensor, Tensor]:
    return empty_outputs(q, first, first, heads=q.shape[2])


@_attend_backward.register_fake
def _empty_gradients(
    grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, first: Tensor, *rest: object
) -> tuple[Tensor, Tensor, Tensor]:
    rows, length, heads, head_dim = q.shape
    all_heads = heads + 2 * k.shape[2]
    tokens = rows * length
    grad = q.new_empty(rows, length, all_heads, head_dim, dtype=E5M2)
    transposed = q.new_empty(all_heads * head_dim, tokens + -tokens % ALIGNMENT, dtype=E5M2)
    _, like_lse, _ = _empty_outputs(q, k, v, first)
    return grad, transposed, like_lse


def _gradients(grad_out: Tensor, qkv: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """`_attend_backward` as earlier releases had it: on `qkv`, and without switches."""
    saved, shape = rest[:5], Shape(*rest[5:])
    grad, transposed, _ = _attend_backward(grad_out, *split_heads(qkv, shape.heads), *saved, None, None, *shape)
    return grad.view(-1, len(transposed)), transposed


def _gradient_unit(grad: Tensor, to_out: Tensor) -> Tensor:
    """The unit in which `grad @ to_out` reaches about PEAK. It is a power of 2, so that it rounds no weight."""
    column_norm = (to_out.square().sum() / to_out.shape[1]).sqrt()
    unit = largest(grad) * column_norm / PEAK
    return unit.clamp(min=1e-30).log2().round().exp2()


class _Attention(torch.autograd.Function):
    """[rows, length, width] -> [rows * length, width]. `to_out` is [width, heads * head_dim]."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, to_qkv: Tensor, to_out: Tensor, added_values: Tensor | None, gate: Tensor | None,
        follows: Tensor | None, first: Tensor, last: Tensor, shape: Shape,
    ) -> Tensor:  # fmt: skip
        rows, length, _ = x.shape
        tokens = rows * length
        head_dim = to_out.shape[1] // shape.heads

        x8, x_unit = quantize_normed(pad_tokens(x.flatten(0, 1)))
        weight8, weight_unit = quantize(to_qkv)
        qkv = product(x8[:tokens], x_unit, weight8, weight_unit, x.dtype, fast=True)
        x8_transposed = transpose(x8)  # before the product, Inductor would write x8 twice
        q, k, v = split_heads(qkv.view(rows, length, -1, head_dim), shape.heads)
        k, v = switched(k, v, follows, added_values)
        out, lse, furthest = _attend(q, k, v, first, gate, *shape)

        attention = q, k, v, first, last, out, lse, furthest, gate, follows
        ctx.save_for_backward(x8_transposed, x_unit, weight8, weight_unit, to_out, *attention)
        ctx.shape = shape
        ctx.adds_values = added_values is not None
        return F.linear(out.view(tokens, -1), to_out.to(x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x8_transposed, x_unit, weight8, weight_unit, to_out, *attention = ctx.saved_tensors
        _, _, v, _, _, out, _, _, gate, _ = attention
        rows, length, heads, _ = out.shape
        tokens = rows * length

        # The kernels' gradients count in this unit.
        unit = _gradient_unit(grad, to_out)
        grad_out = (grad @ (to_out / unit).to(grad.dtype)).view(out.shape)
        grad_qkv, grad_qkv_transposed, delta = _attend_backward(grad_out, *attention, *ctx.shape)
        grad_added = grad_gate = None
        if ctx.adds_values:
            grad_added = grad_qkv[:, :, -v.shape[2] :].float() * unit
        if gate is not None:
            grad_gate = delta[:, :length].unflatten(0, (rows, heads, 1)).permute(0, 3, 1, 2) * unit

        grad_x = product(grad_qkv.view(tokens, -1), unit, weight8.T, weight_unit, grad.dtype, fast=True)
        grad_to_qkv = product(grad_qkv_transposed, unit, x8_transposed, x_unit, torch.float32)
        grad_to_out = (grad.T @ out.view(tokens, -1)).to(to_out.dtype)
        return grad_x.view(rows, length, -1), grad_to_qkv, grad_to_out, grad_added, grad_gate, None, None, None, None


def fp8_attention(
    x: Tensor,
    to_qkv: Tensor,
    to_out: Tensor,
    backend: Triton,
    plan: tuple[Tensor, Tensor],
    switches: Switches = NO_SWITCHES,
) -> Tensor:
    """The whole layer, [rows, length, width] -> the same. `unrounded` in projection.py is its formula."""
    follows, added_values, gate = switches
    if gate is not None:
        gate = gate.contiguous()
    return _Attention.apply(x, to_qkv, to_out, added_values, gate, follows, *plan, backend.shape).view(x.shape)
