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
    query_offset: int | Tensor | None = None  # a tensor [1] in generation, where the host must not wait for it
    key_offset: int = 0

    def offset(self, queries: int, keys: int) -> int:
        """The key column that query row 0 lies on."""
        if self.query_offset is None:
            return keys - queries
        return self.query_offset - self.key_offset  # type: ignore[return-value]

    def visible(self, queries: int, keys: int, device: torch.device) -> Tensor:
        """Booleans [rows or 1, 1, queries, keys]."""
        j = torch.arange(keys, device=device)
        i = torch.arange(queries, device=device)[:, None] + self.offset(queries, keys)
        ids = self._ids(keys, device)
        own_column = i.clamp(0, keys - 1)
        query_ids = ids[:, own_column]
        key_ids = ids[:, None]

        seen = (query_ids == key_ids) & (key_ids != 0)
        if self.causal:
            seen = seen & (j <= i)
        if self.window:
            seen = seen & (i - j < self.window)
        if self.chunk_size:
            origin = document_starts(ids)[:, own_column] if self.chunks_from_text_start else -self.key_offset
            query_chunks = (i - origin) // self.chunk_size
            key_chunks = (j - origin) // self.chunk_size
            seen = seen & (query_chunks == key_chunks)
        return seen[:, None]

    def first_keys(self, queries: int, keys: int, device: torch.device) -> Tensor:
        """The first key column that each query sees, as int32 [rows or 1, queries]. It never falls along a row.

        A query that sees nothing gets the column after its own.
        """
        if not self.causal:
            raise ValueError("Only the reference computes attention that is not causal.")
        i = torch.arange(queries, device=device) + self.offset(queries, keys)
        ids = self._ids(keys, device)
        own_column = i.clamp(0, keys - 1)

        first = document_starts(ids)[:, own_column]
        if self.chunk_size:
            origin = first if self.chunks_from_text_start else -self.key_offset
            chunk_start = i - (i - origin) % self.chunk_size
            first = first.maximum(chunk_start)
        if self.window:
            first = first.maximum(i - self.window + 1)
        sees_nothing = (ids[:, own_column] == 0) | (i < 0)
        return torch.where(sees_nothing, i + 1, first).clamp(0, keys).int()

    def _ids(self, keys: int, device: torch.device) -> Tensor:
        if self.document_ids is None:
            return torch.ones(1, keys, dtype=torch.int32, device=device)
        return self.document_ids


def document_starts(document_ids: Tensor) -> Tensor:
    """The column where each token's document begins, [rows, length]."""
    columns = torch.arange(document_ids.shape[1], device=document_ids.device)
    is_start = document_ids != document_ids.roll(1, 1)
    return torch.where(is_start, columns, 0).cummax(1).values


def last_queries(first_keys: Tensor, keys: int) -> Tensor:
    """The mask read by columns: the last query row that sees each key, as int32 [rows, keys]."""
    columns = torch.arange(keys, dtype=torch.int32, device=first_keys.device).repeat(len(first_keys), 1)
    return torch.searchsorted(first_keys, columns, right=True, out_int32=True) - 1
