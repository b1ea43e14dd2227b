"""Open a finished export as Transformers will, and hold its logits to the decoder's."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DynamicCache
from transformers.utils import logging

from capstan.refusal import Refusal
from data.errors import first_line
from model import Decoder

TOLERANCE = 1e-4  # of the largest logit, or of 1 if that is more
_PACKAGE = "capstan_export"


@torch.no_grad()
def check_export(decoder: Decoder, folder: Path) -> float:
    """The largest difference in a logit, over a padded batch and one further token from the cache."""
    tokens = torch.randint(decoder.config.vocab_size, (3, 48), generator=torch.Generator().manual_seed(0))
    real = (torch.arange(48) >= torch.tensor([[0], [11], [46]])).long()
    expected = decoder.logits(decoder(tokens, real, alone=True))[real == 1]
    try:
        with _opened(folder) as model:
            cache, pieces = DynamicCache() if model.config.use_cache else None, []
            name = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"  # by release
            for start, stop in ((0, 47), (47, 48)) if model.config.use_cache else ((0, 48),):
                pieces.append(model(tokens[:, start:stop], attention_mask=real[:, :stop], **{name: cache}).logits)
    except Exception as error:  # whatever edited code raises there
        raise Refusal(
            f"The export does not run ({type(error).__name__}: {first_line(error)}), so nothing is written.\n"
            "See docs/changing.md for what an export can follow."
        ) from error
    logits = torch.cat(pieces, 1)[real == 1][:, : expected.shape[1]]
    difference = (logits - expected[:, : logits.shape[1]]).abs().max().item()
    if not difference <= TOLERANCE * max(1.0, expected.abs().max().item()):
        raise Refusal(
            f"The export's logits differ from the decoder's by {difference:.3g}, so nothing is written.\n"
            "See docs/changing.md for what an export can follow."
        )
    return difference


@contextmanager
def _opened(folder: Path) -> Iterator[Any]:
    """The model, on the folder's own code if it has any. `trust_remote_code` would leave a copy in the user's cache."""
    package = module_from_spec(ModuleSpec(_PACKAGE, None, is_package=True))
    package.__path__.append(str(folder.resolve()))
    before = sys.dont_write_bytecode, logging.is_progress_bar_enabled()
    sys.modules[_PACKAGE], sys.dont_write_bytecode = package, True
    logging.disable_progress_bar()
    try:
        if (folder / "modeling_capstan.py").exists():
            yield import_module(f"{_PACKAGE}.modeling_capstan").CapstanForCausalLM.from_pretrained(folder)
        else:
            yield AutoModelForCausalLM.from_pretrained(folder)
    finally:
        sys.dont_write_bytecode = before[0]
        if before[1]:
            logging.enable_progress_bar()
        for name in [name for name in sys.modules if name.partition(".")[0] == _PACKAGE]:
            del sys.modules[name]
