"""Read a run's .jsonl files a line at a time. A long run has too many rows to keep."""

import math
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from capstan.refusal import say
from capstan.run.storage.logs import Row, parse_row

Columns = dict[str, np.ndarray]

X_AXES = {"step": "step", "tokens": "tokens", "seconds": "perf/train_seconds", "flops": "flops"}
COLUMNS = (*X_AXES.values(), "train/loss", "val/loss", "val/bits_per_byte")


class LoggedRows(Sequence[Row]):
    """The rows of metrics.jsonl. Only `COLUMNS` are in memory, until someone asks for a whole row."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.columns, self.latest = scan(read_rows(path))

    @cached_property
    def _rows(self) -> list[Row]:
        return list(read_rows(self.path))

    def __getitem__(self, index: Any) -> Any:
        return self._rows[index]

    def __len__(self) -> int:
        return len(self._rows)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self._rows == list(other)


def scan(rows: Iterable[Row]) -> tuple[Columns, Row]:
    """`COLUMNS`, with NaN where a row has no number, and the last value of every metric."""
    columns = {key: array("d") for key in COLUMNS}
    latest: Row = {}
    for row in rows:
        latest |= row
        for key, column in columns.items():
            value = row.get(key)
            column.append(value if isinstance(value, int | float) else math.nan)
    return {key: np.array(column) for key, column in columns.items()}, latest


def read_rows(path: Path) -> Iterator[Row]:
    """A damaged line is skipped, with a warning."""
    if not path.is_file():
        return
    damaged = []
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            row = parse_row(line)
            still_being_written = line.startswith(b"{") and not line.endswith(b"\n")  # or cut short by a kill
            if row:
                yield row
            elif line.strip() and not still_being_written:
                damaged.append(number)
    if damaged:
        say(f"Warning: skipped {len(damaged)} damaged line(s) of {path}. The first is line {damaged[0]}.")
