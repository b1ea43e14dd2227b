"""SiTU-GLU inside the fp8 products that come before it. No wide tensor ever exists in more than 8 bits.

The forward kernel keeps the activation's two slopes, in the gate and in up, so the backward kernel only multiplies.
An fp8 product sums over the innermost dimension, so what the weights' gradients read is also written transposed.
"""

import triton
import triton.language as tl

from model.mlp.backends.glu_kernel import _cap, _sigmoid


@triton.jit
def _store_half(target, half, top, left, tile):
    """`target` is [2, rows, columns]: the gate's half, and up's."""
    target.store([half, top, left], tile.to(target.dtype).reshape(1, tile.shape[0], tile.shape[1]))


@triton.jit
def _interleave(tile, RUNS: tl.constexpr):
    """Cut every 16 columns into that many runs, and take a pair from each in turn. 4 runs undo what 2 did.

    A product leaves a thread the pairs at 0 and 8. The slopes keep those together, and so move four bytes at a time.
    """
    ROWS: tl.constexpr = tile.shape[0]
    COLUMNS: tl.constexpr = tile.shape[1]
    return tile.reshape(ROWS, COLUMNS // 16, RUNS, 8 // RUNS, 2).permute(0, 1, 3, 2, 4).reshape(ROWS, COLUMNS)


@triton.jit
def fp8_activation_kernel(
    x, gate_up, unit_ptr, activations, transposed, slopes, tokens,
    WIDTH: tl.constexpr, HIDDEN: tl.constexpr, GATE_CAP: tl.constexpr, UP_CAP: tl.constexpr, APPROX: tl.constexpr,
    SCALE: tl.constexpr, SLOPE_SCALE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """`gate_up` is [2, HIDDEN, WIDTH], and its product with x counts in the unit at `unit_ptr`."""
    ACROSS: tl.constexpr = (HIDDEN + COLUMNS - 1) // COLUMNS
    unit = tl.load(unit_ptr)
    one = tl.minimum(tokens, 1).to(tl.float32)  # see glu_kernel.py
    for tile in tl.range(tl.program_id(0), tl.cdiv(tokens, ROWS) * ACROSS, tl.num_programs(0), flatten=True):
        top = tile // ACROSS * ROWS
        left = tile % ACROSS * COLUMNS
        gate_and_up = tl.zeros([ROWS, 2 * COLUMNS], tl.float32)
        for start in range(0, WIDTH, DEPTH):
            inputs = x.load([top, start])
            weights = gate_up.load([0, left, start]).reshape(2 * COLUMNS, DEPTH)
            gate_and_up = tl.dot(inputs, weights.T, gate_and_up)

        gate, up = (gate_and_up * unit).reshape(ROWS, 2, COLUMNS).permute(0, 2, 1).split()
        capped_gate, gate_slope = _cap(gate, GATE_CAP, APPROX)
        capped_up, up_slope = _cap(up, UP_CAP, APPROX)
        sigmoid = _sigmoid(gate, APPROX)
        opening = capped_gate * sigmoid
        opening_slope = gate_slope * sigmoid + opening * (1 - sigmoid)
        _store_half(slopes, 0, top, left, _interleave(opening_slope * capped_up * SLOPE_SCALE, 2))
        _store_half(slopes, 1, top, left, _interleave(opening * up_slope * SLOPE_SCALE, 2))
        activation = opening * capped_up * SCALE
        activations.store([top, left], activation.to(activations.dtype))
        transposed.store([left, top], (activation * one).T.to(transposed.dtype))


@triton.jit
def fp8_gradient_kernel(
    grad_out, down, unit_ptr, slopes, grad, transposed, tokens,
    WIDTH: tl.constexpr, HIDDEN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """`down` is [HIDDEN, WIDTH]. The gradient is its product with `grad_out`, times the slopes and the unit."""
    ACROSS: tl.constexpr = (HIDDEN + COLUMNS - 1) // COLUMNS
    unit = tl.load(unit_ptr)
    one = tl.minimum(tokens, 1).to(tl.float32)  # see glu_kernel.py
    for tile in tl.range(tl.program_id(0), tl.cdiv(tokens, ROWS) * ACROSS, tl.num_programs(0), flatten=True):
        top = tile // ACROSS * ROWS
        left = tile % ACROSS * COLUMNS
        grad_activation = tl.zeros([ROWS, COLUMNS], tl.float32)
        for start in range(0, WIDTH, DEPTH):
            grad_activation = tl.dot(grad_out.load([top, start]), down.load([left, start]).T, grad_activation)
        grad_activation *= unit

        for half in tl.static_range(2):
            slope = _interleave(slopes.load([half, top, left]).reshape(ROWS, COLUMNS), 4)
            gradient = grad_activation * slope.to(tl.float32)
            _store_half(grad, half, top, left, gradient)
            _store_half(transposed, half, left, top, (gradient * one).T)
