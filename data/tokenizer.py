"""Text to token ids and back: UTF-8 bytes, or any tokenizer of the `tokenizers` library."""

import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from data.errors import DataError, first_line

END_OF_TEXT_NAMES = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<|eos|>")

# The library needs over 100 bytes of memory a character, so long texts reach it in pieces.
PIECE_CHARACTERS = 1 << 17
PIECES_PER_CALL_CHARACTERS = 1 << 22
CONTEXT_CHARACTERS = 256
WORD_END = re.compile(r"(?<=\w)\W")


class Tokenizer(ABC):
    """`vocab_size` is the true size, end-of-text included. Encoding adds no special token."""

    vocab_size: int
    end_of_text: int

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]: ...

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str: ...

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """The whole tokenizer in plain types, for `from_state`."""

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0].tolist()

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(self.state(), sort_keys=True).encode()).hexdigest()

    @staticmethod
    def from_state(state: dict[str, Any]) -> "Tokenizer":
        if state["kind"] == "bytes":
            return ByteTokenizer()
        return SubwordTokenizer(tokenizers.Tokenizer.from_str(state["json"]), state["end_of_text"])


class ByteTokenizer(Tokenizer):
    """Ids 0 to 255 are the bytes of UTF-8."""

    vocab_size = 257
    end_of_text = 256

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(b"<|endoftext|>" if i == self.end_of_text else bytes([i]) for i in ids).decode(errors="replace")

    def state(self) -> dict[str, Any]:
        return {"kind": "bytes"}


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

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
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

        A cut is at the end of a word, and only where the text after it leaves the tokens before it unchanged.
        Each piece starts a little before its cut, since some tokenizers treat the start of a text specially.
        """
        start = context = 0
        position = PIECE_CHARACTERS
        while match := WORD_END.search(text, position):
            cut = match.start()
            left = max(0, cut - CONTEXT_CHARACTERS)
            before, across = self._encode([text[left:cut], text[left : cut + CONTEXT_CHARACTERS]])
            position = cut + CONTEXT_CHARACTERS
            if across[: len(before)] == before:
                yield start, cut, context
                start, context, position = left, len(before), cut + PIECE_CHARACTERS
        yield start, len(text), context

    def decode(self, ids: Iterable[int]) -> str:
        return self.backend.decode([int(i) for i in ids], skip_special_tokens=False)

    def state(self) -> dict[str, Any]:
        return {"kind": "json", "json": self.backend.to_str(), "end_of_text": self.end_of_text}


def load_tokenizer(name: str, end_of_text: str | None = None) -> Tokenizer:
    """`name` is `bytes`, a `tokenizer.json`, a folder that holds one, or a model on the Hugging Face Hub."""
    if name == "bytes":
        return ByteTokenizer()
    file = local_tokenizer(name) or _download(name)
    try:
        backend = tokenizers.Tokenizer.from_str(file.read_text("utf-8-sig"))
    except Exception as error:  # the library raises nothing narrower
        raise DataError(f"data.tokenizer: {file} is not a tokenizer.json ({first_line(error)}).") from error
    token = end_of_text if end_of_text is not None else _find_end_of_text(backend, file)
    token_id = backend.token_to_id(str(token))
    if token_id is None:
        raise DataError(f"The tokenizer {name} has no token {token!r}.\n{_ask_for_end_of_text(backend)}")
    return SubwordTokenizer(backend, token_id)


def local_tokenizer(name: str) -> Path | None:
    """The tokenizer's file, or None if `name` is a Hub name. Refuses what is neither."""
    path = Path(name).expanduser()
    file = path / "tokenizer.json" if path.is_dir() else path
    if file.is_file():
        return file
    if path.is_dir() or path.suffix.lower() == ".json" or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise DataError(f"data.tokenizer: {file} does not exist. Give bytes, bpe, a tokenizer.json or a Hub name.")
    return None


def _download(name: str) -> Path:
    """Fetch a Hub tokenizer once. Later calls use the cached copy without asking the network."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import RemoteEntryNotFoundError

    def fetch(file: str) -> str:
        cached = try_to_load_from_cache(name, file)
        return cached if isinstance(cached, str) else hf_hub_download(name, file)

    try:
        if not isinstance(try_to_load_from_cache(name, "tokenizer.json"), str):
            with suppress(RemoteEntryNotFoundError):  # optional: it only names the end-of-text token
                fetch("tokenizer_config.json")
        return Path(fetch("tokenizer.json"))
    except Exception as error:  # HTTP, validation and offline errors share no base class
        raise DataError(
            f"data.tokenizer={name} is not a file, and the Hugging Face Hub did not give its tokenizer.json:\n"
            f"{first_line(error)}\nCheck the name and the network, or set data.tokenizer to a tokenizer.json or bytes."
        ) from error


def _find_end_of_text(backend: tokenizers.Tokenizer, file: Path) -> str:
    """The `eos_token` of the tokenizer_config.json beside the file, else the one token with a usual name."""
    config = file.with_name("tokenizer_config.json")
    if file.name == "tokenizer.json" and config.is_file():
        try:
            token = json.loads(config.read_bytes()).get("eos_token")
        except ValueError as error:
            raise DataError(f"{config} is broken JSON. {_ask_for_end_of_text(backend)}") from error
        if token:
            return token["content"] if isinstance(token, dict) else token
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    known = [name for name in END_OF_TEXT_NAMES if backend.token_to_id(name) is not None]
    found = [name for name in known if name in added] or known
    if len(found) != 1:
        raise DataError(f"Cannot tell which token of {file} ends a text.\n{_ask_for_end_of_text(backend)}")
    return found[0]


def _ask_for_end_of_text(backend: tokenizers.Tokenizer) -> str:
    special = [token.content for token in backend.get_added_tokens_decoder().values() if token.special]
    return f"Name it with \"data.end_of_text='TOKEN'\". Its special tokens: {', '.join(special[:12]) or 'none'}."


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
