"""Text to token ids and back: UTF-8 bytes, or any tokenizer of the `tokenizers` library."""

import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby, islice
from typing import Any

import numpy as np
import tokenizers

from data.errors import DataError, first_line
from data.tokenizer.files import END_OF_TEXT_NAMES as END_OF_TEXT_NAMES
from data.tokenizer.files import (
    apply_side_files,
    ask_for_end_of_text,
    download,
    find_end_of_text,
    local_tokenizer,
    read_config,
)
from data.tokenizer.word_cache import WordCache, splits_at_words

# The library needs over 100 bytes of memory a character, so long texts reach it in pieces.
PIECE_CHARACTERS = 1 << 17
PIECES_PER_CALL_CHARACTERS = 1 << 22
LONGEST_PIECE_CHARACTERS = 1 << 21
CONTEXT_CHARACTERS = 256
WORD_END = re.compile(r"(?<=\w)\W")
BROKEN = "\ufffd"


class UncutText(DataError):
    """The longest text of a batch is to blame."""


class Tokenizer(ABC):
    """`vocab_size` is the true size, end-of-text included. Encoding adds no special token."""

    vocab_size: int
    end_of_text: int
    backend: tokenizers.Tokenizer
    chat_template: str | None = None
    special_tokens: Mapping[str, Any] = {}  # by role, as in a tokenizer_config.json

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]: ...

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str: ...

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """The whole tokenizer in plain types, for `from_state`."""

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0].tolist()

    def count_bytes(self, ids: np.ndarray, continued: bool = False) -> int:
        """The UTF-8 bytes of a text, or with `continued` of its end, where a first space is not dropped."""
        before = [self.end_of_text] * continued
        return len(self.decode(before + ids.tolist()).encode()) - len(self.decode(before).encode())

    def stream(self, prompt: Sequence[int] = ()) -> "TextStream":
        return TextStream(self, prompt)

    def chat_state(self) -> dict[str, Any]:
        extras = {"chat_template": self.chat_template, "special_tokens": dict(self.special_tokens)}
        return {key: value for key, value in extras.items() if value}

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers that give a text the same ids."""
        state = {key: value for key, value in self.state().items() if key not in self.chat_state()}
        return hashlib.sha256(json.dumps(state, sort_keys=True).encode()).hexdigest()

    @staticmethod
    def from_state(state: dict[str, Any]) -> "Tokenizer":
        tokenizer: Tokenizer = ByteTokenizer()
        if state["kind"] != "bytes":
            tokenizer = SubwordTokenizer(tokenizers.Tokenizer.from_str(state["json"]), state["end_of_text"])
        tokenizer.chat_template, tokenizer.special_tokens = state.get("chat_template"), state.get("special_tokens", {})
        return tokenizer


class TextStream:
    """Decodes what follows a prompt, a token at a time. A character waits until all its bytes are there."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self.tokenizer = tokenizer
        self._restart([int(token) for token in prompt[-8:]])

    def _restart(self, context: list[int]) -> None:
        self.ids, self.first_new = context, len(context)
        self.shown = len(self.tokenizer.decode(context))

    def add(self, token: int) -> str:
        self.ids.append(int(token))
        text = self.tokenizer.decode(self.ids)
        new = text[self.shown :].rstrip(BROKEN)
        self.shown += len(new)
        if new and not text.endswith(BROKEN):  # what a token spells can depend on the one before it
            self._restart(self.ids[self.first_new :])
        return new


class ByteTokenizer(Tokenizer):
    """Ids 0 to 255 are the bytes of UTF-8."""

    vocab_size = 257
    end_of_text = 256

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(b"<|endoftext|>" if i == self.end_of_text else bytes([i]) for i in ids).decode(errors="replace")

    def state(self) -> dict[str, Any]:
        return {"kind": "bytes"} | self.chat_state()

    def count_bytes(self, ids: np.ndarray, continued: bool = False) -> int:
        return len(ids)

    @cached_property
    def backend(self) -> tokenizers.Tokenizer:  # type: ignore[override]
        """The same as a BPE without merges. It spells a printable byte as itself, and the others from U+0100 on."""
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        stand_ins = iter(letter for letter in alphabet if ord(letter) > 255)
        vocabulary = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        backend.add_special_tokens(["<|endoftext|>"])
        return backend


