"""A Capstan decoder for Hugging Face Transformers 5. This file needs only PyTorch and Transformers.

Pre-norm blocks without biases: zero-centred RMSNorm, attention with ALiBi and a softcap, and a SiTU-GLU MLP.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, DynamicCache, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.utils import can_return_tuple

DEFAULTS = {
    "vocab_size": 50304,  # with the padding rows, which training's softmax included
    "hidden_size": 768,
    "intermediate_size": 2048,
    "num_hidden_layers": 12,
    "num_attention_heads": 6,
    "num_key_value_heads": 6,
    "max_position_embeddings": 2048,  # the training length, and no limit
    "tie_word_embeddings": True,
    "rms_norm_eps": 1e-6,
    "gate_cap": 4.0,
    "up_cap": 25.0,
    "softcap": 50.0,
    "alibi": True,
    "learned_alibi": False,
    "score_order": "alibi_then_cap",
    "chunk_size": None,
    "window": None,
    "rope_base": None,
    "attention_dropout": 0.0,
    "value_residual": False,
    "key_shift": False,
    "use_cache": True,
}


class CapstanConfig(PreTrainedConfig):
    model_type = "capstan"

    def __init__(self, **values: Any) -> None:
        for key, default in DEFAULTS.items():
            setattr(self, key, values.pop(key, default))
        super().__init__(**values)


def cap(x: Tensor, limit: float | None) -> Tensor:
    return x if limit is None else limit * torch.tanh(x / limit)


def normalize(x: Tensor, eps: float) -> Tensor:
    return x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)


class Layout(NamedTuple):
    """Where the tokens stand. Positions count from the start of each text, whatever padding lies before it."""

    positions: Tensor  # [rows, 1, queries, 1]
    distances: Tensor  # [rows, 1, queries, keys]
    visible: Tensor  # [rows, 1, queries, keys]
    previous: Tensor  # [rows, 1, keys, 1]: the column of the token before each, or its own at a text's start


def lay_out(config: CapstanConfig, real: Tensor, position_ids: Tensor | None, queries: int) -> Layout:
    """`real` [rows, keys] is false on padding. Several texts can share a row: each begins at a position id of 0."""
    count = real.cumsum(1) - 1
    starts = torch.zeros_like(count)
    if position_ids is not None and queries == real.shape[1]:
        starts = torch.where((position_ids == 0) & real, count, 0).cummax(1).values
    j = (count - starts)[:, None, None]
    i = j[..., -queries:].mT
    same_text = starts[:, None, None] == starts[:, None, -queries:, None]
    visible = real[:, None, None] & same_text & (j <= i)
    if config.window:
        visible = visible & (i - j < config.window)
    if config.chunk_size:
        visible = visible & (i // config.chunk_size == j // config.chunk_size)
    columns = torch.arange(real.shape[1], device=real.device)
    before = (columns * real).cummax(1).values.roll(1, 1)
    return Layout(i, (i - j).abs(), visible, torch.where(count > starts, before, columns)[:, None, :, None])


class Norm(nn.Module):
    """x * rsqrt(mean(x^2) + eps) * (1 + weight), in fp32."""

    def __init__(self, config: CapstanConfig) -> None:
        super().__init__()
        self.eps = config.rms_norm_eps
        self.weight = nn.Parameter(torch.zeros(config.hidden_size))

    def forward(self, x: Tensor) -> Tensor:
        return (normalize(x, self.eps) * (1 + self.weight.float())).to(x.dtype)


class MLP(nn.Module):
    """down(cap(gate) * sigmoid(gate) * cap(up))."""

    def __init__(self, config: CapstanConfig) -> None:
        super().__init__()
        self.gate_cap, self.up_cap = config.gate_cap, config.up_cap
        self.gate_up = nn.Linear(config.hidden_size, 2 * config.intermediate_size, bias=False)
        self.down = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x).float().chunk(2, -1)
        return self.down((cap(gate, self.gate_cap) * torch.sigmoid(gate) * cap(up, self.up_cap)).to(x.dtype))


class Attention(nn.Module):
    def __init__(self, config: CapstanConfig, layer: int) -> None:
        super().__init__()
        self.config, self.layer = config, layer
        self.heads, self.key_heads = config.num_attention_heads, config.num_key_value_heads
        self.head_dim = config.hidden_size // self.heads
        self.qkv = nn.Linear(config.hidden_size, (self.heads + 2 * self.key_heads) * self.head_dim, bias=False)
        self.out = nn.Linear(config.hidden_size, config.hidden_size, bias=False)
        if config.learned_alibi:
            self.score_mod = nn.ParameterDict({"log_slopes": nn.Parameter(self.fixed_slopes(None).log())})
        if config.value_residual and layer:
            self.value_mix = nn.Parameter(torch.full((1,), 0.5))

    def fixed_slopes(self, device: torch.device | None) -> Tensor:
        return torch.exp2(torch.arange(1, self.heads + 1, dtype=torch.float32, device=device) * (-8 / self.heads))

    def rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        channels = torch.arange(0, self.head_dim, 2, dtype=torch.float32, device=x.device)
        angles = positions * self.config.rope_base ** (channels / -self.head_dim)
        first, second = x.float().chunk(2, -1)
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)

    def weigh(self, scores: Tensor, layout: Layout) -> Tensor:
        config, slopes = self.config, self.fixed_slopes(scores.device) * self.config.alibi
        if config.learned_alibi:
            slopes = slopes + self.score_mod["log_slopes"].float().exp()
        bias = -slopes[:, None, None] * layout.distances
        if config.score_order == "alibi_then_cap":
            scores = cap(scores + bias, config.softcap)
        else:
            scores = cap(scores, config.softcap) + bias
        weights = scores.masked_fill(~layout.visible, torch.finfo(scores.dtype).min).softmax(-1)
        return F.dropout(weights, config.attention_dropout, self.training)

    def forward(
        self, x: Tensor, layout: Layout, cache: Cache | None, first_values: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        config = self.config
        qkv = self.qkv(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
        q, k, v = qkv.split([self.heads, self.key_heads, self.key_heads], 1)
        if config.rope_base:
            q, k = self.rotate(q, layout.positions), self.rotate(k, layout.positions)
        first_values = v if first_values is None else first_values
        if config.value_residual and self.layer:
            v = (v + self.value_mix * (first_values - v)).to(v.dtype)
        if cache is not None:
            k, v = cache.update(k, v, self.layer)
        if config.key_shift:  # the second and fourth quarters of each key come from the token before
            moves = torch.arange(self.head_dim, device=k.device) * 4 // self.head_dim % 2 == 1
            k = torch.where(moves, k.take_along_dim(layout.previous, 2), k)
        k, v = (part.repeat_interleave(self.heads // self.key_heads, 1) for part in (k, v))
        weights = self.weigh(((q * self.head_dim**-0.5) @ k.mT).float(), layout)
        return self.out((weights.to(v.dtype) @ v).transpose(1, 2).flatten(2)), first_values


class Block(GradientCheckpointingLayer):
    def __init__(self, config: CapstanConfig, layer: int) -> None:
        super().__init__()
        self.attention_norm, self.attention = Norm(config), Attention(config, layer)
        self.mlp_norm, self.mlp = Norm(config), MLP(config)

    def forward(
        self, x: Tensor, layout: Layout, cache: Cache | None, first_values: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        attended, first_values = self.attention(self.attention_norm(x), layout, cache, first_values)
        x = x + attended
        return x + self.mlp(self.mlp_norm(x)), first_values


class CapstanPreTrainedModel(PreTrainedModel):
    config: CapstanConfig
    config_class = CapstanConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["Block"]  # noqa: RUF012
    _input_embed_layer = "embedding"


class CapstanModel(CapstanPreTrainedModel):
    def __init__(self, config: CapstanConfig) -> None:
        super().__init__(config)
        self.embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.num_hidden_layers))
        self.norm = Norm(config)
        self.gradient_checkpointing = False
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        x = self.embedding(input_ids) if inputs_embeds is None else inputs_embeds
        cache = kwargs.get("past_key_values") if cache is None else cache  # its name in earlier releases
        if cache is None and (self.config.use_cache if use_cache is None else use_cache) and not self.training:
            cache = DynamicCache()
        rows, queries, _ = x.shape
        keys = queries + (0 if cache is None else cache.get_seq_length())
        if attention_mask is None:
            attention_mask = torch.ones(rows, keys, device=x.device)
        if getattr(attention_mask, "shape", None) != (rows, keys):
            raise ValueError("attention_mask must be [rows, cached and new tokens]. Static caches are not supported.")
        layout = lay_out(self.config, attention_mask != 0, position_ids, queries)

        inputs, first_values = [], None
        for block in self.blocks:
            inputs += [x] if output_hidden_states or self.config.output_hidden_states else []
            x, first_values = block(x, layout, cache, first_values)
        x = self.norm(x)
        return BaseModelOutputWithPast(x, cache, (*inputs, x) if inputs else None)


class CapstanForCausalLM(CapstanPreTrainedModel, GenerationMixin):
    _tied_weights_keys = {"lm_head.weight": "model.embedding.weight"}  # noqa: RUF012

    def __init__(self, config: CapstanConfig) -> None:
        super().__init__(config)
        self.model = CapstanModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        inner = self.model(
            input_ids, attention_mask, position_ids, cache, inputs_embeds, use_cache, return_dict=True, **kwargs
        )
        logits, loss = self.lm_head(inner.last_hidden_state[:, -logits_to_keep:]), None
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=logits.shape[-1], **kwargs)
        cache = next((value for value in inner.values() if isinstance(value, Cache)), None)
        return CausalLMOutputWithPast(loss, logits, cache, inner.hidden_states)
