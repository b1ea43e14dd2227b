"""Continue prompts token by token, with a cache. A prompt gets the same tokens alone and in a batch."""

import random
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from model.attention.cache import KeyValueCache
from model.attention.layer import attention_layers
from model.attention.score_mods import LearnedAlibi
from model.backends.hardware import is_nvidia
from model.checks.soundness import cache_is_exact, stateless_mixer
from model.decoder import Decoder
from model.decoder import plain_decoder as plain_decoder
from model.generation.backends import for_decoding
from model.generation.sampling import MAX_TOKENS as MAX_TOKENS
from model.generation.sampling import Sampling as Sampling
from model.generation.sampling import draw
from model.generation.step import Step
from model.settings import SettingError

QUERIES_AT_ONCE = 512  # the reference attention holds a score for every query and key
STEPS_AHEAD = 8  # that a GPU is given before the host waits for their tokens
SHORT_PROMPT = 256  # tokens. Padding up to this length costs little.

Prompts = Sequence[Sequence[int]]


class Generator:
    """Decodes in `dtype`, on the decoder's device. Keep it between calls: it reuses its cache and its CUDA graphs.

    In a dtype other than that of the weights it works on a copy of them, which later training does not reach.
    `cache_checks` are those of an earlier generator of the same model, and spare trying its cache again.
    """

    def __init__(
        self, decoder: Decoder, dtype: torch.dtype | None = None, cache_checks: tuple[bool, bool] | None = None
    ) -> None:
        self.device = decoder.head_weight.device
        self.decoder, self.paths = for_decoding(decoder, dtype or decoder.dtype)
        if cache_checks is None:
            fixed = cache_is_exact(decoder, fixed=True)
            cache_checks = fixed, fixed or cache_is_exact(decoder)
        self.cache_checks = cache_checks
        self.fixed, self.cached = cache_checks
        self.paths["step"] = self._describe_step()
        self._idle: Step | None = None

    def _describe_step(self) -> str:
        if self.fixed:
            return "CUDA graph" if is_nvidia(self.device) else "eager"
        if self.cached:
            return "eager, since the model's code gives other results at a fixed shape"
        mixer = stateless_mixer(self.decoder)
        if mixer is not None:
            return f"the whole text again, since the mixer {type(mixer).__name__} keeps no state"
        return "the whole text again, since the model's code gives other results through a cache"

    def describe(self) -> str:
        return ", ".join(f"{part} {path}" for part, path in self.paths.items())

    def generate(
        self, prompts: Prompts, stop_ids: Container[int], sampling: Sampling, batch_size: int = 16, cached: bool = True
    ) -> list[list[int]]:
        """Each prompt's new tokens, without the stop id that may have ended them."""
        continuations: list[list[int]] = [[] for _ in prompts]
        for number, token in self.stream(prompts, stop_ids, sampling, batch_size, cached=cached):
            continuations[number].append(token)
        return continuations

    def stream(
        self,
        prompts: Prompts,
        stop_ids: Container[int],
        sampling: Sampling,
        batch_size: int = 16,
        dropped: Container[int] = (),
        cached: bool = True,
    ) -> Iterator[tuple[int, int]]:
        """(number of the prompt, its next token) as they come, until each has come to a stop id or `max_new_tokens`.

        A prompt is all that the model reads, so one that begins a text starts with end-of-text. The caller can end
        one early, by adding its number to `dropped`. Without `cached`, every step computes the whole text again.
        """
        streams = _random_streams(prompts, sampling)  # refuses a prompt at once, not at the first token
        if sees_its_place(self.decoder) or not self.cached:
            batch_size = 1
        steps = self._cached_steps if cached and self.cached else self._uncached_steps
        batches = _batches(prompts, batch_size) if sampling.max_new_tokens else []

        def tokens() -> Iterator[tuple[int, int]]:
            for batch in batches:
                padded, document_ids = _left_padded([prompts[n] for n in batch], self.device)
                running = batch
                for step_tokens in steps(padded, document_ids, [streams[n] for n in batch], sampling):
                    chosen = dict(zip(batch, step_tokens, strict=True))
                    running = [n for n in running if chosen[n] not in stop_ids]
                    yield from ((n, chosen[n]) for n in running)
                    running = [n for n in running if n not in dropped]
                    if not running:
                        break

        return tokens()

    @torch.no_grad()
    def _cached_steps(
        self, tokens: Tensor, document_ids: Tensor, streams: Sequence[random.Random], sampling: Sampling
    ) -> Iterator[list[int]]:
        """Each step's tokens. The prompts go through in slices, and every later token through the fixed step."""
        end = tokens.shape[1] + sampling.max_new_tokens
        step = self._idle
        self._idle = None  # two streams at once must not share it
        if step is None or not step.fits(len(tokens), end, sampling):
            del step  # frees its cache first
            step = Step(self.decoder, len(tokens), end, sampling, self.fixed)
        try:
            *_, states = feed(self.decoder, tokens, document_ids, step.cleared_caches())
            yield from step.begin(document_ids, states, draw(streams, sampling.max_new_tokens))
            while step.length < end:
                ahead = STEPS_AHEAD if step.graphed else 1
                yield from step.advance(min(ahead, end - step.length))
        finally:
            if step.waits:
                self.paths["step"] = "eager, since the model's code makes the host wait for the GPU"
            self._idle = step

    @torch.no_grad()
    def _uncached_steps(
        self, tokens: Tensor, document_ids: Tensor, streams: Sequence[random.Random], sampling: Sampling
    ) -> Iterator[list[int]]:
        """The same without a cache: the reference."""
        for _ in range(sampling.max_new_tokens):
            states = self.decoder(tokens, document_ids, alone=True)
            logits = self.decoder.logits(states[:, -1])[:, : self.decoder.config.vocab_size]
            chosen = sampling.choose(logits, streams)
            tokens = torch.cat([tokens, chosen[:, None]], 1)
            document_ids = F.pad(document_ids, (0, 1), value=1)
            yield chosen.tolist()


