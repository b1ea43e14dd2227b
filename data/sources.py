"""A source is where documents come from: a list of files, read in order from any earlier place on."""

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
from rich.filesize import decimal

from data import records
from data.errors import DataError, first_line, say
from data.files import COMPRESSED, READ_ERRORS, decoded, decompressed, find_files, format_of
from data.read_binary import read_columns, read_shard, split_documents
from data.read_text import TextFile, read_json, read_plain, read_table
from data.records import ReadSettings, Record, too_long
from data.store import write_atomically

BUILT_IN = Path(__file__).parent / "builtin" / "tiny.jsonl.xz"
CLOCK_TICK_SECONDS = 0.02


class Source(ABC):
    label: str  # for messages
    name: str  # for metrics
    settings: ReadSettings
    files: list[str]
    streamed = False  # read only as far as a run needs
    pretokenized = False

    @abstractmethod
    def key(self, cache_dir: Path) -> dict[str, Any]:
        """Everything that decides which documents come out."""

    @abstractmethod
    def open_file(self, name: str) -> io.BufferedReader: ...

    @abstractmethod
    def progress(self) -> tuple[float, str]:
        """The share that `read` has passed, and the same in words."""

    def changed(self) -> bool:
        """Whether the files are no longer those that `key` describes."""
        return False

    def plain_size(self) -> int | None:
        """The bytes of content, where they are known beforehand."""
        return None

    def cursor(self) -> dict[str, Any]:
        """The place after the last row that `read` gave."""
        return {"file": self.file_number, "row": self.row_number}

    def read(self, cursor: dict[str, Any] | None = None) -> Iterator[Record]:
        """The rows, from the start or from an earlier `cursor()` on."""
        first, done = (cursor["file"], cursor["row"]) if cursor else (0, 0)
        # Shards count as one file, since a document can span two of them.
        for number in range(first, 1 if self.pretokenized else len(self.files)):
            rows = split_documents(self._shard_chunks(), self.label) if self.pretokenized else self._rows(number)
            self.file_number, self.row_number = number, done
            for record in islice(rows, done, None):
                self.row_number += 1
                yield record
            done = 0

    def format_of(self, name: str) -> str | None:
        return self.settings.format or format_of(Path(name))

    def reading_key(self) -> dict[str, Any]:
        return {key: getattr(self.settings, key) for key in ("text_field", "text_unit", "encoding", "on_error")}

    @contextmanager
    def _open(self, number: int) -> Iterator[tuple[io.BufferedReader, io.BufferedReader]]:
        """The file, and its content after decompression."""
        name = self.files[number]
        try:
            with self.open_file(name) as file:
                self.reading = number, file
                yield file, decompressed(file)
        except (PermissionError, FileNotFoundError) as error:
            raise DataError(f"Cannot read {name}: {error.strerror}.") from error
        except READ_ERRORS as error:
            raise DataError(f"{name} is truncated or damaged: {first_line(error)}.") from error

    def _rows(self, number: int) -> Iterator[Record]:
        name, settings = self.files[number], self.settings
        format = self.format_of(name)
        with self._open(number) as (file, stream):
            if format in ("parquet", "arrow"):
                yield from read_columns(stream, name, format, settings, packed=stream is not file)
                return
            text = TextFile(decoded(stream, settings.encoding), name)
            if format in ("csv", "tsv"):
                yield from read_table(text, settings, "," if format == "csv" else "\t")
            else:
                yield from (read_plain if format == "text" else read_json)(text, settings)

    def _shard_chunks(self) -> Iterator[np.ndarray]:
        for number, name in enumerate(self.files):
            with self._open(number) as (_, stream):
                yield from read_shard(stream, name)


class LocalSource(Source):
    """A file, a folder or a glob, less the files of `validation` if others remain. None is the built-in corpus."""

    def __init__(self, pattern: str | None, settings: ReadSettings, validation: Source | None = None) -> None:
        self.label = pattern or "the built-in corpus"
        self.settings = settings if pattern else ReadSettings()
        path = Path(pattern or BUILT_IN)
        self.name = re.split(r"[.*?\[]", path.name)[0] or path.resolve().parent.name
        try:
            self.files = [str(file) for file in find_files(str(path), settings.split, self.settings.format)]
            if isinstance(validation, LocalSource):
                held = {Path(file).resolve() for file in validation.files}
                self.files = [file for file in self.files if Path(file).resolve() not in held] or self.files
            self.stamps = self._stamps()
        except OSError as error:
            raise DataError(f"Cannot read {pattern}: {first_line(error)}") from error
        self.formats = [self.format_of(file) for file in self.files]
        self.pretokenized = "bin" in self.formats
        if self.pretokenized and len(set(self.formats)) > 1:
            raise DataError(f"{pattern} holds .bin token shards beside other data. Choose one kind with a glob.")
        self.offsets = [0, *accumulate(size for _, size, _, _ in self.stamps)]

    def _stamps(self) -> list[tuple[str, int, int, int]]:
        """What changes when a file does. The ctime gives away an edit that kept the size and the mtime."""
        stats = [(str(path.absolute()), path.stat()) for path in map(Path, self.files)]
        return [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]

    def changed(self) -> bool:
        return not all(Path(file).exists() for file in self.files) or self._stamps() != self.stamps

    def open_file(self, name: str) -> io.BufferedReader:
        return Path(name).open("rb")

    def plain_size(self) -> int | None:
        packed = "parquet" in self.formats or any(file.lower().endswith(COMPRESSED) for file in self.files)
        return None if packed else self.offsets[-1]

    def progress(self) -> tuple[float, str]:
        number, file = self.reading
        done = self.offsets[number + 1] if file.closed else self.offsets[number] + file.tell()
        return done / max(self.offsets[-1], 1), f"{decimal(done)} of {decimal(self.offsets[-1])}"

    def key(self, cache_dir: Path) -> dict[str, Any]:
        return {"content": self._digest(cache_dir), "formats": self.formats} | self.reading_key()

    def _digest(self, cache_dir: Path) -> str:
        """A hash of the files' content, remembered under their stamps so that a second start reads none of them."""
        memo = cache_dir / "digests" / hashlib.sha256(json.dumps(self.stamps).encode()).hexdigest()
        if memo.is_file():
            return memo.read_text()
        self._refuse_huge_texts()
        if self.offsets[-1] > 1e9:
            say(f"Hashing {decimal(self.offsets[-1])} of {self.label}")
        time.sleep(CLOCK_TICK_SECONDS)  # so that an edit after this reading cannot share a stamp with one before it
        digest = hashlib.sha256()
        for number in range(len(self.files)):
            with self._open(number) as (file, _):
                digest.update(hashlib.file_digest(file, "sha256").digest())
        write_atomically(memo, digest.hexdigest())
        return digest.hexdigest()

    def _refuse_huge_texts(self) -> None:
        """Without reading them. UTF-16 takes up to twice the bytes, so smaller files are left to the reader."""
        if self.settings.text_unit == "file" and self.settings.on_error == "raise":
            for name, format, (_, size, _, _) in zip(self.files, self.formats, self.stamps, strict=True):
                if format == "text" and size > 2 * records.MAX_DOCUMENT_BYTES + 2:
                    raise too_long(name)
