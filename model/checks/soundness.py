"""What the recipe takes for granted about a model, tried on a miniature, since an edit can undo any of it."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from model.attention.cache import FixedCache, KeyValueCache
from model.checks.miniature import DOCUMENT_IDS, TOKENS, miniature
from model.settings import SettingError

_TEXT = DOCUMENT_IDS[0] == 2


@contextmanager
def _twin(decoder: Any, seed: int = 0) -> Iterator[Any]:
    with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        yield miniature(type(decoder), replace(decoder.config, layers=min(decoder.config.layers, 4)))


def _same(one: Tensor, other: Tensor) -> bool:
    return torch.allclose(one, other, rtol=1e-4, atol=1e-4, equal_nan=True)


def doubts(decoder: Any) -> str:
    """Why this model's losses do not mean what they usually do, or nothing. Refuses one that cannot be saved."""
    # A subclass that takes further arguments cannot be built from here.
    with suppress(TypeError), _twin(decoder) as twin, _twin(decoder, seed=1) as again:
        states = twin(TOKENS, DOCUMENT_IDS, alone=True)
        again.load_state_dict(twin.state_dict())
        if not _same(again(TOKENS, DOCUMENT_IDS, alone=True), states):
            raise SettingError(
                "The model depends on random numbers that a checkpoint would not hold.\n"
                "Keep them in a parameter or a persistent buffer, and draw none in eval mode."
            )
        cut = int(_TEXT.nonzero()[2])
        later = torch.where(torch.arange(TOKENS.shape[1]) < cut, TOKENS, TOKENS + 1)
        if not _same(twin(later, DOCUMENT_IDS, alone=True)[:, :cut], states[:, :cut]):
            return "the model sees later tokens, and so some of its targets"
        if not _same(twin(TOKENS[:, _TEXT], alone=True), states[:, _TEXT]):
            return "a text's scores depend on its place in the sequence, or on its neighbours"
    return ""


def cache_is_exact(decoder: Any, fixed: bool = False) -> bool:
    """Whether a padded text that is fed in pieces through the cache gets the states that it gets whole and alone.

    With `fixed`, its last tokens take decoding's step, in which the document ids go on past the new token.
    """
    with suppress(TypeError, RuntimeError, IndexError), _twin(decoder) as twin:
        text, ids = TOKENS[:, :26], (torch.arange(32)[None] >= 3).int()
        caches, stops = [KeyValueCache(32) for _ in twin.blocks], (0, 4, 5, 6, 23, *(() if fixed else (26,)))
        pieces = [twin(text[:, a:b], ids[:, :b], alone=True, caches=caches) for a, b in itertools.pairwise(stops)]
        for column in torch.arange(stops[-1], 26)[:, None]:
            views = [FixedCache(cache, 32, column) for cache in caches]
            so_far = ids * (torch.arange(32) <= column)
            pieces.append(twin(text[:, column], so_far, alone=True, caches=views, column=column))
        return _same(torch.cat(pieces, 1)[:, 3:], twin(text[:, 3:], alone=True))
    return False
