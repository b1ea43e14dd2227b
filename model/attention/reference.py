"""Attention written out in plain PyTorch, in fp32 or fp64. Every other backend is tested against it."""

import math
from itertools import pairwise
from typing import Literal, NamedTuple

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
    rows, heads, queries, head_dim = q.shape
    _, key_heads, keys, _ = k.shape
    dtype = torch.promote_types(q.dtype, torch.float32)
    if scale is None:
        scale = head_dim**-0.5

    def by_key_head(x: Tensor) -> Tensor:
        """The query heads that share a key head, as one head with more queries."""
        return x.reshape(rows, key_heads, heads // key_heads * queries, x.shape[-1])

    scores = by_key_head(q.to(dtype) * scale) @ k.to(dtype).mT
    scores = scores.view(rows, heads, queries, keys)
    b, h, i, j = (torch.arange(size, device=q.device) for size in scores.shape)
    scores = score_mod(scores, b[:, None, None, None], h[:, None, None], i[:, None], j)
    scores = scores.masked_fill(~visible, -math.inf)

    probabilities, lse = _softmax(scores, base2)
    kept = F.dropout(probabilities, dropout) if dropout else probabilities
    out = by_key_head(kept) @ v.to(dtype)
    out = out.view(rows, heads, queries, v.shape[-1]).to(q.dtype)
    return Attended(out, lse, scores, probabilities)


def _softmax(scores: Tensor, base2: bool) -> tuple[Tensor, Tensor]:
    """The probabilities and the log-sum-exp. Where PyTorch's would give NaN, for a row of -inf, this gives 0."""
    peak = scores.detach().amax(-1, keepdim=True)
    sees_nothing = peak == -math.inf
    shifted = scores - peak.masked_fill(sees_nothing, 0)
    weights = torch.exp2(shifted * math.log2(math.e)) if base2 else torch.exp(shifted)
    total = weights.sum(-1, keepdim=True).masked_fill(sees_nothing, 1)
    probabilities = weights * total.reciprocal()
    lse = peak + total.log()
    return probabilities, lse.squeeze(-1)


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
    scoring = scoring or Scoring()
    mask = mask or Mask()
    if layout == "thd":
        if cu_seqlens_q is None or cu_seqlens_k is None:
            raise ValueError("The thd layout needs cu_seqlens_q and cu_seqlens_k.")
        result = _attend_sequences(q, k, v, scoring, mask, cu_seqlens_q, cu_seqlens_k, base2, return_weights)
    elif layout == "bshd":
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        result = _attend_rows(q, k, v, scoring, mask, base2)
        result = result._replace(out=result.out.transpose(1, 2))
    elif layout == "bhsd":
        result = _attend_rows(q, k, v, scoring, mask, base2)
    else:
        raise ValueError(f"The layout is bhsd, bshd or thd, not {layout!r}.")
    return result if return_weights else Attended(result.out, result.lse)


def _attend_rows(
    q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, mask: Mask, base2: bool, first_row: int = 0
) -> Attended:
    """The `bhsd` layout. The score mod is told that the batch begins at `first_row`."""
    _, heads, queries, _ = q.shape
    keys = k.shape[2]
    score_mod = scoring.score_mod(heads, mask.offset(queries, keys), mask.key_offset)

    def from_first_row(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return score_mod(score, b + first_row, h, i, j)

    visible = mask.visible(queries, keys, q.device)
    return attend(q, k, v, from_first_row, visible, scoring.scale, base2=base2)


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
    tokens, heads, _ = q.shape
    out = q.new_zeros(tokens, heads, v.shape[-1])
    lse = q.new_full((tokens, heads), -math.inf, dtype=torch.promote_types(q.dtype, torch.float32))
    scores = lse.new_full((heads, tokens, len(k)), -math.inf) if return_weights else None
    probabilities = lse.new_zeros(heads, tokens, len(k)) if return_weights else None

    for row, (queries, keys) in enumerate(zip(_slices(query_bounds), _slices(key_bounds), strict=True)):
        if queries.start == queries.stop or keys.start == keys.stop:
            continue
        one_q, one_k, one_v = (x.transpose(0, 1)[None] for x in (q[queries], k[keys], v[keys]))
        attended = _attend_rows(one_q, one_k, one_v, scoring, mask, base2, first_row=row)
        out[queries] = attended.out[0].transpose(0, 1)
        lse[queries] = attended.lse[0].T
        for whole, part in ((scores, attended.scores), (probabilities, attended.probabilities)):
            if whole is not None and part is not None:
                whole[:, queries, keys] = part[0]
    return Attended(out, lse, scores, probabilities)


def _slices(bounds: Tensor) -> list[slice]:
    return [slice(start, stop) for start, stop in pairwise(bounds.tolist())]


class Reference(Backend):
    """Its plan is the whole mask, as booleans."""

    def plan(self, mask: Mask, tokens: Tensor) -> Tensor:
        queries = tokens.shape[1]
        keys = queries if mask.document_ids is None else mask.document_ids.shape[1]
        return mask.visible(queries, keys, tokens.device)

    def attend(self, qkv: Tensor, plan: Tensor, custom: ScoreMod | None, dropout: float) -> Tensor:
        q, k, v = self.split(qkv)
        return self.attend_split(q, k, v, plan, custom, dropout)

    def attend_split(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        plan: Tensor,
        custom: ScoreMod | None,
        dropout: float,
        column: Tensor | None = None,
    ) -> Tensor:
        """The same for the keys and values of a cache. The queries lie at their end, or else from `column` on."""
        offset = k.shape[2] - q.shape[2] if column is None else column
        score_mod = self.scoring(custom).score_mod(self.heads, offset)
        return attend(q, k, v, score_mod, plan, dropout=dropout).out.transpose(1, 2)
