"""The `triton` backend: the kernels of triton_kernel.py as a differentiable custom op."""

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


def _channels(x: Tensor) -> int:
    return max(16, triton.next_power_of_2(x.shape[-1]))


def _tiled(x: Tensor, tokens: int) -> TensorDescriptor:
    rows, length, heads, head_dim = x.shape
    # Heads before tokens: a tile whose leading sizes are 1 can stay in shared memory instead of registers.
    shape, strides = [rows, heads, length, head_dim], [length * heads * head_dim, head_dim, heads * head_dim, 1]
    return TensorDescriptor(x, shape, strides, [1, 1, tokens, _channels(x)])


def _per_query(x: Tensor, length: int, tokens: int) -> TensorDescriptor:
    return TensorDescriptor(x, [len(x), length], [x.shape[1], 1], [1, tokens])


def _grid(qkv: Tensor, heads: int, tokens: int) -> tuple[int, int, int]:
    rows, length = qkv.shape[:2]
    together = math.gcd(rows, ROWS_IN_FLIGHT)
    return together * heads, triton.cdiv(length, tokens), rows // together


def _constants(qkv: Tensor, shape: Shape, tile: Tile) -> dict[str, Any]:
    return {
        "HEADS": shape.heads,
        "KEY_HEADS": (qkv.shape[2] - shape.heads) // 2,
        "CHANNELS": _channels(qkv),
        "SCALE": qkv.shape[3] ** -0.5,
        "CAP": shape.cap,
        "ALIBI": shape.alibi,
        "CAP_FIRST": shape.cap_first,
        "APPROX": shape.approx_tanh and is_nvidia(qkv.device),
        "QUERIES": tile.queries,
        "KEYS": tile.keys,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }


def launch_forward(qkv: Tensor, first: Tensor, saved: Saved, shape: Shape, tile: Tile) -> None:
    length, (out, lse, furthest) = qkv.shape[1], saved
    bounded = 0 < shape.cap <= LARGEST_CAP_WITHOUT_MAX and qkv.dtype != torch.float16
    forward_kernel[_grid(qkv, shape.heads, tile.queries)](
        *(_tiled(qkv, tile.queries), _tiled(qkv, tile.keys), _tiled(out, tile.queries), lse, furthest, first, length),
        RUNNING_MAX=not bounded,
        **_constants(qkv, shape, tile),
    )


def launch_grad_q(
    qkv: Tensor, first: Tensor, saved: Saved, grad_out: Tensor, delta: Tensor, grad: Tensor, shape: Shape, tile: Tile,
    transposed: Tensor | None = None,
) -> None:  # fmt: skip
    length, (out, lse, furthest) = qkv.shape[1], saved
    by_query = (_tiled(x, tile.queries) for x in (out, grad_out, grad))
    grad_q_kernel[_grid(qkv, shape.heads, tile.queries)](
        *(_tiled(qkv, tile.queries), _tiled(qkv, tile.keys), *by_query, lse, delta, furthest, first, length),
        *(transposed, None if transposed is None else transposed.shape[1], qkv.shape[3]),
        HELD=tile.held,
        maxnreg=168 if tile.held and transposed is not None else None,  # three programs still fit a multiprocessor
        **_constants(qkv, shape, tile),
    )


def launch_grad_kv(
    qkv: Tensor, last: Tensor, saved: Saved, grad_out: Tensor, delta: Tensor, grad: Tensor, shape: Shape, tile: Tile,
    transposed: Tensor | None = None,
) -> None:  # fmt: skip
    length, (_, lse, furthest) = qkv.shape[1], saved
    constants = _constants(qkv, shape, tile)
    grad_kv_kernel[_grid(qkv, constants["KEY_HEADS"], tile.keys)](
        *(_tiled(qkv, tile.queries), _tiled(qkv, tile.keys), _tiled(grad_out, tile.queries), _tiled(grad, tile.keys)),
        *(_per_query(lse, length, tile.queries), _per_query(delta, length, tile.queries), furthest, last, length),
        *(transposed, None if transposed is None else transposed.shape[1], qkv.shape[3]),
        **constants,
    )


