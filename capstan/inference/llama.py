"""Transformers' Llama as a case of the decoder: its config.json and its weights, in both directions."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from model.checks.miniature import TOKENS, miniature
from model.config import DecoderConfig
from model.decoder import Decoder
from model.settings import SettingError

# Keys of config.json with the one value that the decoder computes, which is also what a missing key means.
_FIXED = {"model_type": "llama", "hidden_act": "silu", "partial_rotary_factor": 1.0, "rope_type": "default"}
_OFF = ("attention_bias", "mlp_bias", "rope_interleaved", "quantization_config", "auto_map")
# Of `DecoderConfig.architecture()`: these act only in training, or only beside a switch that a Llama lacks.
_HARMLESS = {"attention.document_mask", "attention.dropout", "attention.order", "attention.bigram_rows"}


def from_llama_config(values: Mapping[str, Any]) -> DecoderConfig:
    """Raises SettingError with the names of whatever the decoder cannot express."""
    flat = dict(values)
    for rope in filter(None, (values.get("rope_parameters"), values.get("rope_scaling"))):  # new form, then old
        flat |= {"rope_type": rope.get("type"), **rope}
    if values.get("model_type") != "llama":
        raise SettingError(f"its model_type is {values.get('model_type')!r}, and Capstan reads only llama")
    width, heads = values["hidden_size"], values["num_attention_heads"]
    fixed = _FIXED | {"head_dim": width // heads}
    wrong = [f"{key}={flat[key]!r}" for key, value in fixed.items() if flat.get(key) not in (None, value)]
    wrong = [each.replace("rope_type", "RoPE scaling, rope_type") for each in wrong]
    if wrong := wrong + [key for key in _OFF if values.get(key)]:
        raise SettingError(f"Capstan's model cannot express its {', '.join(wrong)}")
    return DecoderConfig.from_dict(
        {
            "vocab_size": values["vocab_size"],
            "layers": values["num_hidden_layers"],
            "width": width,
            "heads": heads,
            "kv_heads": values.get("num_key_value_heads"),
            "tie_embeddings": values.get("tie_word_embeddings", False),
            "attention": {"softcap": None, "alibi": False, "rope_theta": float(flat.get("rope_theta", 10000))},
            "mlp": {"width": values["intermediate_size"], "gate_cap": None, "up_cap": None},
            "norm": {"eps": values.get("rms_norm_eps", 1e-6)},
        }
    )


def to_llama_config(config: DecoderConfig) -> dict[str, Any]:
    """The vocabulary includes its padding, as training's softmax did. `rope_theta` is for readers of the older form."""
    theta = float(config.attention.kind(0)[1] or 10000)
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": config.padded_vocab_size,
        "num_hidden_layers": config.layers,
        "hidden_size": config.width,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.key_heads,
        "intermediate_size": config.mlp.width,
        "hidden_act": "silu",
        "rms_norm_eps": config.norm.eps,
        "rope_theta": theta,
        "attention_dropout": config.attention.dropout or 0.0,
        "tie_word_embeddings": config.tie_embeddings,
    }


def settings_in_the_way(config: DecoderConfig) -> list[str]:
    """Those of the config, as `key=value`, that keep it from being a Llama."""
    if config.head_dim % 2:
        return [f"model.heads={config.heads}"]
    stock = from_llama_config(to_llama_config(config)).architecture() | {"vocab_size": config.vocab_size}

    def is_stock(key: str, value: Any) -> bool:
        by_layer = value if isinstance(value, list | tuple) else [value]
        return key in _HARMLESS or all(each == stock[key] for each in by_layer)

    def shown(value: Any) -> str:
        text = "{...}" if isinstance(value, Mapping) else str(list(value) if isinstance(value, tuple) else value)
        return text.replace("None", "null").replace("True", "true").replace(" ", "")

    return [f"model.{key}={shown(value)}" for key, value in config.architecture().items() if not is_stock(key, value)]


