"""Triton kernels over one chunk of logits. Row offsets are 64-bit, since a chunk can pass 2^31 elements."""

import torch
import triton
import triton.language as tl
from torch import Tensor

LOG2E = tl.constexpr(1.4426950408889634)
BLOCK, WARPS = 8192, 16
FP8_TILE = (128, 128, 8)  # rows, columns, warps


@triton.jit
def _softmax_gradient_kernel(
    logits_ptr, targets_ptr, weights_ptr, lse_ptr, picked_ptr, z, VOCAB: tl.constexpr, BLOCK: tl.constexpr
):
    """One program per row. It reads the row twice, the second time from the L2 cache."""
    row = tl.program_id(0)
    logits_ptr += row.to(tl.int64) * VOCAB
    target = tl.load(targets_ptr + row).to(tl.int32)
    # A target outside the vocabulary must not pass as a small loss.
    picked = tl.load(logits_ptr + target, (target >= 0) & (target < VOCAB), float("nan")).to(tl.float32)
    tl.store(picked_ptr + row, picked)

    peak, mass = -1e30, 0.0
    for at in range(0, VOCAB, BLOCK):
        columns = at + tl.arange(0, BLOCK)
        x = tl.load(logits_ptr + columns, columns < VOCAB, -float("inf"), eviction_policy="evict_last").to(tl.float32)
        higher = tl.maximum(peak, tl.max(x))
        mass = mass * tl.exp(peak - higher) + tl.sum(tl.exp2(x * LOG2E - higher * LOG2E))
        peak = higher
    lse = peak + tl.log(mass)
    tl.store(lse_ptr + row, lse)

    if weights_ptr is not None:
        weight = tl.load(weights_ptr + row)
        factor = weight * (1 + 2 * z * lse)
        for at in range(0, VOCAB, BLOCK):
            columns = at + tl.arange(0, BLOCK)
            x = tl.load(logits_ptr + columns, columns < VOCAB, eviction_policy="evict_first").to(tl.float32)
            gradient = tl.exp2(x * LOG2E - lse * LOG2E) * factor
            tl.store(logits_ptr + columns, tl.where(columns == target, gradient - weight, gradient), columns < VOCAB)


def triton_softmax_gradient(
    logits: Tensor, targets: Tensor, row_weights: Tensor | None, z: float, lse: Tensor, picked: Tensor
) -> None:
    """See `softmax_gradient` in chunked.py."""
    rows, vocab = logits.shape
    block = min(BLOCK, triton.next_power_of_2(vocab))
    warps = max(1, WARPS * block // BLOCK)
    _softmax_gradient_kernel[(rows,)](logits, targets, row_weights, lse, picked, z, vocab, block, num_warps=warps)


@triton.jit
def _fp8_softmax_kernel(
    logits_ptr, targets_ptr, factors_ptr, lse_ptr, out_ptr, transposed_ptr, tokens, transposed_stride,
    VOCAB: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside, at = (rows < tokens) & (columns < VOCAB), rows.to(tl.int64) * VOCAB + columns
    lse, factor = tl.load(lse_ptr + rows, rows < tokens), tl.load(factors_ptr + rows, rows < tokens)
    target = tl.load(targets_ptr + rows, rows < tokens).to(tl.int32)
    softmax = tl.exp2(tl.load(logits_ptr + at, inside).to(tl.float32) * LOG2E - lse * LOG2E)
    out = tl.where(columns == target, 0.0, softmax * factor).to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + at, out, inside)
    tl.store(transposed_ptr + columns.to(tl.int64) * transposed_stride + rows, out, inside)


def fp8_softmax(logits: Tensor, targets: Tensor, factors: Tensor, lse: Tensor, transposed: Tensor) -> Tensor:
    """softmax * factors[:, None] as e5m2, with 0 at the targets. Its transpose goes into `transposed`."""
    (tokens, vocab), (rows, columns, warps) = logits.shape, FP8_TILE
    out = torch.empty_like(logits, dtype=torch.float8_e5m2)
    _fp8_softmax_kernel[triton.cdiv(vocab, columns), triton.cdiv(tokens, rows)](
        logits,
        targets,
        factors,
        lse,
        out,
        transposed,
        tokens,
        transposed.stride(0),
        vocab,
        rows,
        columns,
        num_warps=warps,
    )
    return out
