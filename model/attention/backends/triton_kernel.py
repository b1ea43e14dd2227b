"""Triton kernels for causal attention with softcap and ALiBi over packed documents.

They read q, k and v where the projection left them, in [rows, length, heads + 2 * key heads, head_dim], and write the
gradient in that layout. Tensor descriptors do the addressing, so tiles past the row's or the head's end read as 0.
The mask is each query's first key, or for dk and dv each key's last query. Scores are kept in base 2.

ALiBi leaves most heads no weight on distant keys. The forward pass notes the furthest key tile that counts for each
span of queries, and the backward pass goes no further.
"""

import triton
import triton.language as tl

LOG2E = tl.constexpr(1.4426950408889634)
SPAN = tl.constexpr(64)  # divides the query tiles of the forward and dq kernels
NEGLIGIBLE = tl.constexpr(2.0**-30)  # a key tile's share of a query's attention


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
        i, channels = start + tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])[None, :]
        at = (head * HEAD_DIM + channels).to(tl.int64) * tokens + (row * length + i)
        one = tl.minimum(length, 1).to(tl.float32)  # see glu_kernel.py
        tl.store(transposed_ptr + at, tile * one, (i < length) & (channels < HEAD_DIM))


@triton.jit
def _dot(a, b, total=None):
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
        scores, derivative = y * (CAP * LOG2E), 1 - y * y
    else:
        scores, derivative = dots * (SCALE * LOG2E), 1.0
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
    both = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    return both // HEADS, both % HEADS


@triton.jit
def _query_tile(first_ptr, length, QUERIES: tl.constexpr):
    """This program's queries from start to stop, each one's first key, and the latest of those."""
    start = (tl.num_programs(1) - 1 - tl.program_id(1)) * QUERIES  # late queries have the most keys, and go first
    stop, i = tl.minimum(start + QUERIES, length), start + tl.arange(0, QUERIES)
    return start, stop, tl.load(first_ptr + i, i < length, length), tl.load(first_ptr + stop - 1)