def sees_its_place(decoder: Decoder) -> bool:
    """Whether a text's place in a batch may change its scores: a user's score mod is told rows and columns."""
    score_mods = [layer.score_mod for layer in attention_layers(decoder)]
    return any(each is not None and type(each) is not LearnedAlibi for each in score_mods)


def feed(decoder: Decoder, tokens: Tensor, document_ids: Tensor, caches: Sequence[KeyValueCache]) -> Iterator[Tensor]:
    """The states of `tokens`, which follow those in `caches`, a slice at a time. Memory grows only with the length."""
    for part in tokens.split(QUERIES_AT_ONCE, 1):
        ids_so_far = document_ids[:, : caches[0].length + part.shape[1]]
        yield decoder(part, ids_so_far, alone=True, caches=caches)


def _batches(prompts: Prompts, size: int) -> list[list[int]]:
    """The prompts' numbers, longest first. In a batch, none is padded to over twice its length."""
    lengths = [max(len(prompt), SHORT_PROMPT) for prompt in prompts]
    batches: list[list[int]] = []
    for number in sorted(range(len(prompts)), key=lambda n: -lengths[n]):
        has_room = batches and len(batches[-1]) < size
        if has_room and lengths[batches[-1][0]] <= 2 * lengths[number]:
            batches[-1].append(number)
        else:
            batches.append([number])
    return batches


def _random_streams(prompts: Prompts, sampling: Sampling) -> list[random.Random]:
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
    return streams


def _left_padded(prompts: Prompts, device: torch.device) -> tuple[Tensor, Tensor]:
    """The tokens and their document ids."""
    longest = max(map(len, prompts))
    tokens = torch.zeros(len(prompts), longest, dtype=torch.int64)
    document_ids = torch.zeros_like(tokens, dtype=torch.int32)
    for row, prompt in enumerate(prompts):
        tokens[row, longest - len(prompt) :] = torch.tensor(prompt)
        document_ids[row, longest - len(prompt) :] = 1
    return tokens.to(device), document_ids.to(device)


def stream_tokens(
    decoder: Decoder, prompts: Prompts, end_of_text: int, sampling: Sampling, batch_size: int = 16, cached: bool = True
) -> Iterator[tuple[int, int]]:
    """`Generator.stream` for a single use."""
    return Generator(decoder).stream(prompts, {end_of_text}, sampling, batch_size, cached=cached)


def generate(
    decoder: Decoder, prompts: Prompts, end_of_text: int, sampling: Sampling, batch_size: int = 16, cached: bool = True
) -> list[list[int]]:
    """`Generator.generate` for a single use."""
    return Generator(decoder).generate(prompts, {end_of_text}, sampling, batch_size, cached)


def continuation_text(decode: Callable[[list[int]], str], prompt: Sequence[int], new: Sequence[int]) -> str:
    """The text that `new` adds to `prompt`, without a last character whose bytes are not all there yet.

    The two are decoded together, since some tokenizers drop the space that a text starts with.
    """
    whole = decode([*prompt, *new])
    return whole[len(decode([*prompt])) :].rstrip("\ufffd")
