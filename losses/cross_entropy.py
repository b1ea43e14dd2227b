"""The loss of a run: the functions of functional.py with its settings, on a backend that has passed its trial."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Literal

import torch
from torch import Tensor, nn

from losses.backends import BACKENDS, choose
from losses.backends import HAS_TRITON as HAS_TRITON
from losses.backends.proof import head_mismatch, mismatch
from losses.functional import CHUNK_ROWS, linear_cross_entropy, linear_token_logprobs
from losses.functional import FP16_BOOST as FP16_BOOST
from losses.reference import IGNORE_INDEX, Head, reference_cross_entropy, reference_token_logprobs
from losses.sampled import Draw, StepDraws, group_size, sample_head
from model.backends.choice import settle
from model.backends.proof import Mismatch
from model.decoder import Decoder
from model.settings import Count, NonNegative, Rule, SettingError, require

LossError = SettingError
SampleSize = Annotated[int | None, Rule("a multiple of 128, or null")]
Losses = tuple[Tensor, Tensor, Tensor]  # objective, cross-entropy, z-loss


class LinearCrossEntropy(nn.Module):
    """The head and its loss. `prepare` fixes the backend, and names it.

    With `sampled_softmax`, a loss that is trained on covers only that many classes of a larger head: see sampled.py.
    """

    def __init__(
        self,
        z_loss_coefficient: float | None = 1e-4,
        backend: str = "auto",
        chunk_rows: int = CHUNK_ROWS,
        fp8: bool = False,
        sampled_softmax: int | None = None,
    ) -> None:
        super().__init__()
        self.z_loss_coefficient = 0.0 if z_loss_coefficient is None else z_loss_coefficient
        self.backend = backend
        self.chunk_rows = chunk_rows
        self.fp8 = fp8
        self.sampled_softmax = sampled_softmax
        require("loss.z_loss_coefficient", self.z_loss_coefficient, NonNegative)
        require("loss.backend", backend, Literal["auto", "triton", "torch"])
        require("loss.chunk_rows", chunk_rows, Count)
        require("loss.fp8", fp8, bool)
        require("loss.sampled_softmax", sampled_softmax, SampleSize)
        if sampled_softmax is not None and (sampled_softmax <= 0 or sampled_softmax % 128):
            raise SettingError(
                f"loss.sampled_softmax must be a multiple of 128, or null. Got loss.sampled_softmax={sampled_softmax}."
            )

        self.path: str | None = None  # the backend's name
        self._head: Head | None = None  # the decoder's logits, if they are more than a product
        self._classes = 0  # of the decoder's head
        self._draws: StepDraws | None = None
        self._dropped: Tensor | None = None

    def choose(self, device: torch.device, dtype: torch.dtype | None) -> str:
        """The backend that the settings ask for. It runs no kernel. Without a dtype, it is one for scoring alone."""
        return choose(device, dtype, self.backend, self.fp8).name

    def prepare(
        self, device: torch.device, dtype: torch.dtype, decoder: Decoder | None = None, train: bool = True
    ) -> str:
        """Take that backend if it passes its trial, and else reference.py. Returns a line that says which."""
        wanted = choose(device, dtype if train else None, self.backend, self.fp8)
        self._classes = 0
        self._head = None
        self._draws = None
        is_sampled = False
        if decoder is not None:
            self._classes = len(decoder.head_weight)
            is_sampled = train and self.samples(self._classes)
            reason = head_mismatch(decoder)
            if reason:
                if is_sampled:
                    raise SettingError(
                        f"loss.sampled_softmax is refused, since {reason}.\nSet loss.sampled_softmax=null."
                    )
                self._head = decoder.logits

        # `torch` asks for plain PyTorch, and the reference is that too.
        strict = self.backend != "torch"
        prove = partial(_prove, device=device, dtype=dtype, decoder=decoder)
        self.path, left = settle("loss", wanted, prove, "reference", strict)

        self._reference = reference_cross_entropy
        line = self.path
        if self.path != "reference":
            line += " (chunked)"
        elif train and BACKENDS["triton"].runs(device, dtype):
            self._reference = torch.compile(reference_cross_entropy, dynamic=False)
            line += " (compiled)"
        if is_sampled:
            line += f", sampled softmax of {self.sampled_softmax:,} in training"
        return f"{line}; {left}" if left else line

    def forward(self, states: Tensor, weight: Tensor, targets: Tensor, divisor: Tensor | float | None = None) -> Losses:
        """(objective, cross_entropy, z_loss), as `linear_cross_entropy` defines them."""
        if self.samples(len(weight)) and self.training and torch.is_grad_enabled():
            return self._sampled_loss(states, weight, targets, divisor)
        return self._full_loss(states, weight, targets, divisor)

    def token_logprobs(self, states: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        if self.path != "reference":
            return linear_token_logprobs(states, weight, targets, chunk_rows=self.chunk_rows, path=self.path)
        state_chunks = states.flatten(0, -2).split(self.chunk_rows)
        target_chunks = targets.flatten().long().split(self.chunk_rows)
        logprobs = [
            reference_token_logprobs(chunk, weight, chunk_targets, head=self._head)
            for chunk, chunk_targets in zip(state_chunks, target_chunks, strict=True)
        ]
        return torch.cat(logprobs).view(targets.shape)

    def samples(self, classes: int) -> bool:
        """Whether training on a head of that many classes takes a sampled softmax."""
        return self.sampled_softmax is not None and self.sampled_softmax < classes

    def begin_step(self, targets: Tensor, rows: range) -> None:
        """Draw an optimizer step's samples, so that they do not depend on its split. `StepDraws` has the arguments.

        Without this and `begin_micro_batch`, each call of the loss draws its own.
        """
        if not self.samples(self._classes):
            return
        if self._draws is None or self._draws.shape != targets.shape or self._draws.rows != rows:
            self._draws = StepDraws(targets.shape, rows, self._classes, targets.device)
        self._draws.draw(targets)

    def begin_micro_batch(self, index: int) -> None:
        if self._draws is not None:
            self._draws.select(index)

    def step_metrics(self) -> dict[str, Tensor]:
        """After sampled losses: their size, and the targets since the last call that found no place in a sample."""
        if self._dropped is None:
            return {}
        dropped = self._dropped.float()
        self._dropped.zero_()  # in place, since a CUDA graph adds to it
        return {
            "train/sampled_softmax": torch.tensor(float(self.sampled_softmax or 0)),
            "train/dropped_targets": dropped,
        }

    def _full_loss(self, states: Tensor, weight: Tensor, targets: Tensor, divisor: Tensor | float | None) -> Losses:
        z = self.z_loss_coefficient
        if self.path != "reference":
            return linear_cross_entropy(
                states, weight, targets, z, divisor=divisor, chunk_rows=self.chunk_rows, path=self.path
            )
        objective, cross_entropy, z_loss = self._reference(states, weight, targets.long(), z, head=self._head)
        share = 1 if divisor is None else (targets != IGNORE_INDEX).sum() / divisor
        return objective * share, cross_entropy * share, z_loss * share

    def _sampled_loss(self, states: Tensor, weight: Tensor, targets: Tensor, divisor: Tensor | float | None) -> Losses:
        valid_count = (targets != IGNORE_INDEX).sum()
        if divisor is None:
            divisor = valid_count.clamp(min=1)
        if self._dropped is None:
            self._dropped = torch.zeros_like(valid_count)
        self._dropped += valid_count

        sizes, draws = self._pieces(targets, len(weight))
        pieces = zip(states.flatten(0, -2).split(sizes), targets.flatten().split(sizes), draws, strict=True)
        parts = []
        for piece_states, piece_targets, draw in pieces:
            sample = sample_head(piece_states, weight, piece_targets, self.sampled_softmax or 0, draw)
            self._dropped -= (sample.targets != IGNORE_INDEX).sum()
            parts.append(self._full_loss(sample.states, sample.weight, sample.targets, divisor))
        objective, cross_entropy, z_loss = (sum(terms[1:], start=terms[0]) for terms in zip(*parts, strict=True))
        return objective, cross_entropy, z_loss

    def _pieces(self, targets: Tensor, classes: int) -> tuple[list[int], Sequence[Draw | None]]:
        """The sizes of the runs of tokens that share a sample, and the step's draw for each, if it has any."""
        if self._draws is not None and self._draws.fits(targets, classes):
            return self._draws.sizes, self._draws.pieces
        sizes = [len(group) for group in targets.flatten().split(group_size(targets.numel()))]
        return sizes, [None] * len(sizes)


def _prove(name: str, device: torch.device, dtype: torch.dtype, decoder: Decoder | None) -> None:
    """Raise Mismatch unless the backend `name` computes what reference.py does with the decoder's logits."""
    if name == "reference":
        return
    shape = None
    if decoder is not None:
        reason = head_mismatch(decoder)
        if reason:
            raise Mismatch(reason)
        vocab, width = decoder.head_weight.shape
        shape = (vocab, width)

    # The finer trials come first: all backends share the code around `torch`, and fp8 validates on `triton`.
    names = ["torch"]
    if name == "triton fp8":
        names.append("triton")
    if name != "torch":
        names.append(name)
    for each in names:
        loss = partial(linear_cross_entropy, path=each)
        logprobs = partial(linear_token_logprobs, path=each)
        reason = mismatch(loss, logprobs, BACKENDS[each], device, dtype, shape)
        if reason:
            raise Mismatch(reason)
