"""From logits to the next token. The random numbers come from the host, so neither batch nor device changes them."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from model.settings import Count, NonNegative, Rule, Settings

MAX_TOKENS = 1 << 17  # of a prompt and its continuation


@dataclass(frozen=True)
class Sampling(Settings):
    """Divide the logits by `temperature` (0 is greedy), keep the `top_k` largest, then the `top_p` of their mass."""

    max_new_tokens: Annotated[int, Rule(f"a whole number from 0 to {MAX_TOKENS - 1}", ge=0, lt=MAX_TOKENS)] = 128
    temperature: NonNegative = 0.0
    top_k: Count | None = None
    top_p: Annotated[float, Rule("above 0 and at most 1", gt=0, le=1)] | None = None
    seed: int = 0

    def probabilities(self, logits: Tensor) -> Tensor:
        """What the next token is drawn from, [batch, vocabulary]."""
        logits = logits.double()
        if self.top_k and self.top_k < logits.shape[1]:
            smallest_kept = logits.topk(self.top_k).values[:, -1:]
            logits = logits.masked_fill(logits < smallest_kept, -math.inf)
        shifted = logits - logits.amax(1, keepdim=True)  # or a tiny temperature would overflow
        probabilities = (shifted / self.temperature).softmax(1)
        if self.top_p and self.top_p < 1:
            ranked, order = probabilities.sort(descending=True, stable=True)
            mass_before = ranked.cumsum(1) - ranked
            kept = ranked * (mass_before < self.top_p)
            probabilities = probabilities.scatter(1, order, kept)
        return probabilities / probabilities.sum(1, keepdim=True)

    def pick(self, logits: Tensor, draws: Tensor) -> Tensor:
        """The token at which the summed probabilities reach each of `draws` [batch, 1]. It never waits for a GPU."""
        logits = logits.nan_to_num()  # a diverged model still gets valid ids
        if not self.temperature:
            return logits.argmax(1)
        totals = self.probabilities(logits).cumsum(1)
        return torch.searchsorted(totals, draws * totals[:, -1:])[:, 0]

    def choose(self, logits: Tensor, streams: Sequence[random.Random]) -> Tensor:
        """One token for each sequence, which draws from its own stream."""
        draws = draw(streams, 1).to(logits.device)
        return self.pick(logits, draws)


def draw(streams: Sequence[random.Random], count: int) -> Tensor:
    """[batch, count] numbers above 0 and at most 1."""
    numbers = [[1 - stream.random() for _ in range(count)] for stream in streams]
    return torch.tensor(numbers, dtype=torch.float64)
