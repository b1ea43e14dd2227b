"""Attention written out in plain PyTorch, in fp32 or fp64. Every other backend is tested against it."""

import math
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from model.attention.backend import Backend
from model.attention.mask import Mask
from model.attention.score_mods import ScoreMod, Scoring


class Attended(NamedTuple):
    """A query that sees no key has output 0 and log-sum-exp -inf. Scores are -inf where the mask hides them."""

    out: Tensor
    lse: Tensor
    scores: Tensor | None = None
    probabilities: Tensor | None = None


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: ScoreMod,
    visible: Tensor,
    scale: float | None = None,
    dropout: float = 0.0,
    base2: bool = False,
) -> Attended:
    """softmax(mask(score_mod(q.k * scale))) v, on [rows, heads, length, head_dim]."""
    dtype, out_dtype = torch.promote_types(q.dtype, torch.float32), q.dtype
    rows, heads, queries, head_dim = q.shape
    keys = k.shape[2]

    def by_key_head(x: Tensor) -> Tensor:
        return x.reshape(rows, k.shape[1], heads // k.shape[1] * queries, x.shape[-1])

    q = q.to(dtype) * (head_dim**-0.5 if scale is None else scale)
    scores = (by_key_head(q) @ k.to(dtype).mT).view(rows, heads, queries, keys)
    b, h, i, j = (torch.arange(size, device=q.device) for size in scores.shape)
    scores = score_mod(scores, b[:, None, None, None], h[:, None, None], i[:, None], j).masked_fill(~visible, -math.inf)

    peak = scores.detach().amax(-1, keepdim=True)
    blind = peak == -math.inf
    shifted = scores - peak.masked_fill(blind, 0)
    weights = torch.exp2(shifted * math.log2(math.e)) if base2 else torch.exp(shifted)
    total = weights.sum(-1, keepdim=True).masked_fill(blind, 1)
    probabilities = weights * total.reciprocal()
    out = by_key_head(F.dropout(probabilities, dropout) if dropout else probabilities) @ v.to(dtype)
    out = out.view(rows, heads, queries, v.shape[-1]).to(out_dtype)
    return Attended(out, (peak + total.log()).squeeze(-1), scores, probabilities)


def reference_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scoring: Scoring | None = None,
    mask: Mask | None = None,
    *,
    layout: Literal["bhsd", "bshd", "thd"] = "bhsd",
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    base2: bool = False,
    return_weights: bool = False,
) -> Attended:
    """Attention in any layout; causal with plain scores unless `mask` and `scoring` say otherwise.

    The output has the layout of q. The LSE is a natural log: [b, h, s], or [t, h] for `thd`, where `cu_seqlens_q` and
    `cu_seqlens_k` bound the sequences. `return_weights` adds scores and probabilities: [b, h, queries, keys], or
    [h, all queries, all keys] for `thd`.
    """
    scoring, mask = scoring or Scoring(), mask or Mask()
    if layout == "thd":
        if cu_seqlens_q is None or cu_seqlens_k is None:
            raise ValueError("The thd layout needs cu_seqlens_q and cu_seqlens_k.")
        result = _attend_sequences(q, k, v, scoring, mask, cu_seqlens_q, cu_seqlens_k, base2, return_weights)
    elif layout == "bshd":
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        result = reference_attention(q, k, v, scoring, mask, base2=base2, return_weights=True)
        result = result._replace(out=result.out.transpose(1, 2))
    elif layout == "bhsd":
        queries, keys = q.shape[2], k.shape[2]
        score_mod = scoring.score_mod(q.shape[1], mask.offset(queries, keys), mask.key_offset)
        result = attend(q, k, v, score_mod, mask.visible(queries, keys, q.device), scoring.scale, base2=base2)
    else:
        raise ValueError(f"The layout is bhsd, bshd or thd, not {layout!r}.")
    return result if return_weights else Attended(result.out, result.lse)


def _attend_sequences(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scoring: Scoring,
    mask: Mask,
    query_bounds: Tensor,
    key_bounds: Tensor,
    base2: bool,
    return_weights: bool,
) -> Attended:
    """The `thd` layout: sequence n is attended alone, as row n of a batch."""
    if mask.document_ids is not None:
        raise ValueError("In the thd layout, cu_seqlens bound the documents: leave document_ids out.")
    heads, dtype = q.shape[1], torch.promote_types(q.dtype, torch.float32)
    out = q.new_zeros(len(q), heads, v.shape[-1])
    lse = q.new_full((len(q), heads), -math.inf, dtype=dtype)
    scores = lse.new_full((heads, len(q), len(k)), -math.inf) if return_weights else None
    probabilities = lse.new_zeros(heads, len(q), len(k)) if return_weights else None
    bounds = zip(pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist()), strict=True)
    for n, ((q0, q1), (k0, k1)) in enumerate(bounds):
        if q0 == q1 or k0 == k1:
            continue
        score_mod = _in_row(scoring.score_mod(heads, mask.offset(q1 - q0, k1 - k0), mask.key_offset), n)
        one_q, one_k, one_v = (x.transpose(0, 1)[None] for x in (q[q0:q1], k[k0:k1], v[k0:k1]))
        visible = mask.visible(q1 - q0, k1 - k0, q.device)
        one = attend(one_q, one_k, one_v, score_mod, visible, scoring.scale, base2=base2)
        out[q0:q1], lse[q0:q1] = one.out[0].transpose(0, 1), one.lse[0].T
        for whole, part in ((scores, one.scores), (probabilities, one.probabilities)):
            if whole is not None and part is not None:
                whole[:, q0:q1, k0:k1] = part[0]
    return Attended(out, lse, scores, probabilities)


def _in_row(score_mod: ScoreMod, row: int) -> ScoreMod:
    return lambda score, b, h, i, j: score_mod(score, b + row, h, i, j)


class Reference(Backend):
    def plan(self, mask: Mask, tokens: Tensor) -> Tensor:
        length = tokens.shape[1]
        return mask.visible(length, length if mask.document_ids is None else mask.document_ids.shape[1], tokens.device)

    def attend(self, qkv: Tensor, plan: Tensor, custom: ScoreMod | None, dropout: float) -> Tensor:
        return self.attend_split(*self.split(qkv), plan, custom, dropout)

    def attend_split(
        self, q: Tensor, k: Tensor, v: Tensor, plan: Tensor, custom: ScoreMod | None, dropout: float, column: Any = None
    ) -> Tensor:
        """The same for the keys and values of a cache. The queries lie at their end, or else from `column` on."""
        score_mod = self.scoring(custom).score_mod(self.heads, k.shape[2] - q.shape[2] if column is None else column)
        return attend(q, k, v, score_mod, plan, dropout=dropout).out.transpose(1, 2)