class SubwordTokenizer(Tokenizer):
    """A `tokenizer.json`, without whatever in it would cut, pad, wrap or randomise the ids of a text."""

    def __init__(self, backend: tokenizers.Tokenizer, end_of_text: int) -> None:
        self.backend = backend
        backend.no_truncation()
        backend.no_padding()
        backend.post_processor = None
        if isinstance(backend.model, tokenizers.models.BPE):
            backend.model.dropout = None
        added = backend.get_added_tokens_decoder()
        if end_of_text in added and not added[end_of_text].special:
            backend.add_special_tokens([added[end_of_text].content])
        backend.encode_special_tokens = True  # a special token's name inside a text is ordinary text
        name = added[end_of_text].content if end_of_text in added else ""
        unigram = isinstance(backend.model, tokenizers.models.Unigram)
        if unigram and len(name) > 1 and end_of_text in next(self._encode([name])):
            # A Unigram model also has the name as a piece of its own, so the name is split before the model sees it.
            after_first = tokenizers.Regex(f"{re.escape(name[0])}(?={re.escape(name[1:])})")
            steps = [backend.pre_tokenizer, tokenizers.pre_tokenizers.Split(after_first, "merged_with_previous")]
            backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([step for step in steps if step is not None])
        self.end_of_text = end_of_text
        self.vocab_size = max(backend.get_vocab().values()) + 1
        self._words = WordCache(self._encode_whole) if splits_at_words(backend) else None

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        if self._words and sum(map(len, texts)) <= 2 * PIECES_PER_CALL_CHARACTERS:  # its lists of words are large too
            return self._words(texts)
        return self._encode_in_pieces(texts)

    def _encode_whole(self, texts: Sequence[str]) -> list[np.ndarray]:
        if max(map(len, texts), default=0) > PIECE_CHARACTERS:
            return self._encode_in_pieces(texts)
        return [np.array(ids, np.uint32) for ids in self._encode(list(texts))]

    def _encode_in_pieces(self, texts: Sequence[str]) -> list[np.ndarray]:
        parts: list[list[np.ndarray]] = [[] for _ in texts]
        pieces = [(number, *piece) for number, text in enumerate(texts) for piece in self._pieces(text)]
        calls = np.cumsum([end - start for _, start, end, _ in pieces]) // PIECES_PER_CALL_CHARACTERS
        remaining = iter(pieces)
        for count in np.unique(calls, return_counts=True)[1]:
            call = list(islice(remaining, count))
            encodings = self._encode([texts[number][start:end] for number, start, end, _ in call])
            for (number, _, _, context), ids in zip(call, encodings, strict=True):
                parts[number].append(np.array(ids, np.uint32)[context:])
        return [part[0] if len(part) == 1 else np.concatenate(part) for part in parts]

    def _encode(self, texts: list[str]) -> Iterator[list[int]]:
        try:
            encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:  # the library raises nothing narrower
            raise DataError(f"The tokenizer cannot encode this text: {first_line(error)}") from error
        return (encoding.ids for encoding in encodings)

    def _pieces(self, text: str) -> Iterator[tuple[int, int, int]]:
        """Yield (start, end, leading tokens to drop) such that the pieces' tokens join into the text's.

        A cut is only where the text after it leaves the tokens before it unchanged: at the end of a word if possible.
        Each piece starts a little before its cut, since some tokenizers treat the start of a text specially.
        """
        start = context = cut = 0
        while len(text) > cut + PIECE_CHARACTERS:
            for at in self._places(text, cut):
                left = max(0, at - CONTEXT_CHARACTERS)
                before, across = self._encode([text[left:at], text[left : at + CONTEXT_CHARACTERS]])
                if across[: len(before)] == before:
                    yield start, at, context
                    start, context, cut = left, len(before), at
                    break
            else:
                if len(text) > cut + LONGEST_PIECE_CHARACTERS + 2 * CONTEXT_CHARACTERS:
                    raise UncutText(
                        f"The tokenizer finds no place to cut {LONGEST_PIECE_CHARACTERS:,} characters of one text, and "
                        "would need too much memory for more at once. Split the text into shorter ones."
                    )
                break
        yield start, len(text), context

    def _places(self, text: str, last_cut: int) -> Iterator[int]:
        position, limit = last_cut + PIECE_CHARACTERS, last_cut + LONGEST_PIECE_CHARACTERS
        while match := WORD_END.search(text, position, limit):
            yield match.start()
            position = match.start() + CONTEXT_CHARACTERS
        yield from range(limit, min(limit + CONTEXT_CHARACTERS, len(text) - CONTEXT_CHARACTERS))

    def decode(self, ids: Iterable[int]) -> str:
        """With byte fallback the library gives up a whole run of bytes if one is out of place, so runs are mended."""
        mended: list[int] = []
        for is_bytes, run in groupby(map(int, ids), self._byte_of.__contains__):
            if is_bytes:
                text = bytes(map(self._byte_of.__getitem__, run)).decode(errors="replace")
                run = map(list(self._byte_of).__getitem__, text.encode())
            mended += run
        return self.backend.decode(mended, skip_special_tokens=False)

    @cached_property
    def _byte_of(self) -> dict[int, int]:
        ids: list[Any] = [self.backend.token_to_id(f"<0x{byte:02X}>") for byte in range(256)]
        return {} if None in ids else {token: byte for byte, token in enumerate(ids)}

    def count_bytes(self, ids: np.ndarray, continued: bool = False) -> int:
        sizes = self._token_bytes
        return super().count_bytes(ids, continued) if sizes is None else int(sizes[ids].sum())

    @cached_property
    def _token_bytes(self) -> np.ndarray | None:
        """A byte-level tokenizer spells a byte as one character."""
        if not isinstance(self.backend.decoder, tokenizers.decoders.ByteLevel):
            return None
        return np.array([len(self.backend.id_to_token(token) or "") for token in range(self.vocab_size)])

    def state(self) -> dict[str, Any]:
        return {"kind": "json", "json": self.backend.to_str(), "end_of_text": self.end_of_text} | self.chat_state()


