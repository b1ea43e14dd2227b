"""Transformers' Llama, Qwen2 and Qwen3 as cases of the decoder: their config.json and weights, in both directions.

Qwen2 is a Llama with a bias on q, k and v. Qwen3 is one with a norm on each head's q and k.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from model.checks.miniature import TOKENS, miniature
from model.config import ROPE_SCALING_KEYS, DecoderConfig
from model.decoder import Decoder
from model.lora import without_adapters
from model.settings import SettingError

CLASSES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}  # by model_type
# Keys of config.json with the one value that the decoder computes, which is also what a missing key means.
_FIXED = {"hidden_act": "silu", "partial_rotary_factor": 1.0, "is_causal": True}
_OFF = (
    *("attention_bias", "mlp_bias", "use_sliding_window", "attention_chunk_size", "dual_chunk_attention_config"),
    *("use_bidirectional_attention", "rope_interleaved", "use_mrope", "quantization_config", "auto_map"),
)
# Of `DecoderConfig.architecture()`. These act only in training, or only beside a switch that a Llama lacks.
_HARMLESS = {"dropout", "attention.document_mask", "attention.dropout", "attention.order", "attention.bigram_rows"}
_TABLES = ("embedding.weight", "head.weight")

Shapes = dict[str, tuple[int, ...]]


def model_type(config: DecoderConfig) -> str:
    """Of the stock class that comes nearest."""
    if config.attention.qk_norm:
        return "qwen3"
    return "qwen2" if config.attention.qkv_bias else "llama"


def from_llama_config(values: Mapping[str, Any]) -> DecoderConfig:
    """Raises SettingError with the names of whatever the decoder cannot express."""
    family = values.get("model_type")
    if family not in CLASSES:
        raise SettingError(f"its model_type is {family!r}, and Capstan reads only {', '.join(CLASSES)}")
    rope = _rope(values)
    unsupported = _unsupported(values, rope)
    if unsupported:
        raise SettingError(f"Capstan's model cannot express its {', '.join(unsupported)}")
    width, heads = values["hidden_size"], values["num_attention_heads"]
    usual_head_dim = 128 if family == "qwen3" else width // heads
    head_dim = values.get("head_dim") or usual_head_dim
    attention = {
        "softcap": None,
        "alibi": False,
        "rope_theta": float(rope["rope_theta"]),
        "rope_scaling": {key: rope[key] for key in ROPE_SCALING_KEYS} if rope["rope_type"] == "llama3" else None,
        "head_dim": None if head_dim * heads == width else head_dim,
        "qkv_bias": family == "qwen2",
        "qk_norm": family == "qwen3",
    }
    return DecoderConfig.from_dict(
        {
            "vocab_size": values["vocab_size"],
            "layers": values["num_hidden_layers"],
            "width": width,
            "heads": heads,
            "kv_heads": values.get("num_key_value_heads"),
            "tie_embeddings": values.get("tie_word_embeddings", False),
            "attention": attention,
            "mlp": {"width": values["intermediate_size"], "gate_cap": None, "up_cap": None},
            "norm": {"eps": values.get("rms_norm_eps", 1e-6)},
        }
    )


def _rope(values: Mapping[str, Any]) -> dict[str, Any]:
    """RoPE's settings, from the older or the newer form of a config, in Transformers' order of precedence."""
    rope = dict(values.get("rope_scaling") or values.get("rope_parameters") or {})
    rope.setdefault("rope_type", rope.pop("type", "default"))
    rope.setdefault("rope_theta", values.get("rope_theta", 10000))
    rope.setdefault("original_max_position_embeddings", values.get("max_position_embeddings"))
    if "original_max_position_embeddings" in values:
        rope["original_max_position_embeddings"] = values["original_max_position_embeddings"]
    return rope


def _unsupported(values: Mapping[str, Any], rope: Mapping[str, Any]) -> list[str]:
    flat = {**values, **rope}
    found = [f"{key}={flat[key]!r}" for key, value in _FIXED.items() if flat.get(key) not in (None, value)]
    found += [key for key in _OFF if values.get(key)]
    known = ("rope_type", "rope_theta", *ROPE_SCALING_KEYS, *_FIXED)
    if rope["rope_type"] not in ("default", "llama3"):
        found.append(f"RoPE scaling, rope_type={rope['rope_type']!r}")
    else:
        found += [f"RoPE setting {key}" for key in rope if key not in known]
    if rope["rope_type"] == "llama3":
        found += [f"llama3 RoPE scaling without {key}" for key in ROPE_SCALING_KEYS if rope.get(key) is None]
    if values["model_type"] == "llama" and values.get("sliding_window"):  # Qwen's is off without use_sliding_window
        found.append("sliding_window")
    found += [f"layer_types {kind!r}" for kind in set(values.get("layer_types") or ()) - {"full_attention"}]
    found += [f"architecture {name}" for name in values.get("architectures") or () if not name.endswith("ForCausalLM")]
    return found


def to_llama_config(config: DecoderConfig) -> dict[str, Any]:
    """The vocabulary includes its padding, as training's softmax did. RoPE has the older form, which all can read."""
    values = {
        "model_type": model_type(config),
        "architectures": [CLASSES[model_type(config)]],
        "vocab_size": config.padded_vocab_size,
        "num_hidden_layers": config.layers,
        "hidden_size": config.width,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.key_heads,
        "head_dim": config.head_dim,
        "intermediate_size": config.mlp.width,
        "hidden_act": "silu",
        "rms_norm_eps": config.norm.eps,
        "rope_theta": float(config.attention.kind(0)[1] or 10000),
        "attention_dropout": config.attention.dropout or 0.0,
        "tie_word_embeddings": config.tie_embeddings,
    }
    if config.attention.rope_scaling:
        values["rope_scaling"] = {"rope_type": "llama3", **config.attention.rope_scaling}
    return values


