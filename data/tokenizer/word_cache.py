"""Tokenizing each distinct word once.

Under GPT-2's splitting no token spans the end of a word and the space after it, and nothing looks across that place.
A text's tokens are therefore its words' tokens, joined. Looking those up takes half the time of the library,
whose time goes into splitting the text and not into merging.
"""

import json
import re
from collections.abc import Callable, Sequence
from itertools import chain, filterfalse

import numpy as np
import tokenizers

SPACE_AFTER_WORD = re.compile(r" (?<=[^\s\u180e] )")  # older Unicode tables count U+180E as a space
MAX_WORDS, MAX_CHARACTERS = 1 << 19, 1 << 23  # about 100 MB


def splits_at_words(backend: tokenizers.Tokenizer) -> bool:
    if backend.normalizer is not None or backend.pre_tokenizer is None:
        return False
    described = json.loads(backend.pre_tokenizer.__getstate__())
    *before, last = described.get("pretokenizers") or [described]
    return (
        all(step["type"] == "Digits" for step in before)
        and (last["type"], last.get("use_regex"), last.get("add_prefix_space")) == ("ByteLevel", True, False)
        and all(token.special for token in backend.get_added_tokens_decoder().values())  # others may span a space
    )


class WordCache:
    def __init__(self, encode: Callable[[Sequence[str]], list[np.ndarray]]) -> None:
        self.encode = encode
        self.known: dict[str, bytes] = {}  # a word, and the tokens of a space and that word
        self.characters = 0

    def __call__(self, texts: Sequence[str]) -> list[np.ndarray]:
        if len(self.known) > MAX_WORDS or self.characters > MAX_CHARACTERS:
            self.known, self.characters = {}, 0
        known, words = self.known, [SPACE_AFTER_WORD.split(text) for text in texts]
        firsts = [each.pop(0) for each in words]
        new = list(set(filterfalse(known.__contains__, chain.from_iterable(words))))
        encoded = [ids.tobytes() for ids in self.encode([" " + word for word in new] + firsts)]
        known.update(zip(new, encoded, strict=False))
        self.characters += sum(map(len, new))
        return [
            np.frombuffer(first + b"".join(map(known.__getitem__, rest)), np.uint32)
            for first, rest in zip(encoded[len(new) :], words, strict=True)
        ]
