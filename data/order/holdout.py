"""Choosing validation documents, and keeping them out of training. The choice depends on the texts, never the seed."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from data.errors import DataError
from data.read.records import RULES
from data.store.tokens import Documents, TokenStore
from data.tokenizer.encoding import BROKEN, Tokenizer

MAX_VALID_TOKENS = 5_000_000
NEAR = 1.5  # a set within this factor of the size asked for is left as its hashes drew it
SMALL_DOCUMENT_TOKENS = 2048  # is held out whole, even if less was asked for


@dataclass(frozen=True)
class Validation:
    documents: Documents
    bytes: int
    origin: str  # for the opening summary
    ends: dict[int, int] = field(
        default_factory=dict
    )  # by a text's hash, the tokens at its end, if only those are held

    def digest(self) -> str:
        digest = hashlib.sha256()
        for start, length in zip(self.documents.starts.tolist(), self.documents.lengths.tolist(), strict=True):
            digest.update(self.documents.read(start, start + length).data)
        return digest.hexdigest()

    def whole(self) -> np.ndarray:
        """The hashes of the texts that are held whole."""
        return np.setdiff1d(self.documents.column("hash"), np.array(list(self.ends), np.uint64))


def share_cap(wanted: Sequence[float]) -> int:
    """The largest cap for each set under which all have `MAX_VALID_TOKENS`: what a small one leaves, others take."""
    left, sets = float(MAX_VALID_TOKENS), len(wanted)
    for size in sorted(wanted)[:-1]:
        if size * sets < left:
            left, sets = left - size, sets - 1
    return int(left / max(sets, 1))


def among(hashes: np.ndarray, few: np.ndarray) -> np.ndarray:
    """`np.isin`, which would sort the many too."""
    few = np.unique(few)
    return few[few.searchsorted(hashes) % len(few)] == hashes if len(few) else np.zeros(len(hashes), bool)


def _size(documents: Documents, chosen: np.ndarray | slice = slice(None)) -> int:
    return int((documents.lengths[chosen] - 1).sum())


def _in_turn(documents: Documents, candidates: np.ndarray, streamed: bool) -> np.ndarray:
    """By lowest hash, or a stream's earliest."""
    return candidates if streamed else candidates[np.argsort(documents.column("hash")[candidates], kind="stable")]


def _fitting(documents: Documents, order: np.ndarray, cap: float) -> int:
    return int(np.cumsum(documents.lengths[order] - 1).searchsorted(cap, side="right"))


def _validation(
    documents: Documents, whole: np.ndarray, ends: dict[int, int], tokenizer: Tokenizer | None, origin: str, rules: int
) -> Validation:
    """The documents `whole`, and for each of `ends` about that many last tokens, from the start of a character."""
    chosen = np.sort(np.array([*whole, *ends], np.int64))
    held, size, cuts = documents[chosen], int(documents[whole].column("bytes").sum()), {}
    for number, tokens in ends.items():
        assert tokenizer is not None
        stop, at = int(documents.starts[number] + documents.lengths[number]) - 1, int(chosen.searchsorted(number))
        end = documents.read(stop - tokens, stop)
        starts_cleanly = (not tokenizer.decode(end[n : n + 8]).startswith(BROKEN) for n in range(min(16, tokens)))
        skipped = next((n for n, clean in enumerate(starts_cleanly) if clean), 0)
        size += tokenizer.count_bytes(end[skipped:], continued=True)
        tokens, size = (tokens, size + skipped) if rules == 1 else (tokens - skipped, size)
        held.starts[at], held.lengths[at] = stop - tokens, tokens + 1
        cuts[int(held.column("hash")[at])] = tokens
    return Validation(held, size, origin, cuts)


def _up_to(
    cap: int, documents: Documents, order: np.ndarray, tokenizer: Tokenizer | None, origin: str, rules: int
) -> Validation:
    """The first of `order` that fit under the cap. If a long one would leave it far from full, its end fills it."""
    count = _fitting(documents, order, cap)
    room, ends = cap - _size(documents, order[:count]), {}
    if count < len(order) and room > cap / 5 and rules > 1 and tokenizer and not documents.store.conversations:
        ends = {int(order[count]): room}
    return _validation(documents, order[: count if ends else max(1, count)], ends, tokenizer, origin, rules)


def capped(
    store: TokenStore | Documents, cap: int, streamed: bool, tokenizer: Tokenizer | None = None, rules: int = RULES
) -> Validation:
    """A store that is all for validation. Cutting a document takes the tokenizer."""
    documents = store if isinstance(store, Documents) else store.documents()
    whole = documents.store.manifest.finished and _size(documents) <= cap
    origin = "data.valid_path" + ("" if whole else f", capped near {cap:,}")
    return _up_to(cap, documents, _in_turn(documents, np.arange(len(documents)), streamed), tokenizer, origin, rules)


