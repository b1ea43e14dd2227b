"""Compiled FlexAttention, with a block mask built straight from each query's first key."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex

from model.attention.backend import Backend
from model.attention.backends.tanh import approx_tanh
from model.attention.backends.tiles import flex_tiles
from model.attention.mask import Mask, last_queries
from model.attention.score_mods import ScoreMod, Scoring
from model.config import DecoderConfig
from model.settings import SettingError

DEFAULT_BLOCK_SIZE = 128


def block_mask(
    mask: Mask, queries: int, keys: int, device: torch.device, rows: int, size: int = DEFAULT_BLOCK_SIZE
) -> flex.BlockMask:
    """Flex's form of `mask`, in blocks of `size`. It costs one number per token, not one per pair."""
    offset = mask.offset(queries, keys)
    first_keys = mask.first_keys(queries, keys, device).expand(rows, -1).contiguous()
    own_keys = torch.arange(queries, dtype=torch.int32, device=device) + offset
    own_queries = torch.arange(keys, dtype=torch.int32, device=device) - offset

    def sees(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (j >= first_keys[b, i]) & (j <= i + offset)

    by_query = _blocks(first_keys, own_keys.expand(rows, -1) + 1, keys, size)
    by_key = _blocks(own_queries.expand(rows, -1), last_queries(first_keys, keys) + 1, queries, size)
    return flex.BlockMask((queries, keys), *by_query, *by_key, BLOCK_SIZE=(size, size), mask_mod=sees)


def _blocks(starts: Tensor, stops: Tensor, length: int, size: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Token t touches [starts[t], stops[t]) of `length`, and neither bound falls along a row.

    For each block of tokens: the count and list of the blocks it touches in part, then of those it covers in full.
    """
    tokens = starts.shape[1]
    device = starts.device
    bounds = torch.stack([starts, stops]).clamp(0, length)
    last_of_blocks = (torch.arange(0, tokens, size, device=device) + size - 1).clamp(max=tokens - 1)
    lowest_start, lowest_stop = bounds[:, :, None, ::size]
    highest_start, highest_stop = bounds[:, :, None, last_of_blocks]

    # The touched blocks are a run, and the full ones are a run inside it.
    touched_begin = lowest_start // size
    touched_end = (highest_stop + size - 1) // size
    full_begin = (highest_start + size - 1) // size
    full_count = (lowest_stop // size - full_begin).clamp(min=0)
    partial_count = (touched_end - touched_begin - full_count).clamp(min=0)

    # Each list has a place for every block. Flex reads only as many as the count says.
    blocks = (length + size - 1) // size
    places = torch.arange(blocks, dtype=torch.int32, device=device)
    partial_list = touched_begin[..., None] + places
    is_after_full = partial_list >= full_begin[..., None]
    partial_list = partial_list + is_after_full * full_count[..., None]
    full_list = full_begin[..., None] + places
    return partial_count.contiguous(), partial_list % blocks, full_count.contiguous(), full_list % blocks


# With fullgraph=True, reaching Dynamo's recompile limit raises. Without it, Flex would go on unfused.
@torch.compile(fullgraph=True, dynamic=False)
def flex_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scoring: Scoring,
    blocks: flex.BlockMask,
    *,
    offset: int | None = None,
    key_offset: int = 0,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Output and, on request, LSE, on [rows, heads, length, head_dim]. The offsets are those of the `Mask`."""
    if offset is None:
        offset = k.shape[2] - q.shape[2]
    options: Any = dict(kernel_options or {})
    if q.is_cuda:
        options.setdefault("BACKEND", "TRITON")  # short rows would get the decoding kernel, which takes other tiles
    out, extras = flex.flex_attention(
        q,
        k,
        v,
        scoring.score_mod(q.shape[1], offset, key_offset),
        blocks,
        scale=scoring.scale,
        enable_gqa=q.shape[1] != k.shape[1],
        kernel_options=options,
        return_aux=flex.AuxRequest(lse=return_lse),
    )
    return out, extras.lse


class Flex(Backend):
    reads_first_keys = True

    def __init__(self, config: DecoderConfig, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(config, device, dtype)
        if config.attention.approx_tanh:
            self.tanh = approx_tanh
        given = config.attention.kernel_options
        self.kernel_options = flex_tiles(device, dtype, config.head_dim) if given is None else dict(given)
        if self.block_size != self.kernel_options.get("SPARSE_KV_BLOCK_SIZE", DEFAULT_BLOCK_SIZE):
            raise SettingError("In model.attention.kernel_options, the two SPARSE_*_BLOCK_SIZE must be equal.")

    @property
    def block_size(self) -> int:
        return self.kernel_options.get("SPARSE_Q_BLOCK_SIZE", DEFAULT_BLOCK_SIZE)

    def plan(self, mask: Mask, tokens: Tensor) -> flex.BlockMask:
        rows, length = tokens.shape
        blocks = block_mask(mask, length, length, tokens.device, rows, self.block_size)
        # Inductor refuses a block smaller than its own default tiles, whatever tiles are asked for. The kernels read
        # the true size from the options.
        blocks.BLOCK_SIZE = (DEFAULT_BLOCK_SIZE, DEFAULT_BLOCK_SIZE)
        return blocks

    def attend(self, qkv: Tensor, plan: flex.BlockMask, custom: ScoreMod | None, dropout: float) -> Tensor:
        q, k, v = self.split(qkv)
        out, _ = flex_attention(q, k, v, self.scoring(custom), plan, kernel_options=self.kernel_options)
        return out.transpose(1, 2)
