"""A Llama as one GGUF file in fp32, which llama.cpp reads."""

import json
from pathlib import Path
from typing import Any

import gguf
from torch import Tensor

from capstan.hub.files import special_tokens, stop_ids
from capstan.inference.llama import to_llama_config, to_llama_weights
from capstan.inference.trained import Trained
from capstan.refusal import Refusal

_LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_WORDS, _BYTES = ({"type": "ByteLevel", "add_prefix_space": False, "use_regex": split} for split in (True, False))
# llama.cpp knows the ways to split a text by name. Each with its steps in tokenizer.json, and its `ignore_merges`.
SPLITTINGS = {
    "gpt-2": ([_WORDS], False),
    "smollm": ([{"type": "Digits", "individual_digits": True}, _WORDS], False),
    "llama-bpe": (
        [{"type": "Split", "pattern": {"Regex": _LLAMA_3}, "behavior": "Isolated", "invert": False}, _BYTES],
        True,
    ),
}


def write_gguf(trained: Trained, path: Path) -> None:
    """The rows that pad the vocabulary are left out, so that llama.cpp cannot choose them."""
    config, writer = trained.trained_as, gguf.GGUFWriter(path, "llama")
    _add_tokenizer(writer, trained)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(trained.seq_len)
    writer.add_block_count(config.layers)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.mlp.width)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.key_heads)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(to_llama_config(config)["rope_theta"])
    writer.add_layer_norm_rms_eps(config.norm.eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.layers)
    for name, weight in to_llama_weights(config, trained.decoder.state_dict()).items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = _pairs_side_by_side(weight, config.head_dim)
        elif name.endswith(("embed_tokens.weight", "lm_head.weight")):
            weight = weight[: config.vocab_size]
        writer.add_tensor(str(names.get_name(name, try_suffixes=(".weight",))), weight.contiguous().numpy())
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _pairs_side_by_side(weight: Tensor, head_dim: int) -> Tensor:
    """llama.cpp's RoPE turns channel 2c with 2c + 1, where the decoder's turns c with c + head_dim / 2."""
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
    if len(trained.opening) > 1:
        raise Refusal("This tokenizer puts several tokens before a text, and a GGUF file can name only one.")
    writer.add_add_bos_token(bool(trained.opening))
    writer.add_bos_token_id((trained.opening or [names.index(special_tokens(trained)["bos_token"])])[0])
    writer.add_eos_token_id(tokenizer.end_of_text)
    writer.add_eot_token_id(stop_ids(tokenizer)[-1])
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def _splitting(described: dict[str, Any]) -> str:
    """The name under which llama.cpp gives a text this tokenizer's ids."""
    model, first = described["model"], described["pre_tokenizer"] or {}
    steps = [{k: v for k, v in step.items() if k != "trim_offsets"} for step in first.get("pretokenizers", [first])]
    marks_words = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if model["type"] == "BPE" and not marks_words and not described["normalizer"]:
        if steps == [_BYTES] and not model["merges"]:  # plain bytes, whose ids no splitting changes
            return "gpt-2"
        for name, known in SPLITTINGS.items():
            if (steps, bool(model.get("ignore_merges"))) == known:
                return name
    raise Refusal(
        "format=gguf takes bytes, data.tokenizer=bpe, or a byte-level BPE that splits text as GPT-2, SmolLM or Llama 3 "
        "does.\nllama.cpp would give this tokenizer's texts other ids. format=llama takes any tokenizer."
    )
