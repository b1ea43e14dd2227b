"""A source is where documents come from: local files, or a dataset on the Hugging Face Hub."""

import hashlib
import io
import json
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

import numpy as np

from data import records
from data.errors import DataError, first_line
from data.files import COMPRESSED, READ_ERRORS, decoded, decompressed, find_files, format_of
from data.read_binary import read_columns, read_shard, split_documents
from data.read_text import TextFile, read_json, read_plain, read_table
from data.records import ReadSettings, Record, too_long
from data.store import write_atomically

BUILT_IN = Path(__file__).parent / "builtin" / "tiny.jsonl.xz"
HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(:(?P<subset>[^/]+))?")
CLOCK_TICK_SECONDS = 0.02


class Source(ABC):
    label: str  # for messages
    name: str  # for metrics
    settings: ReadSettings
    streamed = False  # read only as far as a run needs
    pretokenized = False

    @abstractmethod
    def key(self, cache_dir: Path) -> dict[str, Any]:
        """Everything that decides which documents come out."""

    @abstractmethod
    def read(self, cursor: Any = None) -> Iterator[Record]:
        """The rows, from the start or from an earlier `cursor()` on."""

    @abstractmethod
    def cursor(self) -> Any:
        """The place after the last row that `read` gave, in plain types."""


class FileSource(Source):
    def __init__(self, pattern: str, settings: ReadSettings) -> None:
        self.label, self.settings = pattern, settings
        self.name = re.split(r"[.*?\[]", Path(pattern).name)[0] or Path(pattern).resolve().parent.name
        try:
            self.files = find_files(pattern, settings.split, settings.format)
            self.stamps = self._stamps()
        except OSError as error:
            raise DataError(f"Cannot read {pattern}: {first_line(error)}") from error
        self.formats = [settings.format or format_of(file) for file in self.files]
        self.pretokenized = "bin" in self.formats
        if self.pretokenized and len(set(self.formats)) > 1:
            raise DataError(f"{pattern} holds .bin token shards beside other data. Choose one kind with a glob.")
        self._offsets = [0, *accumulate(size for _, size, _, _ in self.stamps)]
        self.size = self._offsets[-1]
        self.bytes_read = 0

    def _stamps(self) -> list[tuple[str, int, int, int]]:
        """What changes when a file does. The ctime gives away an edit that kept the size and the mtime."""
        stats = [(str(file.absolute()), file.stat()) for file in self.files]
        return [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]

    def changed(self) -> bool:
        return not all(file.exists() for file in self.files) or self._stamps() != self.stamps

    def plain_size(self) -> int | None:
        """The bytes of content, unless compression hides them."""
        packed = "parquet" in self.formats or any(file.suffix.lower() in COMPRESSED for file in self.files)
        return None if packed else self.size

    def key(self, cache_dir: Path) -> dict[str, Any]:
        used = ("text_field", "text_unit", "encoding", "on_error")
        formats = hashlib.sha256(json.dumps(self.formats).encode()).hexdigest()
        return {"content": self._digest(cache_dir), "formats": formats} | {k: getattr(self.settings, k) for k in used}

    def _digest(self, cache_dir: Path) -> str:
        """A hash of the files' content, remembered under their stamps so that a second start reads none of them."""
        memo = cache_dir / "digests" / hashlib.sha256(json.dumps(self.stamps).encode()).hexdigest()
        if memo.is_file():
            return memo.read_text()
        time.sleep(CLOCK_TICK_SECONDS)  # so that an edit after this reading cannot share a stamp with one before it
        digest = hashlib.sha256()
        for path, format in zip(self.files, self.formats, strict=True):
            with self._open(path) as (file, stream):
                whole_text = format == "text" and self.settings.text_unit == "file" and stream is file
                # UTF-16 takes up to twice the bytes of UTF-8. Refuse what is surely too long before reading it.
                surely_long = whole_text and path.stat().st_size > 2 * records.MAX_DOCUMENT_BYTES + 2
                if surely_long and self.settings.on_error == "raise":
                    raise too_long(str(path))
                digest.update(hashlib.file_digest(file, "sha256").digest())
        write_atomically(memo, digest.hexdigest())
        return digest.hexdigest()

    def cursor(self) -> list[int]:
        return [self._file, self._row]

    def read(self, cursor: Any = None) -> Iterator[Record]:
        first, done = cursor or (0, 0)
        # Shards are one stream, since a document can span two of them.
        for number in range(first, 1 if self.pretokenized else len(self.files)):
            rows = split_documents(self._shard_chunks(), self.label) if self.pretokenized else self._rows(number)
            self._file, self._row = number, done
            for record in islice(rows, done, None):
                self._row += 1
                yield record
            done = 0

    @contextmanager
    def _open(self, path: Path) -> Iterator[tuple[io.BufferedReader, io.BufferedReader]]:
        """The file, and its content after decompression."""
        try:
            with path.open("rb") as file:
                yield file, decompressed(file)
        except (PermissionError, FileNotFoundError) as error:
            raise DataError(f"Cannot read {path}: {error.strerror}.") from error
        except READ_ERRORS as error:
            raise DataError(f"{path} is truncated or damaged: {first_line(error)}.") from error

    def _track(self, items: Iterator[Any], number: int, file: io.BufferedReader) -> Iterator[Any]:
        before = self._offsets[number]
        for item in items:
            self.bytes_read = before + file.tell()
            yield item

    def _rows(self, number: int) -> Iterator[Record]:
        path, format, settings = self.files[number], self.formats[number], self.settings
        with self._open(path) as (file, stream):
            if format in ("parquet", "arrow"):
                rows = read_columns(stream, str(path), format, settings, packed=stream is not file)
            else:
                text = TextFile(decoded(stream, settings.encoding), str(path))
                if format in ("csv", "tsv"):
                    rows = read_table(text, settings, "," if format == "csv" else "\t")
                else:
                    rows = (read_plain if format == "text" else read_json)(text, settings)
            yield from self._track(rows, number, file)

    def _shard_chunks(self) -> Iterator[np.ndarray]:
        for number, path in enumerate(self.files):
            with self._open(path) as (file, stream):
                yield from self._track(read_shard(stream, str(path)), number, file)


def open_source(path: object, settings: ReadSettings) -> Source:
    """None is the built-in corpus. `owner/name` or `owner/name:subset` is on the Hub, unless it looks local."""
    if path is None:
        source = FileSource(str(BUILT_IN), ReadSettings())
        source.label = "the built-in corpus"
        return source
    if isinstance(path, list | dict) or path == "":
        raise DataError(f"{path!r} is not a path. Give a file, a folder, a glob or a Hub dataset (owner/name).")
    text = str(path)
    match = HUB_NAME.fullmatch(text)
    if match and not Path(text).parent.exists() and not format_of(Path(text)):
        from data.hub import HubSource

        return HubSource(match["name"], settings.subset or match["subset"], settings)
    return FileSource(text, settings)
