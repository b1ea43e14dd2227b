"""Check the weights before an export. Then open it as Transformers will, and hold its logits to the decoder's."""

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
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache
from transformers.utils import logging

from capstan.inference.llama import is_gain
from capstan.inference.trained import Trained
from capstan.refusal import Refusal, say
from data.errors import first_line
from model import Decoder

TOLERANCE = 1e-4  # of the largest logit, or of 1 if that is more
_PACKAGE = "capstan_export"
_TEXT = "It's 1984.  We'LL pay (in cafe\u0301s) $12,345!\n\n\t\u65e5\u672c\u8a9e"


def require_finite(decoder: Decoder, dtype: torch.dtype) -> None:
    for name, weight in decoder.named_parameters():
        if not weight.isfinite().all():
            raise Refusal(f"The weight {name} holds NaN or infinity. Export a checkpoint from before the run diverged.")
        if not weight.to(dtype).isfinite().all():
            raise Refusal(f"The weight {name} is too large for {dtype}. Set dtype=bfloat16 or dtype=float32.")


@torch.no_grad()
def round_weights(decoder: Decoder, dtype: torch.dtype, stock: bool) -> None:
    """Give the decoder the values that an export in `dtype` holds, still in fp32, and say what that changes."""
    if dtype == torch.float32:
        return
    tokens = _random_tokens(decoder)
    before = decoder.logits(decoder(tokens))
    generator = torch.Generator().manual_seed(0)
    for name, weight in decoder.named_parameters():
        offset = 1 if stock and is_gain(name) else 0
        weight.data = _round_stochastically(weight + offset, dtype, generator) - offset
    change = (decoder.logits(decoder(tokens)) - before).abs().max().item()
    if change:
        say(f"Rounding the weights to 16 bits moves a logit by up to {change:.1g}. dtype=float32 keeps them exact.")


def _round_stochastically(weight: torch.Tensor, dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    """To either neighbour, without bias. The nearest is mostly the base's value, which would undo a short fine-tune."""
    nearest = weight.to(dtype)
    other = torch.nextafter(nearest, torch.where(weight > nearest, torch.inf, -torch.inf).to(dtype)).float()
    chance = (weight - nearest) / (other - nearest)
    return torch.where(torch.rand(weight.shape, generator=generator) < chance, other, nearest.float())


def check_tokenizer(trained: Trained, folder: Path) -> None:
    """For some classes, `AutoTokenizer` puts that family's way to split a text in the place of the file's."""
    theirs = AutoTokenizer.from_pretrained(folder)(_TEXT, add_special_tokens=False).input_ids
    if theirs != trained.tokenizer.encode(_TEXT):
        say("Warning: AutoTokenizer gives this model's texts other ids. Load its tokenizer as PreTrainedTokenizerFast.")


def _random_tokens(decoder: Decoder) -> torch.Tensor:
    return torch.randint(decoder.config.vocab_size, (3, 48), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def check_export(decoder: Decoder, folder: Path) -> float:
    """The largest difference in a logit, in fp32, over a padded batch and one further token from the cache."""
    tokens = _random_tokens(decoder)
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
        kind = AutoModelForCausalLM
        if (folder / "modeling_capstan.py").exists():
            kind = import_module(f"{_PACKAGE}.modeling_capstan").CapstanForCausalLM
        yield kind.from_pretrained(folder, dtype=torch.float32)
    finally:
        sys.dont_write_bytecode = before[0]
        if before[1]:
            logging.enable_progress_bar()
        for name in [name for name in sys.modules if name.partition(".")[0] == _PACKAGE]:
            del sys.modules[name]
