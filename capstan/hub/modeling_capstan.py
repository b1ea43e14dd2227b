"""A Capstan decoder for Hugging Face Transformers 5. This is only the wrapper: the model begins in decoder.py."""

import copy
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, DynamicLayer, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.utils import can_return_tuple

from model.attention.key_shift import shift_keys
from model.attention.score_mods import LEARNED_ALIBI
from model.config import DecoderConfig
from model.decoder import Decoder

# Keys of `DecoderConfig.architecture()` and their names in config.json. Any other key has its dots as underscores.
CONFIG_NAMES = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "tie_embeddings": "tie_word_embeddings",
    "norm.eps": "rms_norm_eps",
    "mlp.width": "intermediate_size",
    "mlp.activation": "mlp_activation",
    "mlp.gate_cap": "gate_cap",
    "mlp.up_cap": "up_cap",
    "attention.softcap": "softcap",
    "attention.alibi": "alibi",
    "attention.order": "score_order",
    "attention.chunk_size": "chunk_size",
    "attention.window": "window",
    "attention.rope_theta": "rope_base",
    "attention.dropout": "attention_dropout",
    "attention.value_residual": "value_residual",
    "attention.key_shift": "key_shift",
    "attention.value_embeddings": "value_embeddings",
    "attention.bigram_rows": "bigram_rows",
    "attention.output_gate": "output_gate",
    "dropout": "residual_dropout",
}
# `document_mask` changes only how sequences were packed in training. `to_config_json` writes out the other two.
UNNAMED = {"attention.document_mask", "attention.score_mod", "vocab_size", "lora.rank", "lora.alpha"}
_KEYS = {
    key: CONFIG_NAMES.get(key, key.replace(".", "_")) for key in DecoderConfig(1).architecture() if key not in UNNAMED
}


def to_config_json(config: DecoderConfig) -> dict[str, Any]:
    """The vocabulary includes its padding, as training's softmax did."""
    values = {name: config.architecture()[key] for key, name in _KEYS.items()}
    return values | {"vocab_size": config.padded_vocab_size, "learned_alibi": config.attention.score_mod is not None}


# `max_position_embeddings` is the training length, and no limit. Without `caches_keys`, the model has a layer that
# needs more than keys and values: a cache then holds the inputs, and the whole text is computed again for each token.
DEFAULTS = to_config_json(DecoderConfig(50304))
DEFAULTS |= {"max_position_embeddings": 2048, "use_cache": True, "caches_keys": True}


class CapstanConfig(PreTrainedConfig):
    model_type = "capstan"

    def __init__(self, **values: Any) -> None:
        for key, default in DEFAULTS.items():
            setattr(self, key, values.pop(key, default))
        super().__init__(**values)

    def of_decoder(self) -> DecoderConfig:
        values: dict[str, Any] = {
            "attention": {"score_mod": {"_target_": LEARNED_ALIBI} if self.learned_alibi else None}
        }
        for key, name in _KEYS.items():
            group, _, setting = key.rpartition(".")
            (values.setdefault(group, {}) if group else values)[setting] = getattr(self, name)
        return DecoderConfig.from_dict(values | {"vocab_size": self.vocab_size, "tie_embeddings": True})


class _LayerCache:
    """One layer of a Transformers cache, which keeps the caller's order of columns, in the order of the decoder."""

    def __init__(self, cache: Cache, layer: int, layers: int, new_back: Tensor, order: Tensor) -> None:
        self.cache, self.layer, self.layers, self.new_back, self.order = cache, layer, layers, new_back, order

    def extend_tokens(self, tokens: Tensor) -> Tensor:
        """They are the keys of one more layer, so that beam search reorders them and a crop cuts them."""
        self.cache.layers.extend(DynamicLayer() for _ in range(self.layers + 1 - len(self.cache.layers)))
        extra, keys = _LayerCache(self.cache, self.layers, 0, self.new_back, self.order), tokens[:, None, :, None]
        return extra.extend(keys, keys)[0][:, 0, :, 0]

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        new_back, order = (columns[:, None, :, None].to(k.device) for columns in (self.new_back, self.order))
        both = self.cache.update(k.take_along_dim(new_back, 2), v.take_along_dim(new_back, 2), self.layer)
        return tuple(part.take_along_dim(order, 2) for part in both)

    def extend_shifted(self, k: Tensor, v: Tensor, follows: Tensor) -> tuple[Tensor, Tensor]:
        """The keys are stored as they came, since padding may lie between one and the next."""
        k, v = self.extend(k, v)
        return shift_keys(k.transpose(1, 2), follows).transpose(1, 2), v


def _append(cache: Cache, layer: int, values: Tensor) -> Tensor:
    """Keep [rows, new tokens, channels] as that layer's keys, and give all so far."""
    cache.layers.extend(DynamicLayer() for _ in range(layer + 1 - len(cache.layers)))
    return cache.update(values[:, None], values[:, None], layer)[0][:, 0]


