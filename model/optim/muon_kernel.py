"""Muon's kernels: a symmetric product, and the two passes over each weight, which Dynamo takes seconds to trace.

Of the product, only the tiles from the diagonal upwards are computed, and then mirrored.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 128  # rows and columns of the result that one program computes
STEP = 64  # of the shared dimension, in each round of its loop
WARPS = 4
STAGES = 3
BLOCK = 1024  # elements of a weight that one program takes


@triton.jit
def symmetric_kernel(
    a_ptr, b_ptr, out_ptr, SIZE: tl.constexpr, DEPTH: tl.constexpr, ROW_STRIDE: tl.constexpr, STRIDE: tl.constexpr,
    CONSTANT: tl.constexpr, LINEAR: tl.constexpr, PRODUCT: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """out = CONSTANT * identity + LINEAR * a + PRODUCT * a @ b.T, for a and b [matrices, SIZE, DEPTH]."""
    # Tiles are numbered down each column as far as the diagonal, so a column begins at a triangular number.
    tile_column = ((tl.sqrt(8.0 * tl.program_id(0) + 2) - 1) / 2).to(tl.int32)
    tile_row = tl.program_id(0) - tile_column * (tile_column + 1) // 2
    matrix = tl.program_id(1).to(tl.int64)
    rows = tile_row * TILE + tl.arange(0, TILE)[:, None]
    columns = tile_column * TILE + tl.arange(0, TILE)[None, :]
    a_ptr += matrix * SIZE * DEPTH
    b_ptr += matrix * SIZE * DEPTH
    inside = (rows < SIZE) & (columns < SIZE)

    total = tl.zeros([TILE, TILE], tl.float32)
    if LINEAR != 0:
        total = tl.load(a_ptr + (rows * ROW_STRIDE + columns * STRIDE), inside).to(tl.float32) * (LINEAR / PRODUCT)
    for start in range(0, DEPTH, STEP):
        k = start + tl.arange(0, STEP)
        a = tl.load(a_ptr + (rows * ROW_STRIDE + k[None, :] * STRIDE), (rows < SIZE) & (k[None, :] < DEPTH), 0.0)
        b = tl.load(b_ptr + (columns * ROW_STRIDE + k[:, None] * STRIDE), (columns < SIZE) & (k[:, None] < DEPTH), 0.0)
        total = tl.dot(a, b, total)

    result = (PRODUCT * total + tl.where(rows == columns, CONSTANT, 0.0)).to(out_ptr.dtype.element_ty)
    out_ptr += matrix * SIZE * SIZE
    tl.store(out_ptr + (rows * SIZE + columns), result, inside)
    if tile_row != tile_column:
        tl.store(out_ptr + (columns * SIZE + rows), result, inside)


def triton_symmetric_product(a: Tensor, b: Tensor, polynomial: tuple[float, float, float] | None = None) -> Tensor:
    """See `symmetric_product` in muon.py. Both are contiguous, or both the transposes of contiguous matrices."""
    matrices, size, depth = a.shape
    _, row_stride, stride = a.stride()
    constant, linear, product = polynomial or (0.0, 0.0, 1.0)
    out = a.new_empty(matrices, size, size)
    tiles_across = triton.cdiv(size, TILE)
    grid = (tiles_across * (tiles_across + 1) // 2, matrices)
    symmetric_kernel[grid](
        a, b, out, size, depth, row_stride, stride, constant, linear, product, TILE, STEP,
        num_warps=WARPS, num_stages=STAGES,
    )  # fmt: skip
    return out


@triton.jit
def _elements(count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return at, at < count


@triton.jit
def advance_kernel(average_ptr, count, gradient_ptr, out_ptr, divisor_ptr, taken_ptr, momentum, BLOCK: tl.constexpr):
    at, inside = _elements(count, BLOCK)
    average = tl.load(average_ptr + at, inside)
    gradient = tl.where(tl.load(taken_ptr), tl.load(gradient_ptr + at, inside) / tl.load(divisor_ptr), average)
    average += (1 - momentum) * (gradient - average)
    tl.store(average_ptr + at, average, inside)
    tl.store(out_ptr + at, gradient + momentum * (average - gradient), inside)


@triton.jit
def apply_kernel(weight_ptr, count, update_ptr, rate_ptr, size, decay, CAUTIOUS: tl.constexpr, BLOCK: tl.constexpr):
    at, inside = _elements(count, BLOCK)
    weight = tl.load(weight_ptr + at, inside)
    update = tl.load(update_ptr + at, inside).to(weight.dtype)
    decayed = tl.where(weight * update >= 0, weight, 0.0) if CAUTIOUS else weight
    tl.store(weight_ptr + at, weight - tl.load(rate_ptr) * (decay * decayed + size * update), inside)


def _change(target: Tensor, kernel: triton.KernelInterface, *arguments: object) -> None:
    dense = target.contiguous()
    kernel[(triton.cdiv(dense.numel(), BLOCK),)](dense, dense.numel(), *arguments, BLOCK)
    if dense is not target:
        target.copy_(dense)


def triton_advance(
    gradients: list[Tensor], momenta: list[Tensor], divisor: Tensor, taken: Tensor, momentum: float, dtype: torch.dtype
) -> Tensor:
    """See `_advance` in muon.py."""
    directions = momenta[0].new_empty(len(momenta), *momenta[0].shape, dtype=dtype)
    for gradient, average, direction in zip(gradients, momenta, directions, strict=True):
        _change(average, advance_kernel, gradient.contiguous(), direction, divisor, taken, float(momentum))
    return directions


def triton_apply(
    weights: list[Tensor], updates: Tensor, size: float, rate: Tensor, decay: float, cautious: bool
) -> None:
    """See `_apply` in muon.py."""
    for weight, update in zip(weights, updates.contiguous(), strict=True):
        _change(weight, apply_kernel, update, rate, size, float(decay), cautious)