def draw(
    documents: Documents, fraction: float, cap: int, streamed: bool, tokenizer: Tokenizer, rules: int = RULES
) -> Validation:
    """Choose the share `fraction` of the documents, up to `cap` tokens.

    In a stream a document's side depends only on those before it, so reading further moves none.
    """
    hashes, lengths = documents.column("hash"), documents.lengths
    wanted = min(cap, fraction * lengths.sum())
    drawn = hashes < fraction * 2.0**64
    if streamed:
        drawn |= hashes == hashes[0]  # so that even the shortest run has one
    else:
        fits = lengths <= min(cap, lengths.sum() / 2)
        drawn &= fits
        if not drawn.any() and fits.any():  # few documents: take the one nearest to the share asked for
            drawn = hashes == hashes[np.argmin(np.where(fits, abs(lengths - fraction * lengths.sum()), np.inf))]
    order = _in_turn(documents, np.flatnonzero(drawn), streamed)
    chosen = order[: max(1, _fitting(documents, order, cap))]
    if rules > 1 and not streamed and not _is_near(documents, chosen, wanted, cap):
        chosen = _by_size(documents, wanted, cap)
    if among(hashes, hashes[chosen]).all():
        chosen = chosen[:0]
    if streamed and len(chosen):
        return _up_to(cap, documents, order, tokenizer, "held out", rules)
    if len(chosen) and (rules == 1 or documents.store.conversations or _size(documents, chosen) >= _least(wanted, cap)):
        return _validation(documents, chosen, {}, tokenizer, "held out", rules)
    ends = _ends(documents, chosen, max(1, int(wanted) - _size(documents, chosen)), rules)
    origin = "the end of the longest document" + "s" * (len(ends) > 1)
    origin = f"held out, with {origin}" if len(chosen) else f"{origin}, since no whole one can be spared"
    return _validation(documents, chosen, ends, tokenizer, origin, rules)


def _least(wanted: float, cap: int) -> float:
    return max(wanted / NEAR, wanted - cap / 5)


def _is_near(documents: Documents, chosen: np.ndarray, wanted: float, cap: int) -> bool:
    one_text = len(np.unique(documents[chosen].column("hash"))) == 1
    cheap = min(2.5 * wanted, _size(documents) / 40)  # a larger set is welcome while it takes little from training
    most = max(wanted * NEAR, cheap, SMALL_DOCUMENT_TOKENS * one_text)
    return bool(len(chosen)) and _least(wanted, cap) <= _size(documents, chosen) <= most


def _by_size(documents: Documents, wanted: float, cap: int) -> np.ndarray:
    """Go through the documents that are not too long by lowest hash, and stop nearest to the size asked for."""
    order = _in_turn(documents, np.flatnonzero(documents.lengths - 1 <= min(cap, wanted * NEAR)), streamed=False)
    under = _fitting(documents, order, wanted)
    options = [order[:under], order[: under + 1], np.array([documents.lengths.argmin()])]
    near = [each for each in options if _is_near(documents, each, wanted, cap) and _size(documents, each) <= cap]
    if near:
        return min(near, key=lambda each: abs(_size(documents, each) - wanted))
    return options[0] if len(options[0]) or not documents.store.conversations else options[2]


def _ends(documents: Documents, taken: np.ndarray, wanted: int, rules: int) -> dict[int, int]:
    """Whole documents do not suffice, as in a corpus of a few books: take up to half of each of the longest."""
    hashes, ends = documents.column("hash"), dict[int, int]()
    lengths = np.where(among(hashes, hashes[taken]) | documents.store.conversations, 0, documents.lengths - 1)
    while wanted > 0 and lengths.max() >= 2 and len(ends) < (1 if rules == 1 else 100):
        longest = int(lengths.argmax())
        ends[longest] = min(wanted, int(lengths[longest]) // 2)
        wanted -= ends[longest]
        lengths[hashes == hashes[longest]] = 0
    if not ends and not len(taken):
        raise DataError("There is too little text to hold any out. Add text, or set data.valid_path.")
    return ends


def without(
    documents: Documents, held: Sequence[Validation], dropped: Sequence[np.ndarray] = (), rules: int = RULES
) -> Documents:
    """The documents less every copy of what is `held` or whose hash is `dropped`, whichever source that came from."""
    gone = np.concatenate([np.empty(0, np.uint64), *dropped, *(each.whole() for each in held)])
    kept = documents[~among(documents.column("hash"), gone)]
    ends = [end for each in held for end in each.ends.items()]
    hashes, lengths = kept.column("hash") if ends else None, kept.lengths.copy()
    for text, tokens in ends:
        copies = np.flatnonzero(hashes == np.uint64(text))[: 1 if rules == 1 else None]
        lengths[copies] = np.minimum(lengths[copies], kept.lengths[copies] - tokens)
    return replace(kept, lengths=lengths)


def hold_out(
    documents: Documents, fraction: float, cap: int, streamed: bool, tokenizer: Tokenizer
) -> tuple[Documents, Validation]:
    """Split one source into training and validation."""
    held = draw(documents, fraction, cap, streamed, tokenizer)
    return without(documents, [held]), held
