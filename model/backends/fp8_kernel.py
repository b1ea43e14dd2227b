"""The transposes that a weight's gradient needs in fp8. Inductor takes two passes for each, or slows a norm down."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from model.backends.fp8 import E4M3, E4M3_MAX, largest

TILE = (128, 128, 8)  # rows, columns, warps


@triton.jit
def transpose_kernel(
    x_ptr, unit_ptr, out_ptr, transposed_ptr, tokens, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """With a unit, it casts x and writes that both ways."""
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    rows = (tl.program_id(0) // ACROSS * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = (tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    inside = (rows < tokens) & (columns < WIDTH)
    x = tl.load(x_ptr + rows * WIDTH + columns, inside)
    if unit_ptr is not None:
        x = x.to(tl.float32) * (1 / tl.load(unit_ptr))
        tl.store(out_ptr + rows * WIDTH + columns, x, inside)
        x *= tl.minimum(tokens, 1).to(tl.float32)  # see glu_kernel.py
    tl.store(transposed_ptr + columns * tokens + rows, x, inside)


def _launch(x: Tensor, unit: Tensor | None, out: Tensor | None, transposed: Tensor) -> None:
    tokens, width = x.shape
    rows, columns, warps = TILE
    grid = (triton.cdiv(tokens, rows) * triton.cdiv(width, columns),)
    transpose_kernel[grid](x.contiguous(), unit, out, transposed, tokens, width, rows, columns, num_warps=warps)


@torch.library.custom_op("capstan::transpose", mutates_args=())
def transpose(x: Tensor) -> Tensor:
    transposed = _empty_transpose(x)
    _launch(x, None, None, transposed)
    return transposed


@torch.library.custom_op("capstan::cast_both_ways", mutates_args=())
def _cast_both_ways(x: Tensor, unit: Tensor) -> tuple[Tensor, Tensor]:
    out, transposed = _empty_casts(x, unit)
    _launch(x, unit, out, transposed)
    return out, transposed


@transpose.register_fake
def _empty_transpose(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[::-1])


@_cast_both_ways.register_fake
def _empty_casts(x: Tensor, unit: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=E4M3), x.new_empty(x.shape[::-1], dtype=E4M3)


def quantize_both_ways(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """x [tokens, width] as e4m3, its transpose, and the unit that both count in."""
    unit = largest(x) / E4M3_MAX
    out, transposed = _cast_both_ways(x, unit)
    return out, transposed, unit
