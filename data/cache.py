"""The cache folder: where it is, and how processes share it."""

import errno
import hashlib
import json
import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from data.errors import DataError, first_line, say

ADVICE: dict[int | None, str] = {
    **dict.fromkeys(
        (errno.ENOSPC, errno.EDQUOT),
        "Free some space and run again, which keeps the finished work, or set cache_dir=FOLDER.",
    ),
    **dict.fromkeys(
        (errno.EACCES, errno.EPERM, errno.EROFS),
        "Get permission to write there, or set cache_dir=FOLDER to one of yours.",
    ),
    **dict.fromkeys((errno.EMFILE, errno.ENFILE), "Allow more open files, as with `ulimit -n 4096`."),
    errno.ENOMEM: "Stores are mapped into memory. Allow more address space, as with `ulimit -v unlimited`.",
    errno.EFBIG: "Allow larger files, as with `ulimit -f unlimited`, or set cache_dir=FOLDER on another file system.",
}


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
        advice = ADVICE.get(error.errno, "Set cache_dir=FOLDER to another folder.")
        raise DataError(f"Cannot use the cache {cache_dir}: {first_line(error)}\n{advice}") from error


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


def write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    with temporary.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)


def stamp(path: str) -> list[int]:
    """What changes when a file does. The ctime gives away an edit that kept the size and the mtime."""
    stat = Path(path).stat()
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


class Memo:
    """What is known about some files, so that a second start need not read them. Losing it costs only time."""

    def __init__(self, cache_dir: Path, *name: Any) -> None:
        self.file = cache_dir / "digests" / f"{key_of(name)}.json"

    def read(self) -> Any:
        with suppress(OSError, ValueError):
            return json.loads(self.file.read_bytes())

    def write(self, content: Any) -> None:
        with suppress(OSError):  # a cache that others have filled may be read-only
            write_atomically(self.file, json.dumps(content))
