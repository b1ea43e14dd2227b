"""The attention layer: one projection to q, k and v, a backend, and the output projection."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from model.attention.cache import KeyValueCache
from model.attention.gate import HeadGate
from model.attention.key_shift import shift_keys
from model.attention.rope import rotate
from model.attention.score_mods import build_score_mod
from model.attention.value_embedding import ValueEmbedding
from model.config import DecoderConfig
from model.layer import Context as Context
from model.linear import Linear, Normed
from model.norm import RMSNorm


class Attention(nn.Module):
    """`is_first` marks the model's first attention layer. `table` is the kind of its value embedding, if it has one."""

    def __init__(self, config: DecoderConfig, out_std: float, is_first: bool, table: str | None = None) -> None:
        super().__init__()
        settings = config.attention
        self.settings = settings
        self.heads = config.heads
        self.key_heads = config.key_heads
        self.head_dim = config.head_dim

        all_heads = self.heads + 2 * self.key_heads
        parts = all_heads // self.key_heads
        self.qkv = Linear(config.width, all_heads * self.head_dim, config.init_std, parts, settings.qkv_bias)
        self.out = Linear(self.heads * self.head_dim, config.width, out_std)

        # The switches. Each is None when it is off.
        mixes_values = settings.value_residual and not is_first
        self.score_mod = build_score_mod(settings.score_mod, self.heads) if settings.score_mod else None
        self.value_mix = nn.Parameter(torch.full((1,), 0.5)) if mixes_values else None
        self.value_embedding = ValueEmbedding(config, table) if table else None
        self.output_gate = HeadGate(config.width, self.heads) if settings.output_gate else None
        self.q_norm = RMSNorm(self.head_dim, config.norm.eps) if settings.qk_norm else None
        self.k_norm = RMSNorm(self.head_dim, config.norm.eps) if settings.qk_norm else None

        # Stands in for the whole layer in training: see backends/projection.py.
        self.kernel: Callable[..., tuple[Tensor, Tensor | None]] | None = None

    def forward(self, x: Normed, context: Context, cache: KeyValueCache | None = None) -> tuple[Tensor, Tensor | None]:
        """The layer's output, and its values if later layers mix them into theirs."""
        if self.kernel is not None and cache is None and torch.is_grad_enabled():
            return self.kernel(self, x, context)

        dropout = 0.0
        if self.training and self.settings.dropout:
            dropout = self.settings.dropout
        if cache is None:
            qkv = self.project(x, context)
            out = context.backend.attend(qkv, context.plan, self.score_mod, dropout)
        else:
            qkv = self.project(x, context._replace(follows=None))  # the cache shifts the keys: it has the last one
            out = self._attend_cached(qkv, context, cache, dropout)
        if self.output_gate is not None:
            out = (out * self.output_gate(x)).to(out.dtype)

        values = None
        if self.settings.value_residual and self.value_mix is None:
            values = qkv[:, :, -self.key_heads :].contiguous()
        return self.out(out.flatten(2)), values

    def project(self, x: Normed, context: Context) -> Tensor:
        """q, k and v side by side, as [rows, length, heads + 2 * key_heads, head_dim]."""
        qkv = self.qkv(*x).unflatten(-1, (-1, self.head_dim))
        sizes = [self.heads, self.key_heads, self.key_heads]
        if self.q_norm is not None and self.k_norm is not None:
            q, k, v = qkv.split(sizes, 2)
            qkv = torch.cat([self.q_norm(q), self.k_norm(k), v], 2)
        if context.rotation is not None:  # compiled, turning all heads takes half the time of joining q, k and v
            is_value = torch.arange(sum(sizes), device=qkv.device)[:, None] >= self.heads + self.key_heads
            qkv = torch.where(is_value, qkv, rotate(qkv, context.rotation))
        if context.follows is None and self.value_mix is None and self.value_embedding is None:
            return qkv

        q, k, v = qkv.split(sizes, 2)
        if context.follows is not None:
            k = shift_keys(k, context.follows)
        if self.value_mix is not None:
            v = v + self.value_mix * (context.first_values - v)
        if self.value_embedding is not None:
            v = v + self.value_embedding(x, context.table_rows, context.table_probe)
        return torch.cat([q, k, v.to(qkv.dtype)], 2)

    def _attend_cached(self, qkv: Tensor, context: Context, cache: KeyValueCache, dropout: float) -> Tensor:
        """Only the reference backend reads a cache."""
        q, k, v = context.backend.split(qkv)
        if context.follows is None:
            k, v = cache.extend(k, v)
        else:
            k, v = cache.extend_shifted(k, v, context.follows)
        return context.backend.attend_split(q, k, v, context.plan, self.score_mod, dropout, context.column)


def attention_layers(model: nn.Module) -> list[Attention]:
    return [part for part in model.modules() if isinstance(part, Attention)]