def llama_names(config: DecoderConfig) -> dict[str, dict[str, tuple[int, ...]]]:
    """Each of the decoder's weights, and the names and shapes of Llama's whose rows it holds."""
    width, hidden, keys = config.width, config.mlp.width, config.key_heads * config.head_dim
    table, q, kv, wide = (config.padded_vocab_size, width), (width, width), (keys, width), (hidden, width)
    block: dict[str, dict[str, tuple[int, ...]]] = {
        "attention_norm": {"input_layernorm": (width,)},
        "attention.qkv": {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv},
        "attention.out": {"self_attn.o_proj": q},
        "mlp_norm": {"post_attention_layernorm": (width,)},
        "mlp.gate_up": {"mlp.gate_proj": wide, "mlp.up_proj": wide},
        "mlp.down": {"mlp.down_proj": (width, hidden)},
    }
    names: dict[str, Any] = {"embedding": {"model.embed_tokens": table}, "norm": {"model.norm": (width,)}}
    names |= {} if config.tie_embeddings else {"head": {"lm_head": table}}
    for n in range(config.layers):
        for ours, parts in block.items():
            names[f"blocks.{n}.{ours}"] = {f"model.layers.{n}.{name}": shape for name, shape in parts.items()}
    return {f"{ours}.weight": {f"{name}.weight": s for name, s in parts.items()} for ours, parts in names.items()}


def to_llama_weights(config: DecoderConfig, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Llama's norms hold the whole gain, and the decoder's hold it less 1."""
    result: dict[str, Tensor] = {}
    for ours, parts in llama_names(config).items():
        weight = weights[ours] + 1 if weights[ours].ndim == 1 else weights[ours]
        result |= dict(zip(parts, weight.split([shape[0] for shape in parts.values()]), strict=True))
    return result


def from_llama_weights(config: DecoderConfig, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """In fp32. A row that pads the vocabulary is the mean of the others, and so gets next to no probability."""
    left = {name: t for name, t in weights.items() if not name.endswith("rotary_emb.inv_freq")}
    result: dict[str, Tensor] = {}
    if config.tie_embeddings and "lm_head.weight" in left:
        head = left.pop("lm_head.weight")
        if not torch.equal(left.setdefault("model.embed_tokens.weight", head), head):
            raise SettingError("its tie_word_embeddings is true, but its lm_head.weight is not the embedding")
    for ours, parts in llama_names(config).items():
        pieces = []
        for name, shape in parts.items():
            if name not in left:
                raise SettingError(f"its weights lack {name}")
            piece = left.pop(name).float()
            if ours in ("embedding.weight", "head.weight") and piece.ndim == 2 and len(piece) >= config.vocab_size:
                piece = torch.cat([piece, piece.mean(0).expand(max(0, shape[0] - len(piece)), -1)])[: shape[0]]
            if piece.shape != shape:
                raise SettingError(f"its {name} is {list(piece.shape)}, where its config.json means {list(shape)}")
            pieces.append(piece)
        result[ours] = pieces[0] - 1 if pieces[0].ndim == 1 else torch.cat(pieces)
    if left:
        raise SettingError(f"it has weights that a Llama lacks, such as {min(left)}")
    return result


def code_is_llama(config: DecoderConfig) -> bool:
    """Whether today's code, which may have been edited, computes for `config` what Transformers' Llama does."""
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.device("cpu"):
        for layers, gain in ((config.layers, 1.0), (1, 4.0)):  # ordinary weights, and ones that would reach a cap
            ours = miniature(Decoder, replace(config, layers=layers), gain)
            if ours.state_dict().keys() != llama_names(ours.config).keys():
                return False
            theirs = LlamaForCausalLM(LlamaConfig(**to_llama_config(ours.config))).double().eval()
            try:
                theirs.load_state_dict(to_llama_weights(ours.config, ours.state_dict()), strict=False)
            except RuntimeError:  # another shape
                return False
            expected = theirs(TOKENS).logits
            if not (ours.logits(ours(TOKENS)) - expected).abs().max() <= 1e-4 * expected.abs().max():
                return False
    return True
