"""One layer's keys and values, kept between the steps of generation."""

import torch
from torch import Tensor

from model.attention.key_shift import shift_keys


class KeyValueCache:
    """Allocated once, at its first use, with zeros in the columns that are still to come."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.length = capacity, 0
        self._store: Tensor | None = None
        self._tokens: Tensor | None = None
        self._last_key: Tensor | None = None

    def extend_tokens(self, tokens: Tensor) -> Tensor:
        """Append [batch, new], and return all tokens so far. It comes before `extend`, for tables of bigrams."""
        so_far = self.token_columns(self.length + tokens.shape[1], like=tokens)
        so_far[:, self.length :] = tokens
        return so_far

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Append [batch, heads, new, head_dim], and return all keys and values so far."""
        start, stop = self.length, self.length + k.shape[2]
        if stop > self.capacity:
            raise ValueError(f"The cache holds {self.capacity} positions, not {stop}.")
        keys, values = self.columns(stop, like=k)
        keys[:, :, start:], values[:, :, start:] = k, v
        self.length = stop
        return keys, values

    def extend_shifted(self, k: Tensor, v: Tensor, follows: Tensor) -> tuple[Tensor, Tensor]:
        """The same under the key shift. `follows` ends with the new tokens."""
        return self.extend(self.shifted(k, follows), v)

    def shifted(self, k: Tensor, follows: Tensor) -> Tensor:
        """Keys are stored shifted, so a step touches no earlier one. Only the last is also kept as it came."""
        k = k.transpose(1, 2)
        if self._last_key is None:
            self._last_key = torch.zeros_like(k[:, -1:])
        shifted = shift_keys(k, follows[:, -k.shape[1] :], self._last_key)
        self._last_key.copy_(k[:, -1:])
        return shifted.transpose(1, 2)

    def columns(self, count: int, like: Tensor) -> tuple[Tensor, Tensor]:
        if self._store is None:
            self._store = like.new_zeros(2, *like.shape[:2], self.capacity, like.shape[3])
        return self._store[0, :, :, :count], self._store[1, :, :, :count]

    def token_columns(self, count: int, like: Tensor) -> Tensor:
        if self._tokens is None:
            self._tokens = like.new_zeros(len(like), self.capacity)
        return self._tokens[:, :count]

    def clear(self) -> None:
        self.length = 0
        if self._store is not None:
            self._store.zero_()  # a masked value still gets a weight of 0, and 0 times a stale NaN is NaN


class FixedCache(KeyValueCache):
    """The first `span` columns of `cache`, written at a column that a tensor holds, so that no shape ever changes."""

    def __init__(self, cache: KeyValueCache, span: int, column: Tensor) -> None:
        self.cache, self.span, self.column = cache, span, column

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.cache.columns(self.span, like=k)
        return keys.index_copy_(2, self.column, k), values.index_copy_(2, self.column, v)

    def extend_tokens(self, tokens: Tensor) -> Tensor:
        return self.cache.token_columns(self.span, like=tokens).index_copy_(1, self.column, tokens)

    def shifted(self, k: Tensor, follows: Tensor) -> Tensor:
        return self.cache.shifted(k, follows)
