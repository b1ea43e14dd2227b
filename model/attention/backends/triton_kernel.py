"""Triton kernels for causal attention with softcap and ALiBi over packed documents.

They read q, k and v wherever they lie, and write one gradient [rows, length, heads + 2 * key heads, head_dim], as the
projection takes it. Tensor descriptors do the addressing, so tiles past the row's or the head's end read as 0.
The mask is each query's first key, or for dk and dv each key's last query. Scores are kept in base 2.

ALiBi leaves most heads no weight on distant keys. The forward pass notes the furthest key tile that counts for each
span of queries, and the backward pass goes no further.

An output gate divides the softmax's sum. The backward pass then finds weights that already hold the gate, and its
`delta` is the gate's gradient.
"""

import triton
import triton.language as tl

LOG2E = tl.constexpr(1.4426950408889634)
SPAN = tl.constexpr(64)  # divides the query tiles of the forward and dq kernels
NEGLIGIBLE = tl.constexpr(2.0**-30)  # a key tile's share of a query's attention
SMALLEST_GATE = tl.constexpr(2.0**-24)  # in place of 0, which nothing can be divided by


@triton.jit
def _load(source, row, head, start):
    """[tokens, channels] of one head."""
    tile = source.load([row, head, start, 0])
    return tile.reshape(tile.shape[2], tile.shape[3])


@triton.jit
def _store(target, row, head, start, tile):
    target.store([row, head, start, 0], tile.to(target.dtype).reshape(1, 1, tile.shape[0], tile.shape[1]))


@triton.jit
def _store_gradient(target, transposed_ptr, row, head, start, length, tile, HEAD_DIM: tl.constexpr, tokens):
    """An fp8 product sums over the innermost dimension, so the weight's gradient needs [channels, tokens] too."""
    _store(target, row, head, start, tile)
    if transposed_ptr is not None:
        i = start + tl.arange(0, tile.shape[0])[:, None]
        channels = tl.arange(0, tile.shape[1])[None, :]
        offsets = (head * HEAD_DIM + channels).to(tl.int64) * tokens + (row * length + i)
        one = tl.minimum(length, 1).to(tl.float32)  # see glu_kernel.py
        tl.store(transposed_ptr + offsets, tile * one, (i < length) & (channels < HEAD_DIM))


@triton.jit
def _dot(a, b, total=None):
    """total + a @ b, with the factors in b's dtype."""
    if b.dtype == tl.float32:
        return tl.dot(a, b, total, input_precision="ieee")
    else:
        return tl.dot(a.to(b.dtype), b, total)


@triton.jit
def tanh(x, APPROX: tl.constexpr):
    if APPROX:
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:
        return 1 - 2 / (tl.exp2(x * (2 * LOG2E)) + 1)


@triton.jit
def _bias(down, across, slope):
    """slope * (down[:, None] + across[None, :])"""
    # An explicit fma: the compiler would keep across * slope in registers, which the backward pass has none of.
    across, start = tl.broadcast(across[None, :], (down * slope)[:, None])
    return tl.fma(across, tl.full(across.shape, slope, tl.float32), start)


@triton.jit
def _scores(
    dots, down, across, slope,
    SCALE: tl.constexpr, CAP: tl.constexpr, ALIBI: tl.constexpr, CAP_FIRST: tl.constexpr, APPROX: tl.constexpr,
):  # fmt: skip
    """A tile's scores times log2(e), and the cap's derivative. key - query is `down[:, None] + across[None, :]`."""
    BIAS_INSIDE: tl.constexpr = CAP > 0 and not CAP_FIRST
    if CAP > 0:
        x = dots * (SCALE / CAP)
        if ALIBI and BIAS_INSIDE:
            x += _bias(down, across, slope * (1 / CAP))
        y = tanh(x, APPROX)
        scores = y * (CAP * LOG2E)
        derivative = 1 - y * y
    else:
        scores = dots * (SCALE * LOG2E)
        derivative = 1.0
    if ALIBI and not BIAS_INSIDE:
        scores += _bias(down, across, slope * LOG2E)
    return scores, derivative


