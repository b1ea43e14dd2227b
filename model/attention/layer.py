"""The attention layer: one projection to q, k and v, a backend, and the output projection."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from model.attention.backend import Backend
from model.attention.cache import KeyValueCache
from model.attention.gate import HeadGate
from model.attention.key_shift import shift_keys
from model.attention.reference import Reference
from model.attention.rope import rotate
from model.attention.score_mods import build_score_mod
from model.attention.value_embedding import ValueEmbedding
from model.config import DecoderConfig
from model.linear import Linear, Normed


class Context(NamedTuple):
    """What all layers share about one micro-batch."""

    backend: Backend
    plan: Any
    rotation: Tensor | None
    first_values: Tensor | None = None
    follows: Tensor | None = None  # for the key shift
    table_rows: Tensor | None = None  # of this layer's value embedding
    column: Tensor | None = None  # of the one new token, in a cache of fixed shape


class Attention(nn.Module):
    def __init__(self, config: DecoderConfig, out_std: float, is_first: bool, table: str | None = None) -> None:
        super().__init__()
        settings = self.settings = config.attention
        self.heads, self.key_heads, self.head_dim = config.heads, config.key_heads, config.head_dim
        all_heads = self.heads + 2 * self.key_heads
        self.qkv = Linear(config.width, all_heads * self.head_dim, config.init_std, parts=all_heads // self.key_heads)
        self.out = Linear(config.width, config.width, out_std)
        self.score_mod = build_score_mod(settings.score_mod, self.heads) if settings.score_mod else None
        self.value_mix = nn.Parameter(torch.full((1,), 0.5)) if settings.value_residual and not is_first else None
        self.value_embedding = ValueEmbedding(config, table) if table else None
        self.output_gate = HeadGate(config.width, self.heads) if settings.output_gate else None
        self.kernel: Callable[..., Tensor] | None = None  # for the whole layer, in training: see projection.py

    def project(self, x: Normed, context: Context) -> Tensor:
        """q, k and v side by side, as [rows, length, heads + 2 * key_heads, head_dim]."""
        qkv = self.qkv(*x).unflatten(-1, (-1, self.head_dim))
        if all(part is None for part in (context.rotation, context.follows, self.value_mix, self.value_embedding)):
            return qkv
        q, k, v = qkv.split([self.heads, self.key_heads, self.key_heads], 2)
        if context.rotation is not None:
            q, k = rotate(q, context.rotation), rotate(k, context.rotation)
        if context.follows is not None:
            k = shift_keys(k, context.follows)
        if self.value_mix is not None:
            v = v + self.value_mix * (context.first_values - v)
        if self.value_embedding is not None:
            v = v + self.value_embedding(x, context.table_rows)
        return torch.cat([q, k, v.to(qkv.dtype)], 2)

    def forward(self, x: Normed, context: Context, cache: KeyValueCache | None = None) -> tuple[Tensor, Tensor | None]:
        """The layer's output, and its values if later layers mix them into theirs."""
        backend = context.backend
        if self.kernel is not None and cache is None and torch.is_grad_enabled():
            return self.kernel(x.values, self.qkv.scaled_weight(x.gain), self.out.weight, backend, context.plan), None
        dropout = (self.settings.dropout or 0.0) if self.training else 0.0
        if cache is None:
            qkv = self.project(x, context)
            out = backend.attend(qkv, context.plan, self.score_mod, dropout)
        else:
            assert isinstance(backend, Reference)
            qkv = self.project(x, context._replace(follows=None))  # the first new key needs the last cached one
            q, k, v = backend.split(qkv)
            k, v = cache.extend(k, v) if context.follows is None else cache.extend_shifted(k, v, context.follows)
            out = backend.attend_split(q, k, v, context.plan, self.score_mod, dropout, context.column)
        if self.output_gate is not None:
            out = (out * self.output_gate(x)).to(out.dtype)
        shares_values = self.settings.value_residual and self.value_mix is None
        return self.out(out.flatten(2)), qkv[:, :, -self.key_heads :].contiguous() if shares_values else None
