"""A product that is known to be symmetric: only the tiles from the diagonal upwards are computed, and then mirrored."""

import triton
import triton.language as tl
from torch import Tensor

TILE, STEP, WARPS, STAGES = 128, 64, 4, 3


@triton.jit
def symmetric_kernel(
    a_ptr, b_ptr, out_ptr, SIZE: tl.constexpr, DEPTH: tl.constexpr, ROW_STRIDE: tl.constexpr, STRIDE: tl.constexpr,
    CONSTANT: tl.constexpr, LINEAR: tl.constexpr, PRODUCT: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    # Tiles are numbered down each column as far as the diagonal, so a column begins at a triangular number.
    across = ((tl.sqrt(8.0 * tl.program_id(0) + 2) - 1) / 2).to(tl.int32)
    down, matrix = tl.program_id(0) - across * (across + 1) // 2, tl.program_id(1).to(tl.int64)
    rows, columns = down * TILE + tl.arange(0, TILE)[:, None], across * TILE + tl.arange(0, TILE)[None, :]
    a_ptr, b_ptr = a_ptr + matrix * SIZE * DEPTH, b_ptr + matrix * SIZE * DEPTH
    inside, total = (rows < SIZE) & (columns < SIZE), tl.zeros([TILE, TILE], tl.float32)
    if LINEAR != 0:
        total = tl.load(a_ptr + (rows * ROW_STRIDE + columns * STRIDE), inside).to(tl.float32) * (LINEAR / PRODUCT)
    for at in range(0, DEPTH, STEP):
        k = at + tl.arange(0, STEP)
        a = tl.load(a_ptr + (rows * ROW_STRIDE + k[None, :] * STRIDE), (rows < SIZE) & (k[None, :] < DEPTH), 0.0)
        b = tl.load(b_ptr + (columns * ROW_STRIDE + k[:, None] * STRIDE), (columns < SIZE) & (k[:, None] < DEPTH), 0.0)
        total = tl.dot(a, b, total)

    result = (PRODUCT * total + tl.where(rows == columns, CONSTANT, 0.0)).to(out_ptr.dtype.element_ty)
    out_ptr += matrix * SIZE * SIZE
    tl.store(out_ptr + (rows * SIZE + columns), result, inside)
    if down != across:
        tl.store(out_ptr + (columns * SIZE + rows), result, inside)


def triton_symmetric_product(a: Tensor, b: Tensor, polynomial: tuple[float, float, float] | None = None) -> Tensor:
    """See `symmetric_product` in muon.py. Both are contiguous, or both the transposes of contiguous matrices."""
    matrices, size, depth = a.shape
    out, tiles = a.new_empty(matrices, size, size), triton.cdiv(size, TILE)
    symmetric_kernel[(tiles * (tiles + 1) // 2, matrices)](
        *(a, b, out, size, depth, *a.stride()[1:], *(polynomial or (0.0, 0.0, 1.0)), TILE, STEP),
        num_warps=WARPS,
        num_stages=STAGES,
    )
    return out
