"""From the data settings to stores, training rows and validation sets. Needs neither torch nor Lightning."""

import hashlib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from data import holdout
from data.build import cache_folder, key_of, locked, prepare_store, writing_to
from data.errors import DataError, check_choice, check_count, say
from data.holdout import Validation
from data.hub import open_source
from data.packing import PACKERS
from data.records import ReadSettings
from data.rows import Mixture, SourceRows
from data.sources import Source
from data.store import TokenStore, write_atomically
from data.tokenizer import Tokenizer, load_tokenizer, local_tokenizer, train_bpe

BPE_SAMPLE_CHARACTERS = 100_000_000
# A stream is read and shuffled in blocks. They double in size up to the largest, so that a short run reads little.
FIRST_BLOCK_TOKENS, LARGEST_BLOCK_TOKENS = 1 << 16, 1 << 27
READ_KEYS = tuple(field.name for field in fields(ReadSettings))


@dataclass(frozen=True)
class Part:
    """One source of a mixture, or the only one."""

    name: str
    source: Source
    valid_source: Source | None
    weight: float | None


class Corpus:
    """The constructor only checks the settings, which configs/data/default.yaml explains. The work is done on use."""

    def __init__(
        self,
        path: Any = None,
        valid_path: str | None = None,
        valid_split: str = "validation",
        valid_fraction: float = 0.01,
        tokenizer: str = "bytes",
        end_of_text: str | None = None,
        vocab_size: int | None = None,
        packing: str = "concat",
        seq_len: int = 128,
        seed: int = 0,
        cache_dir: str | Path | None = None,
        total_tokens: float | None = None,
        **reading: Any,
    ) -> None:
        check_choice("packing", packing, tuple(PACKERS))
        check_count("seq_len", seq_len)
        if not isinstance(valid_fraction, int | float) or not 0 <= valid_fraction < 1:
            raise DataError(f"data.valid_fraction={valid_fraction} must be a share below 1, such as 0.01.")
        if tokenizer == "bpe":
            check_count("vocab_size", vocab_size, least=257)
        elif vocab_size is not None:
            raise DataError(f"data.vocab_size is for data.tokenizer=bpe. {tokenizer} has its own size.")
        elif tokenizer != "bytes":
            local_tokenizer(str(tokenizer))
        self.tokenizer_name, self.end_of_text, self.vocab_size = str(tokenizer), end_of_text, vocab_size
        self.valid_fraction, self.packing, self.seq_len, self.seed = valid_fraction, packing, seq_len, seed
        self.cache_dir, self.total_tokens = cache_folder(cache_dir), total_tokens
        shared = {"valid_split": valid_split, **reading}
        if not isinstance(path, list | tuple):
            self.parts, self.shared_valid = [_part(shared | {"path": path, "valid_path": valid_path})], None
        else:
            self.parts = _mixture_parts(path, shared)
            self.shared_valid = (
                None if valid_path is None else _part(shared | {"path": valid_path, "split": valid_split})
            )
        self.valid_cap = holdout.MAX_VALID_TOKENS // len(self.parts)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if self.tokenizer_name != "bpe":
            return load_tokenizer(self.tokenizer_name, self.end_of_text)
        with writing_to(self.cache_dir):
            key = key_of([[part.source.key(self.cache_dir) for part in self.parts], self.vocab_size])
            file = self.cache_dir / "tokenizers" / key / "tokenizer.json"
            if not file.is_file():
                with locked(file.parent):
                    if not file.is_file():
                        say(f"Training a BPE of {self.vocab_size:,} tokens into {file}")
                        trained = train_bpe(list(self._bpe_sample()), self.vocab_size or 0)
                        write_atomically(file, trained.backend.to_str())
        return load_tokenizer(str(file))

    def _bpe_sample(self) -> Iterator[str]:
        """The start of each source."""
        for part in self.parts:
            if part.source.pretokenized:
                raise DataError(f"{part.source.label} holds GPT-2 tokens. Set data.tokenizer=openai-community/gpt2.")
            left = BPE_SAMPLE_CHARACTERS // len(self.parts)
            for record in part.source.read():
                if isinstance(record, DataError) and part.source.settings.on_error == "raise":
                    raise record
                if isinstance(record, str):
                    yield record[:left]
                    left -= len(record)
                    if left <= 0:
                        break

    def _store(self, source: Source, targets: int | None = None) -> TokenStore:
        return prepare_store(source, self.tokenizer, self.cache_dir, targets if source.streamed else None)

    def stores(self) -> list[TokenStore]:
        """Prepare and open every store of the run: those for training, then those for validation."""
        valid = [part.valid_source for part in self.parts] + [self.shared_valid and self.shared_valid.source]
        valid_stores = [self._store(source, self.valid_cap) for source in valid if source]  # small, so it fails early
        return [
            self._split(number)[0].documents.store if part.source.streamed else self._store(part.source)
            for number, part in enumerate(self.parts)
        ] + valid_stores

    def splits(self) -> tuple[list[SourceRows], Mixture, dict[str, Validation]]:
        """Each source's training rows, how they are mixed, and the validation sets by name."""
        validation: dict[str, Validation] = {}
        own = [(part.name, part.valid_source) for part in self.parts]
        for name, source in own + ([("valid", self.shared_valid.source)] if self.shared_valid else []):
            if source:
                validation[name] = holdout.capped(self._store(source, self.valid_cap), self.valid_cap, source.streamed)
        rows = []
        for number, part in enumerate(self.parts):
            source_rows, held = self._split(number)
            rows.append(source_rows)
            if held:
                validation[part.name] = held
        weights = [part.weight or max(1, each.first_epoch_rows) for part, each in zip(self.parts, rows, strict=True)]
        return rows, Mixture(weights), validation

    def _split(self, number: int) -> tuple[SourceRows, Validation | None]:
        part = self.parts[number]
        if not part.source.streamed:
            return self._rows(number, self._store(part.source), [])
        if self.total_tokens is None:
            store = self._store(part.source)
            return self._rows(number, store, _block_ends(store.manifest.tokens + store.manifest.documents))
        mixture = Mixture([each.weight or 1 for each in self.parts])
        wanted_rows = mixture.rows_taken(math.ceil(self.total_tokens / self.seq_len))[number]
        wanted = wanted_rows * self.seq_len
        ends = _block_ends(wanted + min(self.valid_cap, int(wanted * self.valid_fraction)))
        while True:  # held-out documents and partial rows can still leave the blocks a little short
            store = self._store(part.source, ends[-1])
            rows, held = self._rows(number, store, ends)
            exhausted = store.manifest.finished and store.manifest.tokens + store.manifest.documents <= ends[-1]
            if exhausted or rows.first_epoch_rows >= wanted_rows:
                return rows, held
            ends = _block_ends(ends[-1] + 1)

    def _rows(self, number: int, store: TokenStore, block_ends: list[int]) -> tuple[SourceRows, Validation | None]:
        part, documents, held = self.parts[number], store.documents(), None
        if block_ends:  # a longer run may have streamed further into this store
            documents = documents[: int(documents.starts.searchsorted(block_ends[-1]))]
        if not part.valid_source and not self.shared_valid and self.valid_fraction:
            documents, held = holdout.hold_out(
                documents, self.valid_fraction, self.valid_cap, part.source.streamed, self.tokenizer
            )
        bounds = np.unique(documents.starts.searchsorted([0, *block_ends])).tolist()
        blocks = [slice(*pair) for pair in pairwise(bounds)]
        return SourceRows(documents, self.packing, self.seq_len, (self.seed, number), blocks), held

    def content(self, number: int, store: TokenStore) -> str:
        """Names a source's tokens, whatever its path is and however far it was streamed."""
        source = self.parts[number].source
        if not source.streamed:
            return str(store.manifest.sha256)
        start = hashlib.sha256(store.tokens[:FIRST_BLOCK_TOKENS].data).hexdigest()[:32]
        return f"{source.label} at revision {store.manifest.cursor['commit']}, starting with {start}"


