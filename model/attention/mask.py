"""Which keys each query sees.

    ids   1 1 1 2 2 0     first key
     1    x . . . . .        0
     1    x x . . . .        0
     1    x x x . . .        0
     2    . . . x . .        3
     2    . . . x x .        3
     0    . . . . . .        6      padding sees nothing

Every causal mask here leaves a query one unbroken run of keys that ends at the query itself. `visible` writes out the
definition for the plain backends; the fast ones need only where each run starts, which is `first_keys`.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Mask:
    """Query i sees key j if j <= i, both lie in one document and one chunk, and i - j < window.

    `document_ids` is [rows, keys]: 1, 2, 3... along a row, and 0 on padding. Queries and keys are aligned at their
    ends, unless `query_offset` and `key_offset` give the positions of the first of each.
    """

    document_ids: Tensor | None = None
    causal: bool = True
    chunk_size: int | None = None
    window: int | None = None
    chunks_from_text_start: bool = False
    query_offset: int | None = None
    key_offset: int = 0

    def offset(self, queries: int, keys: int) -> int:
        """The key column that query row 0 lies on."""
        return keys - queries if self.query_offset is None else self.query_offset - self.key_offset

    def visible(self, queries: int, keys: int, device: torch.device) -> Tensor:
        """Booleans [rows or 1, 1, queries, keys]."""
        j = torch.arange(keys, device=device)
        i = torch.arange(queries, device=device)[:, None] + self.offset(queries, keys)
        ids = self._ids(keys, device)
        own = i.clamp(0, keys - 1)
        seen = (ids[:, own] == ids[:, None]) & (ids[:, None] != 0)
        if self.causal:
            seen = seen & (j <= i)
        if self.window:
            seen = seen & (i - j < self.window)
        if self.chunk_size:
            origin = document_starts(ids)[:, own] if self.chunks_from_text_start else -self.key_offset
            seen = seen & ((i - origin) // self.chunk_size == (j - origin) // self.chunk_size)
        return seen[:, None]

    def first_keys(self, queries: int, keys: int, device: torch.device) -> Tensor:
        """The first key column that each query sees, as int32 [rows or 1, queries]. It never falls along a row.

        A query that sees nothing gets the column after its own.
        """
        if not self.causal:
            raise ValueError("Only the reference computes attention that is not causal.")
        i = torch.arange(queries, device=device) + self.offset(queries, keys)
        ids = self._ids(keys, device)
        own = i.clamp(0, keys - 1)
        first = document_starts(ids)[:, own]
        if self.chunk_size:
            origin = first if self.chunks_from_text_start else -self.key_offset
            first = first.maximum(i - (i - origin) % self.chunk_size)
        if self.window:
            first = first.maximum(i - self.window + 1)
        return torch.where((ids[:, own] == 0) | (i < 0), i + 1, first).clamp(0, keys).int()

    def _ids(self, keys: int, device: torch.device) -> Tensor:
        if self.document_ids is None:
            return torch.ones(1, keys, dtype=torch.int32, device=device)
        return self.document_ids


def document_starts(document_ids: Tensor) -> Tensor:
    """The column where each token's document begins, [rows, length]."""
    columns = torch.arange(document_ids.shape[1], device=document_ids.device)
    return torch.where(document_ids != document_ids.roll(1, 1), columns, 0).cummax(1).values


def last_queries(first_keys: Tensor, keys: int) -> Tensor:
    """The mask read by columns: the last query row that sees each key, as int32 [rows, keys]."""
    columns = torch.arange(keys, dtype=torch.int32, device=first_keys.device).repeat(len(first_keys), 1)
    return torch.searchsorted(first_keys, columns, right=True, out_int32=True) - 1
