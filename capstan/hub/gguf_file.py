"""A Llama or a Qwen as one GGUF file, which llama.cpp reads."""

import json
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from capstan.hub.files import all_stop_ids, special_tokens
from capstan.inference.llama import model_type, to_llama_config, to_llama_weights
from capstan.inference.trained import Trained
from capstan.refusal import Refusal, say
from data.chat.template import BUILT_IN_TEMPLATE
from model import DecoderConfig

_LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN = _LLAMA_3.replace("{1,3}", "")  # each digit alone
_WORDS, _BYTES = ({"type": "ByteLevel", "add_prefix_space": False, "use_regex": split} for split in (True, False))
_SPLIT = {"type": "Split", "behavior": "Isolated", "invert": False}
# llama.cpp knows the ways to split a text by name. Each with its steps in tokenizer.json, and its `ignore_merges`.
SPLITTINGS = {
    "gpt-2": ([_WORDS], False),
    "smollm": ([{"type": "Digits", "individual_digits": True}, _WORDS], False),
    "llama-bpe": ([_SPLIT | {"pattern": {"Regex": _LLAMA_3}}, _BYTES], True),
    "qwen2": ([_SPLIT | {"pattern": {"Regex": _QWEN}}, _BYTES], False),
}
_ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "qwen2": gguf.MODEL_ARCH.QWEN2, "qwen3": gguf.MODEL_ARCH.QWEN3}
_TYPES = {  # of the file, and of its matrices
    torch.float32: (gguf.LlamaFileType.ALL_F32, gguf.GGMLQuantizationType.F32),
    torch.float16: (gguf.LlamaFileType.MOSTLY_F16, gguf.GGMLQuantizationType.F16),
    torch.bfloat16: (gguf.LlamaFileType.MOSTLY_BF16, gguf.GGMLQuantizationType.BF16),
}


def write_gguf(trained: Trained, path: Path, dtype: torch.dtype = torch.float32, max_length: int | None = None) -> None:
    """The rows that pad the vocabulary are left out, so that llama.cpp cannot choose them."""
    config = trained.trained_as
    family = model_type(config)
    if family != "llama" and config.attention.rope_scaling:
        raise Refusal("llama.cpp ignores model.attention.rope_scaling in a Qwen. format=llama keeps it.")
    if family == "qwen2" and config.heads * config.head_dim != config.width:
        raise Refusal("llama.cpp has no model.attention.head_dim in a Qwen2. format=llama keeps it.")
    file_type, matrix_type = _TYPES[dtype]
    writer = gguf.GGUFWriter(path, family)
    _add_tokenizer(writer, trained)
    writer.add_file_type(file_type)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(max_length or trained.max_length)
    writer.add_block_count(config.layers)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.mlp.width)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.key_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(to_llama_config(config)["rope_theta"])
    writer.add_layer_norm_rms_eps(config.norm.eps)
    if config.attention.rope_scaling:
        writer.add_tensor("rope_freqs.weight", _frequency_divisors(config).numpy())
    names = gguf.get_tensor_name_map(_ARCHITECTURES[family], config.layers)
    for name, weight in to_llama_weights(config, trained.decoder.state_dict()).items():
        if family == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = _pairs_side_by_side(weight, config.head_dim)
        elif name.endswith(("embed_tokens.weight", "lm_head.weight")):
            weight = weight[: config.vocab_size]
        kind = matrix_type if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        values = gguf.quantize(weight.contiguous().numpy(), kind)
        writer.add_tensor(str(names.get_name(name, try_suffixes=(".weight", ".bias"))), values, raw_dtype=kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _frequency_divisors(config: DecoderConfig) -> Tensor:
    """Llama 3's scaling as llama.cpp takes it: what each of RoPE's frequencies is divided by."""
    values = to_llama_config(config)
    scaling = values["rope_scaling"]
    frequencies = values["rope_theta"] ** -(torch.arange(0, config.head_dim, 2).double() / config.head_dim)
    turns = scaling["original_max_position_embeddings"] * frequencies / (2 * torch.pi)
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return (1 / (kept + (1 - kept) / scaling["factor"])).float()


def _pairs_side_by_side(weight: Tensor, head_dim: int) -> Tensor:
    """For a Llama, llama.cpp's RoPE turns channel 2c with 2c + 1. The decoder's turns c with c + head_dim / 2."""
    return weight.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)


