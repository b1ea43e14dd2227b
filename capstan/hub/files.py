"""The config, weights and tokenizer of a trained model, in the forms that Transformers reads."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import tokenizers
import torch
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
from model.checks.soundness import keys_and_values_suffice

MODELLING = Path(__file__).with_name("modeling_capstan.py")


def write_files(
    trained: Trained,
    folder: Path,
    stock: bool = False,
    dtype: torch.dtype = torch.float32,
    max_length: int | None = None,
) -> None:
    """With `stock` the folder is a Llama or a Qwen, which the model must be. Without, it holds the model's code."""
    documents = _settings(trained, stock, dtype, max_length or trained.max_length)
    texts = {name: json.dumps(content, indent=2) + "\n" for name, content in documents.items()}
    texts["tokenizer.json"] = _tokenizer(trained).to_str()
    texts["README.md"] = model_card(trained, stock)
    if trained.tokenizer.chat_template:
        texts["chat_template.jinja"] = trained.tokenizer.chat_template
    if not stock:
        texts |= carried_files(trained.trained_as)
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8", newline="")
    save_file(_weights(trained, stock, dtype), folder / "model.safetensors", metadata={"format": "pt"})
    shutil.copymode(folder / "config.json", folder / "model.safetensors")  # safetensors writes it for its owner alone


def _settings(trained: Trained, stock: bool, dtype: torch.dtype, max_length: int) -> dict[str, dict[str, Any]]:
    """The JSON files, by name."""
    config = trained.trained_as
    roles = special_tokens(trained)
    stops = all_stop_ids(trained)
    generation: dict[str, Any] = {
        "bos_token_id": trained.tokenizer.backend.token_to_id(roles["bos_token"]),
        "pad_token_id": trained.tokenizer.backend.token_to_id(roles["pad_token"]),
        "eos_token_id": stops if len(stops) > 1 else stops[0],
    }
    model = to_llama_config(config) if stock else _config(config)
    if not keys_and_values_suffice(trained.decoder):
        generation["use_cache"] = False
        model["caches_keys"] = False
    model |= {**generation, "dtype": str(dtype).removeprefix("torch."), "max_position_embeddings": max_length}
    if config.padded_vocab_size > config.vocab_size:
        generation["suppress_tokens"] = list(range(config.vocab_size, config.padded_vocab_size))
    tokenizer = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **roles,
        "model_max_length": max_length,
        "model_input_names": ["input_ids", "attention_mask"],
        "padding_side": "left",
        "clean_up_tokenization_spaces": False,
    }
    return {"config.json": model, "generation_config.json": generation, "tokenizer_config.json": tokenizer}


def _weights(trained: Trained, stock: bool, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    parameters = dict(trained.decoder.named_parameters())
    held = trained.decoder.state_dict() | dict(trained.decoder.named_buffers())
    if stock:  # safetensors takes no two views of one tensor
        return {name: t.to(dtype, copy=True) for name, t in to_llama_weights(trained.trained_as, held).items()}
    held |= {name: weight.to(dtype) for name, weight in parameters.items()}
    return {"lm_head.weight" if n == "head.weight" else f"model.{n}": t.contiguous() for n, t in held.items()}


def all_stop_ids(trained: Trained) -> list[int]:
    """The tokenizer's, and then those that a published base names."""
    return list(dict.fromkeys([*stop_ids(trained.tokenizer), *trained.stop_ids]))


def stop_ids(tokenizer: Tokenizer) -> list[int]:
    """End-of-text, and after it the token that ends a turn, if that is another."""
    with suppress(DataError):  # a template that ends no turn can still travel
        end_of_turn = Chat(tokenizer).end_of_turn
        if end_of_turn != tokenizer.end_of_text:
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
