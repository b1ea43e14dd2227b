"""Triton kernels for losses/backends/fused.py. Logits are kept in base 2, less their row's shift."""

import triton
import triton.language as tl

LOG2E = tl.constexpr(1.4426950408889634)
HEADROOM = tl.constexpr(72.0)  # 50 nats. A million powers of 2^72 still leave room for the products, in fp32 and bf16.


@triton.jit
def target_logit_kernel(
    states_ptr, weight_ptr, targets_ptr, picked_ptr, VOCAB: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    """Stores each row's logit of its target, or NaN for a target outside the vocabulary."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    target = tl.load(targets_ptr + row)
    known = (target >= 0) & (target < VOCAB)
    x = tl.load(states_ptr + row * WIDTH + columns, columns < WIDTH, 0.0)
    w = tl.load(weight_ptr + tl.where(known, target, 0) * WIDTH + columns, columns < WIDTH, 0.0)
    tl.store(picked_ptr + row, tl.where(known, tl.sum(x.to(tl.float32) * w.to(tl.float32)), float("nan")))


@triton.jit
def _store_powers(powers, top, left, logits, shift):
    """Stores one block of powers, and returns its row sums."""
    values = tl.exp2(logits * LOG2E - shift[:, None])
    powers.store([top, left], values.to(powers.dtype))
    return tl.sum(values, 1)


@triton.jit
def powers_kernel(
    states, weight, powers, masses_ptr, picked_ptr, lifts_ptr, overflow_ptr, tokens,
    VOCAB: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    AGAIN: tl.constexpr,
):  # fmt: skip
    """powers = exp(states @ weight.T - shift), and each tile's row sums.

    The first launch shifts by the target's logit. If a row leaves the headroom, it notes how much to lift that shift
    and sets `overflow`. The second launch, `AGAIN`, does nothing unless that is set.
    """
    down = tl.cdiv(tokens, ROWS)
    tiles = down * tl.cdiv(VOCAB, COLUMNS)
    if AGAIN:
        tiles *= tl.load(overflow_ptr)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        # Tiles go down before they go across: the states stay in L2, and the weight is read once.
        top = tile % down * ROWS
        left = tile // down * COLUMNS
        rows = top + tl.arange(0, ROWS)
        logits = tl.zeros([ROWS, COLUMNS], tl.float32)
        for at in range(0, WIDTH, DEPTH):
            logits = tl.dot(states.load([top, at]), weight.load([left, at]).T, logits)
        # For every tile: under an `if`, Triton 3.6 would wait for the product only in that branch.
        logits = tl.where(tl.arange(0, COLUMNS)[None, :] < VOCAB - left, logits, -float("inf"))

        shift = tl.load(picked_ptr + rows, rows < tokens) * LOG2E
        if AGAIN:
            shift += tl.load(lifts_ptr + rows, rows < tokens)
        else:
            lift = tl.max(logits, 1) * LOG2E - shift
            over = (rows < tokens) & (lift > HEADROOM)
            tl.atomic_max(lifts_ptr + rows, lift.to(tl.int32), over, sem="relaxed")
            tl.store(overflow_ptr + 0 * rows, 1, over)
        # In halves, so that the store's buffer leaves shared memory for a fourth stage.
        first, second = logits.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1).split()
        mass = _store_powers(powers, top, left, first, shift)
        mass += _store_powers(powers, top, left + COLUMNS // 2, second, shift)
        tl.store(masses_ptr + tile // down * tokens + rows, mass, rows < tokens)


@triton.jit
def finish_kernel(
    powers_ptr, masses_ptr, picked_ptr, lifts_ptr, targets_ptr, weights_ptr, lse_ptr, factors_ptr, z, tokens,
    VOCAB: tl.constexpr, STRIDE: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Each row's lse and factor. Changes the target's power, so that `factor * powers` is the logits' gradient."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    inside = rows < tokens
    masses = tl.zeros([256, ROWS], tl.float32)
    for at in range(0, PARTS, 256):
        parts = at + tl.arange(0, 256)[:, None]
        masses += tl.load(masses_ptr + parts * tokens + rows[None, :], (parts < PARTS) & inside[None, :], 0.0)
    mass = tl.where(inside, tl.sum(masses, 0), 1.0)
    picked = tl.load(picked_ptr + rows, inside)
    lift = tl.load(lifts_ptr + rows, inside).to(tl.float32)
    lse = picked + (lift + tl.log2(mass)) / LOG2E
    tl.store(lse_ptr + rows, lse, inside)

    gain = 1 + 2 * z * lse
    gain = tl.where(gain == 0, 1e-7, gain)  # the target's power divides by it
    tl.store(factors_ptr + rows, tl.load(weights_ptr + rows, inside) * gain / mass, inside)
    targets = tl.load(targets_ptr + rows, inside)
    known = inside & (targets >= 0) & (targets < VOCAB)
    tl.store(powers_ptr + rows.to(tl.int64) * STRIDE + targets, tl.exp2(-lift) - mass / gain, known)


@triton.jit
def scale_rows_kernel(source_ptr, factors_ptr, out_ptr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    values = tl.load(source_ptr + row * WIDTH + columns, columns < WIDTH).to(tl.float32)
    tl.store(out_ptr + row * WIDTH + columns, values * tl.load(factors_ptr + row), columns < WIDTH)
