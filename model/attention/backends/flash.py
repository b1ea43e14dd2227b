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
from model.config import SettingError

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
        (rows, length), device = tokens.shape, tokens.device
        if self.settings.alibi and length > LONGEST_ROW:
            raise SettingError(f"The flash kernel holds ALiBi up to data.seq_len={LONGEST_ROW}, not {length}.")
        unwindowed = Mask(mask.document_ids, True, mask.chunk_size, None, mask.chunks_from_text_start)
        first = unwindowed.first_keys(length, length, device).expand(rows, -1)
        at = torch.arange(length, device=device)
        padding = first > at
        starts = (first == at) | (padding & (~padding.roll(1, 1) | (at == 0)))
        # The number of sequences depends on the data, so this waits for the GPU, once per micro-batch.
        bounds = F.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=rows * length).int()
        torch._dynamo.maybe_mark_dynamic(bounds, 0)

        slopes = alibi_slope(torch.arange(self.heads, device=device), self.heads) * self.head_dim**0.5
        high = slopes.to(self.dtype).float()
        j = (at - first).clamp(min=0).flatten()[:, None]
        query_terms = torch.stack([high, high, slopes - high, slopes - high], -1)
        key_terms = torch.stack([j - j % 256, j % 256] * 2, -1)
        channels = (F.pad(terms, (0, EXTRA_CHANNELS - 4)).to(self.dtype) for terms in (query_terms, key_terms))
        return Sequences(bounds, ~padding[..., None, None], *channels, mask.window)  # type: ignore[call-arg, arg-type]

    def attend(self, qkv: Tensor, plan: Sequences, custom: ScoreMod | None, dropout: float) -> Tensor:
        rows, length = qkv.shape[:2]
        q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in self.split(qkv, repeat=True))
        if self.settings.alibi:
            q = torch.cat([q, plan.query_channels.expand(rows * length, -1, -1)], -1)
            k = torch.cat([k, plan.key_channels.expand(-1, self.heads, -1)], -1)
            v = F.pad(v, (0, EXTRA_CHANNELS))
        window = (plan.window - 1 if plan.window else -1, 0)
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        out = varlen_attn(
            q, k, v, plan.bounds, plan.bounds, length, length, scale=self.head_dim**-0.5, window_size=window
        )
        assert isinstance(out, Tensor)
        return out[..., : self.head_dim].unflatten(0, (rows, length)) * plan.sees_a_key
