"""Tokenizing a source into its store: once, resumably, and safely beside other processes."""

import os
import shutil
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from rich.filesize import decimal

from data.cache import Memo, key_of, locked, writing_to
from data.cache import cache_folder as cache_folder
from data.chat import earlier
from data.chat.answers import find_answers
from data.chat.conversations import Conversation
from data.errors import DataError, say
from data.meter import Meter
from data.read.sources import Source
from data.store.tokens import CHECK_AT_ONCE_BYTES, CONVERSATIONS, Manifest, StoreWriter, TokenStore, read_manifest
from data.tokenizer.encoding import ByteTokenizer, SubwordTokenizer, Tokenizer, UncutText
from data.tokenizer.workers import CORES, Encoded, Workers, encode_texts, hashes_of

BATCH_CHARACTERS = 1 << 21
CHAT_BATCH_CHARACTERS = 1 << 19  # their tokens come with offsets, which take much memory
MAX_WARNINGS = 20
BATCH_ROWS = 1 << 14
SHARD_TOKENS = 1 << 23  # the most work that a kill can cost, give or take a batch
BATCHES_BEFORE_WORKERS = 2  # less text is done before they would have started


def store_folders(source: Source, tokenizer: Tokenizer, cache_dir: Path) -> tuple[Path, Path]:
    """Where the source's store is if it holds texts, and where if it holds conversations."""
    key = [source.key(cache_dir), tokenizer.fingerprint]
    chat_key = [*key, _chat_key(tokenizer)]
    if source.settings.rules > 2:
        chat_key.append({"rules": 3})
    return cache_dir / "tokens" / key_of(key), cache_dir / "tokens" / key_of(chat_key)


def _chat_key(tokenizer: Tokenizer) -> Any:
    """None stands for the built-in template, whether or not a run has given it to the tokenizer."""
    if tokenizer.chat_template is None:
        return None
    from data.chat.template import BUILT_IN_TEMPLATE  # Jinja takes a while to import

    return None if tokenizer.chat_template == BUILT_IN_TEMPLATE else tokenizer.chat_state()


def prepare_store(source: Source, tokenizer: Tokenizer, cache_dir: Path, targets: int | None = None) -> TokenStore:
    """Open the source's store, tokenizing first what it lacks: everything, or a stream up to `targets` tokens."""
    source.vocabulary = tokenizer.vocab_size, tokenizer.end_of_text
    with writing_to(cache_dir):
        folder, for_chat = store_folders(source, tokenizer, cache_dir)
        dtype = "<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4"
        if not read_manifest(folder):
            for_chat = _earlier_store(source, tokenizer, cache_dir, for_chat) or for_chat
            if read_manifest(for_chat) or _holds_conversations(source):
                folder, dtype = for_chat, CONVERSATIONS
        manifest = read_manifest(folder)
        if manifest is None or not _suffices(manifest, targets):
            with locked(folder):
                manifest = read_manifest(folder) or Manifest(dtype, tokenizer.end_of_text)
                if not _suffices(manifest, targets):
                    _Builder(source, tokenizer, StoreWriter(folder, manifest), targets).run()
        return TokenStore(folder, manifest)


def _earlier_store(source: Source, tokenizer: Tokenizer, cache_dir: Path, wanted: Path) -> Path | None:
    """The conversations' store from data.rules 2, if today's rules would write the same one to `wanted`."""
    if source.settings.rules < 3 or source.streamed or read_manifest(wanted):
        return None
    before = source.under_rules(2)
    _, folder = store_folders(before, tokenizer, cache_dir)
    manifest = read_manifest(folder)
    if manifest is None or not manifest.finished:
        return None
    memo = Memo(cache_dir, folder.name, wanted.name)
    if not memo.read():
        if not _rendered_alike(before, source, tokenizer):
            return None
        memo.write(True)
    return folder


def _rendered_alike(before: Source, now: Source, tokenizer: Tokenizer) -> bool:
    from data.chat.template import Chat

    chat = Chat(tokenizer)
    for name in now.files:
        for old, new in zip(before.records_of(name), now.records_of(name), strict=False):
            if isinstance(old, Conversation) and isinstance(new, Conversation):
                is_same_text = chat.with_answers(old, earlier.find_answers) == chat.with_answers(new)
                if not is_same_text or old.identity() != new.identity():
                    return False
            elif type(old) is not type(new):
                return False
    return True


def verify_store(store: TokenStore) -> None:
    """Check all of it. One from before checksums gets them, if it is too large to be hashed at every start."""
    store.verify()
    large = store.tokens.nbytes > CHECK_AT_ONCE_BYTES
    if large and store.manifest.finished and not store.checksums.complete and os.access(store.folder, os.W_OK):
        with writing_to(store.folder), locked(store.folder):
            StoreWriter(store.folder, store.manifest).commit()


def _holds_conversations(source: Source) -> bool:
    """The first document decides."""
    if not source.has_rows():
        return False
    with closing(source.read()) as records:  # type: ignore[type-var]
        for record in records:
            if isinstance(record, DataError) and source.settings.on_error == "raise":
                raise bad_row(record)
            if isinstance(record, str | Conversation):
                return isinstance(record, Conversation)
    return False


def content_hash(document: str | np.ndarray | Conversation) -> int:
    """Its hash in a store's index."""
    text = document.identity() if isinstance(document, Conversation) else document
    return hashes_of([text.encode() if isinstance(text, str) else text])[0]