def launch_backward(
    qkv: Tensor, first: Tensor, last: Tensor, saved: Saved, grad_out: Tensor, grad: Tensor, shape: Shape,
    transposed: Tensor | None = None,
) -> None:  # fmt: skip
    """Fill `grad`, and `transposed` [channels, tokens] with the same values."""
    qkv, grad_out, delta = qkv.contiguous(), grad_out.contiguous(), torch.empty_like(saved.lse)
    tiles = triton_tiles(qkv.device, qkv.dtype, qkv.shape[3])
    launch_grad_q(qkv, first, saved, grad_out, delta, grad, shape, tiles.grad_q, transposed)
    launch_grad_kv(qkv, last, saved, grad_out, delta, grad, shape, tiles.grad_kv, transposed)


@torch.library.custom_op("capstan::attention", mutates_args=())
def triton_attention(
    qkv: Tensor, first: Tensor, last: Tensor, heads: int, cap: float, alibi: bool, cap_first: bool, approx_tanh: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """See `Saved`."""
    outputs = _outputs(qkv, first, last, heads)
    tile = triton_tiles(qkv.device, qkv.dtype, qkv.shape[3]).forward
    launch_forward(qkv.contiguous(), first, Saved(*outputs), Shape(heads, cap, alibi, cap_first, approx_tanh), tile)
    return outputs


@torch.library.custom_op("capstan::attention_backward", mutates_args=())
def _backward(
    grad_out: Tensor, qkv: Tensor, first: Tensor, last: Tensor, out: Tensor, lse: Tensor, furthest: Tensor,
    heads: int, cap: float, alibi: bool, cap_first: bool, approx_tanh: bool,
) -> Tensor:  # fmt: skip
    grad, shape = qkv.new_empty(qkv.shape), Shape(heads, cap, alibi, cap_first, approx_tanh)
    launch_backward(qkv, first, last, Saved(out, lse, furthest), grad_out, grad, shape)
    return grad


@triton_attention.register_fake
def _outputs(qkv: Tensor, first: Tensor, last: Tensor, heads: int, *settings: object) -> tuple[Tensor, Tensor, Tensor]:
    rows, length, _, head_dim = qkv.shape
    lse = qkv.new_empty(rows * heads, (length + 3) // 4 * 4, dtype=torch.float32)  # descriptors step by 16 bytes
    furthest = qkv.new_empty(rows * heads, -(-length // SPAN.value), dtype=torch.int32)
    return qkv.new_empty(rows, length, heads, head_dim), lse, furthest


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:3], *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.shape = inputs[3:]


_backward.register_fake(lambda grad_out, qkv, *rest: qkv.new_empty(qkv.shape))
triton_attention.register_autograd(
    lambda ctx, grad_out, *_: (_backward(grad_out, *ctx.saved_tensors, *ctx.shape), *[None] * 7), setup_context=_save
)


class Triton(Backend):
    reads_first_keys = True

    def plan(self, mask: Mask, tokens: Tensor) -> tuple[Tensor, Tensor]:
        rows, length = tokens.shape
        first = mask.first_keys(length, length, tokens.device).expand(rows, -1).contiguous()
        return first, last_queries(first, length)

    @property
    def shape(self) -> Shape:
        settings = self.settings
        cap, cap_first = float(settings.softcap or 0), settings.order == "cap_then_alibi"
        return Shape(self.heads, cap, settings.alibi, cap_first, settings.approx_tanh)

    def attend(self, qkv: Tensor, plan: tuple[Tensor, Tensor], custom: ScoreMod | None, dropout: float) -> Tensor:
        return triton_attention(qkv, *plan, *self.shape)[0]


Fused, fused_attention = Triton, triton_attention  # their names in earlier releases
