"""The config, weights and tokenizer of a trained model, in the forms that Transformers reads."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import tokenizers
from safetensors.torch import save_file

from capstan.hub.card import model_card
from capstan.hub.carry import carried_files
from capstan.hub.modeling_capstan import CONFIG_NAMES as CONFIG_NAMES
from capstan.hub.modeling_capstan import UNNAMED as UNNAMED
from capstan.hub.modeling_capstan import to_config_json
from capstan.inference.llama import to_llama_config, to_llama_weights
from capstan.inference.trained import Trained
from data import DataError, Tokenizer
from data.chat.template import BUILT_IN_TEMPLATE, Chat
from model import DecoderConfig
from model.checks.soundness import cache_is_exact

MODELLING = Path(__file__).with_name("modeling_capstan.py")


def write_files(trained: Trained, folder: Path, stock: bool = False) -> None:
    """With `stock` the folder is a LlamaForCausalLM, which the model must be. Without, it holds the model's code."""
    config, tokenizer, decoder = trained.trained_as, trained.tokenizer, trained.decoder
    backend, roles, stops = _tokenizer(trained), special_tokens(trained), stop_ids(tokenizer)
    special: dict[str, Any] = {f"{role}_id": backend.token_to_id(roles[role]) for role in ("bos_token", "pad_token")}
    special["eos_token_id"] = stops if len(stops) > 1 else stops[0]
    special |= {} if cache_is_exact(decoder) else {"use_cache": False}
    padding = list(range(config.vocab_size, config.padded_vocab_size))
    model = to_llama_config(config) if stock else _config(config)
    documents = {
        "config.json": model | special | {"dtype": "float32", "max_position_embeddings": trained.seq_len},
        "generation_config.json": special | ({"suppress_tokens": padding} if padding else {}),
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            **roles,
            "model_max_length": trained.seq_len,
            "model_input_names": ["input_ids", "attention_mask"],
            "padding_side": "left",
            # The name of a special token inside a text is ordinary text, unless a template writes its markers so.
            "split_special_tokens": tokenizer.chat_template is None,
            "clean_up_tokenization_spaces": False,
        },
    }
    texts = {name: json.dumps(content, indent=2) + "\n" for name, content in documents.items()}
    texts |= {"tokenizer.json": backend.to_str(), "README.md": model_card(trained, stock)}
    texts |= {"chat_template.jinja": tokenizer.chat_template} if tokenizer.chat_template else {}
    for name, text in (texts if stock else texts | carried_files(config)).items():
        (folder / name).write_text(text, encoding="utf-8", newline="")
    held = decoder.state_dict() | dict(decoder.named_buffers())
    if stock:  # safetensors takes no two views of one tensor
        weights = {name: weight.clone() for name, weight in to_llama_weights(config, held).items()}
    else:
        weights = {"lm_head.weight" if n == "head.weight" else f"model.{n}": t.contiguous() for n, t in held.items()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    shutil.copymode(folder / "config.json", folder / "model.safetensors")  # safetensors writes it for its owner alone


def stop_ids(tokenizer: Tokenizer) -> list[int]:
    """End-of-text, and after it the token that ends a turn, if that is another."""
    with suppress(DataError):  # a template that ends no turn can still travel
        if (end_of_turn := Chat(tokenizer).end_of_turn) != tokenizer.end_of_text:
            return [tokenizer.end_of_text, end_of_turn]
    return [tokenizer.end_of_text]


def special_tokens(trained: Trained) -> dict[str, Any]:
    """By role. The tokenizer's own stay, if it has them: its template may name them."""
    tokenizer, name_of = trained.tokenizer, trained.tokenizer.backend.id_to_token
    end = name_of(tokenizer.end_of_text)
    roles = {"bos_token": name_of(trained.begin("")[0]), "eos_token": end, "pad_token": end}
    for role, token in tokenizer.special_tokens.items():
        if not isinstance(token, str) or tokenizer.backend.token_to_id(token) is not None:
            roles[role] = token
    return roles | ({"eos_token": end} if tokenizer.chat_template in (None, BUILT_IN_TEMPLATE) else {})


def _config(config: DecoderConfig) -> dict[str, Any]:
    classes = {"AutoConfig": "CapstanConfig", "AutoModel": "CapstanModel", "AutoModelForCausalLM": "CapstanForCausalLM"}
    return {
        "model_type": "capstan",
        "architectures": ["CapstanForCausalLM"],
        "auto_map": {auto: f"{MODELLING.stem}.{name}" for auto, name in classes.items()},
        **to_config_json(config),
    }


def _tokenizer(trained: Trained) -> tokenizers.Tokenizer:
    """The run's tokenizer, made to begin each text as `Trained.begin` does."""
    backend = tokenizers.Tokenizer.from_str(trained.tokenizer.backend.to_str())
    if trained.opening:
        start = {"id": "start", "ids": trained.opening, "tokens": [*map(backend.id_to_token, trained.opening)]}
        backend.post_processor = tokenizers.processors.TemplateProcessing("start $A", "start $A start $B", [start])
    return backend