def bad_row(error: DataError) -> DataError:
    return DataError(f"{error}\nTo go past bad rows and count them, set data.on_error=skip.")


def _suffices(manifest: Manifest, targets: int | None) -> bool:
    return manifest.finished or (targets is not None and manifest.tokens + manifest.documents >= targets)


@dataclass
class _Batch:
    documents: list[Any] = field(default_factory=list)  # texts, conversations, or tokens from a pre-tokenized source
    empty_rows: int = 0
    bad_rows: list[str] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)
    cursor: Any = None
    longest: tuple[int, int] = 0, 0  # that document's length, and its file


class _Builder:
    def __init__(self, source: Source, tokenizer: Tokenizer, writer: StoreWriter, targets: int | None) -> None:
        self.source, self.tokenizer, self.writer, self.targets = source, tokenizer, writer, targets
        self.manifest = writer.manifest
        self.committed = self.manifest.tokens
        self.chat = None
        if self.manifest.dtype == CONVERSATIONS:
            from data.chat.template import Chat

            self.chat = Chat(tokenizer)

    def run(self) -> None:
        manifest = self.manifest
        self._announce()
        with Meter() as meter, closing(Workers(self.tokenizer)) as workers:
            for batch, result in self._encoded(workers):
                try:
                    self._store(batch, *result())
                except UncutText as error:
                    raise DataError(f"{self.source.files[batch.longest[1]]}: {error}") from error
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

    def _encoded(self, workers: Workers) -> Iterator[tuple[_Batch, Callable[[], Encoded]]]:
        """The batches in order. Workers get two each ahead of time, so that reading and writing never idle them."""
        parallel = (
            type(self.tokenizer) is SubwordTokenizer and not (self.chat or self.source.pretokenized) and CORES > 1
        )
        waiting: deque[tuple[_Batch, Callable[[], Encoded]]] = deque()
        for number, batch in enumerate(self._batches()):
            if not parallel or number < BATCHES_BEFORE_WORKERS:
                yield batch, partial(self._encode, batch)
                continue
            waiting.append((batch, workers.submit(batch.documents).result))
            if len(waiting) > 2 * CORES:
                yield waiting.popleft()
        yield from waiting

    def _commit(self, finished: bool = False) -> None:
        if self.source.changed():
            raise DataError(f"{self.source.label} changed while it was being read. Run again once it is complete.")
        self.writer.commit(finished)
        self.committed = self.manifest.tokens

    def _batches(self) -> Iterator[_Batch]:
        batch, size, rows = _Batch(), 0, 0
        most = CHAT_BATCH_CHARACTERS if self.chat else BATCH_CHARACTERS
        if self.targets:  # so that a small budget is not overshot by much
            most = min(most, self.targets // 8)
        for record in self.source.read(self.manifest.cursor):
            rows += 1
            if record is None:
                batch.empty_rows += 1
            elif isinstance(record, DataError):
                self._skip(batch, record)
            elif isinstance(record, Conversation) != bool(self.chat):
                where = f"{self.source.files[self.source.file_at_hand]}, row {self.source.row_number}"
                mixed = "texts and conversations are in one source. Make each a source of a mixture: 'data.path=[A,B]'."
                self._skip(batch, DataError(f"{getattr(record, 'where', where)}: {mixed}"))
            else:
                batch.documents.append(record)
                size += len(record)
                batch.longest = max(batch.longest, (len(record), self.source.file_at_hand))
            if size >= most or rows >= BATCH_ROWS:
                batch.cursor = self.source.cursor()
                yield batch
                batch, size, rows = _Batch(), 0, 0
        if rows:
            batch.cursor = self.source.cursor()
            yield batch

    def _skip(self, batch: _Batch, error: DataError) -> None:
        if self.source.settings.on_error == "raise":
            raise bad_row(error)
        batch.bad_rows.append(str(error))

    def _encode(self, batch: _Batch) -> Encoded:
        if self.source.pretokenized:
            return batch.documents, [*map(self.tokenizer.count_bytes, batch.documents)], hashes_of(batch.documents)
        if not self.chat:
            return encode_texts(self.tokenizer, batch.documents)
        find = find_answers if self.source.settings.rules > 2 else earlier.find_answers
        kept, hashes = [], []
        for conversation in batch.documents:
            rendered = self.chat.with_answers(conversation, find)
            if isinstance(rendered, DataError):
                self._skip(batch, rendered)
                continue
            kept.append(rendered)
            hashes.append(content_hash(conversation))
            batch.left_out.update(sorted(rendered.left_out))
        return self.chat.encode_rendered(kept), [rendered.answer_bytes for rendered in kept], hashes

    def _store(self, batch: _Batch, tokens: list[np.ndarray], sizes: list[int], hashes: list[int]) -> None:
        manifest = self.manifest
        self.writer.append(tokens, sizes, hashes)
        manifest.empty_rows += batch.empty_rows
        manifest.bad_rows += len(batch.bad_rows)
        manifest.first_bad_row = manifest.first_bad_row or next(iter(batch.bad_rows), None)
        manifest.left_out = dict((Counter(manifest.left_out) + batch.left_out).most_common(MAX_WARNINGS))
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
    kind = "empty or marked not to be learned" if manifest.dtype == CONVERSATIONS else "empty"
    empty = f"; skipped {manifest.empty_rows:,} {kind}" if manifest.empty_rows else ""
    bad = f"; skipped {manifest.bad_rows:,} bad, the first at {manifest.first_bad_row}" if manifest.bad_rows else ""
    return empty + bad.removesuffix(".")
