"""The endless order of training rows. Row N is a pure function of the stores, the settings and the seed."""

import heapq
import math
from bisect import bisect_right
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate
from typing import Any

import numpy as np

from data.order.packing import PACKERS, Layout, Piece
from data.read.records import RULES
from data.store.tokens import Documents

MIXTURE_PERIOD = 1 << 16
FEWEST_TURNS = 100  # of a source in a period, so that rounding moves its share by half a percent at most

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
    """Which source row N comes from, and which of its rows it is. Sources are spread evenly, in a fixed pattern.

    In each period a source gives `counts` rows. Its turn t comes at the time (t + 1/2) / count.
    """

    def __init__(self, weights: Sequence[float], rules: int = RULES) -> None:
        shares = np.array(weights, float) / sum(weights)
        period = MIXTURE_PERIOD if rules == 1 else min(max(MIXTURE_PERIOD, FEWEST_TURNS / shares.min()), 2.0**60)
        self.counts = np.maximum(1, np.round(shares * period)).astype(int)
        self._seek(0)

    def _seek(self, row: int) -> None:
        """Jump to a time a few rows earlier, and walk from there."""
        counts = self.counts.tolist()
        time = Fraction(max(0, row - len(counts)), sum(counts))
        self._taken = [math.floor(time * count + Fraction(1, 2)) for count in counts]
        self._next = sorted(map(self._turn, range(len(counts))))
        self._row = sum(self._taken)
        while self._row < row:
            self[self._row]

    def _turn(self, source: int) -> tuple[Fraction, int]:
        return Fraction(2 * self._taken[source] + 1, 2 * int(self.counts[source])), source

    def __getitem__(self, row: int) -> tuple[int, int]:
        if len(self.counts) == 1:
            return 0, row
        if row != self._row:
            self._seek(row)
        source = self._next[0][1]
        self._taken[source] += 1
        self._row += 1
        heapq.heapreplace(self._next, self._turn(source))
        return source, self._taken[source] - 1

    def rows_taken(self, rows: int) -> list[int]:
        """How many of the first `rows` rows each source gives."""
        if len(self.counts) == 1:
            return [rows]
        self._seek(rows)
        return list(self._taken)
