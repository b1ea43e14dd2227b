"""The endless order of training rows. Row N is a pure function of the stores, the settings and the seed."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from data.packing import PACKERS, Layout, Piece
from data.store import Documents

MIXTURE_PERIOD = 1 << 16

Row = tuple[Documents, list[Piece]]


def shuffler(*numbers: int) -> np.random.RandomState:
    """NumPy promises RandomState's stream for good, and not Generator's: an upgrade must not reorder a resumed run."""
    return np.random.RandomState([word for number in numbers for word in divmod(number % (1 << 64), 1 << 32)])


class SourceRows:
    """One source's rows, epoch after epoch, each shuffled anew.

    A stream's first epoch goes through `blocks` of documents one after another, shuffling within each, so that
    reading further for a longer run leaves the earlier rows as they were.
    """

    def __init__(
        self, documents: Documents, packing: str, seq_len: int, seed: tuple[int, ...], blocks: Sequence[slice] = ()
    ) -> None:
        self.documents, self.seed = documents, seed
        self.whole = (documents, PACKERS[packing](documents.lengths, seq_len))
        parts = [documents[block] for block in blocks]
        self.first_epoch = [(part, PACKERS[packing](part.lengths, seq_len)) for part in parts] or [self.whole]
        self.part_starts = [0, *accumulate(packer.rows for _, packer in self.first_epoch)]
        self.first_epoch_rows = self.part_starts[-1]
        self._current: tuple[tuple[int, int], Layout] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_current": None}

    def __getitem__(self, row: int) -> Row:
        if row < self.first_epoch_rows:
            epoch, part = 0, bisect_right(self.part_starts, row) - 1
            (documents, packer), row = self.first_epoch[part], row - self.part_starts[part]
        else:
            documents, packer = self.whole
            later, row = divmod(row - self.first_epoch_rows, packer.rows)
            epoch, part = later + 1, 0
        if self._current is None or self._current[0] != (epoch, part):
            self._current = None  # free the old layout first
            self._current = (epoch, part), packer.layout(shuffler(*self.seed, epoch, part))
        return documents, self._current[1](row)

    def padding(self) -> int:
        """Unused positions in the first epoch."""
        return sum(packer.padding for _, packer in self.first_epoch)

    def cut_documents(self) -> int:
        """Documents that the first epoch does not keep in one row."""
        parts = enumerate(self.first_epoch)
        return sum(packer.cut_documents(shuffler(*self.seed, 0, part)) for part, (_, packer) in parts)


class Mixture:
    """Which source row N comes from, and which of its rows it is. Sources are spread evenly, in a fixed pattern."""

    def __init__(self, weights: Sequence[float]) -> None:
        shares = np.array(weights, float) / sum(weights)
        self.counts = np.maximum(1, np.round(shares * MIXTURE_PERIOD)).astype(int)
        turns = [np.arange(count) for count in self.counts]
        order = np.argsort(np.concatenate([(turn + 0.5) / len(turn) for turn in turns]), kind="stable")
        self.sources = np.repeat(np.arange(len(weights)), self.counts)[order]
        self.turns = np.concatenate(turns)[order]

    def __getitem__(self, row: int) -> tuple[int, int]:
        period, at = divmod(row, len(self.sources))
        source = int(self.sources[at])
        return source, period * int(self.counts[source]) + int(self.turns[at])

    def rows_taken(self, rows: int) -> list[int]:
        """How many of the first `rows` rows each source gives."""
        periods, rest = divmod(rows, len(self.sources))
        return (periods * self.counts + np.bincount(self.sources[:rest], minlength=len(self.counts))).tolist()
