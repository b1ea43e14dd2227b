"""Clipping, fp16 loss scaling and the skipping of bad steps, decided on the device from one norm."""

import math

import torch
from torch import Tensor

from model.backends.private import update_loss_scale
from model.backends.sharding import norms

_INITIAL_LOSS_SCALE = 2.0**16
_STEPS_TO_DOUBLE_SCALE = 2000
_SPIKE_MEMORY = 20  # steps that the usual norm averages over, and that pass before the rule applies


class GradientGuard:
    """Turns a step's gradients into the `divisor` and `skip` that the optimizer applies in its own pass.

        norm    = |gradients| / loss_scale
        divisor = loss_scale * max(1, norm / clip)
        skip    = norm is not finite, or norm > spike_factor * (running mean of the norm)

    A spike enters the mean cut to its limit, so one spike hardly moves it and a lasting rise is soon accepted.
    With `scale_loss` the scale halves at each overflow and doubles after 2000 steps without one.
    """

    def __init__(self, clip: float | None, spike_factor: float | None, scale_loss: bool, device: torch.device) -> None:
        self.clip = clip
        self.spike_factor = spike_factor
        self.scale_loss = scale_loss
        # The tensors are the state that a checkpoint holds, under these names.
        self.loss_scale = torch.full((), _INITIAL_LOSS_SCALE, device=device)
        self.steps_at_scale = torch.zeros((), dtype=torch.int32, device=device)
        self.usual_norm = torch.zeros((), device=device)
        self.norms_seen = torch.zeros((), device=device)
        self.skipped = torch.zeros((), device=device)
        self.skipped_in_a_row = torch.zeros((), device=device)

    def __call__(self, gradients: list[Tensor]) -> tuple[Tensor, Tensor | None, Tensor]:
        """(norm, divisor, skip), each 0-d fp32. The divisor is None when it would always be 1."""
        norm = torch.linalg.vector_norm(norms(gradients, gradients[0]))
        if self.scale_loss:
            norm = norm / self.loss_scale
        is_finite = norm < math.inf  # false for NaN too
        divisor = self._divisor(norm)
        if self.scale_loss:
            update_loss_scale(self.loss_scale, self.steps_at_scale, (~is_finite).float(), _STEPS_TO_DOUBLE_SCALE)

        is_good = is_finite
        if self.spike_factor is not None:
            is_good = is_finite & self._is_usual(norm, is_finite, self.spike_factor)
        skip = (~is_good).float()
        self.skipped += skip
        self.skipped_in_a_row.add_(1).mul_(skip)
        return norm, divisor, skip

    def _divisor(self, norm: Tensor) -> Tensor | None:
        if self.clip is None:
            return self.loss_scale.clone() if self.scale_loss else None
        clipping = (norm / self.clip).clamp_(min=1.0)
        return clipping * self.loss_scale if self.scale_loss else clipping

    def _is_usual(self, norm: Tensor, is_finite: Tensor, spike_factor: float) -> Tensor:
        """Whether the norm is no spike. A finite one enters the running mean."""
        limit = torch.where(self.norms_seen < _SPIKE_MEMORY, math.inf, spike_factor * self.usual_norm)
        counted = torch.where(is_finite, torch.minimum(norm, limit), self.usual_norm)
        self.norms_seen += is_finite
        self.usual_norm += (counted - self.usual_norm) / self.norms_seen.clamp(1, _SPIKE_MEMORY)
        return norm <= limit

    def state_dict(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, value in self.state_dict().items():
            value.copy_(state[name])