def load_tokenizer(name: str, end_of_text: str | None = None, side_files: bool = True) -> Tokenizer:
    """`name` is `bytes`, a `tokenizer.json`, a folder that holds one, or a model on the Hugging Face Hub.

    Without `side_files` only the special tokens' roles and the template come from beside it, as under data.rules 2.
    """
    if name == "bytes":
        return ByteTokenizer()
    file = local_tokenizer(name) or download(name)
    try:
        backend = tokenizers.Tokenizer.from_str(file.read_text("utf-8-sig"))
    except Exception as error:  # the library raises nothing narrower
        raise DataError(f"data.tokenizer: {file} is not a tokenizer.json ({first_line(error)}).") from error
    special, template = read_config(file, side_files)
    if side_files:
        apply_side_files(backend, file, special, template)
    token = end_of_text if end_of_text is not None else special.get("eos_token") or find_end_of_text(backend, file)
    token_id = backend.token_to_id(str(token))
    if token_id is None:
        raise DataError(f"The tokenizer {name} has no token {token!r}.\n{ask_for_end_of_text(backend)}")
    tokenizer = SubwordTokenizer(backend, token_id)
    tokenizer.special_tokens, tokenizer.chat_template = special, template
    return tokenizer


def train_bpe(texts: Iterable[str], vocab_size: int) -> SubwordTokenizer:
    """A byte-level BPE with GPT-2's splitting. It has fewer tokens if the text runs out of pairs to merge."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=["<|endoftext|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    pieces = (text[at : at + PIECE_CHARACTERS] for text in texts for at in range(0, len(text), PIECE_CHARACTERS))
    backend.train_from_iterator(pieces, trainer)
    return SubwordTokenizer(backend, end_of_text=0)
