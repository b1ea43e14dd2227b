"""`data.tokenizer=bpe`: train a BPE on a corpus's own text, once, and keep it in the cache."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from data.cache import key_of, locked, write_atomically, writing_to
from data.chat.conversations import Conversation
from data.errors import DataError, say
from data.read.binary import NAME_THE_TOKENIZER
from data.read.sources import Source
from data.store.build import bad_row, content_hash
from data.tokenizer.encoding import SubwordTokenizer, train_bpe

if TYPE_CHECKING:
    from data.corpus import Corpus

BPE_SAMPLE_CHARACTERS = 100_000_000
END_MARGIN = 1.25  # a held-out end grows or shrinks a little with the tokenizer


def bpe_file(corpus: "Corpus") -> Path:
    training_only = corpus.bpe_text == "training" and corpus.holding
    with writing_to(corpus.cache_dir):
        key: list[object] = [[part.source.key(corpus.cache_dir) for part in corpus.parts], corpus.vocab_size]
        if training_only:
            key += [corpus.holding, corpus.valid_fraction, corpus.seq_len]
        file = corpus.cache_dir / "tokenizers" / key_of(key) / "tokenizer.json"
        if not file.is_file():
            with locked(file.parent):
                if not file.is_file():
                    say(f"Training a BPE of {corpus.vocab_size:,} tokens into {file}")
                    trained = _train_apart(corpus) if training_only else _train(corpus, list(_sample(corpus)), {})
                    write_atomically(file, trained.backend.to_str())
    return file


def read_texts(source: Source) -> Iterator[tuple[int, str]]:
    """Each document's hash and text."""
    if source.pretokenized:
        raise DataError(f"{source.label} holds token ids, not text. {NAME_THE_TOKENIZER}")
    for record in source.read():
        if isinstance(record, DataError) and source.settings.on_error == "raise":
            raise bad_row(record)
        if isinstance(record, Conversation):
            yield content_hash(record), "\n".join(message["content"] for message in record.messages)
        if isinstance(record, str):
            yield content_hash(record), record


def _sample(corpus: "Corpus") -> Iterator[tuple[int, str, int]]:
    """The start of each source: a document's hash, what the sample has of its text, and its whole length."""
    for part in corpus.parts:
        room = BPE_SAMPLE_CHARACTERS // len(corpus.parts)
        for digest, text in read_texts(part.source):
            yield digest, text[:room], len(text)
            room -= len(text)
            if room <= 0:
                break


def _train(corpus: "Corpus", sample: list[tuple[int, str, int]], hidden: dict[int, float]) -> SubwordTokenizer:
    """`hidden` has, by a document's hash, the characters at its end that are left out."""
    texts = [text[: int(max(0, length - hidden.get(digest, 0)))] for digest, text, length in sample]
    return train_bpe(texts, corpus.vocab_size or 0)


def _train_apart(corpus: "Corpus") -> SubwordTokenizer:
    """What is held out depends on the tokens. So guess it, and train again for as long as the guess misses some."""
    sample = list(_sample(corpus))
    longest = corpus.valid_fraction * sum(length for _, _, length in sample)
    below = corpus.valid_fraction * 2.0**64
    hidden = {digest: math.inf for digest, _, length in sample if digest < below and length <= longest}
    if sample and corpus.parts[0].source.streamed:
        hidden[sample[0][0]] = math.inf
    sampled = {digest for digest, _, _ in sample}
    while True:
        tokenizer = _train(corpus, sample, hidden)
        held = _held_characters(corpus.with_tokenizer(tokenizer))
        missed = [digest for digest in held.keys() & sampled if held[digest] > hidden.get(digest, 0)]
        if not missed:
            return tokenizer
        hidden |= {digest: END_MARGIN * held[digest] for digest in missed}


def _held_characters(corpus: "Corpus") -> dict[int, float]:
    """By a document's hash, the characters at its end that are held out. All of it is infinitely many."""
    characters: dict[int, float] = {}
    for number in corpus.holding:
        held = corpus.validation()[corpus.parts[number].name]
        documents = held.documents
        for digest, start in zip(documents.column("hash").tolist(), documents.starts.tolist(), strict=True):
            characters[digest] = math.inf
            if digest in held.ends:
                characters[digest] = len(corpus.tokenizer.decode(documents.read(start, start + held.ends[digest])))
    return characters
