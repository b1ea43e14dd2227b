"""Laying documents out in rows of `seq_len` targets. A packer sees only lengths.

    concat      |aaaaabbb|bbcccccc|ccccccdd|      no padding; any document may be cut
    best_fit    |cccccccc|aaaaadd.|bbbbb...|cccc....|      only a document longer than a row is cut

`packer.layout(rng)` is one shuffled pass: a function from a row's number to its pieces.
"""

from bisect import bisect_left, insort
from collections.abc import Callable

import numpy as np

Piece = tuple[int, int, int]  # (document, its first target, number of targets)
Layout = Callable[[int], list[Piece]]


class Concat:
    """Shuffle the documents, join them, cut rows, and shuffle the rows. The last, partial row is left out."""

    def __init__(self, lengths: np.ndarray, seq_len: int) -> None:
        self.lengths, self.seq_len = lengths, seq_len
        self.rows = int(lengths.sum()) // seq_len
        self.padding = 0

    def _join(self, rng: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
        order = rng.permutation(len(self.lengths))
        return order, np.cumsum(self.lengths[order])

    def cut_documents(self, rng: np.random.RandomState) -> int:
        order, ends = self._join(rng)
        return int(np.count_nonzero((ends - 1) % self.seq_len + 1 < self.lengths[order]))

    def layout(self, rng: np.random.RandomState) -> Layout:
        order, ends = self._join(rng)
        row_order = rng.permutation(self.rows)

        def pieces(row: int) -> list[Piece]:
            begin = int(row_order[row]) * self.seq_len
            end = begin + self.seq_len
            first, last = ends.searchsorted((begin, end - 1), side="right")
            documents, stops = order[first : last + 1], ends[first : last + 1]
            return [
                (document, max(begin - start, 0), min(stop, end) - max(start, begin))
                for document, start, stop in zip(
                    documents.tolist(), (stops - self.lengths[documents]).tolist(), stops.tolist(), strict=True
                )
            ]

        return pieces


class BestFit:
    """Cut each document into whole rows from its start, and pack the tails by best-fit decreasing.

    Which lengths share a row is planned once. A pass shuffles the rows, and the tails of equal length among them.
    """

    def __init__(self, lengths: np.ndarray, seq_len: int) -> None:
        self.lengths, self.seq_len = lengths, seq_len
        self.whole_ends = np.cumsum(lengths // seq_len)
        self.whole_rows = int(self.whole_ends[-1]) if len(lengths) else 0
        row_of_tail = best_fit_decreasing(np.bincount(lengths % seq_len), seq_len)
        self.tails_by_row = np.argsort(row_of_tail, kind="stable")
        self.row_bounds = np.concatenate([[0], np.cumsum(np.bincount(row_of_tail))])
        self.rows = self.whole_rows + len(self.row_bounds) - 1
        self.padding = self.rows * seq_len - int(lengths.sum())

    def cut_documents(self, rng: np.random.RandomState) -> int:
        return int(np.count_nonzero(self.lengths > self.seq_len))

    def layout(self, rng: np.random.RandomState) -> Layout:
        seq_len = self.seq_len
        order = rng.permutation(len(self.lengths))
        space = (seq_len - self.lengths[order] % seq_len).astype(np.min_scalar_type(seq_len))  # narrow ints sort faster
        longest_first = order[np.argsort(space, kind="stable")]
        row_order = rng.permutation(self.rows)

        def pieces(row: int) -> list[Piece]:
            row = int(row_order[row])
            if row < self.whole_rows:
                document = int(self.whole_ends.searchsorted(row, side="right"))
                first_row = int(self.whole_ends[document - 1]) if document else 0
                return [(document, (row - first_row) * seq_len, seq_len)]
            row -= self.whole_rows
            documents = longest_first[self.tails_by_row[self.row_bounds[row] : self.row_bounds[row + 1]]]
            return [
                (document, length - length % seq_len, length % seq_len)
                for document, length in zip(documents.tolist(), self.lengths[documents].tolist(), strict=True)
            ]

        return pieces


def best_fit_decreasing(counts: np.ndarray, capacity: int) -> np.ndarray:
    """Put `counts[n]` items of each length n > 0, longest first, into the fullest row that has room for them.

    Returns each item's row, in that order. Equal items and equally full rows are handled together, so that the
    loop turns per distinct length, not per item.
    """
    placed = [np.empty(0, np.int64)]
    rows_with: dict[int, list[int]] = {}  # free space -> rows
    spaces: list[int] = []  # its keys, sorted
    opened = 0

    def keep(rows: list[int], space: int) -> None:
        if rows and space:
            if space not in rows_with:
                insort(spaces, space)
            rows_with.setdefault(space, []).extend(rows)

    for length in np.flatnonzero(counts)[::-1].tolist():
        left = int(counts[length]) if length else 0
        while left:
            at = bisect_left(spaces, length)
            space = spaces[at] if at < len(spaces) else capacity
            each = space // length  # a row that takes one item is then the best fit for the next
            wanted = -(-left // each)
            if space == capacity:
                rows = list(range(opened, opened + wanted))
                opened += wanted
            else:
                rows = rows_with[space][-wanted:]
                del rows_with[space][-wanted:]
                if not rows_with[space]:
                    del rows_with[space], spaces[at]
            taken = min(left, each * len(rows))
            placed.append(np.repeat(rows, each)[:taken])
            left -= taken
            filled, rest = divmod(taken, each)
            keep(rows[:filled], space - each * length)
            keep(rows[filled:], space - rest * length)
    return np.concatenate(placed)


PACKERS: dict[str, type[Concat] | type[BestFit]] = {"concat": Concat, "best_fit": BestFit}
