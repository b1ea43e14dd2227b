"""SDPA's flash kernel, which takes no bias. Each document is its own sequence, and ALiBi rides in extra channels.

Under a causal mask and without a softcap, -slope * (i - j) acts like slope * j, since a softmax ignores what a whole
row shares. That is a dot product: q gets slope / scale and k gets j, each split into two terms that half precision
holds exactly enough.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from model.attention.backend import Backend
from model.attention.mask import Mask
from model.attention.score_mods import ScoreMod, alibi_slope
from model.backends.private import mark_length_dynamic
from model.settings import SettingError

EXTRA_CHANNELS = 8  # four are used; the kernel wants a multiple of 8
LONGEST_ROW = 65536  # j = 256 * high + low, and bf16 holds whole numbers up to 256


class Sequences(NamedTuple):
    bounds: Tensor  # [sequences + 1], into the flattened rows
    sees_a_key: Tensor  # [rows, length, 1, 1]
    query_channels: Tensor  # [heads, 8]
    key_channels: Tensor  # [rows * length, 1, 8]
    window: int | None


class Flash(Backend):
    reads_first_keys = True

    def plan(self, mask: Mask, tokens: Tensor) -> Sequences:
        rows, length = tokens.shape
        if self.settings.alibi and length > LONGEST_ROW:
            raise SettingError(f"The flash kernel holds ALiBi up to data.seq_len={LONGEST_ROW}, not {length}.")
        # The kernel applies the window itself.
        without_window = Mask(
            mask.document_ids, chunk_size=mask.chunk_size, chunks_from_text_start=mask.chunks_from_text_start
        )
        first_keys = without_window.first_keys(length, length, tokens.device).expand(rows, -1)
        columns = torch.arange(length, device=tokens.device)

        # A run of padding is a sequence too, whose output is dropped.
        is_padding = first_keys > columns
        starts_padding = is_padding & (~is_padding.roll(1, 1) | (columns == 0))
        is_start = (first_keys == columns) | starts_padding
        # The number of sequences depends on the data, so this waits for the GPU, once per micro-batch.
        starts = is_start.flatten().nonzero()[:, 0]
        bounds = F.pad(starts, (0, 1), value=rows * length).int()
        mark_length_dynamic(bounds)

        positions = (columns - first_keys).clamp(min=0)
        query_channels, key_channels = self._alibi_channels(positions)
        return Sequences(bounds, ~is_padding[..., None, None], query_channels, key_channels, mask.window)

    def _alibi_channels(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Channels for q and for k, whose dot product is slope / scale * position."""
        heads = torch.arange(self.heads, device=positions.device)
        slopes = alibi_slope(heads, self.heads) * self.head_dim**0.5
        slope_high = slopes.to(self.dtype).float()
        slope_low = slopes - slope_high
        j = positions.flatten()[:, None]
        j_low = j % 256
        j_high = j - j_low

        for_queries = torch.stack([slope_high, slope_high, slope_low, slope_low], -1)
        for_keys = torch.stack([j_high, j_low, j_high, j_low], -1)
        unused = (0, EXTRA_CHANNELS - 4)
        return F.pad(for_queries, unused).to(self.dtype), F.pad(for_keys, unused).to(self.dtype)

    def attend(self, qkv: Tensor, plan: Sequences, custom: ScoreMod | None, dropout: float) -> Tensor:
        rows, length = qkv.shape[:2]
        q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in self.split(qkv, repeat=True))
        if self.settings.alibi:
            q = torch.cat([q, plan.query_channels.expand(rows * length, -1, -1)], -1)
            k = torch.cat([k, plan.key_channels.expand(-1, self.heads, -1)], -1)
            v = F.pad(v, (0, EXTRA_CHANNELS))
        keys_before = plan.window - 1 if plan.window else -1  # -1 is no limit
        out = varlen_attn(
            q.contiguous(),
            k.contiguous(),
            v.contiguous(),
            plan.bounds,
            plan.bounds,
            length,
            length,
            scale=self.head_dim**-0.5,
            window_size=(keys_before, 0),
        )
        assert isinstance(out, Tensor)
        out = out[..., : self.head_dim].unflatten(0, (rows, length))
        return out * plan.sees_a_key
