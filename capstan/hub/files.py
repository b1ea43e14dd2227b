"""The config, weights and tokenizer of a trained model, in the forms that Transformers reads."""

import json
import shutil
from pathlib import Path
from typing import Any

import tokenizers
from safetensors.torch import save_file

from capstan.hub.card import model_card
from capstan.refusal import Refusal
from capstan.trained import Trained
from data import Tokenizer
from model import DecoderConfig

MODELLING = Path(__file__).with_name("modeling_capstan.py")

# Each key of `DecoderConfig.architecture()` and its name in config.json.
CONFIG_NAMES = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "tie_embeddings": "tie_word_embeddings",
    "norm.eps": "rms_norm_eps",
    "mlp.width": "intermediate_size",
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
}
# `document_mask` changes only how rows were packed in training. The other two are written out in `_config`.
UNNAMED = {"attention.document_mask", "attention.score_mod", "vocab_size"}


def write_files(trained: Trained, folder: Path) -> None:
    config, end = trained.trained_as, trained.tokenizer.end_of_text
    special = {"bos_token_id": end, "eos_token_id": end, "pad_token_id": end}
    padding = list(range(config.vocab_size, config.padded_vocab_size))
    backend = _tokenizer(trained.tokenizer)
    documents = {
        "config.json": _config(config) | special | {"max_position_embeddings": trained.seq_len},
        "generation_config.json": special | ({"suppress_tokens": padding} if padding else {}),
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            **dict.fromkeys(("bos_token", "eos_token", "pad_token"), backend.id_to_token(end)),
            "model_max_length": trained.seq_len,
            "model_input_names": ["input_ids", "attention_mask"],
            "padding_side": "left",
            "split_special_tokens": True,  # the name of a special token inside a text is ordinary text
            "clean_up_tokenization_spaces": False,
        },
    }
    for name, content in documents.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")
    (folder / "tokenizer.json").write_text(backend.to_str(), encoding="utf-8")
    (folder / "README.md").write_text(model_card(trained), encoding="utf-8")
    shutil.copyfile(MODELLING, folder / MODELLING.name)
    weights = {
        "lm_head.weight" if name == "head.weight" else f"model.{name}": weight.contiguous()
        for name, weight in trained.decoder.state_dict().items()
    }
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    shutil.copymode(folder / "config.json", folder / "model.safetensors")  # safetensors writes it for its owner alone


def _config(config: DecoderConfig) -> dict[str, Any]:
    architecture = config.architecture()
    if unknown := sorted(architecture.keys() - CONFIG_NAMES.keys() - UNNAMED):
        raise Refusal(f"The export does not know model.{unknown[0]}. Add it to {MODELLING.name} and to CONFIG_NAMES.")
    classes = {"AutoConfig": "CapstanConfig", "AutoModel": "CapstanModel", "AutoModelForCausalLM": "CapstanForCausalLM"}
    return {
        "model_type": "capstan",
        "architectures": ["CapstanForCausalLM"],
        "auto_map": {auto: f"{MODELLING.stem}.{name}" for auto, name in classes.items()},
        "dtype": "float32",
        "vocab_size": config.padded_vocab_size,
        "learned_alibi": config.attention.score_mod is not None,
        **{name: architecture[key] for key, name in CONFIG_NAMES.items()},
    }


def _tokenizer(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    """The run's tokenizer, made to put end-of-text before each text, as training does."""
    state = tokenizer.state()
    backend = _byte_tokenizer() if state["kind"] == "bytes" else tokenizers.Tokenizer.from_str(state["json"])
    end = {"id": "end", "ids": [tokenizer.end_of_text], "tokens": [backend.id_to_token(tokenizer.end_of_text)]}
    backend.post_processor = tokenizers.processors.TemplateProcessing("end $A", "end $A end $B", [end])
    return backend


def _byte_tokenizer() -> tokenizers.Tokenizer:
    """A byte-level BPE without merges. It spells a printable byte as itself, and the others from U+0100 on."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(letter for letter in alphabet if ord(letter) > 255)
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>"])
    return backend
