"""SiTU-GLU as one Triton kernel each way. The backward kernel makes the output again, so only the input is kept.

An fp8 product needs the summed dimension innermost, so in fp8 the backward kernel also writes transposed copies. With
so few bytes to write, the exponentials and divisions would set the pace, so fp8 takes the GPU's tanh instruction.
"""

import triton
import triton.language as tl

from model.attention.backends.triton_kernel import tanh

LOG2E = tl.constexpr(1.4426950408889634)


@triton.jit
def _cap(x, CAP: tl.constexpr, APPROX: tl.constexpr):
    """CAP * tanh(x / CAP) and its derivative. A cap of 0 is no cap."""
    if CAP > 0:
        # The exact tanh is written out, so that 1 / CAP joins its constant.
        y = tanh(x * (1 / CAP), True) if APPROX else 1 - 2 / (tl.exp2(x * (2 * LOG2E / CAP)) + 1)
        return CAP * y, 1 - y * y
    else:
        return x, 1.0


@triton.jit
def _sigmoid(x, APPROX: tl.constexpr):
    return 0.5 + 0.5 * tanh(0.5 * x, True) if APPROX else tl.sigmoid(x)


@triton.jit
def _tile(gate_up_ptr, tokens, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's rows and columns, which of them exist, and its gate and up values."""
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    rows = (tl.program_id(0) // ACROSS * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = (tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (rows < tokens) & (columns < WIDTH)
    gate = tl.load(gate_up_ptr + rows * (2 * WIDTH) + columns, inside).to(tl.float32)
    up = tl.load(gate_up_ptr + rows * (2 * WIDTH) + WIDTH + columns, inside).to(tl.float32)
    return rows, columns, inside, gate, up


@triton.jit
def situ_glu_kernel(
    gate_up_ptr, out_ptr, tokens,
    WIDTH: tl.constexpr, GATE_CAP: tl.constexpr, UP_CAP: tl.constexpr, OUT_SCALE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, APPROX: tl.constexpr,
):  # fmt: skip
    """out = cap(gate) * sigmoid(gate) * cap(up) * OUT_SCALE"""
    rows, columns, inside, gate, up = _tile(gate_up_ptr, tokens, WIDTH, ROWS, COLUMNS)
    capped_gate, _ = _cap(gate, GATE_CAP, APPROX)
    capped_up, _ = _cap(up, UP_CAP, APPROX)
    tl.store(out_ptr + rows * WIDTH + columns, capped_gate * _sigmoid(gate, APPROX) * capped_up * OUT_SCALE, inside)


@triton.jit
def situ_glu_backward_kernel(
    gate_up_ptr, grad_out_ptr, grad_ptr, out_ptr, grad_transposed_ptr, tokens,
    WIDTH: tl.constexpr, GATE_CAP: tl.constexpr, UP_CAP: tl.constexpr, OUT_SCALE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, APPROX: tl.constexpr,
):  # fmt: skip
    """Writes the gradient of `gate_up`, and the output. With `grad_transposed_ptr`, the output is transposed too."""
    rows, columns, inside, gate, up = _tile(gate_up_ptr, tokens, WIDTH, ROWS, COLUMNS)
    upstream = tl.load(grad_out_ptr + rows * WIDTH + columns, inside).to(tl.float32)
    capped_gate, gate_slope = _cap(gate, GATE_CAP, APPROX)
    capped_up, up_slope = _cap(up, UP_CAP, APPROX)
    sigmoid = _sigmoid(gate, APPROX)
    opening = capped_gate * sigmoid
    out = opening * capped_up * OUT_SCALE
    grad_gate = upstream * capped_up * (gate_slope * sigmoid + opening * (1 - sigmoid))
    grad_up = upstream * opening * up_slope

    tl.store(grad_ptr + rows * (2 * WIDTH) + columns, grad_gate, inside)
    tl.store(grad_ptr + rows * (2 * WIDTH) + WIDTH + columns, grad_up, inside)
    if grad_transposed_ptr is None:
        tl.store(out_ptr + rows * WIDTH + columns, out, inside)
    else:
        # ptxas 12.8 and 12.9 store garbage when one cast to fp8 feeds both a plain and a transposed store. A factor
        # that the compiler cannot know to be 1 gives each its own cast.
        one = tl.minimum(tokens, 1).to(tl.float32)
        tl.store(out_ptr + columns.to(tl.int64) * tokens + rows, out, inside)
        tl.store(grad_transposed_ptr + columns.to(tl.int64) * tokens + rows, grad_gate * one, inside)
        tl.store(grad_transposed_ptr + (WIDTH + columns).to(tl.int64) * tokens + rows, grad_up * one, inside)
