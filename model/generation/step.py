"""One token's step for a batch, its sampling included. It reads and writes only tensors of fixed shape and address.

The column is a tensor, so one recording of the step, as a CUDA graph, serves every length up to its span: the columns
of the cache that it looks at. A text that outgrows the span gets a further graph, of twice that span.
"""

from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from model.attention.cache import FixedCache, KeyValueCache
from model.backends.hardware import is_nvidia
from model.backends.proof import waits_for_gpu
from model.decoder import Decoder
from model.generation.sampling import Sampling

CAPACITY_MULTIPLE = 256  # so that batches of similar lengths share a cache and its graphs
FIRST_SPAN = 1024
EAGER_SPAN_MULTIPLE = 16


class Step:
    """Without `fixed` the decoder sees the filled columns alone, for code that takes the last to be the new one."""

    def __init__(self, decoder: Decoder, batch: int, length: int, sampling: Sampling, fixed: bool = True) -> None:
        self.decoder = decoder
        self.sampling = sampling
        self.fixed = fixed
        self.graphed = fixed and is_nvidia(decoder.head_weight.device)
        self.capacity = _round_up(length, CAPACITY_MULTIPLE)
        self.caches = [KeyValueCache(self.capacity) for _ in decoder.blocks]
        self.tokens = torch.zeros(batch, self.capacity, dtype=torch.int64, device=decoder.head_weight.device)
        self.document_ids = torch.zeros_like(self.tokens, dtype=torch.int32)
        self.draws = torch.ones_like(self.tokens, dtype=torch.float64)  # each for the token of its column
        self.column = self.tokens.new_zeros(1)  # of the newest token, which is not yet in the cache
        self.length = 0  # column + 1, as the host knows it
        self.graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self.waits = False  # whether the model's code turned out to be unfit for a graph

    def fits(self, batch: int, length: int, sampling: Sampling) -> bool:
        """A recorded step holds the rule for sampling, but neither the seed nor the number of tokens."""
        rule = replace(sampling, seed=self.sampling.seed, max_new_tokens=self.sampling.max_new_tokens)
        return rule == self.sampling and batch == len(self.tokens) and length <= self.capacity

    def cleared_caches(self) -> list[KeyValueCache]:
        for cache in self.caches:
            cache.clear()
        return self.caches

    def begin(self, document_ids: Tensor, states: Tensor, draws: Tensor) -> list[list[int]]:
        """Choose the first token, from the states of prompts that are now in the caches."""
        length = document_ids.shape[1]
        self.document_ids.zero_()[:, :length] = document_ids
        self.draws[:, length : length + draws.shape[1]] = draws
        self.column.fill_(length - 1)
        self._choose(states)
        self.length = length + 1
        return self._newest(1)

    def advance(self, count: int) -> list[list[int]]:
        """The tokens of `count` further steps, as [count, batch]."""
        for _ in range(count):
            if self.graphed:
                span = max(FIRST_SPAN, 1 << (self.length - 1).bit_length())
                self._replay(min(span, self.capacity))
            elif self.fixed:
                self._step(_round_up(self.length, EAGER_SPAN_MULTIPLE))
            else:
                tokens = self.tokens[:, self.column]
                document_ids = self.document_ids[:, : self.length]
                self._choose(self.decoder(tokens, document_ids, alone=True, caches=self.caches))
            self.length += 1
        return self._newest(count)

    def _newest(self, count: int) -> list[list[int]]:
        return self.tokens[:, self.length - count : self.length].T.tolist()

    def _step(self, span: int) -> None:
        caches = [FixedCache(cache, span, self.column) for cache in self.caches]
        tokens = self.tokens.index_select(1, self.column)
        states = self.decoder(tokens, self.document_ids[:, :span], alone=True, caches=caches, column=self.column)
        self._choose(states)

    def _choose(self, states: Tensor) -> None:
        logits = self.decoder.logits(states[:, -1])[:, : self.decoder.config.vocab_size]
        self.column += 1
        chosen = self.sampling.pick(logits, self.draws.index_select(1, self.column))
        self.tokens.index_copy_(1, self.column, chosen[:, None])
        self.document_ids.index_fill_(1, self.column, 1)

    def _replay(self, span: int) -> None:
        if span in self.graphs:
            return self.graphs[span].replay()
        # This step runs eagerly, since a kernel's build and a stream's first matrix product cannot be recorded.
        stream = _side_stream(self.tokens.device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.waits = waits_for_gpu(lambda: self._step(span))
        torch.cuda.current_stream().wait_stream(stream)
        if self.waits:  # a recording that fails would leave CUDA unusable, in the middle of a run
            self.graphed = False
            return
        self.graphs[span] = torch.cuda.CUDAGraph()
        # thread_local: during training, the loader's thread may pin memory meanwhile.
        with torch.cuda.graph(self.graphs[span], stream=stream, capture_error_mode="thread_local"):
            self._step(span)


@lru_cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same, because cuBLAS keeps a workspace for each stream that it has met."""
    return torch.cuda.Stream(device)


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
