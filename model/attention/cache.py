"""What one block keeps between the steps of generation: attention's keys and values, or its other layers' states."""

import torch
from torch import Tensor

from model.attention.key_shift import shift_keys
from model.layer import State


class KeyValueCache:
    """Allocated once, at its first use, with zeros in the columns that are still to come."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self.states = States()
        self._store: Tensor | None = None
        self._tokens: Tensor | None = None
        self._last_key: Tensor | None = None

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Append [batch, heads, new, head_dim], and return all keys and values so far."""
        start = self.length
        self.advance(k.shape[2])
        keys, values = self.columns(self.length, like=k)
        keys[:, :, start:] = k
        values[:, :, start:] = v
        return keys, values

    def advance(self, count: int) -> None:
        """Count new tokens. A block without attention calls this in place of `extend`."""
        if self.length + count > self.capacity:
            raise ValueError(f"The cache holds {self.capacity} positions, not {self.length + count}.")
        self.length += count

    def extend_tokens(self, tokens: Tensor) -> Tensor:
        """Append [batch, new], and return all tokens so far. It comes before `extend`, for tables of bigrams."""
        so_far = self.token_columns(self.length + tokens.shape[1], like=tokens)
        so_far[:, self.length :] = tokens
        return so_far

    def extend_shifted(self, k: Tensor, v: Tensor, follows: Tensor) -> tuple[Tensor, Tensor]:
        """`extend` under the key shift. `follows` ends with the new tokens."""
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
            batch, heads, _, head_dim = like.shape
            self._store = like.new_zeros(2, batch, heads, self.capacity, head_dim)
        return self._store[0, :, :, :count], self._store[1, :, :, :count]

    def token_columns(self, count: int, like: Tensor) -> Tensor:
        if self._tokens is None:
            self._tokens = like.new_zeros(len(like), self.capacity)
        return self._tokens[:, :count]

    def clear(self) -> None:
        self.length = 0
        self.states.clear()
        if self._store is not None:
            self._store.zero_()  # a masked value still gets a weight of 0, and 0 times a stale NaN is NaN


class FixedCache(KeyValueCache):
    """The first `span` columns of `cache`, written at a column that a tensor holds, so that no shape ever changes."""

    def __init__(self, cache: KeyValueCache, span: int, column: Tensor) -> None:
        self.cache = cache
        self.span = span
        self.column = column
        self.states = cache.states

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.cache.columns(self.span, like=k)
        return keys.index_copy_(2, self.column, k), values.index_copy_(2, self.column, v)

    def advance(self, count: int) -> None:
        """The caller moves `column`."""

    def extend_tokens(self, tokens: Tensor) -> Tensor:
        return self.cache.token_columns(self.span, like=tokens).index_copy_(1, self.column, tokens)

    def shifted(self, k: Tensor, follows: Tensor) -> Tensor:
        return self.cache.shifted(k, follows)


class States:
    """The states of a block's layers, by slot. Each tensor keeps its address, since a CUDA graph reads it there."""

    def __init__(self) -> None:
        self.steady = True  # whether every entry has been a tensor of one shape and dtype, as a graph needs
        self._current: dict[str, State] = {}
        self._homes: dict[tuple[str, str], Tensor] = {}

    def read(self, slot: str) -> State:
        return dict(self._current.get(slot, {}))

    def write(self, slot: str, state: State) -> None:
        # All are cloned before any is stored, since one entry may be another's earlier tensor.
        fresh = {name: value.clone() if isinstance(value, Tensor) else value for name, value in state.items()}
        self._current[slot] = {name: self._store((slot, name), value) for name, value in fresh.items()}

    def clear(self) -> None:
        self._current.clear()

    def _store(self, key: tuple[str, str], value: Tensor) -> Tensor:
        if not isinstance(value, Tensor):
            self.steady = False
            return value
        home = self._homes.setdefault(key, value)
        if (home.shape, home.dtype) != (value.shape, value.dtype):
            self.steady = False
            self._homes[key] = value
            return value
        return home.copy_(value)
