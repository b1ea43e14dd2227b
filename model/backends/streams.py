"""Run independent pieces of a step side by side. An optimizer's kernels are mostly too small to fill a GPU alone."""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from model.backends.cuda_graph import GraphedFunction

Item = TypeVar("Item")
Result = TypeVar("Result")


class Streams:
    """CUDA streams of `device`. Without one, the pieces run in turn. Each stream caches memory of its own."""

    def __init__(self, device: torch.device | None = None) -> None:
        self.device = device
        self._streams: list[torch.cuda.Stream] = []
        self._taken = 0  # by the calls of `map` that are under way
        self._graphs: dict[Hashable, GraphedFunction] = {}

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """No piece may write what another reads. They begin after all earlier work, and all later work waits."""
        if self.device is None:
            return [work(item) for item in items]
        first, stop = self._taken, self._taken + len(items)
        self._streams += [torch.cuda.Stream(self.device) for _ in range(len(self._streams), stop)]
        streams = self._streams[first:stop]
        current = torch.cuda.current_stream(self.device)

        results = []
        self._taken = stop
        try:
            for stream, item in zip(streams, items, strict=True):
                stream.wait_stream(current)
                with torch.cuda.stream(stream):
                    results.append(work(item))
        finally:
            self._taken = first
            for stream in streams:
                current.wait_stream(stream)
        return results

    def graphed(self, key: Hashable, function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """For a piece to call in place of a pure function, sparing the host its launches. `key` names that call."""
        if self.device is None:
            return function
        return self._graphs.setdefault(key, GraphedFunction(function))


IN_TURN = Streams()
