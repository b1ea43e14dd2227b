"""The config, weights and tokenizer of a trained model, in the forms that Transformers reads."""

import json
import shutil
from pathlib import Path
from typing import Any

import tokenizers
from safetensors.torch import save_file

from capstan.hub.card import model_card
from capstan.hub.carry import carried_files
from capstan.hub.modeling_capstan import CONFIG_NAMES as CONFIG_NAMES
from capstan.hub.modeling_capstan import UNNAMED as UNNAMED
from capstan.hub.modeling_capstan import to_config_json
from capstan.trained import Trained
from data import Tokenizer
from model import DecoderConfig
from model.soundness import cache_is_exact

MODELLING = Path(__file__).with_name("modeling_capstan.py")


def write_files(trained: Trained, folder: Path) -> None:
    config, end = trained.trained_as, trained.tokenizer.end_of_text
    special = {"bos_token_id": end, "eos_token_id": end, "pad_token_id": end}
    padding = list(range(config.vocab_size, config.padded_vocab_size))
    backend = _tokenizer(trained.tokenizer)
    special |= {} if cache_is_exact(trained.decoder) else {"use_cache": False}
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
    for name, source in carried_files(config).items():
        (folder / name).write_text(source, encoding="utf-8")
    weights = {
        "lm_head.weight" if name == "head.weight" else f"model.{name}": weight.contiguous()
        for name, weight in (trained.decoder.state_dict() | dict(trained.decoder.named_buffers())).items()
    }
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    shutil.copymode(folder / "config.json", folder / "model.safetensors")  # safetensors writes it for its owner alone


def _config(config: DecoderConfig) -> dict[str, Any]:
    classes = {"AutoConfig": "CapstanConfig", "AutoModel": "CapstanModel", "AutoModelForCausalLM": "CapstanForCausalLM"}
    return {
        "model_type": "capstan",
        "architectures": ["CapstanForCausalLM"],
        "auto_map": {auto: f"{MODELLING.stem}.{name}" for auto, name in classes.items()},
        "dtype": "float32",
        **to_config_json(config),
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
