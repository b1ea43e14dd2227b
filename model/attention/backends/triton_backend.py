"""The `triton` backend: the kernels of triton_kernel.py as a differentiable custom op.

`qkv` is [rows, length, heads + 2 * key heads, head_dim]. The mask is `first`, each query's first key, and `last`, each
key's last query. Both are int32 [rows, length].
"""

import math
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from model.attention.backend import Backend
from model.attention.backends.tiles import Tile, triton_tiles
from model.attention.backends.triton_kernel import SPAN, forward_kernel, grad_kv_kernel, grad_q_kernel
from model.attention.mask import Mask, last_queries
from model.attention.score_mods import ScoreMod
from model.backends.hardware import is_nvidia

# e^60, summed over any row and multiplied by values, stays far inside the range that fp32 and bf16 share.
LARGEST_CAP_WITHOUT_MAX = 60
ROWS_IN_FLIGHT = 4  # few enough that their keys stay in the L2 cache, and enough to even out the work


class Shape(NamedTuple):
    """The kernels' compile-time settings. A cap of 0 is no cap."""

    heads: int
    cap: float
    alibi: bool
    cap_first: bool
    approx_tanh: bool


class Saved(NamedTuple):
    """What the forward pass leaves. `out` is [rows, length, heads, head_dim]; the others have a row per head."""

    out: Tensor
    lse: Tensor  # in base 2
    furthest: Tensor  # for each span of queries, the first key that counts
    gate: Tensor | None = None  # which `out` is multiplied by: [rows, length, heads], contiguous and in fp32


class Parts(NamedTuple):
    """Each is [rows, length, its heads, head_dim], and may be a view. The launches take these in place of `qkv` too."""

    q: Tensor
    k: Tensor
    v: Tensor


def split_heads(qkv: Tensor | Parts, heads: int) -> Parts:
    if isinstance(qkv, Parts):
        return qkv
    key_heads = (qkv.shape[2] - heads) // 2
    return Parts(*qkv.contiguous().split([heads, key_heads, key_heads], 2))


def _channels(x: Tensor) -> int:
    """A tile's: the head's, rounded up to what Triton's products take."""
    return max(16, triton.next_power_of_2(x.shape[-1]))


def _tiled(x: Tensor, tokens: int) -> TensorDescriptor:
    """Addresses x in tiles of that many tokens of one head."""
    rows, length, heads, head_dim = x.shape
    row_stride, token_stride = (max(stride, head_dim) for stride in x.stride()[:2])  # that of a size of 1 may be 1
    # Heads before tokens: a tile whose leading sizes are 1 can stay in shared memory instead of registers.
    sizes = [rows, heads, length, head_dim]
    strides = [row_stride, head_dim, token_stride, 1]
    return TensorDescriptor(x, sizes, strides, [1, 1, tokens, _channels(x)])


def _per_query(x: Tensor, length: int, tokens: int) -> TensorDescriptor:
    """The same for one number a query and head, [rows * heads, padded length]."""
    return TensorDescriptor(x, [len(x), length], [x.shape[1], 1], [1, tokens])


def _grid(x: Tensor, tokens: int) -> tuple[int, int, int]:
    """[the heads of a few rows, tiles, groups of rows], over q or over k."""
    rows, length, heads, _ = x.shape
    rows_together = math.gcd(rows, ROWS_IN_FLIGHT)
    return rows_together * heads, triton.cdiv(length, tokens), rows // rows_together


def _arguments(parts: Parts, shape: Shape, tile: Tile) -> dict[str, Any]:
    """Those that all three kernels take."""
    q, k, v = parts
    return {
        "queries": _tiled(q, tile.queries),
        "keys": _tiled(k, tile.keys),
        "values": _tiled(v, tile.keys),
        "length": q.shape[1],
        "HEADS": shape.heads,
        "KEY_HEADS": k.shape[2],
        "CHANNELS": _channels(q),
        "SCALE": q.shape[3] ** -0.5,
        "CAP": shape.cap,
        "ALIBI": shape.alibi,
        "CAP_FIRST": shape.cap_first,
        "APPROX": shape.approx_tanh and is_nvidia(q.device),
        "QUERIES": tile.queries,
        "KEYS": tile.keys,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }


def launch_forward(qkv: Tensor | Parts, first: Tensor, saved: Saved, shape: Shape, tile: Tile) -> None:
    """Fill `saved`."""
    parts = split_heads(qkv, shape.heads)
    cap_bounds_weights = 0 < shape.cap <= LARGEST_CAP_WITHOUT_MAX and parts.q.dtype != torch.float16
    forward_kernel[_grid(parts.q, tile.queries)](
        out=_tiled(saved.out, tile.queries),
        lse_ptr=saved.lse,
        furthest_ptr=saved.furthest,
        first_ptr=first,
        gate_ptr=saved.gate,
        RUNNING_MAX=not cap_bounds_weights,
        **_arguments(parts, shape, tile),
    )


def launch_grad_q(
    qkv: Tensor | Parts, first: Tensor, saved: Saved, grad_out: Tensor, delta: Tensor, grad: Tensor, shape: Shape,
    tile: Tile, transposed: Tensor | None = None,
) -> None:  # fmt: skip
    """Fill the queries' part of `grad`, and `delta`."""
    parts = split_heads(qkv, shape.heads)
    grad_q_kernel[_grid(parts.q, tile.queries)](
        out=_tiled(saved.out, tile.queries),
        grad_out=_tiled(grad_out, tile.queries),
        grad_qkv=_tiled(grad, tile.queries),
        lse_ptr=saved.lse,
        delta_ptr=delta,
        furthest_ptr=saved.furthest,
        first_ptr=first,
        gate_ptr=saved.gate,
        transposed_ptr=transposed,
        tokens=None if transposed is None else transposed.shape[1],
        HEAD_DIM=grad.shape[3],
        HELD=tile.held,
        maxnreg=168 if tile.held and transposed is not None else None,  # three programs still fit a multiprocessor
        **_arguments(parts, shape, tile),
    )


