"""A product that is known to be symmetric: only the tiles from the diagonal upwards are computed, and then mirrored."""

import triton
import triton.language as tl
from torch import Tensor

TILE = 128  # rows and columns of the result that one program computes
STEP = 64  # of the shared dimension, in each round of its loop
WARPS = 4
STAGES = 3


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
