"""Zero-centred RMSNorm: x * rsqrt(mean(x^2) + eps) * (1 + weight), computed in at least fp32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from model.linear import Normed


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(_wide(x).square().mean(-1, keepdim=True) + eps)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return (x * _inverse_rms(x, eps) * (1 + _wide(weight))).to(x.dtype)


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.zeros(width))
        self.kernel: Callable[[Tensor, Tensor, float], Tensor] | None = None
        self.folds = False

    def forward(self, x: Tensor) -> Tensor:
        compute = self.kernel or rms_norm
        return compute(x, self.weight, self.eps)

    def factored(self, x: Tensor) -> Normed:
        """The same for a projection to read. With `folds`, that multiplies 1 + weight into its own matrix.

        The weight's gradient then comes from that matrix instead of a sum over all tokens, and x need not be kept.
        """
        if self.folds:
            return Normed(normalize(x, self.eps), gain=1 + _wide(self.weight))
        return Normed(self(x))

    def use(self, path: str, device: torch.device | None = None, dtype: torch.dtype = torch.float32) -> None:
        """Switch to that backend. Raises SettingError if its kernel computes something else."""
        from model.backends.norm import switch

        switch(self, path, device or self.weight.device, dtype)


class _Normalize(torch.autograd.Function):
    """Saves its output, which the next projection keeps anyway, in place of its input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float) -> Tensor:
        inverse_rms = _inverse_rms(x, eps)
        # Without `copy`, fp32 would return the product itself, and torch 2.11 compiles that to a gradient of 0.
        unit = (x * inverse_rms).to(x.dtype, copy=True)
        ctx.save_for_backward(unit, inverse_rms)
        return unit

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        unit, inverse_rms = ctx.saved_tensors
        along = (_wide(grad) * unit).mean(-1, keepdim=True)
        return ((grad - unit * along) * inverse_rms).to(grad.dtype), None


def normalize(x: Tensor, eps: float) -> Tensor:
    """RMSNorm without a weight."""
    return _Normalize.apply(x, eps)
