"""A source is where documents come from: a list of files, read in order from any earlier place on."""

import copy
import hashlib
import io
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import accumulate, islice
from operator import methodcaller
from pathlib import Path
from typing import Any, Self

import numpy as np
from rich.filesize import decimal

from data.cache import ADVICE, Memo, cache_folder, stamp
from data.errors import DataError, check_choice, first_line, say
from data.read import records
from data.read.binary import GPT2_END_OF_TEXT, is_llama_shard, megatron_index, split_documents
from data.read.files import Listing, refuse_pointer
from data.read.formats import READERS, format_of, open_text, suffix_of
from data.read.records import DataFile, ReadSettings, Record, too_long
from data.read.splits import choose_split, name_splits, usual_name
from data.read.streams import COMPRESSED, READ_ERRORS, ReadAhead, decompressed
from data.read.text import END_OF_TEXT
from data.tokenizer.workers import CORES

BUILT_IN = Path(__file__).parents[1] / "builtin" / "tiny.jsonl.xz"
CLOCK_TICK_SECONDS = 0.02
LARGE_FILE_BYTES = 1 << 20  # worth a thread
# A core that decompresses feeds about four that tokenize. Each file that is read ahead holds up to 256 MB.
FILES_AHEAD = min(CORES // 4, 8)


class Source(ABC):
    label: str  # for messages
    name: str  # for metrics
    settings: ReadSettings
    files: list[str]
    file_at_hand = 0  # the one being read
    streamed = False  # read only as far as a run needs
    pretokenized = False
    vocabulary = GPT2_END_OF_TEXT + 1, GPT2_END_OF_TEXT  # the size and the end-of-text that ids must fit

    @abstractmethod
    def key(self, cache_dir: Path) -> dict[str, Any]:
        """Everything that decides which documents come out."""

    @abstractmethod
    def open_file(self, name: str) -> io.BufferedReader: ...

    @abstractmethod
    def progress(self) -> tuple[float, str]:
        """The share that `read` has passed, and the same in words."""

    def changed(self) -> bool:
        """Whether the files read since the last call are no longer those that `key` describes."""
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
        # Files of ids count as one, since a document can span two of them.
        for number in range(first, 1 if self.pretokenized else len(self.files)):
            if self.pretokenized:
                rows = split_documents(self._ids(), self.label, self.vocabulary[1])
            else:
                rows = READERS[str(self.format_of(self.files[number]))].read(self._file(number), self.settings)
            self.file_number, self.row_number = number, done
            for record in islice(rows, done, None):
                self.row_number += 1
                yield record
            done = 0

    def format_of(self, name: str) -> str | None:
        return self.settings.format or format_of(name)

    def reading_key(self) -> dict[str, Any]:
        key = {name: getattr(self.settings, name) for name in ("text_field", "text_unit", "encoding", "on_error")}
        if self.settings.seeks_conversations and self.has_rows():
            key["prefer_conversations"] = self.settings.prefer_conversations
        return key

    def has_rows(self) -> bool:
        """Whether its files have fields, so that they can hold conversations."""
        return self.streamed or not set(map(self.format_of, self.files)) <= {"text", "bin"}

    def under_rules(self, rules: int) -> Self:
        """The same files, to be read in the way of an earlier release."""
        source = copy.copy(self)
        source.settings = replace(self.settings, rules=rules)
        return source

    def records_of(self, name: str) -> Iterator[Record]:
        """The rows of one file, without moving the cursor."""
        return READERS[str(self.format_of(name))].read(DataFile(name, self._open), self.settings)

    def _file(self, number: int) -> DataFile:
        self.file_at_hand = number
        return DataFile(self.files[number], self._open)

    @contextmanager
    def _open(self, name: str) -> Iterator[io.BufferedReader]:
        with reading(name), self.open_file(name) as file:
            yield self._content(name, file)

    def _content(self, name: str, file: io.BufferedReader) -> io.BufferedReader:
        if self.settings.rules > 1:
            refuse_pointer(name, file.peek(64))
        return decompressed(file)

    def _ids(self) -> Iterator[np.ndarray]:
        for number, name in enumerate(self.files):
            indexed = bool(self._index_of(name))
            yield from READERS["bin"].read(self._file(number), *self.vocabulary, indexed, self.settings.rules)

    def _index_of(self, name: str) -> str | None:
        return None


@contextmanager
def reading(name: str) -> Iterator[None]:
    try:
        yield
    except READ_ERRORS as error:
        if not isinstance(error, OSError) or error.errno is None:
            raise DataError(f"{name} is truncated or damaged: {first_line(error)}.") from error
        advice = ADVICE[error.errno] if "open files" in str(error.strerror) else ""
        raise DataError(f"Cannot read {error.filename or name}: {error.strerror}. {advice}".strip()) from error


class LocalSource(Source):
    """A file, folder, glob or archive, less the files of `validation` if others remain. None is the built-in corpus.

    If the files' names give splits, it is `settings.split`, and `beside` is the source of the split `also`.
    """

    def __init__(
        self,
        pattern: str | None,
        settings: ReadSettings,
        validation: Source | None = None,
        cache_dir: Path | None = None,
        also: str | None = None,
    ) -> None:
        check_choice("format", settings.format, (None, *READERS))
        self.label = pattern or "the built-in corpus"
        if not pattern:
            settings = ReadSettings(prefer_conversations=settings.prefer_conversations)
        self.settings = settings
        path = Path(pattern or BUILT_IN)
        self.name = re.split(r"[.*?\[]", path.name)[0] or path.resolve().parent.name
        self.beside: LocalSource | None = None
        with reading(self.label):
            self.listing = listing = Listing(str(path), settings, cache_dir or cache_folder(None))
            if settings.split and settings.rules > 1:
                self._choose_split(settings.split, also)
            if isinstance(validation, LocalSource):
                held = {validation.listing.real[file] for file in validation.files}
                listing.leave_out("for validation", lambda file: listing.real[file] in held, unless_all=True)
                for reason, files in listing.left_out.items():
                    files[:] = [file for file in files if reason == "for validation" or listing.real[file] not in held]
            if any(self.format_of(file) != "bin" for file in listing.files):
                listing.leave_out("an array beside other data", lambda file: suffix_of(file) == ".npy")
            self._take(listing.files)
        listing.report()

    def _choose_split(self, wanted: str, also: str | None) -> None:
        listing = self.listing
        splits, ignored = name_splits(listing.files, [wanted, also], any_text=self.settings.format == "text")
        listing.files = chosen = choose_split(splits, wanted, self.label)
        others = chosen
        if also and (also != "validation" or also in splits):  # only the default may be missing
            others = choose_split(splits, also, self.label)
        if also and others is not chosen:
            self.beside = copy.copy(self)
            self.beside.label = f"{self.label} ({usual_name(also)} split)"
            self.beside._take(others)
        for split, files in splits.items():
            if files is not chosen and files is not others:
                listing.left_out[f"of the {split} split" if split else "of no split"] = files
        if usual_name(wanted) != "train":
            return
        if doubtful := [file for file in chosen if ignored.get(file, "train") != "train"]:
            say(f"{len(doubtful):,} file(s) such as {doubtful[0]} are not taken for a split, and so are trained on.")
        if unnamed := listing.left_out.get("of no split"):
            say(f"Warning: {unnamed[0]} names no split, beside files that do. To train on it, put `train` in its name.")

    def _take(self, files: list[str]) -> None:
        self.files, members = files, self.listing.members
        self.formats = [self.format_of(file) for file in files]
        self.pretokenized = "bin" in self.formats
        if self.pretokenized and len(set(self.formats)) > 1:
            raise DataError(f"{self.label} holds .bin token shards beside other data. Choose one kind with a glob.")
        self.stamps = {path: stamp(path) for path in {path for file in files for path in self._on_disk(file)}}
        self.sizes = [members[file][1].size if file in members else self.stamps[file][0] for file in files]
        self.offsets = [0, *accumulate(self.sizes)]
        self._tell: Callable[[], int] = int
        self._unchecked = 0
        self._ahead: dict[str, ReadAhead] = {}

    def _index_of(self, name: str) -> str | None:
        if self.pretokenized and self.settings.rules > 1:
            index = megatron_index(name)
            return index if index in self.listing.found or Path(index).is_file() else None
        return None

    def _on_disk(self, name: str) -> list[str]:
        """The files that `name` is read from."""
        if name in self.listing.members:
            return [self.listing.members[name][0].path]
        return [name, index] if (index := self._index_of(name)) else [name]

    def changed(self) -> bool:
        read, self._unchecked = self.files[self._unchecked : self.file_at_hand + 1], self.file_at_hand
        try:
            return any(
                stamp(path) != self.stamps[path] for path in {path for file in read for path in self._on_disk(file)}
            )
        except FileNotFoundError:
            return True

    def open_file(self, name: str) -> io.BufferedReader:
        if name in self.listing.members:
            archive, member = self.listing.members[name]
            return archive.open(member)
        return Path(name).open("rb")

    def read(self, cursor: dict[str, Any] | None = None) -> Iterator[Record]:
        self._unchecked = cursor["file"] if cursor else 0
        try:
            yield from super().read(cursor)
        finally:
            while self._ahead:
                self._ahead.popitem()[1].close()
            for archive in {archive for archive, _ in self.listing.members.values()}:
                archive.close()

    def _file(self, number: int) -> DataFile:
        members = self.listing.members
        before = members.get(self.files[self.file_at_hand])
        if before and before[0] is not members.get(self.files[number], (None,))[0]:
            before[0].close()
        for ahead in range(number, min(number + 1 + FILES_AHEAD, len(self.files))):
            name = self.files[ahead]
            packed = self.sizes[ahead] > LARGE_FILE_BYTES and name.lower().endswith(COMPRESSED)
            if packed and name not in members and name not in self._ahead:
                self._ahead[name] = ReadAhead(name, 256 if ahead > number else 8)
        self.file_at_hand = number
        return DataFile(self.files[number], self._open_in_turn, self.files[number] in members)

    @contextmanager
    def _open_in_turn(self, name: str) -> Iterator[io.BufferedReader]:
        ahead = self._ahead.pop(name, None)
        file: Any
        with reading(name), io.BufferedReader(ahead, 1 << 16) if ahead else self.open_file(name) as file:
            self._tell = (ahead or file).tell
            yield file if ahead else self._content(name, file)
        self._tell = lambda: self.sizes[self.file_at_hand]

    def plain_size(self) -> int | None:
        packed = "parquet" in self.formats or any(file.lower().endswith(COMPRESSED) for file in self.files)
        return None if packed else self.offsets[-1]

    def progress(self) -> tuple[float, str]:
        done = self.offsets[self.file_at_hand] + self._tell()
        return done / max(self.offsets[-1], 1), f"{decimal(done)} of {decimal(self.offsets[-1])}"

    def key(self, cache_dir: Path) -> dict[str, Any]:
        """It names the rules only if they matter, so that a store from an earlier release is found if it is right."""
        known, digest = self._survey(cache_dir), hashlib.sha256()
        for name in self.files:
            for path in self._on_disk(name):
                digest.update(bytes.fromhex(known[path][1]))
            if name in self.listing.members:
                digest.update(self.listing.members[name][1].name.encode(errors="surrogateescape") + b"\0")
        key = {"content": digest.hexdigest(), "formats": self.formats} | self.reading_key()
        if self.settings.rules > 2 and self._third_rules_differ(Memo(cache_dir, key, "rules 3")):
            key["rules"] = 3
        elif self.settings.rules > 1 and any(entry[2] for entry in known.values()):
            key["rules"] = 2
        return key

    def _third_rules_differ(self, memo: Memo) -> bool:
        """Rules 2 misread Llama 3's shards, and keep the quotes of a text column that has Arrow's JSON type."""
        if not set(self.formats) & {"bin", "parquet", "arrow"}:
            return False
        differ = memo.read()
        if differ is None:
            differ = any(map(self._was_misread, self.files))
            memo.write(differ)
        return differ

    def _was_misread(self, name: str) -> bool:
        if self.pretokenized:
            with self._open(name) as stream:
                return is_llama_shard(stream.peek(4))
        with suppress(DataError):  # the reader will say
            for now, before in zip(self.records_of(name), self.under_rules(2).records_of(name), strict=False):
                if now is not None:
                    return isinstance(now, str) and now != before
        return False

    def _survey(self, cache_dir: Path) -> dict[str, list[Any]]:
        """Each file's stamp, its hash, and whether rules 1 and 2 differ on it. Only a new stamp has it read again."""
        root = self.listing.root
        memo = Memo(cache_dir, str(root.absolute()), self.settings.format, self.settings.encoding)
        known, place = memo.read() or {}, methodcaller("removeprefix", f"{root}/")
        new = [path for path, now in self.stamps.items() if known.get(place(path), [None])[0] != now]
        if new:
            self._refuse_huge_texts()
            size = sum(self.stamps[path][0] for path in new)
            if size > 1e9:
                say(f"Hashing {decimal(size)} of {self.label}")
            time.sleep(CLOCK_TICK_SECONDS)  # so that an edit after this reading cannot share a stamp with one before it
            with ThreadPoolExecutor(min(CORES, 8)) as pool:
                entries = (pool.map if size > len(new) * LARGE_FILE_BYTES else map)(self._look_at, sorted(new))
                known |= dict(zip(map(place, sorted(new)), entries, strict=True))
            memo.write(known)
        return {path: known[place(path)] for path in self.stamps}

    def _look_at(self, path: str) -> list[Any]:
        with reading(path), self.open_file(path) as file:
            try:
                refuse_pointer(path, file.peek(64))
                revised = False
            except DataError:
                if self.settings.rules > 1:
                    raise
                revised = True
            digest = hashlib.sha256()
            while chunk := file.read(LARGE_FILE_BYTES):
                digest.update(chunk)
        format = self.format_of(path)
        if format and (needle := READERS[format].revised_for):
            revised = revised or self._holds(path, needle)
        return [self.stamps[path], digest.hexdigest(), revised]

    def _holds(self, name: str, needle: str, within: float = float("inf")) -> bool:
        with suppress(DataError), open_text(DataFile(name, self._open), self.settings) as text:  # the reader will say
            return text.holds(needle, within)
        return False

    def _refuse_huge_texts(self) -> None:
        """From their start. UTF-16 takes up to twice the bytes, so smaller files are left to the reader."""
        if self.settings.text_unit == "file" and self.settings.on_error == "raise":
            for name, format, size in zip(self.files, self.formats, self.sizes, strict=True):
                huge = format == "text" and size > 2 * records.MAX_DOCUMENT_BYTES + 2
                if huge and not self._holds(name, END_OF_TEXT, records.MAX_DOCUMENT_BYTES // 8):
                    raise too_long(name)
