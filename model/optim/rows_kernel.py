"""Triton kernels for rows.py. One program takes one entry of the sorted rows, and most have nothing to do.

A frequent token has thousands of entries, which one program would be slow to add up. So a row's entries are cut into
pieces at every multiple of PIECE. The pieces are summed first, each into its first entry, and then their sums.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

PIECE = tl.constexpr(32)


@triton.jit
def _entry(rows_ptr):
    """This program's entry, whether that is its row's first, and the entry at which the next piece begins."""
    entry = tl.program_id(0).to(tl.int64)
    is_first = tl.load(rows_ptr + entry) != tl.load(rows_ptr + entry - 1, entry > 0, -1)
    return entry, is_first, (entry // PIECE + 1) * PIECE


@triton.jit
def sum_pieces_kernel(rows_ptr, ends_ptr, order_ptr, gradients_ptr, sums_ptr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    entry, is_first, next_piece = _entry(rows_ptr)
    if is_first | (entry % PIECE == 0):
        channels = tl.arange(0, BLOCK)
        total = tl.zeros([BLOCK], tl.float32)
        for member in range(entry, tl.minimum(tl.load(ends_ptr + entry), next_piece)):
            token = tl.load(order_ptr + member)
            total += tl.load(gradients_ptr + token * WIDTH + channels, channels < WIDTH, 0.0).to(tl.float32)
        tl.store(sums_ptr + entry * WIDTH + channels, total, channels < WIDTH)


@triton.jit
def sum_rows_kernel(rows_ptr, ends_ptr, sums_ptr, norms_ptr, scale, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    entry, is_first, next_piece = _entry(rows_ptr)
    if is_first:
        channels = tl.arange(0, BLOCK)
        total = tl.load(sums_ptr + entry * WIDTH + channels, channels < WIDTH, 0.0)
        for piece in range(next_piece, tl.load(ends_ptr + entry), PIECE):
            total += tl.load(sums_ptr + channels + piece * WIDTH, channels < WIDTH, 0.0)
        total *= scale
        tl.store(sums_ptr + entry * WIDTH + channels, total, channels < WIDTH)
        tl.store(norms_ptr + entry, tl.sqrt(tl.sum(total * total, 0)))
    else:
        tl.store(norms_ptr + entry, 0.0)


@triton.jit
def add_to_rows_kernel(table_ptr, rows_ptr, sums_ptr, factors_ptr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    entry = tl.program_id(0).to(tl.int64)
    factor = tl.load(factors_ptr + entry)
    if factor != 0:
        channels = tl.arange(0, BLOCK)
        row_ptr = table_ptr + tl.load(rows_ptr + entry).to(tl.int64) * WIDTH + channels
        update = factor * tl.load(sums_ptr + entry * WIDTH + channels, channels < WIDTH)
        tl.store(row_ptr, tl.load(row_ptr, channels < WIDTH) + update, channels < WIDTH)


def triton_sum_by_row(rows: Tensor, order: Tensor, gradients: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The `sums` and `norms` of a RowGradient. Entry n of the sorted `rows` is token `order[n]`."""
    tokens, width = gradients.shape
    block = triton.next_power_of_2(width)
    ends = torch.searchsorted(rows, rows, right=True)  # where each entry's row ends
    sums = gradients.new_empty(tokens, width, dtype=torch.float32)
    norms = sums.new_empty(tokens)
    sum_pieces_kernel[(tokens,)](rows, ends, order, gradients.contiguous(), sums, width, block)
    sum_rows_kernel[(tokens,)](rows, ends, sums, norms, scale, width, block)
    return sums, norms


def triton_add_to_rows(table: Tensor, rows: Tensor, sums: Tensor, factors: Tensor) -> None:
    tokens, width = sums.shape
    add_to_rows_kernel[(tokens,)](table, rows, sums, factors, width, triton.next_power_of_2(width))
