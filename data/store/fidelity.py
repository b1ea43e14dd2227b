"""Whether a tokenizer keeps the text. One that does not makes the loss per byte look better than it is."""

import json
from typing import Any

import numpy as np
import tokenizers

from data.errors import say
from data.read.sources import Source
from data.store.tokens import TokenStore
from data.tokenizer.encoding import SubwordTokenizer, Tokenizer
from data.tokenizer.workers import hashes_of

COUNTED_TOKENS = 1 << 24  # of each store, from its start
DECODED_TOKENS = 1 << 16  # of each store, in documents from all over it


def warn_of_lost_text(tokenizer: Tokenizer, stores: list[tuple[Source, TokenStore]]) -> bool:
    if problem := _lost_text(tokenizer, stores):
        say(f"Warning: {problem} Bits per byte would be false, and are not reported. Use data.tokenizer=bytes or bpe.")
    return bool(problem)


def _lost_text(tokenizer: Tokenizer, stores: list[tuple[Source, TokenStore]]) -> str | None:
    if not isinstance(tokenizer, SubwordTokenizer) or _keeps_every_byte(tokenizer.backend):
        return None
    model = json.loads(tokenizer.backend.to_str())["model"]
    unknown: Any = tokenizer.backend.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
    found = total = 0
    for _, store in stores if unknown is not None else ():
        tokens = store.tokens[:COUNTED_TOKENS]
        tokens = np.maximum(tokens, ~tokens) if store.conversations else tokens
        ends = int(store.documents().starts.searchsorted(len(tokens)))  # one end-of-text for each document
        found += int(np.count_nonzero(tokens == unknown)) - ends * (unknown == tokenizer.end_of_text)
        total += len(tokens) - ends
    if found > 0:
        name = tokenizer.backend.id_to_token(unknown)
        return f"the tokenizer turns text into {name}: {found:,} of {total:,} tokens ({found / total:.1%})."
    for source, store in stores:
        if not (source.pretokenized or store.conversations) and (problem := _round_trip(tokenizer, store)):
            return problem
    return None


def _keeps_every_byte(backend: tokenizers.Tokenizer) -> bool:
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    plain = backend.normalizer is None and isinstance(backend.pre_tokenizer, byte_level)
    return (
        plain
        and isinstance(backend.model, tokenizers.models.BPE)
        and None not in map(backend.token_to_id, byte_level.alphabet())
    )


def _round_trip(tokenizer: Tokenizer, store: TokenStore) -> str | None:
    """Decode some documents, and compare them with the hashes of their texts. A space at the start may come or go."""
    documents = store.documents()
    documents = documents[documents.lengths <= 64 * DECODED_TOKENS]
    sample = documents[:: max(1, int(documents.lengths.sum()) // DECODED_TOKENS)]
    changed = lost = 0
    for start, length, size, digest in zip(
        sample.starts, sample.lengths, sample.column("bytes").tolist(), sample.column("hash").tolist(), strict=True
    ):
        text = tokenizer.decode(store.tokens[start : start + length - 1].tolist()).encode()
        if digest not in hashes_of([text, text.removeprefix(b" "), b" " + text]):
            changed, lost = changed + 1, lost + max(0, size - len(text))
    share = lost / max(1, int(sample.column("bytes").sum()))
    if 2 * changed > len(sample) or share > 0.005:
        tried = f"{changed:,} of {len(sample):,} documents tried"
        return f"the tokenizer changes the text: {tried} decode to another, and {share:.1%} of the bytes are gone."
    return None
