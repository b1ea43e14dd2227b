"""Tokenizing a source into its store: once, resumably, and safely beside other processes."""

import hashlib
import json
import os
import shutil
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from rich.filesize import decimal

from data.errors import DataError, first_line, say
from data.meter import Meter
from data.read_binary import GPT2_END_OF_TEXT
from data.sources import Source
from data.store import Manifest, StoreWriter, TokenStore, read_manifest
from data.tokenizer import ByteTokenizer, SubwordTokenizer, Tokenizer

BATCH_CHARACTERS = 1 << 21
BATCH_ROWS = 1 << 14
SHARD_TOKENS = 1 << 23  # the most work that a kill can cost, give or take a batch


def cache_folder(cache_dir: str | Path | None) -> Path:
    if cache_dir is not None:
        return Path(str(cache_dir)).expanduser().absolute()
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or usual).expanduser() / "capstan"


def key_of(description: Any) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()[:32]


@contextmanager
def writing_to(cache_dir: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(
            f"Cannot use the cache {cache_dir}: {first_line(error)}\n"
            "Free some space and run again, which keeps the finished work, or set cache_dir=FOLDER."
        ) from error


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """One process at a time works in `folder`. The system drops the lock of a killed process."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.with_suffix(".lock"))
    try:
        lock.acquire(timeout=2)
    except Timeout:
        say(f"Waiting for another process that is preparing {folder}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def prepare_store(source: Source, tokenizer: Tokenizer, cache_dir: Path, targets: int | None = None) -> TokenStore:
    """Open the source's store, tokenizing first what it lacks: everything, or a stream up to `targets` tokens."""
    with writing_to(cache_dir):
        folder = cache_dir / "tokens" / key_of([source.key(cache_dir), tokenizer.fingerprint])
        manifest = read_manifest(folder)
        if manifest is None or not _suffices(manifest, targets):
            with locked(folder):
                dtype = "<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4"
                manifest = read_manifest(folder) or Manifest(dtype, tokenizer.end_of_text)
                if not _suffices(manifest, targets):
                    _Builder(source, tokenizer, StoreWriter(folder, manifest), targets).run()
        return TokenStore(folder, manifest)


def _suffices(manifest: Manifest, targets: int | None) -> bool:
    return manifest.finished or (targets is not None and manifest.tokens + manifest.documents >= targets)


@dataclass
class _Batch:
    documents: list[Any] = field(default_factory=list)  # texts, or tokens from a pre-tokenized source
    empty_rows: int = 0
    bad_rows: list[str] = field(default_factory=list)
    cursor: Any = None


def _one_ahead(items: Iterator[Any]) -> Iterator[Any]:
    """Give each item once the next has been made."""
    return (item for item, _ in pairwise(chain(items, [None])))


class _Builder:
    def __init__(self, source: Source, tokenizer: Tokenizer, writer: StoreWriter, targets: int | None) -> None:
        self.source, self.tokenizer, self.writer, self.targets = source, tokenizer, writer, targets
        self.manifest = writer.manifest
        self.committed = self.manifest.tokens
        self.token_bytes = _gpt2_token_bytes(tokenizer, source) if source.pretokenized else None

    def run(self) -> None:
        manifest = self.manifest
        self._announce()
        with Meter() as meter, ThreadPoolExecutor(2) as pool:
            # The tokenizer releases the GIL. With a second batch in its hands, reading and writing never idle it.
            for encoding in _one_ahead(pool.submit(self._encode, batch) for batch in self._batches()):
                self._store(*encoding.result())
                meter.show(*self._progress())
                if _suffices(manifest, self.targets):
                    break
            else:
                if not manifest.documents:
                    raise DataError(f"{self.source.label} has no documents{skipped_note(manifest)}.")
                self._commit(finished=True)
        say(
            f"{self.source.label}: {manifest.documents:,} documents, {manifest.tokens:,} tokens{skipped_note(manifest)}"
        )

    def _commit(self, finished: bool = False) -> None:
        if self.source.changed():
            raise DataError(f"{self.source.label} changed while it was being read. Run again once it is complete.")
        self.writer.commit(finished)
        self.committed = self.manifest.tokens

    def _batches(self) -> Iterator[_Batch]:
        batch, size, rows = _Batch(), 0, 0
        # Smaller batches for a small budget, so that it is not overshot by much.
        most = min(BATCH_CHARACTERS, self.targets // 8) if self.targets else BATCH_CHARACTERS
        for record in self.source.read(self.manifest.cursor):
            rows += 1
            if record is None:
                batch.empty_rows += 1
            elif not isinstance(record, DataError):
                batch.documents.append(record)
                size += len(record)
            elif self.source.settings.on_error == "skip":
                batch.bad_rows.append(str(record))
            else:
                raise DataError(f"{record}\nTo go past bad rows and count them, set data.on_error=skip.")
            if size >= most or rows >= BATCH_ROWS:
                batch.cursor = self.source.cursor()
                yield batch
                batch, size, rows = _Batch(), 0, 0
        if rows:
            batch.cursor = self.source.cursor()
            yield batch

    def _encode(self, batch: _Batch) -> tuple[_Batch, list[np.ndarray]]:
        return batch, batch.documents if self.source.pretokenized else self.tokenizer.encode_batch(batch.documents)

    def _store(self, batch: _Batch, tokens: list[np.ndarray]) -> None:
        manifest = self.manifest
        if self.token_bytes is None:
            contents = [text.encode() for text in batch.documents]
            sizes = [len(content) for content in contents]
        else:
            contents = tokens
            sizes = [int(self.token_bytes[document].sum()) for document in tokens]
        hashes = [int.from_bytes(hashlib.sha256(content).digest()[:8], "little") for content in contents]
        self.writer.append(tokens, sizes, hashes)
        manifest.empty_rows += batch.empty_rows
        manifest.bad_rows += len(batch.bad_rows)
        manifest.first_bad_row = manifest.first_bad_row or next(iter(batch.bad_rows), None)
        manifest.cursor = batch.cursor
        if manifest.tokens - self.committed >= SHARD_TOKENS or self.source.streamed:  # a stream may stop anywhere
            self._commit()

    def _announce(self) -> None:
        tokens = self.targets
        if (size := self.source.plain_size()) is not None:
            # English takes about 4 bytes a subword token.
            tokens = size // (2 if self.source.pretokenized else 1 if isinstance(self.tokenizer, ByteTokenizer) else 4)
        need = "" if tokens is None else f"needs about {decimal(tokens * np.dtype(self.manifest.dtype).itemsize)}, "
        free = decimal(shutil.disk_usage(self.writer.folder).free)
        resumed = f", going on after {self.manifest.documents:,} documents" if self.manifest.documents else ""
        say(f"Tokenizing {self.source.label} into {self.writer.folder} ({need}{free} free){resumed}")

    def _progress(self) -> tuple[float, str]:
        share, words = self.source.progress()
        if not self.source.streamed:
            return share, words
        share = max(share, self.manifest.tokens / self.targets) if self.targets else share
        return share, f"{decimal(self.manifest.bytes)} of text, {words}"


def skipped_note(manifest: Manifest) -> str:
    empty = f"; skipped {manifest.empty_rows:,} empty" if manifest.empty_rows else ""
    bad = f"; skipped {manifest.bad_rows:,} bad, the first at {manifest.first_bad_row}" if manifest.bad_rows else ""
    return empty + bad.removesuffix(".")


def _gpt2_token_bytes(tokenizer: Tokenizer, source: Source) -> np.ndarray:
    """Each token's length in bytes: a byte-level BPE spells a byte as one character."""
    if not isinstance(tokenizer, SubwordTokenizer) or tokenizer.end_of_text != GPT2_END_OF_TEXT:
        raise DataError(f"{source.label} holds GPT-2 tokens. Set data.tokenizer=openai-community/gpt2.")
    return np.array([len(tokenizer.backend.id_to_token(token) or "") for token in range(tokenizer.vocab_size)])
