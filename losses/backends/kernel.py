"""Triton kernels over one chunk of logits. Row offsets are 64-bit, since a chunk can pass 2^31 elements."""

import torch
import triton
import triton.language as tl
from torch import Tensor

LOG2E = tl.constexpr(1.4426950408889634)
BLOCK = 4096
LONGEST_HELD_ROW = 13 * BLOCK  # what the registers of 16 warps take without spilling
FP8_TILE = (64, 128, 4)  # rows, columns, warps


@triton.jit
def _row(logits_ptr, targets_ptr, picked_ptr, VOCAB: tl.constexpr):
    """This program's logits and target. Stores the target's logit, or NaN if it lies outside the vocabulary."""
    row = tl.program_id(0)
    logits_ptr += row.to(tl.int64) * VOCAB
    target = tl.load(targets_ptr + row).to(tl.int32)
    picked = tl.load(logits_ptr + target, (target >= 0) & (target < VOCAB), float("nan"))
    tl.store(picked_ptr + row, picked.to(tl.float32))
    return logits_ptr, target


@triton.jit
def _prefetch(logits_ptr, VOCAB: tl.constexpr, AHEAD: tl.constexpr):
    """Ask the L2 cache for the row that is AHEAD rows on, 32 logits to a request."""
    if tl.program_id(0) + AHEAD < tl.num_programs(0):
        lines = logits_ptr + AHEAD * VOCAB + tl.minimum(tl.arange(0, 2048) * 32, VOCAB - 1)
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [lines], tl.int32, False, 1)


@triton.jit
def _held_kernel(
    logits_ptr, targets_ptr, weights_ptr, lse_ptr, picked_ptr, z,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, AHEAD: tl.constexpr,
):  # fmt: skip
    """Holds its row in registers, so that it reads it once. The rows in flight are too many for the L2 cache."""
    PARTS: tl.constexpr = (VOCAB + BLOCK - 1) // BLOCK
    logits_ptr, target = _row(logits_ptr, targets_ptr, picked_ptr, VOCAB)
    lanes = tl.arange(0, BLOCK)
    parts = ()
    peaks = tl.full([BLOCK], -float("inf"), tl.float32)
    for n in tl.static_range(PARTS):
        x = tl.load(logits_ptr + n * BLOCK + lanes, lanes < VOCAB - n * BLOCK, -float("inf")).to(tl.float32)
        parts = parts + (x,)  # noqa: RUF005
        peaks = tl.maximum(peaks, x)
    if AHEAD:  # one row fills a multiprocessor, whose memory would otherwise idle while it computes
        _prefetch(logits_ptr, VOCAB, AHEAD)
    peak = tl.max(peaks)

    powers = ()
    masses = tl.zeros([BLOCK], tl.float32)
    for n in tl.static_range(PARTS):
        power = tl.exp2(parts[n] * LOG2E - peak * LOG2E)
        powers = powers + (power,)  # noqa: RUF005
        masses = masses + power
    mass = tl.sum(masses)
    lse = peak + tl.log(mass)
    tl.store(lse_ptr + tl.program_id(0), lse)

    weight = tl.load(weights_ptr + tl.program_id(0))
    factor = weight * (1 + 2 * z * lse) / mass
    for n in tl.static_range(PARTS):
        gradient = powers[n] * factor
        gradient = tl.where(lanes == target - n * BLOCK, gradient - weight, gradient)
        tl.store(logits_ptr + n * BLOCK + lanes, gradient, lanes < VOCAB - n * BLOCK)


@triton.jit
def _streamed_kernel(
    logits_ptr, targets_ptr, weights_ptr, lse_ptr, picked_ptr, z, VOCAB: tl.constexpr, BLOCK: tl.constexpr
):
    """For rows of any length: one read for the lse, and another if there is a gradient to make."""
    logits_ptr, target = _row(logits_ptr, targets_ptr, picked_ptr, VOCAB)
    peak = -1e30
    mass = 0.0
    for at in range(0, VOCAB, BLOCK):
        columns = at + tl.arange(0, BLOCK)
        x = tl.load(logits_ptr + columns, columns < VOCAB, -float("inf"), eviction_policy="evict_last").to(tl.float32)
        higher = tl.maximum(peak, tl.max(x))
        mass = mass * tl.exp(peak - higher) + tl.sum(tl.exp2(x * LOG2E - higher * LOG2E))
        peak = higher
    lse = peak + tl.log(mass)
    tl.store(lse_ptr + tl.program_id(0), lse)

    if weights_ptr is not None:
        weight = tl.load(weights_ptr + tl.program_id(0))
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
    arguments = (logits, targets, row_weights, lse, picked, z, vocab, BLOCK)
    if row_weights is None or vocab > LONGEST_HELD_ROW:
        _streamed_kernel[(rows,)](*arguments, num_warps=8)
    elif vocab > 6 * BLOCK and logits.is_cuda and torch.version.hip is None:
        multiprocessors = torch.cuda.get_device_properties(logits.device).multi_processor_count
        _held_kernel[(rows,)](*arguments, AHEAD=multiprocessors, num_warps=16)
    else:
        _held_kernel[(rows,)](*arguments, AHEAD=0, num_warps=8)


@triton.jit
def _fp8_softmax_kernel(
    logits_ptr, targets_ptr, factors_ptr, lse_ptr, out_ptr, transposed_ptr, tokens, transposed_stride,
    VOCAB: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < tokens) & (columns < VOCAB)
    at = rows.to(tl.int64) * VOCAB + columns
    lse = tl.load(lse_ptr + rows, rows < tokens)
    factor = tl.load(factors_ptr + rows, rows < tokens)
    target = tl.load(targets_ptr + rows, rows < tokens).to(tl.int32)
    softmax = tl.exp2(tl.load(logits_ptr + at, inside).to(tl.float32) * LOG2E - lse * LOG2E)
    out = tl.where(columns == target, 0.0, softmax * factor).to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + at, out, inside)
    tl.store(transposed_ptr + columns.to(tl.int64) * transposed_stride + rows, out, inside)


def fp8_softmax(logits: Tensor, targets: Tensor, factors: Tensor, lse: Tensor, transposed: Tensor) -> Tensor:
    """softmax * factors[:, None] as e5m2, with 0 at the targets. Its transpose goes into `transposed`."""
    tokens, vocab = logits.shape
    rows, columns, warps = FP8_TILE
    out = torch.empty_like(logits, dtype=torch.float8_e5m2)
    grid = (triton.cdiv(vocab, columns), triton.cdiv(tokens, rows))
    _fp8_softmax_kernel[grid](
        logits, targets, factors, lse, out, transposed, tokens, transposed.stride(0),
        VOCAB=vocab, ROWS=rows, COLUMNS=columns, num_warps=warps,
    )  # fmt: skip
    return out
