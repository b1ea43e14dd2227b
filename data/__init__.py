"""Text to batches: sources -> tokenizer -> token store -> packing -> the LightningDataModule."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import capstan.moved  # noqa: F401
from data.errors import DataError
from data.tokenizer.encoding import Tokenizer, load_tokenizer

if TYPE_CHECKING:
    from data.batches import evaluation_batches, pack_sequences
    from data.module import TextDataModule

__all__ = ["DataError", "TextDataModule", "Tokenizer", "evaluation_batches", "load_tokenizer", "pack_sequences"]

# These import torch or Lightning, which takes seconds that preparing data has no use for.
_LAZY = {"TextDataModule": ".module", "evaluation_batches": ".batches", "pack_sequences": ".batches"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'data' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name], __package__), name)
