"""Continue prompts token by token, with a key/value cache. A prompt gets the same tokens alone and in a batch."""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

from model.attention.cache import KeyValueCache
from model.attention.layer import Attention
from model.attention.score_mods import LearnedAlibi
from model.config import SettingError
from model.decoder import Decoder
from model.decoder import plain_decoder as plain_decoder
from model.settings import Count, NonNegative, Rule, Settings

MAX_TOKENS = 1 << 17  # of a prompt and its continuation
QUERIES_AT_ONCE = 512  # the reference attention holds a score for every query and key


@dataclass(frozen=True)
class Sampling(Settings):
    """Divide the logits by `temperature` (0 is greedy), keep the `top_k` largest, then the `top_p` of their mass."""

    max_new_tokens: Annotated[int, Rule(f"a whole number from 0 to {MAX_TOKENS - 1}", ge=0, lt=MAX_TOKENS)] = 128
    temperature: NonNegative = 0.0
    top_k: Count | None = None
    top_p: Annotated[float, Rule("above 0 and at most 1", gt=0, le=1)] | None = None
    seed: int = 0

    def probabilities(self, logits: Tensor) -> Tensor:
        """What the next token is drawn from, [rows, vocabulary]."""
        logits = logits.double()
        if self.top_k and self.top_k < logits.shape[1]:
            logits = logits.masked_fill(logits < logits.topk(self.top_k).values[:, -1:], -math.inf)
        probabilities = ((logits - logits.amax(1, keepdim=True)) / self.temperature).softmax(1)
        if self.top_p and self.top_p < 1:
            ranked, order = probabilities.sort(descending=True, stable=True)
            probabilities = probabilities.scatter(1, order, ranked * (ranked.cumsum(1) - ranked < self.top_p))
        return probabilities / probabilities.sum(1, keepdim=True)

    def choose(self, logits: Tensor, streams: Sequence[random.Random]) -> Tensor:
        """One token a row. Each row draws from its own stream, on the host, so neither batch nor device matters."""
        if not self.temperature:
            return logits.argmax(1)
        totals = self.probabilities(logits).cumsum(1)
        draws = totals.new_tensor([[1 - stream.random()] for stream in streams])  # above 0, at most 1
        return torch.searchsorted(totals, draws * totals[:, -1:])[:, 0]


def sees_its_place(decoder: Decoder) -> bool:
    """Whether a text's place in a batch may change its scores: a user's score mod is told rows and columns."""
    score_mod = _attention_layers(decoder)[0].score_mod
    return score_mod is not None and type(score_mod) is not LearnedAlibi


def _attention_layers(decoder: Decoder) -> list[Attention]:
    return [module for module in decoder.modules() if isinstance(module, Attention)]


def feed(decoder: Decoder, tokens: Tensor, document_ids: Tensor, caches: Sequence[KeyValueCache]) -> Iterator[Tensor]:
    """The states of `tokens`, which follow those in `caches`, a slice at a time. Memory grows only with the length."""
    for part in tokens.split(QUERIES_AT_ONCE, 1):
        yield decoder(part, document_ids[:, : caches[0].length + part.shape[1]], alone=True, caches=caches)


def stream_tokens(
    decoder: Decoder,
    prompts: Sequence[Sequence[int]],
    end_of_text: int,
    sampling: Sampling,
    batch_size: int = 16,
    cached: bool = True,
) -> Iterator[tuple[int, int]]:
    """(number of the prompt, its next token) as they come, until each has come to `end_of_text` or `max_new_tokens`.

    A prompt is all that the model reads, so one that begins a text starts with `end_of_text`.
    Without `cached`, every step computes the whole text again: that is the reference.
    """
    seen: Counter[tuple[int, ...]] = Counter()
    streams = []
    for prompt in map(tuple, prompts):
        if len(prompt) + sampling.max_new_tokens > MAX_TOKENS:
            raise SettingError(
                f"A prompt of {len(prompt):,} tokens and max_new_tokens={sampling.max_new_tokens} are over the limit "
                f"of {MAX_TOKENS:,} tokens. Shorten either."
            )
        seen[prompt] += 1  # a prompt given twice gets two different samples
        streams.append(random.Random(f"{sampling.seed} {seen[prompt]} {prompt}"))
    rows = 1 if sees_its_place(decoder) else batch_size
    return (
        (batch.start + row, token)
        for batch in (slice(first, first + rows) for first in range(0, len(prompts), rows))
        for row, token in _stream_batch(decoder, prompts[batch], streams[batch], end_of_text, sampling, cached)
    )


@torch.no_grad()
def _stream_batch(
    decoder: Decoder,
    prompts: Sequence[Sequence[int]],
    streams: Sequence[random.Random],
    end_of_text: int,
    sampling: Sampling,
    cached: bool,
) -> Iterator[tuple[int, int]]:
    device, longest = decoder.head_weight.device, max(map(len, prompts))
    capacity = longest + sampling.max_new_tokens
    tokens = torch.stack([F.pad(torch.tensor(p), (longest - len(p), sampling.max_new_tokens)) for p in prompts])
    document_ids = torch.stack([torch.arange(capacity) >= longest - len(p) for p in prompts]).int()
    tokens, document_ids = tokens.to(device), document_ids.to(device)
    caches = [KeyValueCache(capacity) for _ in decoder.blocks]
    running = list(range(len(prompts)))
    for length in range(longest, capacity):
        if cached:
            *_, states = feed(decoder, tokens[:, caches[0].length : length], document_ids, caches)
        else:
            states = decoder(tokens[:, :length], document_ids[:, :length], alone=True)
        logits = decoder.logits(states[:, -1])[:, : decoder.config.vocab_size]
        tokens[:, length] = sampling.choose(logits.nan_to_num(), streams)  # a diverged model still gets valid ids
        chosen = tokens[:, length].tolist()
        running = [row for row in running if chosen[row] != end_of_text]
        if not running:
            return
        yield from ((row, chosen[row]) for row in running)


def generate(
    decoder: Decoder,
    prompts: Sequence[Sequence[int]],
    end_of_text: int,
    sampling: Sampling,
    batch_size: int = 16,
    cached: bool = True,
) -> list[list[int]]:
    """Each prompt's new tokens, without the `end_of_text` that may have ended them."""
    continuations: list[list[int]] = [[] for _ in prompts]
    for number, token in stream_tokens(decoder, prompts, end_of_text, sampling, batch_size, cached):
        continuations[number].append(token)
    return continuations


def continuation_text(decode: Callable[[list[int]], str], prompt: Sequence[int], new: Sequence[int]) -> str:
    """The text that `new` adds to `prompt`, without a last character whose bytes are not all there yet.

    The two are decoded together, since some tokenizers drop the space that a text starts with.
    """
    return decode([*prompt, *new])[len(decode([*prompt])) :].rstrip("\ufffd")