@triton.jit
def _last_span(furthest_ptr, start, stop, last_query):
    """The last span, up to `last_query`, that needs keys before `stop`. -1 if none does."""
    found = -1
    for at in range(start // SPAN, last_query // SPAN + 1, 128):
        spans = at + tl.arange(0, 128)
        needs = tl.load(furthest_ptr + spans, spans <= last_query // SPAN, stop) < stop
        found = tl.maximum(found, tl.max(tl.where(needs, spans, -1)))
    return found


@triton.jit
def _hold(x, HELD: tl.constexpr):
    """Triton leaves a loaded tile in shared memory and a product's result in registers, so multiply by the identity."""
    if HELD:
        index = tl.arange(0, x.shape[0])
        x = _dot(tl.where(index[:, None] == index[None, :], 1.0, 0.0), x).to(x.dtype)
    return x


@triton.jit
def forward_kernel(
    queries, keys, out, lse_ptr, furthest_ptr, first_ptr, length,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, CHANNELS: tl.constexpr,
    SCALE: tl.constexpr, CAP: tl.constexpr, ALIBI: tl.constexpr, CAP_FIRST: tl.constexpr, APPROX: tl.constexpr,
    RUNNING_MAX: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    row, head = _row_and_head(HEADS)
    key_head, slope = HEADS + head // (HEADS // KEY_HEADS), _slope(head, HEADS)
    start, stop, first, latest = _query_tile(first_ptr + row * length, length, QUERIES)
    reach = _reach(slope, length, CAP, ALIBI, CAP_FIRST)
    earliest = tl.maximum(tl.load(first_ptr + row * length + start), start - reach)
    i, offsets = start + tl.arange(0, QUERIES), tl.arange(0, KEYS).to(tl.float32)

    q = _load(queries, row, head, start)
    total = tl.zeros([QUERIES, CHANNELS], tl.float32)
    mass = tl.zeros([QUERIES], tl.float32)
    peak = tl.full([QUERIES], -1e30 if RUNNING_MAX else 0.0, tl.float32)
    furthest, nearest = tl.full([QUERIES], start, tl.int32), (stop - 1) // KEYS
    for back in range(nearest - earliest // KEYS + 1):  # from near to far, so that `mass` soon holds most of the sum
        at = (nearest - back) * KEYS
        k = _load(keys, row, key_head, at)
        v = _load(keys, row, key_head + KEY_HEADS, at)
        scores, _ = _scores(_dot(q, k.T), at - i, offsets, slope, SCALE, CAP, ALIBI, CAP_FIRST, APPROX)
        masked = (at < latest) | (at + KEYS > start)
        if RUNNING_MAX:
            if masked:
                scores = tl.where(_within(offsets, first - at, i - at), scores, -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            shrink, weights = tl.exp2(peak - higher), tl.exp2(scores - higher[:, None])
            total, mass, peak = total * shrink[:, None], mass * shrink, higher
        else:
            weights = tl.exp2(scores)
            if masked:
                weights = tl.where(_within(offsets, first - at, i - at), weights, 0.0)
        added = tl.sum(weights, 1)
        mass, furthest = mass + added, tl.where(added <= NEGLIGIBLE * mass, furthest, at)
        total = _dot(weights, v, total)

    blind = mass == 0
    mass = tl.where(blind, 1.0, mass)
    _store(out, row, head, start, total * (1 / mass)[:, None])
    per_query = (row * HEADS + head) * (tl.cdiv(length, 4) * 4) + i
    tl.store(lse_ptr + per_query, tl.where(blind, 0.0, peak + tl.log2(mass)), i < length)
    spans = start // SPAN + tl.arange(0, QUERIES // SPAN)
    furthest_ptr += (row * HEADS + head) * tl.cdiv(length, SPAN)
    tl.store(furthest_ptr + spans, tl.min(furthest), spans * SPAN < length)


@triton.jit
def grad_q_kernel(
    queries, keys, out, grad_out, grad_qkv, lse_ptr, delta_ptr, furthest_ptr, first_ptr, length,
    transposed_ptr, tokens, HEAD_DIM: tl.constexpr,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, CHANNELS: tl.constexpr,
    SCALE: tl.constexpr, CAP: tl.constexpr, ALIBI: tl.constexpr, CAP_FIRST: tl.constexpr, APPROX: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, HELD: tl.constexpr,
):  # fmt: skip
    """Also leaves delta = sum(out * grad_out) for `grad_kv_kernel`."""
    row, head = _row_and_head(HEADS)
    key_head, slope = HEADS + head // (HEADS // KEY_HEADS), _slope(head, HEADS)
    start, stop, first, latest = _query_tile(first_ptr + row * length, length, QUERIES)
    spans = tl.minimum(start + tl.arange(0, QUERIES // SPAN) * SPAN, stop - 1) // SPAN
    earliest = tl.min(tl.load(furthest_ptr + (row * HEADS + head) * tl.cdiv(length, SPAN) + spans))
    i, offsets = start + tl.arange(0, QUERIES), tl.arange(0, KEYS).to(tl.float32)

    q = _hold(_load(queries, row, head, start), HELD)
    upstream = _load(grad_out, row, head, start)
    result = _load(out, row, head, start)
    delta = tl.sum(result.to(tl.float32) * upstream.to(tl.float32), 1)
    per_query = (row * HEADS + head) * (tl.cdiv(length, 4) * 4) + i
    tl.store(delta_ptr + per_query, delta, i < length)
    lse = tl.load(lse_ptr + per_query, i < length, 0.0)

    grad_q = tl.zeros([QUERIES, CHANNELS], tl.float32)
    for at in range(earliest // KEYS * KEYS, stop, KEYS):
        k = _load(keys, row, key_head, at)
        v = _load(keys, row, key_head + KEY_HEADS, at)
        dots, grad_weights = _dot(q, k.T), _dot(upstream, v.T)
        scores, derivative = _scores(dots, at - i, offsets, slope, SCALE, CAP, ALIBI, CAP_FIRST, APPROX)
        grad_scores = tl.exp2(scores - lse[:, None]) * derivative * (grad_weights - delta[:, None])
        if (at < latest) | (at + KEYS > start):
            grad_scores = tl.where(_within(offsets, first - at, i - at), grad_scores, 0.0)
        grad_q = _dot(grad_scores, k, grad_q)
    _store_gradient(grad_qkv, transposed_ptr, row, head, start, length, grad_q * SCALE, HEAD_DIM, tokens)


@triton.jit
def grad_kv_kernel(
    queries, keys, grad_out, grad_qkv, lses, deltas, furthest_ptr, last_ptr, length,
    transposed_ptr, tokens, HEAD_DIM: tl.constexpr,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, CHANNELS: tl.constexpr,
    SCALE: tl.constexpr, CAP: tl.constexpr, ALIBI: tl.constexpr, CAP_FIRST: tl.constexpr, APPROX: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Works on transposed tiles, [keys, queries], so that no product needs a transpose in registers."""
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    row, key_head = _row_and_head(KEY_HEADS)
    start = tl.program_id(1) * KEYS
    j, offsets = start + tl.arange(0, KEYS), tl.arange(0, QUERIES)
    stop = tl.minimum(start + KEYS, length)
    last_ptr += row * length
    last = tl.load(last_ptr + j, j < length, -1)
    earliest, latest = tl.load(last_ptr + start), tl.load(last_ptr + stop - 1)

    k = _load(keys, row, HEADS + key_head, start)
    v = _load(keys, row, HEADS + KEY_HEADS + key_head, start)
    grad_k, grad_v = tl.zeros([KEYS, CHANNELS], tl.float32), tl.zeros([KEYS, CHANNELS], tl.float32)
    for member in range(GROUP):
        head = key_head * GROUP + member
        slope, per_head = _slope(head, HEADS), row * HEADS + head
        span = _last_span(furthest_ptr + per_head * tl.cdiv(length, SPAN), start, stop, latest)
        for at in range(start // QUERIES * QUERIES, tl.minimum(latest + 1, (span + 1) * SPAN), QUERIES):
            q = _load(queries, row, head, at)
            upstream = _load(grad_out, row, head, at)
            lse, delta = lses.load([per_head, at]).reshape(QUERIES), deltas.load([per_head, at]).reshape(QUERIES)
            scores, derivative = _scores(
                _dot(k, q.T), at - j, offsets.to(tl.float32), -slope, SCALE, CAP, ALIBI, CAP_FIRST, APPROX
            )
            weights = tl.exp2(scores - lse[None, :])
            if (at < stop) | (at + QUERIES - 1 > earliest):
                weights = tl.where(_within(offsets.to(tl.float32), j - at, last - at), weights, 0.0)
            rounded, weights = weights.to(upstream.dtype), weights * derivative
            grad_weights = _dot(v, upstream.T)  # made this late, it finds registers free
            grad_v = _dot(rounded, upstream, grad_v)
            grad_k = _dot(weights * (grad_weights - delta[None, :]), q, grad_k)
    _store_gradient(grad_qkv, transposed_ptr, row, HEADS + key_head, start, length, grad_k * SCALE, HEAD_DIM, tokens)
    _store_gradient(
        grad_qkv, transposed_ptr, row, HEADS + KEY_HEADS + key_head, start, length, grad_v, HEAD_DIM, tokens
    )
