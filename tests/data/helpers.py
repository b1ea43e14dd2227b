"""Small corpora, and ways to read them back."""

import json
import random
from itertools import groupby

import numpy as np

from data.corpus import Corpus

WORDS = ("the", "rope", "winds", "round", "a", "drum", "café", "naïve", "船", "anchor", "007", "and,", "up.", "\n")


def prose(count, seed=0, longest=40):
    """Distinct texts of up to `longest` words."""
    rng = random.Random(seed)
    return [f"{seed}:{n} {' '.join(rng.choices(WORDS, k=rng.randint(0, longest)))} end" for n in range(count)]


def jsonl(texts, field="text"):
    return "".join(json.dumps({field: text}, ensure_ascii=False) + "\n" for text in texts)


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def learned_view(corpus):
    """Each conversation's text, with what is learned between « and », and | for end-of-text."""
    store = corpus.stores()[0]
    views = []
    for tokens in np.split(store.tokens, np.cumsum(store.index["tokens"].astype(int) + 1))[:-1]:
        view = ""
        for is_learned, run in groupby(tokens[:-1].tolist(), lambda token: token >= 0):
            text = corpus.tokenizer.decode([max(token, ~token) for token in run])
            view += f"«{text}»" if is_learned else text
        views.append(view.replace("<|endoftext|>", "|").removeprefix("|"))
    return views


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(path)


def tokens_of(documents):
    pairs = zip(documents.starts, documents.lengths, strict=True)
    return [documents.store.tokens[start : start + length - 1].tolist() for start, length in pairs]


def texts_of(documents):
    """The texts of documents in byte tokens."""
    return [bytes(tokens).decode() for tokens in tokens_of(documents)]


def store_of(path, cache, **settings):
    return Corpus(str(path), cache_dir=cache, **settings).stores()[0]
