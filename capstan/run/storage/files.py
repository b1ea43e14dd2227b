"""Write, link and set aside files so that a kill at any moment loses none."""

import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Write `path` so that it is at every moment either the old file or the whole new one, also after a power cut."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.unlink(missing_ok=True)  # a killed `link` may have left a second name of a good checkpoint
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def link(source: Path, path: Path) -> None:
    """Give a file a second name, atomically. It takes no space, except on a file system without hard links."""
    if path.exists() and path.samefile(source):
        return
    partial = path.with_name(f".{path.name}.partial")
    partial.unlink(missing_ok=True)
    try:
        partial.hardlink_to(source)
    except OSError:
        copy(source, path)
    else:
        partial.replace(path)


def copy(source: Path, path: Path) -> None:
    """Atomically, into a file of its own: writing to either later leaves the other as it is."""
    with atomic_file(path) as file:
        shutil.copyfile(source, file.name)


def set_aside(path: Path) -> Path:
    """Make room for a new file of this name: metrics.jsonl becomes metrics.1.jsonl, or the next free number."""
    names = (path.with_suffix(f".{number}{path.suffix}") for number in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists()))