def _block_ends(tokens: int) -> list[int]:
    """Where the blocks end that cover the first `tokens` tokens of a stream."""
    ends = [FIRST_BLOCK_TOKENS]
    while ends[-1] < tokens:
        ends.append(ends[-1] + min(ends[-1], LARGEST_BLOCK_TOKENS))
    return ends


def _part(entry: dict[str, Any]) -> Part:
    own = ("path", "name", "weight", "valid_path", "valid_split")
    if unknown := sorted(set(entry) - {*own, *READ_KEYS}):
        raise DataError(f"{unknown[0]} is not a data setting. A source takes: {', '.join(own + READ_KEYS)}.")
    settings = ReadSettings(**{key: entry[key] for key in READ_KEYS if key in entry})
    path, valid_path, weight = entry.get("path"), entry.get("valid_path"), entry.get("weight")
    if weight is not None and not (isinstance(weight, int | float) and 0 < weight < math.inf):
        raise DataError(f"The weight of {path} is {weight}. It must be a number above 0.")
    valid_source = None
    if valid_path is not None:
        other = settings if valid_path == path else replace(settings, subset=None, revision=None)
        valid_source = open_source(valid_path, replace(other, split=entry["valid_split"]))
    source = open_source(path, settings, valid_source)
    return Part(re.sub(r"[^\w.-]+", "_", str(entry.get("name") or source.name)), source, valid_source, weight)


def _mixture_parts(entries: Any, shared: dict[str, Any]) -> list[Part]:
    entries = [entry if isinstance(entry, dict) else {"path": entry} for entry in entries]
    if not entries or not all("path" in entry for entry in entries):
        raise DataError("Each source in the list data.path needs a path: 'data.path=[{path:a.jsonl,weight:3},...]'.")
    parts = [_part(shared | entry) for entry in entries]
    needs_weights = any(part.weight or (part.source.streamed and len(parts) > 1) for part in parts)
    if needs_weights and not all(part.weight for part in parts):
        raise DataError("Give every source in data.path a weight. Only local sources can go without, and then all do.")
    names = [part.name for part in parts]
    return [
        replace(part, name=f"{part.name}_{number + 1}") if names.count(part.name) > 1 else part
        for number, part in enumerate(parts)
    ]
