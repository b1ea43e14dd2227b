"""Capstan: pretrain small decoder language models. docs/api.md describes the names below, which load on first use."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from capstan.moved import MOVED

_PUBLIC = {
    "model": "AttentionConfig Context Decoder DecoderConfig MicroBatch MLPConfig NormConfig Output SettingError",
    "model.generation.generator": "Sampling",
    "model.module": "LanguageModel",
    "model.optim": "DecoderOptimizer OptimConfig",
    "losses": "LinearCrossEntropy linear_cross_entropy linear_token_logprobs",
    "data": "TextDataModule Tokenizer load_tokenizer",
    "capstan.inference.trained": "Trained load",
}
_HOMES = {name: module for module, names in _PUBLIC.items() for name in names.split()}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if f"capstan.{name}" in MOVED:  # as `capstan.trained`, which importing `load` used to bring in
        return import_module(f"capstan.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'capstan' has no attribute {name!r}")
    recipe = import_module("capstan.recipe")
    home = _HOMES[name]
    for folder in () if recipe.PREFIX else ("model", "data", "losses"):
        found = find_spec(folder)
        if found and Path(found.origin or "").resolve().parent != recipe.RECIPE / folder:
            raise ImportError(
                f"{found.origin or folder} hides the {folder}/ of Capstan's checkout. Rename it, or install Capstan "
                "without --editable."
            )
    return getattr(import_module(home if home.startswith("capstan.") else recipe.PREFIX + home), name)
