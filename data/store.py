"""The token store: a folder of three files, all little-endian.

    tokens.bin      every document's tokens, each followed by end-of-text; uint16, or uint32 for larger vocabularies
    index.bin       a record per document: its tokens (without end-of-text), its UTF-8 bytes and a hash of its text
    manifest.json   how much of the two is valid, and whether the source was read to its end

The two data files only grow. The manifest is replaced after they reach the disk, so it never claims too much.
"""

import hashlib
import json
import os
import uuid
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from data.errors import DataError

FORMAT_VERSION = 1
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

    def file_sizes(self) -> dict[str, int]:
        return {
            "tokens.bin": (self.tokens + self.documents) * np.dtype(self.dtype).itemsize,
            "index.bin": self.documents * INDEX.itemsize,
        }


def write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    with temporary.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)


def read_manifest(folder: Path) -> Manifest | None:
    """The manifest, checked against the files, or None if the folder has none yet."""
    damaged = DataError(f"The token store {folder} is damaged. Delete that folder, and it is prepared again.")
    try:
        fields = json.loads((folder / "manifest.json").read_bytes())
        newer = fields["format_version"] > FORMAT_VERSION
        manifest = None if newer else Manifest(**fields)
    except FileNotFoundError:
        return None
    except (ValueError, TypeError, KeyError) as error:
        raise damaged from error
    if manifest is None:
        raise DataError(f"The token store {folder} is from a newer Capstan. Upgrade, or choose another cache_dir.")
    for name, size in manifest.file_sizes().items():
        if not (folder / name).is_file() or (folder / name).stat().st_size < size:
            raise damaged
    return manifest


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

    def __reduce__(self) -> tuple[type, tuple[Path, Manifest]]:
        return TokenStore, (self.folder, self.manifest)

    def documents(self) -> "Documents":
        lengths = self.index["tokens"].astype(np.int64) + 1
        return Documents(self, np.cumsum(lengths) - lengths, lengths)


@dataclass(frozen=True)
class Documents:
    """Some of a store's documents. `lengths` counts targets: a document's tokens and its end-of-text."""

    store: TokenStore
    starts: np.ndarray
    lengths: np.ndarray

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, chosen: np.ndarray | slice) -> "Documents":
        return Documents(self.store, self.starts[chosen], self.lengths[chosen])

    def fill(self, document: int, begin: int, inputs: np.ndarray, targets: np.ndarray) -> None:
        """Write a stretch, from `begin` on, of a document's inputs [EOT, t1..tn] and targets [t1..tn, EOT]."""
        tokens, end_of_text = self.store.tokens, self.store.manifest.end_of_text
        at = int(self.starts[document]) + begin
        targets[:] = tokens[at : at + len(targets)]
        inputs[0] = tokens[at - 1] if begin else end_of_text
        inputs[1:] = targets[:-1]
        if begin + len(targets) == self.lengths[document]:
            targets[-1] = end_of_text


class StoreWriter:
    """Appends to a store, after dropping whatever was written past its manifest. The caller holds the lock."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest
        for name, size in manifest.file_sizes().items():
            with (folder / name).open("ab") as file:
                file.truncate(size)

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
        for name in self.manifest.file_sizes():
            with (self.folder / name).open("ab") as file:
                os.fsync(file.fileno())
        if finished:
            with (self.folder / "tokens.bin").open("rb") as tokens:
                self.manifest.sha256 = hashlib.file_digest(tokens, "sha256").hexdigest()
            self.manifest.finished = True
        write_atomically(self.folder / "manifest.json", json.dumps(asdict(self.manifest), indent=1) + "\n")
