"""The token store: a folder of these files, all little-endian.

    tokens.bin      every document's tokens, each followed by end-of-text; uint16, or uint32 for larger vocabularies.
                    Conversations are int32, and a token that is not learned is written as ~id, below 0.
    index.bin       a record per document: its tokens (without end-of-text), its UTF-8 bytes and a hash of its text
    manifest.json   how much of the two is valid, and whether the source was read to its end
    *.crc           a uint32 checksum for each block of the two, and one for a finished manifest; early stores lack them

The data files only grow. The manifest is replaced after they reach the disk, so it never claims too much.
"""

import hashlib
import json
import os
import zlib
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from data.cache import write_atomically
from data.errors import DataError
from data.store.checksums import Checksums, damaged, drop_checksums, extend_checksums

FORMAT_VERSION = 1
IGNORE_INDEX = -100
CONVERSATIONS = "<i4"
CHECK_AT_ONCE_BYTES = 1 << 27  # a tenth of a second
INDEX = np.dtype([("tokens", "<u4"), ("bytes", "<u4"), ("hash", "<u8")])


@dataclass
class Manifest:
    dtype: str
    end_of_text: int
    format_version: int = FORMAT_VERSION
    documents: int = 0
    tokens: int = 0  # without end-of-text
    bytes: int = 0
    empty_rows: int = 0
    bad_rows: int = 0
    first_bad_row: str | None = None
    cursor: Any = None  # where reading goes on
    finished: bool = False
    sha256: str | None = None  # of tokens.bin, once finished
    left_out: dict[str, int] = field(default_factory=dict)  # what the template dropped, in how many conversations

    def file_sizes(self) -> dict[str, int]:
        return {
            "tokens.bin": (self.tokens + self.documents) * np.dtype(self.dtype).itemsize,
            "index.bin": self.documents * INDEX.itemsize,
        }


def read_manifest(folder: Path) -> Manifest | None:
    """The manifest, checked against the files, or None if the folder has none yet."""
    try:
        content = (folder / "manifest.json").read_bytes()
        fields = json.loads(content)
        newer = fields["format_version"] > FORMAT_VERSION
        manifest = None if newer else Manifest(**fields)
        sizes = manifest.file_sizes() if manifest else {}
    except FileNotFoundError:
        return None
    except (ValueError, TypeError, KeyError, SyntaxError) as error:
        raise damaged(folder) from error
    if manifest is None:
        raise DataError(f"The token store {folder} is from a newer Capstan. Upgrade, or choose another cache_dir.")
    checksum = folder / "manifest.crc"
    if manifest.finished and checksum.is_file() and checksum.read_bytes() != _checksum(content).encode():
        raise damaged(folder)
    for name, size in sizes.items():
        if not (folder / name).is_file() or (folder / name).stat().st_size < size:
            raise damaged(folder)
    return manifest


def _checksum(content: bytes) -> str:
    return f"{zlib.crc32(content):08x}\n"


class TokenStore:
    """A store, memory-mapped. It pickles as its path, so that spawned workers map it again."""

    def __init__(self, folder: Path, manifest: Manifest | None = None) -> None:
        """Without a `manifest`, the store must be finished. With one, it is opened as far as that says."""
        if manifest is None:
            manifest = read_manifest(folder)
            if manifest is None or not manifest.finished:
                raise DataError(f"{folder} is not a finished token store.")
        self.folder, self.manifest = folder, manifest
        length = manifest.tokens + manifest.documents
        # As plain arrays: slicing a np.memmap costs several times as much.
        self.tokens = np.asarray(np.memmap(folder / "tokens.bin", manifest.dtype, "r", shape=length))
        self.index = np.asarray(np.memmap(folder / "index.bin", INDEX, "r", shape=manifest.documents))
        self.conversations = manifest.dtype == CONVERSATIONS
        self.checksums = Checksums(folder / "tokens.bin", self.tokens, manifest.finished)
        Checksums(folder / "index.bin", self.index, manifest.finished).check()
        # An unfinished or early manifest has no checksum, but it must agree with the files.
        counted = self.index["tokens"].sum(dtype=np.int64), self.index["bytes"].sum(dtype=np.int64)
        if counted != (manifest.tokens, manifest.bytes) or self.tokens[-1] != manifest.end_of_text:
            raise damaged(folder)
        if self.tokens.nbytes <= CHECK_AT_ONCE_BYTES:
            self.verify()

    def __reduce__(self) -> tuple[type, tuple[Path, Manifest]]:
        return TokenStore, (self.folder, self.manifest)

    def verify(self) -> None:
        """Check all tokens now. Otherwise a block is checked when it is first read."""
        self.checksums.check()
        expected = None if self.checksums.complete else self.manifest.sha256  # a store from before checksums
        if expected and hashlib.sha256(self.tokens.data).hexdigest() != expected:
            raise damaged(self.folder)

    def documents(self) -> "Documents":
        lengths = self.index["tokens"].astype(np.int64) + 1
        starts, numbers = np.cumsum(lengths) - lengths, np.arange(len(lengths), dtype=np.uint32)
        if self.conversations:  # the first token is no target, and the template has its own end
            return Conversations(self, starts + 1, lengths - 2, numbers)
        return Documents(self, starts, lengths, numbers)


