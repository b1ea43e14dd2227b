"""Run a trained decoder over packed rows, on the fastest path that the device has, and sum its loss over documents."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from capstan.inference.trained import Trained
from data.batches import ScoringBatches
from data.store.tokens import Documents
from losses import IGNORE_INDEX, LinearCrossEntropy
from model import DecoderConfig
from model.attention.backends.support import obstacle
from model.attention.cache import KeyValueCache
from model.backends.hardware import DTYPES
from model.checks.soundness import keys_and_values_suffice
from model.generation.generator import feed

FAST_BACKENDS = ("triton", "flex")  # Flex comes second because it must be compiled
BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}
POSITION_BINS = 40
LONG_ROW = 8192

T = TypeVar("T")


def with_fast_attention(config: DecoderConfig, device: torch.device, dtype: torch.dtype) -> DecoderConfig:
    """For a model that is not trained: no dropout, and the first of `FAST_BACKENDS` that can run it."""
    config = replace(config, attention=replace(config.attention, dropout=0.0))
    able = (name for name in FAST_BACKENDS if not obstacle(name, config, device, dtype))
    backend: Any = next(able, "reference")
    return replace(config, attention=replace(config.attention, backend=backend))


class Scorer:
    """Takes over `trained.decoder`."""

    def __init__(self, trained: Trained, precision: str = "auto", batch_size: int | None = None) -> None:
        self.decoder, self.batch_size = trained.decoder, batch_size
        self.device = device = self.decoder.head_weight.device
        precision = trained.precision(precision)
        dtype = DTYPES[precision]

        self.decoder.config = with_fast_attention(self.decoder.config, device, dtype)
        paths, self.loss = self.decoder.prepare(device, dtype, strict=False), LinearCrossEntropy()
        self.backend, loss = paths.attention, self.loss.prepare(device, dtype, self.decoder, train=False)
        self.in_slices = self.backend == "reference" and keys_and_values_suffice(self.decoder)
        loss = loss.removesuffix(" (chunked)")
        self.paths = {"device": str(device), "precision": precision, **paths.describe(), "loss": loss}

    def rows(self, seq_len: int) -> int:
        return self.batch_size or max(1, BATCH_TOKENS[self.device.type] // seq_len)

    @torch.no_grad()
    def states(self, inputs: Tensor, document_ids: Tensor) -> Tensor:
        """[rows, length, width], with every document computed as if it were alone."""
        inputs, document_ids = inputs.to(self.device), document_ids.to(self.device)
        if not self.in_slices:
            return self.decoder(inputs, document_ids, alone=True)
        used = int(document_ids.count_nonzero(1).max())
        caches = [KeyValueCache(used) for _ in self.decoder.blocks]
        states = torch.cat(list(feed(self.decoder, inputs[:, :used], document_ids, caches)), 1)
        return torch.nn.functional.pad(states, (0, 0, 0, inputs.shape[1] - used))

    @torch.no_grad()
    def logprobs(self, states: Tensor, targets: Tensor) -> Tensor:
        """Each target's log-probability, in fp64 on the CPU, and 0 where there is none."""
        scored = targets != IGNORE_INDEX
        picked = self.loss.token_logprobs(
            states[scored.to(self.device)], self.decoder.head_weight, targets[scored].to(self.device)
        )
        return torch.zeros(targets.shape, dtype=torch.float64).masked_scatter(scored, picked.cpu().double())


@dataclass
class Score:
    """Summed cross-entropy and targets. Bin b holds the positions from 2^(b-1) up to 2^b in their document."""

    bytes: int
    nats: Tensor = field(default_factory=lambda: torch.zeros(POSITION_BINS, dtype=torch.float64))
    targets: Tensor = field(default_factory=lambda: torch.zeros(POSITION_BINS, dtype=torch.int64))

    def __add__(self, other: "Score") -> "Score":
        return Score(self.bytes + other.bytes, self.nats + other.nats, self.targets + other.targets)

    def figures(self) -> dict[str, Any]:
        loss = self.nats.sum() / self.targets.sum()
        return {
            "loss": loss.item(),
            "perplexity": loss.exp().item(),
            "bits_per_byte": (self.nats.sum() / math.log(2) / self.bytes).item() if self.bytes else None,
            "tokens": int(self.targets.sum()),
            "bytes": self.bytes or None,
        }

    def by_position(self) -> list[dict[str, Any]]:
        bins = enumerate(zip(self.nats.tolist(), self.targets.tolist(), strict=True))
        return [
            {"first": 2**b // 2, "last": 2**b - 1, "loss": nats / count, "tokens": count}
            for b, (nats, count) in bins
            if count
        ]


def row_length(seq_len: int, longest: int) -> int:
    """Short texts are not packed into the whole of a very long context, where attention would cost far more."""
    return min(seq_len, max(LONG_ROW, 1 << (longest - 1).bit_length()))


def score_documents(scorer: Scorer, documents: Documents, size: int, seq_len: int) -> Score:
    """Score as validation does: every target once, in windows of `seq_len` from each document's start."""
    if scorer.backend == "flex":
        torch.compiler.reset()  # each length is a compile, and Dynamo allows only a few
    score = Score(size)
    length = row_length(seq_len, int(documents.lengths.max(initial=1)))
    rows = scorer.rows(length)
    batches = ScoringBatches([documents], length, rows)
    edges = 2 ** torch.arange(POSITION_BINS)
    for number in progress(range(len(batches)), f"Scoring in windows of {seq_len:,}"):
        batch = batches[number]
        logprobs = scorer.logprobs(scorer.states(batch["inputs"], batch["document_ids"]), batch["targets"])
        filled = range(number * rows, min((number + 1) * rows, int(batches.starts[-1])))
        windows = [window for row in filled for window in batches.layouts[0](row)]
        positions = torch.cat([torch.arange(begin, begin + length) for _, begin, length in windows])
        scored = batch["targets"] != IGNORE_INDEX
        bins = torch.bucketize(positions[scored[batch["document_ids"] > 0]], edges, right=True)
        score.nats.index_add_(0, bins, -logprobs[scored])
        score.targets += bins.bincount(minlength=POSITION_BINS)
    return score


def progress(items: Sequence[T], description: str) -> Iterable[T]:
    """A bar on a terminal, and one line elsewhere."""
    console = Console(stderr=True, highlight=False)
    if console.is_terminal:
        return track(items, description, console=console, transient=True)
    console.print(description)
    return items