class CapstanPreTrainedModel(PreTrainedModel):
    config: CapstanConfig
    config_class = CapstanConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["Block"]  # noqa: RUF012
    _input_embed_layer = "embedding"

    def _init_weights(self, module: nn.Module) -> None:
        """For rows added to the vocabulary. The decoder's parts set their own weights."""
        if type(module) in (nn.Linear, nn.Embedding):
            super()._init_weights(module)


class CapstanModel(CapstanPreTrainedModel):
    """Has the decoder's parts as its own, so that their names are the decoder's."""

    def __init__(self, config: CapstanConfig) -> None:
        super().__init__(config)
        decoder = Decoder(config.of_decoder())
        if decoder.embedding.num_embeddings != config.vocab_size:
            decoder.embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        for part in decoder.modules():
            part._non_persistent_buffers_set.clear()  # Transformers would leave those empty, so the export holds them
        for registry in ("_modules", "_parameters", "_buffers"):
            self.__dict__[registry], decoder.__dict__[registry] = decoder.__dict__[registry], {}
        self._shell, self.gradient_checkpointing = [decoder], False
        self.post_init()

    def decoder_with(self, **parts: Any) -> Decoder:
        """The decoder around the parts that this model has now, which PEFT, a resize or DataParallel may change."""
        decoder = copy.copy(self._shell[0])
        vars(decoder).update({name: vars(self)[name] for name in ("_modules", "_parameters", "_buffers")}, **parts)
        recompute = self.gradient_checkpointing and self.training
        decoder.config, decoder.training = replace(decoder.config, activation_checkpointing=recompute), self.training
        return decoder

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
        if input_ids is None and self._shell[0].config.value_tables:
            raise ValueError("This model's value embeddings look tokens up, so it needs input_ids.")
        x = self.embedding(input_ids) if inputs_embeds is None else inputs_embeds
        cache = kwargs.get("past_key_values") if cache is None else cache  # its name in earlier releases
        if cache is None and (self.config.use_cache if use_cache is None else use_cache) and not self.training:
            cache = DynamicCache()
        wanted = x.shape[1]
        keys = wanted + (0 if cache is None else cache.get_seq_length())
        if cache is not None and not self.config.caches_keys:
            x = _append(cache, 0, x)
            input_ids = None if input_ids is None else _append(cache, 1, input_ids[..., None])[..., 0]
        rows, queries, _ = x.shape
        if attention_mask is None:
            attention_mask = torch.ones(rows, keys, device=x.device)
        if getattr(attention_mask, "shape", None) != (rows, keys):
            raise ValueError("attention_mask must be [rows, cached and new tokens]. Static caches are not supported.")
        real = (attention_mask != 0).long()
        ids = real
        if position_ids is not None and wanted == keys:  # several texts can share a row: each begins at position 0
            ids = real * (1 + (real * (position_ids == 0)).cumsum(1))

        # The decoder counts distances in columns, so all padding moves to the front, and back again afterwards.
        order, new = real.argsort(dim=1, stable=True), real[:, -queries:].argsort(dim=1, stable=True)
        back = new.argsort(1)
        tokens = torch.full_like(new, -1) if input_ids is None else input_ids.gather(1, new)
        layers = len(self.blocks)
        caches: Any = None
        if cache is not None and self.config.caches_keys:
            caches = [_LayerCache(cache, layer, layers, back, order) for layer in range(layers)]
        decoder = self.decoder_with(embedding=lambda _: x.take_along_dim(new[..., None], 1), compute_dtype=x.dtype)
        states: list[Tensor] = []
        with ExitStack() as hooks:
            for block in self.blocks if output_hidden_states or self.config.output_hidden_states else ():
                hooks.enter_context(block.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0])))
            states.append(decoder(tokens, ids.gather(1, order), alone=True, caches=caches))
        states = [each.take_along_dim(back[..., None].to(each.device), 1)[:, -wanted:] for each in states]
        return BaseModelOutputWithPast(states[-1], cache, tuple(states) if len(states) > 1 else None)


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
        states, loss = inner.last_hidden_state[:, -logits_to_keep:], None
        logits = self.model.decoder_with(head=self.lm_head).logits(states)
        if labels is not None:
            if attention_mask is not None:  # padding predicts nothing, not even the first token after it
                labels = labels.masked_fill(attention_mask.roll(1, 1)[:, -labels.shape[1] :] == 0, -100)
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=logits.shape[-1], **kwargs)
        cache = next((value for value in inner.values() if isinstance(value, Cache)), None)
        return CausalLMOutputWithPast(loss, logits, cache, inner.hidden_states)
