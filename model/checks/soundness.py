"""What the recipe takes for granted about a model. An edit or a new layer can undo any of it, so it is tried."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn

from model.attention.cache import FixedCache, KeyValueCache
from model.backends.copying import SavedBuffers
from model.backends.proof import seeded
from model.block import other_layers
from model.checks.miniature import CPU, DOCUMENT_IDS, TOKENS, NoMiniature, is_left_out, layer_context, miniature
from model.decoder import Decoder
from model.layer import keeps_state, run_layer
from model.settings import SettingError

SEES_LATER_TOKENS = "the model sees later tokens, and so some of its targets"
SEES_OTHER_TEXTS = "a text's scores depend on its place in the sequence, or on its neighbours"

_TEXT = DOCUMENT_IDS[0] == 2  # the longest of the three documents
_CUTS = torch.tensor([7, 13, 20, 27, 34, 43, 50, 57], device=CPU)  # each row's tokens are changed from here on
_TRIED_TOKENS = 16384  # about this many, in the trial of one layer


class Findings(NamedTuple):
    warning: str = ""  # why the model's losses do not mean what they usually do
    unchecked: str = ""  # why the checks could not run


def examine(decoder: Decoder) -> Findings:
    """Try a miniature of the model. One that a checkpoint could not hold is refused."""
    try:
        with _miniature_of(decoder) as small, _miniature_of(decoder, seed=1) as again:
            states = small(TOKENS, DOCUMENT_IDS, alone=True)
            again.load_state_dict(small.state_dict())
            if not _same(again(TOKENS, DOCUMENT_IDS, alone=True), states):
                raise SettingError(
                    "The model depends on random numbers that a checkpoint would not hold.\n"
                    "Keep them in a parameter or a persistent buffer, and draw none in eval mode."
                )
            if _sees_later_tokens(small):
                return Findings(SEES_LATER_TOKENS)
            if not _same(small(TOKENS[:, _TEXT], alone=True), states[:, _TEXT]):
                return Findings(SEES_OTHER_TEXTS)
    except NoMiniature as error:
        return Findings(unchecked=f"causality could not be checked: a copy of the model fails on the CPU ({error})")
    return Findings()


def _sees_later_tokens(small: Decoder) -> bool:
    is_later = torch.arange(TOKENS.shape[1]) >= _CUTS[:, None]
    tokens, ids = TOKENS.expand_as(is_later), DOCUMENT_IDS.expand_as(is_later)
    states = small(tokens, ids, alone=True)
    with_other_endings = small(tokens + is_later, ids, alone=True)
    return not _same(with_other_endings[~is_later], states[~is_later])


def doubts(decoder: Decoder) -> str:
    """Why this model's losses do not mean what they usually do, or nothing."""
    return examine(decoder).warning


@torch.no_grad()
def leak_in(layer: nn.Module, shape: tuple[int, int], device: torch.device, dtype: torch.dtype) -> str:
    """The same for one layer as it runs: in its mode, on its device and backend, with sequences of [length, width]."""
    length, width = shape
    rows = min(max(_TRIED_TOKENS // length, 2), 16)
    columns = torch.arange(length, device=device)
    ids = torch.ones(rows, length, dtype=torch.int32, device=device)
    ids[0] = 1 + (columns >= length // 9) + (columns >= length - length // 5)  # three documents
    x = torch.randn(rows, length, width, device=device).to(dtype)
    context, buffers = layer_context(ids), SavedBuffers(layer)

    def output(x: Tensor) -> Tensor:
        buffers.restore()
        with seeded(device):  # for the same dropout
            return run_layer(layer, x, context).value.float()

    before = output(x)
    # Tokens that are not reached may still round another way. The miniature finds fainter leaks.
    tolerance = (0.02 if dtype.itemsize > 2 else 0.1) * before.norm(dim=-1).mean()

    def is_reached(kept: Tensor) -> bool:
        """Whether a change of all other tokens changes the output at one of those that are `kept`."""
        after = output(torch.where(kept[..., None], x, 3 * torch.randn_like(x)))
        return bool(((after - before).norm(dim=-1)[kept] > tolerance).any())

    cuts = torch.linspace(length / 13, length - 2, rows, device=device)  # uneven, so as to miss the edges of chunks
    if is_reached(columns <= cuts[:, None]):
        return SEES_LATER_TOKENS
    if is_reached(ids == 2):
        return SEES_OTHER_TEXTS
    return ""


def stateless_mixer(decoder: Decoder) -> nn.Module | None:
    """A mixer that offers no state. It may look further back than any trial reaches, so no cache can serve it."""
    mixers = (other_layers(block).get("model.mixer") for block in decoder.blocks)
    return next((mixer for mixer in mixers if mixer is not None and not keeps_state(mixer)), None)


def cache_is_exact(decoder: Decoder, fixed: bool = False) -> bool:
    """Whether a padded text that is fed in pieces through the cache gets the states that it gets whole and alone.

    With `fixed`, its last tokens take decoding's step, in which the document ids go on past the new token.
    """
    if stateless_mixer(decoder) is not None:
        return False
    with suppress(TypeError, RuntimeError, IndexError), _miniature_of(decoder) as small:
        if any(map(is_left_out, small.modules())):
            return False
        padding, length, capacity = 3, 26, 32
        text = TOKENS[:, :length]
        ids = (torch.arange(capacity)[None] >= padding).int()
        caches = [KeyValueCache(capacity) for _ in small.blocks]

        pieces = []
        stops = [0, 1, 4, 5, 6, 23] if fixed else [0, 1, 4, 5, 6, 23, length]
        for start, stop in itertools.pairwise(stops):
            pieces.append(small(text[:, start:stop], ids[:, :stop], alone=True, caches=caches))
        for column in torch.arange(stops[-1], length)[:, None]:
            views = [FixedCache(cache, capacity, column) for cache in caches]
            ids_so_far = ids * (torch.arange(capacity) <= column)
            pieces.append(small(text[:, column], ids_so_far, alone=True, caches=views, column=column))

        if fixed and not all(cache.states.steady for cache in caches):
            return False
        return _same(torch.cat(pieces, 1)[:, padding:], small(text[:, padding:], alone=True))
    return False


def keys_and_values_suffice(decoder: Decoder) -> bool:
    """Whether a cache that holds nothing else, as that of Transformers, gives the right states."""
    return not decoder.has_state and cache_is_exact(decoder)


@contextmanager
def _miniature_of(decoder: Decoder, seed: int = 0) -> Iterator[Decoder]:
    with seeded(CPU, seed), torch.no_grad(), CPU:
        yield miniature(type(decoder), decoder.config)


def _same(one: Tensor, other: Tensor) -> bool:
    return torch.allclose(one, other, rtol=1e-4, atol=1e-4, equal_nan=True)
