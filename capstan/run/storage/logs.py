"""A run's logs, such as metrics.jsonl: one JSON object a line, each with its `step`. They are read as streams."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from capstan.refusal import say
from capstan.run.storage.files import atomic_file

Row = dict[str, Any]  # "step", and a number for each metric


def to_json(row: Row, indent: int | None = None) -> str:
    """Strict JSON: NaN and infinity become null."""
    finite = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in row.items()}
    return json.dumps(finite, indent=indent, ensure_ascii=False) + "\n"


def parse_row(line: bytes) -> Row | None:
    """None if the line is damaged."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and type(row.get("step")) in (int, float) else None


def read_log(path: Path) -> Iterator[Row]:
    """Its rows. A damaged line, such as one that a kill cut short, is left out."""
    return (row for _, row in _lines(path) if row)


def append_to_log(path: Path, *rows: Row) -> None:
    """All the rows or none: what a full disk has cut short is taken back."""
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("ab") as file:
            file.write("".join(map(to_json, rows)).encode())
    except OSError:
        with suppress(OSError):
            os.truncate(path, size)
        raise


class Log:
    """A log that keeps the rows which it could not write, and writes them with the next."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._unwritten: list[Row] = []

    def append(self, *rows: Row) -> None:
        self._unwritten += rows
        append_to_log(self.path, *self._unwritten)
        self._unwritten = []


def last_logged_step(path: Path) -> float:
    """Infinite if the log cannot tell: it is missing or empty, or its end was cut off."""
    step = math.inf
    for _, row in _lines(path):
        step = row["step"] if row else math.inf
    return step


def continue_log(run: Any, name: str) -> Iterator[Row]:
    """Begin a log of the `RunFolder` with the rows up to its checkpoint, and yield them. The later ones come again.

    Lines that leave the run's own log are kept in NAME.dropped.
    """
    if run.earlier_folder is None or not (earlier := run.earlier_folder / name).is_file():
        return
    damaged = 0
    with atomic_file(run.path / name) as file:
        for line, row in _lines(earlier):
            if row and row["step"] <= run.first_step:
                file.write(line)
                yield row
                continue
            damaged += not row
            if run.in_place:
                with (run.path / f"{name}.dropped").open("ab") as dropped:
                    dropped.write(line)
    if damaged:
        kept = f" They are kept in {name}.dropped." if run.in_place else ""
        say(f"Warning: {earlier} has {damaged} damaged line(s), which are left out.{kept}")


def _lines(path: Path) -> Iterator[tuple[bytes, Row | None]]:
    if not path.is_file():
        return
    with path.open("rb") as file:
        for line in filter(None, map(bytes.strip, file)):
            yield line + b"\n", parse_row(line)