@triton.jit
def _slope(head, HEADS: tl.constexpr):
    return tl.exp2((head + 1) * (-8.0 / HEADS))


@triton.jit
def _reach(slope, length, CAP: tl.constexpr, ALIBI: tl.constexpr, CAP_FIRST: tl.constexpr):
    """How far back a key can matter. With the cap first, one further away weighs under e^-20 of the query's own."""
    if CAP > 0 and ALIBI and CAP_FIRST:
        return tl.minimum((2 * CAP + 20) / slope, length).to(tl.int32) + 1
    else:
        return length


@triton.jit
def _within(offsets, lowest, highest):
    """lowest <= offset <= highest, in one comparison."""
    return tl.abs(offsets[None, :] - ((lowest + highest) * 0.5)[:, None]) <= ((highest - lowest) * 0.5)[:, None]


@triton.jit
def _row_and_head(HEADS: tl.constexpr):
    """The grid is [the heads of a few rows, tiles, groups of rows]."""
    index = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    return index // HEADS, index % HEADS


@triton.jit
def _query_tile(first_ptr, length, QUERIES: tl.constexpr):
    """This program's queries from start to stop, each one's first key, and the latest of those."""
    start = (tl.num_programs(1) - 1 - tl.program_id(1)) * QUERIES  # late queries have the most keys, and go first
    stop = tl.minimum(start + QUERIES, length)
    i = start + tl.arange(0, QUERIES)
    first_keys = tl.load(first_ptr + i, i < length, length)
    latest_first_key = tl.load(first_ptr + stop - 1)
    return start, stop, first_keys, latest_first_key


@triton.jit
def _gate(gate_ptr, row, head, i, length, HEADS: tl.constexpr):
    gate = tl.load(gate_ptr + ((row * length + i) * HEADS + head), i < length, 1.0)
    return tl.maximum(gate, SMALLEST_GATE)


