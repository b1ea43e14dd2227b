"""The key shift's backward pass, in place on a gradient in fp8 and on its transpose."""

import triton
import triton.language as tl
from torch import Tensor

TOKENS = 128  # that one program takes, of one quarter of a head


@triton.jit
def shift_back_kernel(
    grad_ptr, transposed_ptr, edges_ptr, follows_ptr, tokens, padded_tokens,
    CHANNELS: tl.constexpr, FIRST_KEY: tl.constexpr, QUARTER: tl.constexpr, BLOCK: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    """`edges` holds each program's first row as it was, since another program reads that too."""
    tile = tl.program_id(0).to(tl.int64)
    rows = tl.arange(0, TOKENS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    token = tile * TOKENS + rows
    channel = FIRST_KEY + (2 * tl.program_id(1) + 1) * QUARTER + columns
    inside = (token < tokens) & (columns < QUARTER)
    grad_ptr += token * CHANNELS + channel

    keeps_own = inside & (tl.load(follows_ptr + token, token < tokens, 0) == 0)
    gives = inside & (tl.load(follows_ptr + token + 1, token + 1 < tokens, 0) != 0)
    is_last = rows == TOKENS - 1
    edge = tl.load(edges_ptr + (tile + 1) * CHANNELS + channel, (columns < QUARTER) & ((tile + 1) * TOKENS < tokens))
    following = tl.load(grad_ptr + CHANNELS, gives & ~is_last)
    total = tl.where(gives, tl.where(is_last, edge.to(tl.float32), following.to(tl.float32)), 0.0)
    total += tl.where(keeps_own, tl.load(grad_ptr, keeps_own).to(tl.float32), 0.0)

    tl.debug_barrier()  # all have read before any writes
    one = tl.minimum(tokens, 1).to(tl.float32)  # see glu_kernel.py
    tl.store(grad_ptr, total, inside)
    tl.store(transposed_ptr + channel.to(tl.int64) * padded_tokens + token, total * one, inside)


def shift_back(grad: Tensor, transposed: Tensor, follows: Tensor, heads: int) -> None:
    """A moved channel takes the next token's gradient. In a document's first token it also keeps its own.

    `grad` is [rows, length, heads + 2 * key heads, head_dim], and `transposed` [channels, tokens].
    """
    _, _, all_heads, head_dim = grad.shape
    by_token = grad.view(-1, all_heads * head_dim)
    tokens, channels = by_token.shape
    quarter = head_dim // 4
    grid = (triton.cdiv(tokens, TOKENS), all_heads - heads)  # two quarters of each key head
    shift_back_kernel[grid](
        by_token, transposed, by_token[::TOKENS].clone(), follows.contiguous(), tokens, transposed.shape[1],
        channels, heads * head_dim, quarter, triton.next_power_of_2(quarter), TOKENS,
    )  # fmt: skip