def settings_in_the_way(config: DecoderConfig) -> list[str]:
    """Those of the config, as `key=value`, that no stock class can express."""
    if config.head_dim % 2 or (model_type(config) == "llama" and config.width % config.heads):
        return [f"model.heads={config.heads}"]
    stock = from_llama_config(to_llama_config(config)).architecture()
    stock |= {"vocab_size": config.vocab_size, "attention.head_dim": config.attention.head_dim}

    def is_stock(key: str, value: Any) -> bool:
        by_layer = value if isinstance(value, list | tuple) else [value]
        return key in _HARMLESS or all(each == stock[key] for each in by_layer)

    def shown(value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"[{','.join(map(shown, value))}]"
        return "{...}" if isinstance(value, Mapping) else str(value).replace("None", "null").replace("True", "true")

    ours = without_adapters(config).architecture()
    return [f"model.{key}={shown(value)}" for key, value in ours.items() if not is_stock(key, value)]


def llama_names(config: DecoderConfig) -> dict[str, Shapes]:
    """Each of the decoder's weights, and the names and shapes of the stock class's whose rows it holds."""
    table = (config.padded_vocab_size, config.width)
    names: dict[str, Shapes] = {
        "embedding.weight": {"model.embed_tokens.weight": table},
        "norm.weight": {"model.norm.weight": (config.width,)},
    }
    if not config.tie_embeddings:
        names["head.weight"] = {"lm_head.weight": table}
    for n in range(config.layers):
        for ours, parts in _block_names(config).items():
            names[f"blocks.{n}.{ours}"] = {f"model.layers.{n}.{name}": shape for name, shape in parts.items()}
    return names


def _block_names(config: DecoderConfig) -> dict[str, Shapes]:
    width, hidden = config.width, config.mlp.width
    queries = config.heads * config.head_dim
    keys = config.key_heads * config.head_dim
    rows = {"q": queries, "k": keys, "v": keys}
    names: dict[str, Shapes] = {
        "attention_norm.weight": {"input_layernorm.weight": (width,)},
        "attention.qkv.weight": {f"self_attn.{part}_proj.weight": (rows[part], width) for part in rows},
        "attention.out.weight": {"self_attn.o_proj.weight": (width, queries)},
        "mlp_norm.weight": {"post_attention_layernorm.weight": (width,)},
        "mlp.gate_up.weight": {"mlp.gate_proj.weight": (hidden, width), "mlp.up_proj.weight": (hidden, width)},
        "mlp.down.weight": {"mlp.down_proj.weight": (width, hidden)},
    }
    if config.attention.qkv_bias:
        names["attention.qkv.bias"] = {f"self_attn.{part}_proj.bias": (rows[part],) for part in rows}
    if config.attention.qk_norm:
        for part in "qk":
            names[f"attention.{part}_norm.weight"] = {f"self_attn.{part}_norm.weight": (config.head_dim,)}
    return names


def is_gain(name: str) -> bool:
    """Whether that weight of the decoder is a norm's. It holds the gain less 1, and a stock class the whole gain."""
    return name.endswith("norm.weight")


def to_llama_weights(config: DecoderConfig, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    result: dict[str, Tensor] = {}
    for ours, parts in llama_names(config).items():
        weight = weights[ours] + 1 if is_gain(ours) else weights[ours]
        result |= dict(zip(parts, weight.split([shape[0] for shape in parts.values()]), strict=True))
    return result


def from_llama_weights(config: DecoderConfig, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """In fp32."""
    unused = {name: t for name, t in weights.items() if not name.endswith("rotary_emb.inv_freq")}
    result: dict[str, Tensor] = {}
    if config.tie_embeddings and "lm_head.weight" in unused:
        head = unused.pop("lm_head.weight")
        if not torch.equal(unused.setdefault("model.embed_tokens.weight", head), head):
            raise SettingError("its tie_word_embeddings is true, but its lm_head.weight is not the embedding")
    for ours, parts in llama_names(config).items():
        pieces = []
        for name, shape in parts.items():
            if name not in unused:
                raise SettingError(f"its weights lack {name}")
            if not unused[name].is_floating_point():
                raise SettingError(f"its {name} is quantized, as {unused[name].dtype}")
            piece = unused.pop(name).float()
            if ours in _TABLES and piece.ndim == 2 and len(piece) >= config.vocab_size:
                piece = _padded(piece, shape[0])
            if piece.shape != shape:
                raise SettingError(f"its {name} is {list(piece.shape)}, where its config.json means {list(shape)}")
            pieces.append(piece)
        result[ours] = pieces[0] - 1 if is_gain(ours) else torch.cat(pieces)
    if unused:
        raise SettingError(f"it has weights that a {CLASSES[model_type(config)]} lacks, such as {min(unused)}")
    return result


def _padded(table: Tensor, rows: int) -> Tensor:
    """A row that pads the vocabulary is the mean of the others, and so gets next to no probability."""
    if len(table) >= rows:
        return table[:rows]
    mean = table.mean(0, dtype=torch.float64).float()  # the same on every machine, since LoRA hashes its base
    return torch.cat([table, mean.expand(rows - len(table), -1)])


def code_is_llama(config: DecoderConfig) -> bool:
    """Whether today's code, which may have been edited, computes for `config` what Transformers' stock class does."""
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.device("cpu"):
        for layers, gain in ((config.layers, 1.0), (1, 4.0)):  # ordinary weights, and ones that would reach a cap
            ours = miniature(Decoder, replace(without_adapters(config), layers=layers), gain)
            if ours.state_dict().keys() != llama_names(ours.config).keys():
                return False
            settings = AutoConfig.for_model(**to_llama_config(ours.config), max_position_embeddings=1 << 30)
            theirs = AutoModelForCausalLM.from_config(settings).double().eval()
            try:
                theirs.load_state_dict(to_llama_weights(ours.config, ours.state_dict()), strict=False)
            except RuntimeError:  # another shape
                return False
            expected = theirs(TOKENS).logits
            if not (ours.logits(ours(TOKENS)) - expected).abs().max() <= 1e-4 * expected.abs().max():
                return False
    return True