def launch_grad_kv(
    qkv: Tensor | Parts, last: Tensor, saved: Saved, grad_out: Tensor, delta: Tensor, grad: Tensor, shape: Shape,
    tile: Tile, transposed: Tensor | None = None,
) -> None:  # fmt: skip
    """Fill the keys' and the values' part of `grad`."""
    parts = split_heads(qkv, shape.heads)
    length = grad.shape[1]
    grad_kv_kernel[_grid(parts.k, tile.keys)](
        grad_out=_tiled(grad_out, tile.queries),
        grad_qkv=_tiled(grad, tile.keys),
        lses=_per_query(saved.lse, length, tile.queries),
        deltas=_per_query(delta, length, tile.queries),
        furthest_ptr=saved.furthest,
        last_ptr=last,
        transposed_ptr=transposed,
        tokens=None if transposed is None else transposed.shape[1],
        HEAD_DIM=grad.shape[3],
        **_arguments(parts, shape, tile),
    )


def launch_backward(
    qkv: Tensor | Parts, first: Tensor, last: Tensor, saved: Saved, grad_out: Tensor, grad: Tensor, shape: Shape,
    transposed: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Fill `grad`, and `transposed` [channels, tokens] with the same values. Returns the gate's gradient, as `lse`."""
    parts = split_heads(qkv, shape.heads)
    grad_out = grad_out.contiguous()
    delta = torch.empty_like(saved.lse)
    tiles = triton_tiles(grad.device, parts.q.dtype, grad.shape[3])
    launch_grad_q(parts, first, saved, grad_out, delta, grad, shape, tiles.grad_q, transposed)
    launch_grad_kv(parts, last, saved, grad_out, delta, grad, shape, tiles.grad_kv, transposed)
    return delta


@torch.library.custom_op("capstan::attention", mutates_args=())
def triton_attention(
    qkv: Tensor, first: Tensor, last: Tensor, heads: int, cap: float, alibi: bool, cap_first: bool, approx_tanh: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Takes the fields of `Shape`, and returns those of `Saved`: a custom op knows no named tuples."""
    outputs = empty_outputs(qkv, first, last, heads)
    shape = Shape(heads, cap, alibi, cap_first, approx_tanh)
    tiles = triton_tiles(qkv.device, qkv.dtype, qkv.shape[3])
    launch_forward(qkv, first, Saved(*outputs), shape, tiles.forward)
    return outputs


@triton_attention.register_fake
def empty_outputs(
    qkv: Tensor, first: Tensor, last: Tensor, heads: int, *settings: object
) -> tuple[Tensor, Tensor, Tensor]:
    rows, length, _, head_dim = qkv.shape
    padded_length = (length + 3) // 4 * 4  # descriptors step by 16 bytes
    spans = (length + SPAN.value - 1) // SPAN.value
    out = qkv.new_empty(rows, length, heads, head_dim)
    lse = qkv.new_empty(rows * heads, padded_length, dtype=torch.float32)
    furthest = qkv.new_empty(rows * heads, spans, dtype=torch.int32)
    return out, lse, furthest


@torch.library.custom_op("capstan::attention_backward", mutates_args=())
def _backward(
    grad_out: Tensor, qkv: Tensor, first: Tensor, last: Tensor, out: Tensor, lse: Tensor, furthest: Tensor,
    heads: int, cap: float, alibi: bool, cap_first: bool, approx_tanh: bool,
) -> Tensor:  # fmt: skip
    grad = _empty_gradient(grad_out, qkv)
    shape = Shape(heads, cap, alibi, cap_first, approx_tanh)
    launch_backward(qkv, first, last, Saved(out, lse, furthest), grad_out, grad, shape)
    return grad


@_backward.register_fake
def _empty_gradient(grad_out: Tensor, qkv: Tensor, *rest: object) -> Tensor:
    return qkv.new_empty(qkv.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    qkv, first, last, *shape = inputs
    out, lse, furthest = output
    ctx.save_for_backward(qkv, first, last, out, lse, furthest)
    ctx.mark_non_differentiable(lse, furthest)
    ctx.shape = shape


def _differentiate(ctx: Any, grad_out: Tensor, *unused_grads: Tensor) -> tuple[Tensor | None, ...]:
    """Of the op's eight arguments, only `qkv` has a gradient."""
    grad_qkv = _backward(grad_out, *ctx.saved_tensors, *ctx.shape)
    return grad_qkv, None, None, None, None, None, None, None


triton_attention.register_autograd(_differentiate, setup_context=_save)


class Triton(Backend):
    reads_first_keys = True

    def plan(self, mask: Mask, tokens: Tensor) -> tuple[Tensor, Tensor]:
        rows, length = tokens.shape
        first = mask.first_keys(length, length, tokens.device).expand(rows, -1).contiguous()
        return first, last_queries(first, length)

    @property
    def shape(self) -> Shape:
        settings = self.settings
        return Shape(
            heads=self.heads,
            cap=float(settings.softcap or 0),
            alibi=settings.alibi,
            cap_first=settings.order == "cap_then_alibi",
            approx_tanh=settings.approx_tanh,
        )

    def attend(self, qkv: Tensor, plan: tuple[Tensor, Tensor], custom: ScoreMod | None, dropout: float) -> Tensor:
        first, last = plan
        out, _, _ = triton_attention(qkv, first, last, *self.shape)
        return out


# Their names in earlier releases.
Fused = Triton
fused_attention = triton_attention