@triton.jit
def _last_span(furthest_ptr, start, stop, last_query):
    """The last span, up to `last_query`, that needs keys before `stop`. -1 if none does."""
    found = -1
    for first_span in range(start // SPAN, last_query // SPAN + 1, 128):
        spans = first_span + tl.arange(0, 128)
        needs = tl.load(furthest_ptr + spans, spans <= last_query // SPAN, stop) < stop
        found = tl.maximum(found, tl.max(tl.where(needs, spans, -1)))
    return found


@triton.jit
def _hold(x, HELD: tl.constexpr):
    """Triton leaves a loaded tile in shared memory and a product's result in registers, so multiply by the identity."""
    if HELD:
        index = tl.arange(0, x.shape[0])
        identity = tl.where(index[:, None] == index[None, :], 1.0, 0.0)
        x = _dot(identity, x).to(x.dtype)
    return x


@triton.jit
def forward_kernel(
    queries, keys, values, out, lse_ptr, furthest_ptr, first_ptr, gate_ptr, length,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, CHANNELS: tl.constexpr,
    SCALE: tl.constexpr, CAP: tl.constexpr, ALIBI: tl.constexpr, CAP_FIRST: tl.constexpr, APPROX: tl.constexpr,
    RUNNING_MAX: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """One program takes a tile of one head's queries. Without RUNNING_MAX, the cap keeps the weights in range."""
    row, head = _row_and_head(HEADS)
    key_head = head // (HEADS // KEY_HEADS)
    slope = _slope(head, HEADS)
    start, stop, first_keys, latest_first_key = _query_tile(first_ptr + row * length, length, QUERIES)
    reach = _reach(slope, length, CAP, ALIBI, CAP_FIRST)
    earliest_key = tl.maximum(tl.load(first_ptr + row * length + start), start - reach)
    i = start + tl.arange(0, QUERIES)
    offsets = tl.arange(0, KEYS).to(tl.float32)

    q = _load(queries, row, head, start)
    total = tl.zeros([QUERIES, CHANNELS], tl.float32)  # of weight * value
    mass = tl.zeros([QUERIES], tl.float32)  # of the weights
    peak = tl.full([QUERIES], -1e30 if RUNNING_MAX else 0.0, tl.float32)
    furthest = tl.full([QUERIES], start, tl.int32)
    nearest_tile = (stop - 1) // KEYS
    # From near to far, so that `mass` soon holds most of the sum.
    for tiles_back in range(nearest_tile - earliest_key // KEYS + 1):
        key_start = (nearest_tile - tiles_back) * KEYS
        k = _load(keys, row, key_head, key_start)
        v = _load(values, row, key_head, key_start)
        scores, _ = _scores(_dot(q, k.T), key_start - i, offsets, slope, SCALE, CAP, ALIBI, CAP_FIRST, APPROX)
        partly_hidden = (key_start < latest_first_key) | (key_start + KEYS > start)
        if RUNNING_MAX:
            if partly_hidden:
                scores = tl.where(_within(offsets, first_keys - key_start, i - key_start), scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            shrink = tl.exp2(peak - new_peak)
            weights = tl.exp2(scores - new_peak[:, None])
            total = total * shrink[:, None]
            mass = mass * shrink
            peak = new_peak
        else:
            weights = tl.exp2(scores)
            if partly_hidden:
                weights = tl.where(_within(offsets, first_keys - key_start, i - key_start), weights, 0.0)
        added = tl.sum(weights, 1)
        new_mass = mass + added
        furthest = tl.where(added <= mass * NEGLIGIBLE, furthest, key_start)
        mass = new_mass
        total = _dot(weights, v, total)

    sees_nothing = mass == 0
    mass = tl.where(sees_nothing, 1.0, mass)
    if gate_ptr is not None:
        mass /= _gate(gate_ptr, row, head, i, length, HEADS)
    _store(out, row, head, start, total * (1 / mass)[:, None])
    per_query = (row * HEADS + head) * (tl.cdiv(length, 4) * 4) + i
    tl.store(lse_ptr + per_query, tl.where(sees_nothing, 0.0, peak + tl.log2(mass)), i < length)
    spans = start // SPAN + tl.arange(0, QUERIES // SPAN)
    furthest_ptr += (row * HEADS + head) * tl.cdiv(length, SPAN)
    tl.store(furthest_ptr + spans, tl.min(furthest), spans * SPAN < length)


@triton.jit
def grad_q_kernel(
    queries, keys, values, out, grad_out, grad_qkv, lse_ptr, delta_ptr, furthest_ptr, first_ptr, gate_ptr, length,
    transposed_ptr, tokens, HEAD_DIM: tl.constexpr,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, CHANNELS: tl.constexpr,
    SCALE: tl.constexpr, CAP: tl.constexpr, ALIBI: tl.constexpr, CAP_FIRST: tl.constexpr, APPROX: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, HELD: tl.constexpr,
):  # fmt: skip
    """One program takes a tile of one head's queries. It leaves delta = sum(out * grad_out) for `grad_kv_kernel`."""
    row, head = _row_and_head(HEADS)
    key_head = head // (HEADS // KEY_HEADS)
    slope = _slope(head, HEADS)
    start, stop, first_keys, latest_first_key = _query_tile(first_ptr + row * length, length, QUERIES)
    spans = tl.minimum(start + tl.arange(0, QUERIES // SPAN) * SPAN, stop - 1) // SPAN
    earliest_key = tl.min(tl.load(furthest_ptr + (row * HEADS + head) * tl.cdiv(length, SPAN) + spans))
    i = start + tl.arange(0, QUERIES)
    offsets = tl.arange(0, KEYS).to(tl.float32)

    q = _hold(_load(queries, row, head, start), HELD)
    upstream = _load(grad_out, row, head, start)
    result = _load(out, row, head, start)
    delta = tl.sum(result.to(tl.float32) * upstream.to(tl.float32), 1)
    if gate_ptr is not None:
        delta /= _gate(gate_ptr, row, head, i, length, HEADS)
    per_query = (row * HEADS + head) * (tl.cdiv(length, 4) * 4) + i
    tl.store(delta_ptr + per_query, delta, i < length)
    lse = tl.load(lse_ptr + per_query, i < length, 0.0)

    grad_q = tl.zeros([QUERIES, CHANNELS], tl.float32)
    for key_start in range(earliest_key // KEYS * KEYS, stop, KEYS):
        k = _load(keys, row, key_head, key_start)
        v = _load(values, row, key_head, key_start)
        dots = _dot(q, k.T)
        grad_weights = _dot(upstream, v.T)
        scores, derivative = _scores(dots, key_start - i, offsets, slope, SCALE, CAP, ALIBI, CAP_FIRST, APPROX)
        weights = tl.exp2(scores - lse[:, None])
        grad_scores = weights * derivative * (grad_weights - delta[:, None])
        partly_hidden = (key_start < latest_first_key) | (key_start + KEYS > start)
        if partly_hidden:
            grad_scores = tl.where(_within(offsets, first_keys - key_start, i - key_start), grad_scores, 0.0)
        grad_q = _dot(grad_scores, k, grad_q)
    _store_gradient(grad_qkv, transposed_ptr, row, head, start, length, grad_q * SCALE, HEAD_DIM, tokens)


@triton.jit
def grad_kv_kernel(
    queries, keys, values, grad_out, grad_qkv, lses, deltas, furthest_ptr, last_ptr, length,
    transposed_ptr, tokens, HEAD_DIM: tl.constexpr,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, CHANNELS: tl.constexpr,
    SCALE: tl.constexpr, CAP: tl.constexpr, ALIBI: tl.constexpr, CAP_FIRST: tl.constexpr, APPROX: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """One program takes a tile of one key head's keys, and the queries of all heads that read it.

    Its scores are transposed, [keys, queries], so that no product needs a transpose in registers.
    """
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    row, key_head = _row_and_head(KEY_HEADS)
    start = tl.program_id(1) * KEYS
    j = start + tl.arange(0, KEYS)
    offsets = tl.arange(0, QUERIES)
    stop = tl.minimum(start + KEYS, length)
    last_ptr += row * length
    last_queries = tl.load(last_ptr + j, j < length, -1)
    earliest_last_query = tl.load(last_ptr + start)
    latest_query = tl.load(last_ptr + stop - 1)

    k = _load(keys, row, key_head, start)
    v = _load(values, row, key_head, start)
    grad_k = tl.zeros([KEYS, CHANNELS], tl.float32)
    grad_v = tl.zeros([KEYS, CHANNELS], tl.float32)
    for member in range(GROUP):
        head = key_head * GROUP + member
        slope = _slope(head, HEADS)
        per_head = row * HEADS + head
        span = _last_span(furthest_ptr + per_head * tl.cdiv(length, SPAN), start, stop, latest_query)
        for query_start in range(start // QUERIES * QUERIES, tl.minimum(latest_query + 1, (span + 1) * SPAN), QUERIES):
            q = _load(queries, row, head, query_start)
            upstream = _load(grad_out, row, head, query_start)
            lse = lses.load([per_head, query_start]).reshape(QUERIES)
            delta = deltas.load([per_head, query_start]).reshape(QUERIES)
            dots = _dot(k, q.T)
            scores, derivative = _scores(
                dots, query_start - j, offsets.to(tl.float32), -slope, SCALE, CAP, ALIBI, CAP_FIRST, APPROX
            )
            weights = tl.exp2(scores - lse[None, :])
            partly_hidden = (query_start < stop) | (query_start + QUERIES - 1 > earliest_last_query)
            if partly_hidden:
                visible = _within(offsets.to(tl.float32), j - query_start, last_queries - query_start)
                weights = tl.where(visible, weights, 0.0)
            rounded_weights = weights.to(upstream.dtype)
            through_cap = weights * derivative
            grad_weights = _dot(v, upstream.T)  # made this late, it finds registers free
            grad_v = _dot(rounded_weights, upstream, grad_v)
            grad_scores = through_cap * (grad_weights - delta[None, :])
            grad_k = _dot(grad_scores, q, grad_k)
    _store_gradient(grad_qkv, transposed_ptr, row, HEADS + key_head, start, length, grad_k * SCALE, HEAD_DIM, tokens)
    _store_gradient(
        grad_qkv, transposed_ptr, row, HEADS + KEY_HEADS + key_head, start, length, grad_v, HEAD_DIM, tokens
    )
