"""A CRC-32 for each block of a store's file, so that damage is found without reading all of it first."""

import os
import zlib
from pathlib import Path

import numpy as np

from data.errors import DataError

BLOCK_BYTES = 1 << 14  # about the size of a document, so that checking one reads little else


class DamagedStore(DataError):
    def __init__(self, message: str) -> None:
        # The DataLoader raises a worker's error anew, with the traceback in front of its message.
        super().__init__(message.rpartition(f"{type(self).__name__}: ")[2].strip())


def damaged(folder: Path) -> DamagedStore:
    return DamagedStore(f"The token store {folder} is damaged. Delete that folder, and it is prepared again.")


def _blocks(size: int, finished: bool) -> int:
    """The last block of a file that still grows has no checksum yet."""
    return -(-size // BLOCK_BYTES) if finished else size // BLOCK_BYTES


def drop_checksums(file: Path, keep_bytes: int) -> None:
    with file.with_suffix(".crc").open("ab") as sums:
        sums.truncate(4 * min(sums.tell() // 4, keep_bytes // BLOCK_BYTES))


def extend_checksums(file: Path, size: int, finished: bool) -> None:
    with file.with_suffix(".crc").open("ab") as sums, file.open("rb") as content:
        done = sums.tell() // 4
        content.seek(done * BLOCK_BYTES)
        new = [zlib.crc32(content.read(BLOCK_BYTES)) for _ in range(done, _blocks(size, finished))]
        sums.write(np.array(new, "<u4").data)
        sums.flush()
        os.fsync(sums.fileno())


class Checksums:
    """Checks each block of a mapped file once. A store from before checksums has none, and is not `complete`."""

    def __init__(self, file: Path, content: np.ndarray, finished: bool) -> None:
        self.folder, self.content, self.itemsize = file.parent, content.view(np.uint8), content.itemsize
        sums, wanted = file.with_suffix(".crc"), _blocks(content.nbytes, finished)
        self.sums = np.fromfile(sums, "<u4", wanted) if sums.is_file() else np.empty(0, "<u4")
        self.complete = len(self.sums) == wanted
        self.unchecked = bytearray(b"\1" * len(self.sums))

    def check(self, start: int = 0, stop: int | None = None) -> None:
        """Check the blocks that hold these items."""
        block = start * self.itemsize // BLOCK_BYTES
        end = len(self.sums) if stop is None else _blocks(stop * self.itemsize, finished=True)
        while (block := self.unchecked.find(1, block, end)) >= 0:
            if zlib.crc32(self.content[block * BLOCK_BYTES : (block + 1) * BLOCK_BYTES].data) != self.sums[block]:
                raise damaged(self.folder)
            self.unchecked[block] = 0