def _add_tokenizer(writer: gguf.GGUFWriter, trained: Trained) -> None:
    tokenizer, backend = trained.tokenizer, trained.tokenizer.backend
    described, added = json.loads(backend.to_str()), backend.get_added_tokens_decoder()
    splitting, names = _splitting(described), [*map(backend.id_to_token, range(tokenizer.vocab_size))]
    kinds = dict.fromkeys((n for n, name in enumerate(names) if name is None), gguf.TokenType.UNUSED)
    kinds |= {n: gguf.TokenType.CONTROL if t.special else gguf.TokenType.USER_DEFINED for n, t in added.items()}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitting)
    writer.add_token_list([name or f"[unused {n}]" for n, name in enumerate(names)])
    writer.add_token_types([kinds.get(n, gguf.TokenType.NORMAL) for n in range(len(names))])
    # llama.cpp needs a merge. Without any other, no text comes to the two halves of this one.
    writer.add_token_merges([" ".join(pair) for pair in described["model"]["merges"]] or ["aa aa"])
    _add_first_token(writer, trained)
    _add_stop_tokens(writer, trained)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def _add_first_token(writer: gguf.GGUFWriter, trained: Trained) -> None:
    """A file has one such token: llama.cpp puts it before a text if asked to, and a template's `bos_token` means it."""
    if len(trained.opening) > 1:
        raise Refusal("This tokenizer puts several tokens before a text, and a GGUF file can name only one.")
    first = _role_id(trained, "bos_token")
    if trained.opening and trained.tokenizer.chat_template in (None, BUILT_IN_TEMPLATE):
        first = trained.opening[0]
    writer.add_bos_token_id(first)
    writer.add_add_bos_token(trained.opening == [first])
    if trained.opening not in ([], [first]):
        opening = trained.tokenizer.backend.id_to_token(trained.opening[0])
        say(f"The file keeps the chat template's first token. To continue a text in llama.cpp, begin it with {opening}")


def _add_stop_tokens(writer: gguf.GGUFWriter, trained: Trained) -> None:
    """A file has three places for them. The first is also what a template's `eos_token` means."""
    end = _role_id(trained, "eos_token")
    others = [token for token in all_stop_ids(trained) if token != end]
    writer.add_eos_token_id(end)
    writer.add_eot_token_id(others[0] if others else end)
    if len(others) > 1:
        writer.add_eom_token_id(others[1])
    if len(others) > 2:
        left_out = ", ".join(str(trained.tokenizer.backend.id_to_token(token)) for token in others[2:])
        say(f"Warning: a GGUF file names three stop tokens at most, so llama.cpp may go on after {left_out}.")


def _role_id(trained: Trained, role: str) -> int:
    return trained.tokenizer.backend.get_vocab()[special_tokens(trained)[role]]


def _splitting(described: dict[str, Any]) -> str:
    """The name under which llama.cpp gives a text this tokenizer's ids."""
    model, first = described["model"], described["pre_tokenizer"] or {}
    steps = [{k: v for k, v in step.items() if k != "trim_offsets"} for step in first.get("pretokenizers", [first])]
    marks_words = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    normalizer = described["normalizer"]
    if model["type"] == "BPE" and not marks_words:
        if steps == [_BYTES] and not model["merges"] and not normalizer:  # plain bytes, whose ids no splitting changes
            return "gpt-2"
        for name, known in SPLITTINGS.items():
            # llama.cpp leaves out Qwen's NFC, which changes only a text with decomposed accents and the like.
            normalizes_alike = not normalizer or (name, normalizer["type"]) == ("qwen2", "NFC")
            if normalizes_alike and (steps, bool(model.get("ignore_merges"))) == known:
                return name
    raise Refusal(
        "format=gguf takes bytes, data.tokenizer=bpe, or a byte-level BPE that splits text as GPT-2, SmolLM, Llama 3 "
        "or Qwen does.\nllama.cpp would give this tokenizer's texts other ids. format=llama takes any tokenizer."
    )
