"""One layer's keys and values, kept between the steps of generation."""

from torch import Tensor


class KeyValueCache:
    def __init__(self, capacity: int) -> None:
        self.capacity, self.length = capacity, 0
        self._store: Tensor | None = None
        self._tokens: Tensor | None = None

    def extend_tokens(self, tokens: Tensor) -> Tensor:
        """Append [batch, new], and return all tokens so far. It comes before `extend`, for tables of bigrams."""
        if self._tokens is None:
            self._tokens = tokens.new_zeros(len(tokens), self.capacity)
        stop = self.length + tokens.shape[1]
        self._tokens[:, self.length : stop] = tokens
        return self._tokens[:, :stop]

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Append [rows, heads, new, head_dim], and return all keys and values so far."""
        rows, heads, new, head_dim = k.shape
        start, stop = self.length, self.length + new
        if stop > self.capacity:
            raise ValueError(f"The cache holds {self.capacity} positions, not {stop}.")
        if self._store is None:
            self._store = k.new_empty(2, rows, heads, self.capacity, head_dim)
        self._store[0, :, :, start:stop], self._store[1, :, :, start:stop] = k, v
        self.length = stop
        return self._store[0, :, :, :stop], self._store[1, :, :, :stop]
