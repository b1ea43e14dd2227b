"""Linear cross-entropy with z-loss, and token log-probabilities, on top of the chunked pass over the head."""

import math
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from attrs import validators as v
from torch import Tensor, nn

from losses.backends import BACKENDS, default_path
from losses.backends import HAS_TRITON as HAS_TRITON
from losses.backends.chunked import head_pass
from losses.backends.proof import head_mismatch, mismatch
from losses.reference import IGNORE_INDEX, Head, reference_cross_entropy, reference_token_logprobs
from losses.sampled import GROUP_TOKENS, sample_head

CHUNK_ROWS = 4096  # smaller chunks leave an H100's products short of full speed
FP16_BOOST = 1024.0  # a probability of 1 / 50304 is below fp16's smallest normal number


def _boost(states: Tensor) -> float:
    return FP16_BOOST if states.dtype == torch.float16 else 1.0


def _scaled(grad_states: Tensor, grad_weight: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    # With no dimension, `scale` would be rounded to the states' dtype before the product.
    return torch.mul(grad_states, scale.view(1), out=torch.empty_like(grad_states)), grad_weight * scale


class _LossSums(torch.autograd.Function):
    """Sums over the valid rows. The gradients are made in the forward pass, while each chunk's logits are there."""

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        targets: Tensor,
        valid: Tensor,
        z: float,
        chunk_rows: int,
        path: str,
        train: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.boost = _boost(states)
        row_weights = valid.to(torch.promote_types(states.dtype, torch.float32)) * ctx.boost if train else None
        lse, picked, *grads = head_pass(states, weight, targets, row_weights, z, chunk_rows, path)
        ctx.save_for_backward(*grads)
        cross_entropy = torch.where(valid, lse - picked, 0).sum()
        z_loss = torch.where(valid, lse.square(), 0).sum() if z else torch.zeros_like(cross_entropy)
        ctx.mark_non_differentiable(cross_entropy, z_loss)
        return cross_entropy + z * z_loss, cross_entropy, z_loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
        grad_states, grad_weight = ctx.saved_tensors
        return *_scaled(grad_states, grad_weight, grad / ctx.boost), *[None] * 6


class _TokenLogprobs(torch.autograd.Function):
    """Each row has its own upstream gradient, so the backward pass makes the logits again."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, targets: Tensor, valid: Tensor, chunk_rows: int, path: str
    ) -> Tensor:
        ctx.save_for_backward(states, weight, targets, valid)
        ctx.chunk_rows, ctx.path = chunk_rows, path
        lse, picked, _, _ = head_pass(states, weight, targets, None, 0.0, chunk_rows, path)
        return torch.where(valid, picked - lse, 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, targets, valid = ctx.saved_tensors
        grad = torch.where(valid, grad, 0)
        scale = grad.abs().max().clamp(min=1e-30) / _boost(states)
        _, _, grad_states, grad_weight = head_pass(
            states, weight, targets, -grad / scale, 0.0, ctx.chunk_rows, ctx.path
        )
        return *_scaled(grad_states, grad_weight, scale), *[None] * 4


def _rows(states: Tensor, targets: Tensor, ignore_index: int) -> tuple[Tensor, Tensor, Tensor]:
    """States [rows, width], targets with 0 in place of the ignored ones, and which are valid."""
    if states.shape[:-1] != targets.shape:
        raise ValueError(f"States {tuple(states.shape)} need one target each, not {tuple(targets.shape)}.")
    valid = targets.flatten() != ignore_index
    return states.reshape(-1, states.shape[-1]), targets.flatten().long() * valid, valid


def linear_cross_entropy(
    states: Tensor,
    weight: Tensor,
    targets: Tensor,
    z_loss_coefficient: float = 1e-4,
    ignore_index: int = IGNORE_INDEX,
    *,
    divisor: Tensor | float | None = None,
    chunk_rows: int = CHUNK_ROWS,
    path: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """(objective, cross_entropy, z_loss) of `logits = states @ weight.T`; the last two are detached.

    cross_entropy = mean(lse - logits[target]), z_loss = mean(lse^2), objective = cross_entropy + coefficient * z_loss.
    The means are over the valid targets, or else sums over `divisor`. The products run in the dtype of `states`.
    """
    states, targets, valid = _rows(states, targets, ignore_index)
    train = torch.is_grad_enabled() and (states.requires_grad or weight.requires_grad)
    path = path or default_path(states.device, states.dtype)
    sums = _LossSums.apply(states, weight, targets, valid, float(z_loss_coefficient), chunk_rows, path, train)
    divisor = valid.sum().clamp(min=1) if divisor is None else divisor
    return sums[0] / divisor, sums[1].detach() / divisor, sums[2].detach() / divisor


def linear_token_logprobs(
    states: Tensor,
    weight: Tensor,
    targets: Tensor,
    ignore_index: int = IGNORE_INDEX,
    *,
    chunk_rows: int = CHUNK_ROWS,
    path: str | None = None,
) -> Tensor:
    """`logits[target] - lse` in fp32, in the shape of `targets`, and 0 where they are ignored. Differentiable."""
    rows, flat_targets, valid = _rows(states, targets, ignore_index)
    path = path or default_path(states.device, states.dtype)
    return _TokenLogprobs.apply(rows, weight, flat_targets, valid, chunk_rows, path).view(targets.shape)


class LossError(ValueError):
    """A loss setting that cannot work. The message names the cause and the fix."""


_SAMPLE_SIZES = range(128, 1 << 31, 128)
_NUMBER = v.not_(v.instance_of(bool)), v.instance_of((int, float)), v.lt(math.inf)
_RULES: dict[str, tuple[str, Any]] = {
    "z_loss_coefficient": ("a number, 0 or more", v.and_(*_NUMBER, v.ge(0))),
    "backend": ("one of auto, triton, torch", v.in_(("auto", "triton", "torch"))),
    "chunk_rows": ("a whole number above 0", v.and_(*_NUMBER, v.instance_of(int), v.gt(0))),
    "fp8": ("true or false", v.instance_of(bool)),
    "sampled_softmax": ("a multiple of 128, or null", v.optional(v.and_(v.instance_of(int), v.in_(_SAMPLE_SIZES)))),
}


class LinearCrossEntropy(nn.Module):
    """The two functions above with a run's settings. `prepare` fixes the backend, and names it.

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
        self.backend, self.chunk_rows, self.fp8, self.sampled_softmax = backend, chunk_rows, fp8, sampled_softmax
        for key, (says, validator) in _RULES.items():
            try:
                validator(self, SimpleNamespace(name=key), getattr(self, key))
            except (TypeError, ValueError):
                raise LossError(f"loss.{key} must be {says}. Got loss.{key}={getattr(self, key)}.") from None
        self.path: str | None = None
        self._head: Head | None = None
        self._dropped: Tensor | None = None

    def samples(self, classes: int) -> bool:
        return self.sampled_softmax is not None and self.sampled_softmax < classes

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

    def choose(self, device: torch.device, dtype: torch.dtype | None) -> str:
        """The backend that the settings ask for. It runs no kernel. Without a dtype, it is one for scoring alone."""
        name = "triton fp8" if self.fp8 else default_path(device, dtype) if self.backend == "auto" else self.backend
        if self.fp8 and (self.backend == "torch" or not BACKENDS[name].runs(device, dtype)):
            raise LossError(f"fp8 in the loss needs {BACKENDS[name].needs}.\nSet model.fp8=false loss.fp8=false.")
        if not BACKENDS[name].runs(device, dtype):
            raise LossError(f"loss.backend={name} needs {BACKENDS[name].needs}.\nSet loss.backend=auto.")
        return name

    def prepare(self, device: torch.device, dtype: torch.dtype, decoder: Any = None, train: bool = True) -> str:
        """Take that backend if it computes what reference.py does with `decoder.logits`, and else take those."""
        name = self.choose(device, dtype if train else None)
        shape = None if decoder is None else decoder.head_weight.shape
        why = None if decoder is None else head_mismatch(decoder)
        self._head = decoder.logits if why else None
        sampled = train and shape is not None and self.samples(shape[0])
        if sampled and why:
            raise LossError(f"loss.sampled_softmax is refused, since {why}.\nSet loss.sampled_softmax=null.")
        note = f", sampled softmax of {self.sampled_softmax:,} in training" if sampled else ""
        for each in dict.fromkeys(
            ("torch", "triton" if name == "triton fp8" else name, name)
        ):  # the finest trial first
            functions = partial(linear_cross_entropy, path=each), partial(linear_token_logprobs, path=each)
            why = why or mismatch(*functions, BACKENDS[each], device, dtype, shape)
        if not why:
            self.path = name
            return f"{name} (chunked){note}"
        if self.fp8 or self.backend == "triton":
            setting, fix = (
                ("loss.fp8=true", "loss.fp8=false") if self.fp8 else ("loss.backend=triton", "loss.backend=auto")
            )
            raise LossError(f"{setting} is refused: {name} does not compute this loss, since {why}.\nSet {fix}.")
        compiled = train and BACKENDS["triton"].runs(device, dtype)
        self.path = "reference"
        self._reference = torch.compile(reference_cross_entropy, dynamic=False) if compiled else reference_cross_entropy
        return f"reference{' (compiled)' * compiled}{note}; left {name}, since {why}"

    def forward(
        self, states: Tensor, weight: Tensor, targets: Tensor, divisor: Tensor | float | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        if not (self.samples(len(weight)) and self.training and torch.is_grad_enabled()):
            return self._whole(states, weight, targets, divisor)
        if self._dropped is None:
            self._dropped = targets.new_zeros((), dtype=torch.int64)
        valid, groups = (targets != IGNORE_INDEX).sum(), -(-targets.numel() // GROUP_TOKENS)
        self._dropped += valid
        parts = []
        for group, wanted in zip(states.flatten(0, -2).chunk(groups), targets.flatten().chunk(groups), strict=True):
            sample = sample_head(group, weight, wanted, self.sampled_softmax or 0)
            self._dropped -= (sample.targets != IGNORE_INDEX).sum()
            parts.append(self._whole(*sample, valid.clamp(min=1) if divisor is None else divisor))
        objective, cross_entropy, z_loss = (sum(each[1:], each[0]) for each in zip(*parts, strict=True))
        return objective, cross_entropy, z_loss

    def _whole(
        self, states: Tensor, weight: Tensor, targets: Tensor, divisor: Tensor | float | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        z, chunk_rows = self.z_loss_coefficient, self.chunk_rows
        if self.path != "reference":
            return linear_cross_entropy(
                states, weight, targets, z, divisor=divisor, chunk_rows=chunk_rows, path=self.path
            )
        objective, cross_entropy, z_loss = self._reference(states, weight, targets.long(), z, head=self._head)
        share = 1 if divisor is None else (targets != IGNORE_INDEX).sum() / divisor
        return objective * share, cross_entropy * share, z_loss * share

    def token_logprobs(self, states: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        if self.path != "reference":
            return linear_token_logprobs(states, weight, targets, chunk_rows=self.chunk_rows, path=self.path)
        chunks = zip(
            states.flatten(0, -2).split(self.chunk_rows), targets.flatten().long().split(self.chunk_rows), strict=True
        )
        return torch.cat([reference_token_logprobs(x, weight, y, head=self._head) for x, y in chunks]).view(
            targets.shape
        )