@dataclass(frozen=True)
class Documents:
    """Some of a store's documents. `lengths` counts targets: a document's tokens and its end-of-text."""

    store: TokenStore
    starts: np.ndarray
    lengths: np.ndarray
    numbers: np.ndarray | None = None  # their places in the store's index

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, chosen: np.ndarray | slice) -> "Documents":
        numbers = None if self.numbers is None else self.numbers[chosen]
        return replace(self, starts=self.starts[chosen], lengths=self.lengths[chosen], numbers=numbers)

    def column(self, name: str) -> np.ndarray:
        """Each document's `bytes` or `hash`."""
        return self.store.index[name][slice(len(self)) if self.numbers is None else self.numbers]

    def read(self, start: int, stop: int) -> np.ndarray:
        """A stretch of the store's tokens, checked for damage."""
        if self.numbers is not None:
            self.store.checksums.check(start, stop)
        return self.store.tokens[start:stop]

    def count_targets(self, document: int, begin: int, length: int) -> int:
        """How many targets of a stretch are learned."""
        return length

    def fill(self, document: int, begin: int, inputs: np.ndarray, targets: np.ndarray) -> None:
        """Write a stretch, from `begin` on, of a document's inputs [EOT, t1..tn] and targets [t1..tn, EOT]."""
        at, end_of_text = int(self.starts[document]) + begin, self.store.manifest.end_of_text
        tokens = self.read(at - bool(begin), at + len(targets))
        targets[:] = tokens[-len(targets) :]
        inputs[0] = tokens[0] if begin else end_of_text
        inputs[1:] = targets[:-1]
        if begin + len(targets) == self.lengths[document]:
            targets[-1] = end_of_text


class Conversations(Documents):
    """Tokens c1..cn give inputs [c1..cn-1] and targets [c2..cn], of which only the answers' count."""

    def count_targets(self, document: int, begin: int, length: int) -> int:
        at = int(self.starts[document]) + begin
        return int(np.count_nonzero(self.read(at, at + length) >= 0))

    def fill(self, document: int, begin: int, inputs: np.ndarray, targets: np.ndarray) -> None:
        at = int(self.starts[document]) + begin
        tokens = self.read(at - 1, at + len(targets))
        inputs[:] = np.maximum(tokens[:-1], ~tokens[:-1])
        targets[:] = np.where(tokens[1:] < 0, IGNORE_INDEX, tokens[1:])

    def prompt(self, document: int) -> list[int]:
        """The ids that come before the first learned token."""
        start = int(self.starts[document])
        tokens = self.read(start - 1, start + int(self.lengths[document]))
        return (~tokens[: np.argmax(tokens >= 0)]).tolist()


class StoreWriter:
    """Appends to a store, after dropping whatever was written past its manifest. The caller holds the lock."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest
        for name, size in manifest.file_sizes().items():
            with (folder / name).open("ab") as file:
                file.truncate(size)
            drop_checksums(folder / name, 0 if manifest.finished else size)

    def append(self, documents: list[np.ndarray], sizes: list[int], hashes: list[int]) -> None:
        if not documents:
            return
        manifest = self.manifest
        index = np.empty(len(documents), INDEX)
        index["tokens"], index["bytes"], index["hash"] = [len(tokens) for tokens in documents], sizes, hashes
        end = np.array([manifest.end_of_text], manifest.dtype)
        parts = [part for tokens in documents for part in (tokens, end)]
        for name, array in (("tokens.bin", np.concatenate(parts, dtype=manifest.dtype)), ("index.bin", index)):
            with (self.folder / name).open("ab") as file:
                file.write(array.data)
        manifest.documents += len(documents)
        manifest.tokens += int(index["tokens"].sum())
        manifest.bytes += sum(sizes)

    def commit(self, finished: bool = False) -> None:
        """Make what was appended part of the store."""
        for name, size in self.manifest.file_sizes().items():
            with (self.folder / name).open("ab") as file:
                os.fsync(file.fileno())
            extend_checksums(self.folder / name, size, finished or self.manifest.finished)
        if finished:
            with (self.folder / "tokens.bin").open("rb") as tokens:
                self.manifest.sha256 = hashlib.file_digest(tokens, "sha256").hexdigest()
            self.manifest.finished = True
        fields = asdict(self.manifest)
        if not fields["left_out"]:
            # Earlier releases share the stores of texts, and refuse a field that they do not know.
            del fields["left_out"]
        content = json.dumps(fields, indent=1) + "\n"
        if self.manifest.finished:
            write_atomically(self.folder / "manifest.crc", _checksum(content.encode()))
        write_atomically(self.folder / "manifest.json", content)
