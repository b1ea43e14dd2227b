"""SiTU-GLU inside the matrix products that come before it, in the forward and in the backward pass.

activation = opening * cap(up), where opening = cap(gate) * sigmoid(gate). Only the gate and the activation are written.
The backward pass gets cap(up) back as activation / opening, which in floating point is as exact as the activation is.
"""

import triton
import triton.language as tl

from model.attention.backends.triton_kernel import tanh

SMALLEST_OPENING = tl.constexpr(2.0**-64)  # in place of 0, which would lose cap(up)
STRIP = tl.constexpr(32)  # rows of a tile that the backward kernel finishes at once


@triton.jit
def _cap(x, CAP: tl.constexpr, APPROX: tl.constexpr):
    return CAP * tanh(x * (1 / CAP), APPROX) if CAP > 0 else x


@triton.jit
def _cap_slope(capped, CAP: tl.constexpr):
    """The cap's derivative, from its output."""
    return tl.maximum(1 - capped * capped * (1 / (CAP * CAP)), 0.0) if CAP > 0 else 1.0


@triton.jit
def _opening(gate, CAP: tl.constexpr, APPROX: tl.constexpr):
    """cap(gate) * sigmoid(gate), and its derivative."""
    gate = gate.to(tl.float32)
    capped = _cap(gate, CAP, APPROX)
    sigmoid = 0.5 + 0.5 * tanh(0.5 * gate, APPROX)
    opening = capped * sigmoid
    slope = _cap_slope(capped, CAP) * sigmoid + opening * (1 - sigmoid)
    return tl.where(tl.abs(opening) < SMALLEST_OPENING, SMALLEST_OPENING, opening), slope


@triton.jit
def activation_kernel(
    x, gate_up, gates, activations, tokens,
    WIDTH: tl.constexpr, HIDDEN: tl.constexpr, GATE_CAP: tl.constexpr, UP_CAP: tl.constexpr, APPROX: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """`gate_up` is [2, HIDDEN, WIDTH], so that one tile holds the gate and the up rows of the same channels."""
    ACROSS: tl.constexpr = (HIDDEN + COLUMNS - 1) // COLUMNS
    for tile in tl.range(tl.program_id(0), tl.cdiv(tokens, ROWS) * ACROSS, tl.num_programs(0), flatten=True):
        top = tile // ACROSS * ROWS
        left = tile % ACROSS * COLUMNS
        gate_and_up = tl.zeros([ROWS, 2 * COLUMNS], tl.float32)
        for start in range(0, WIDTH, DEPTH):
            inputs = x.load([top, start])
            weights = gate_up.load([0, left, start]).reshape(2 * COLUMNS, DEPTH)
            gate_and_up = tl.dot(inputs, weights.T, gate_and_up)

        gate, up = gate_and_up.reshape(ROWS, 2, COLUMNS).permute(0, 2, 1).split()
        gate = gate.to(gates.dtype)  # rounded first, so that the backward pass finds the same opening
        gates.store([top, left], gate)
        opening, _ = _opening(gate, GATE_CAP, APPROX)
        activation = opening * _cap(up, UP_CAP, APPROX)
        activations.store([top, left], activation.to(activations.dtype))


@triton.jit
def _divide(a, b, APPROX: tl.constexpr):
    if APPROX:
        return a * tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [b], tl.float32, True, 1)
    else:
        return a / b


@triton.jit
def gradient_kernel(
    grad_out, down, gates_ptr, activations_ptr, grad_ptr, tokens,
    WIDTH: tl.constexpr, HIDDEN: tl.constexpr, GATE_CAP: tl.constexpr, UP_CAP: tl.constexpr, APPROX: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """The gradient of gate and up, [tokens, 2 * HIDDEN], from that of the MLP's output."""
    ACROSS: tl.constexpr = (HIDDEN + COLUMNS - 1) // COLUMNS
    top = tl.program_id(0) // ACROSS * ROWS
    left = tl.program_id(0) % ACROSS * COLUMNS
    product = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, WIDTH, DEPTH):
        product = tl.dot(grad_out.load([top, start]), down.load([start, left]), product)

    # From here on, rows count from the tile's top.
    skipped = top.to(tl.int64) * HIDDEN
    height = tokens - top
    gates_ptr += skipped
    activations_ptr += skipped
    grad_ptr += 2 * skipped

    # The product is parked where the gate's gradient will go, and comes back from the L2 cache a strip at a time.
    # That takes few enough registers for two programs to share a multiprocessor, one multiplying while one finishes.
    all_rows = tl.arange(0, ROWS)[:, None]
    columns = left + tl.arange(0, COLUMNS)[None, :]
    tl.store(grad_ptr + (all_rows * 2 * HIDDEN + columns), product, (all_rows < height) & (columns < HIDDEN))
    tl.debug_barrier()
    for strip in tl.range(0, ROWS, STRIP, num_stages=3):
        rows = strip + tl.arange(0, STRIP)[:, None]
        inside = (rows < height) & (columns < HIDDEN)
        grad_gate_ptr = grad_ptr + (rows * 2 * HIDDEN + columns)
        gate = tl.load(gates_ptr + (rows * HIDDEN + columns), inside)
        opening, slope = _opening(gate, GATE_CAP, APPROX)
        activation = tl.load(activations_ptr + (rows * HIDDEN + columns), inside).to(tl.float32)
        upstream = tl.load(grad_gate_ptr, inside).to(tl.float32)
        capped_up = _divide(activation, opening, APPROX)
        tl.store(grad_gate_ptr, upstream * capped_up * slope, inside)
        tl.store(grad_gate_ptr + HIDDEN, upstream * opening * _cap_slope(capped_up, UP_CAP), inside)
