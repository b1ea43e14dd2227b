"""Attention for one new token, as one Triton kernel. It reads the plain mask, and stops at the token's own column."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["span"])
def one_query_kernel(
    q_ptr, k_ptr, v_ptr, visible_ptr, column_ptr, out_ptr, span,
    q_batch, q_head, k_batch, k_head, k_column, v_batch, v_head, v_column,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    CAP: tl.constexpr, ALIBI: tl.constexpr, CAP_FIRST: tl.constexpr, KEYS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """One program for each sequence and query head. The softmax is summed as the keys go by, all in fp32.

    `span` is the length of a row of the mask. The arguments after it are the strides of q, k and v.
    """
    batch = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1).to(tl.int64)
    channels = tl.arange(0, CHANNELS)
    column = tl.load(column_ptr).to(tl.int32)
    q = tl.load(q_ptr + batch * q_batch + head * q_head + channels, channels < DIM, other=0.0)
    q = q.to(tl.float32) * DIM**-0.5
    k_ptr += batch * k_batch + head // GROUP * k_head
    v_ptr += batch * v_batch + head // GROUP * v_head
    slope = tl.exp2((head + 1).to(tl.float32) * (-8 / HEADS)) if ALIBI else 0.0

    peak = tl.full([1], -1e30, tl.float32)
    total = tl.zeros([1], tl.float32)
    out = tl.zeros([CHANNELS], tl.float32)
    for start in range(0, column + 1, KEYS):
        j = start + tl.arange(0, KEYS)
        inside = (j <= column)[:, None] & (channels < DIM)[None, :]
        k = tl.load(k_ptr + j[:, None] * k_column + channels[None, :], inside, other=0.0)
        v = tl.load(v_ptr + j[:, None] * v_column + channels[None, :], inside, other=0.0)
        visible = tl.load(visible_ptr + batch * span + j, j <= column, other=0)

        scores = tl.sum(k.to(tl.float32) * q[None, :], 1)
        bias = -slope * (column - j).to(tl.float32)
        if not CAP_FIRST:
            scores += bias
        if CAP > 0:
            scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)  # CAP * tanh(scores / CAP)
        if CAP_FIRST:
            scores += bias
        scores = tl.where(visible != 0, scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 0))
        weights = tl.exp(scores - new_peak)
        shrink = tl.exp(peak - new_peak)
        total = total * shrink + tl.sum(weights, 0)
        out = out * shrink + tl.sum(weights[:, None] * v.to(tl.float32), 0)
        peak = new_peak
    out = out / tl.maximum(total, 1e-30)  # a query that sees nothing gets 0
    tl.store(out_ptr + (batch * HEADS + head) * DIM + channels, out.to(out_ptr.dtype.element_ty), channels < DIM)
