"""Choosing validation documents. The choice depends on the texts, never on the seed."""

import hashlib
from dataclasses import dataclass

import numpy as np

from data.errors import DataError
from data.store import Documents, TokenStore
from data.tokenizer import Tokenizer

MAX_VALID_TOKENS = 5_000_000


@dataclass(frozen=True)
class Validation:
    documents: Documents
    bytes: int
    origin: str  # for the opening summary

    def digest(self) -> str:
        digest = hashlib.sha256()
        for start, length in zip(self.documents.starts, self.documents.lengths, strict=True):
            digest.update(self.documents.store.tokens[start : start + length].data)
        return digest.hexdigest()


def _up_to(cap: int, store: TokenStore, candidates: np.ndarray, streamed: bool) -> np.ndarray:
    """The candidates that fit under the cap, and at least one: by lowest hash, or a stream's earliest."""
    if not streamed:
        candidates = candidates[np.argsort(store.index["hash"][candidates], kind="stable")]
    totals = np.cumsum(store.index["tokens"][candidates], dtype=np.int64)
    return np.sort(candidates[: max(1, int(totals.searchsorted(cap, side="right")))])


def _validation(documents: Documents, chosen: np.ndarray, origin: str) -> Validation:
    return Validation(documents[chosen], int(documents.store.index["bytes"][chosen].sum()), origin)


def capped(store: TokenStore, cap: int, streamed: bool) -> Validation:
    """A store that is all for validation."""
    chosen = _up_to(cap, store, np.arange(store.manifest.documents), streamed)
    whole = store.manifest.finished and len(chosen) == store.manifest.documents
    return _validation(store.documents(), chosen, "data.valid_path" + ("" if whole else f", capped near {cap:,}"))


def hold_out(
    documents: Documents, fraction: float, cap: int, streamed: bool, tokenizer: Tokenizer
) -> tuple[Documents, Validation]:
    """Split a store's first `len(documents)` documents. No copy of a held-out text stays in training.

    In a stream a document's side depends only on those before it, so reading further moves none.
    """
    store, lengths = documents.store, documents.lengths
    hashes = store.index["hash"][: len(documents)]
    drawn = hashes < fraction * 2.0**64
    if streamed:
        drawn |= hashes == hashes[0]  # so that even the shortest run has one
    else:
        fits = lengths <= min(cap, lengths.sum() / 2)
        drawn &= fits
        if not drawn.any() and fits.any():  # few documents: take the one nearest to the share asked for
            drawn = hashes == hashes[np.argmin(np.where(fits, abs(lengths - fraction * lengths.sum()), np.inf))]
    if drawn.any():
        chosen = _up_to(cap, store, np.flatnonzero(drawn), streamed)
        drawn[drawn] = np.isin(hashes[drawn], hashes[chosen])  # what is past the cap goes back to training
        train = documents[~drawn]
        if len(train):
            return train, _validation(documents, chosen, "held out")
    return _hold_out_end(documents, fraction, cap, tokenizer)


def _hold_out_end(
    documents: Documents, fraction: float, cap: int, tokenizer: Tokenizer
) -> tuple[Documents, Validation]:
    """No whole document can be spared, as in a corpus of one file: the end of the longest becomes a document."""
    longest = int(np.argmax(documents.lengths))
    tokens = int(documents.lengths[longest]) - 1
    if tokens < 2:
        raise DataError("There is too little text to hold any out. Add text, or set data.valid_path.")
    held = max(1, min(cap, tokens // 2, int(fraction * documents.lengths.sum())))
    lengths = documents.lengths.copy()
    lengths[longest] -= held
    start = int(documents.starts[longest]) + tokens - held
    end = Documents(documents.store, np.array([start]), np.array([held + 1]))
    size = len(tokenizer.decode(documents.store.tokens[start : start + held].tolist()).encode())
    origin = "the end of the longest document, since no whole one can be spared"
    return Documents(documents.store, documents.starts, lengths), Validation(end, size, origin)
