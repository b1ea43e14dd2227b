"""Linear cross-entropy with z-loss, and token log-probabilities, on top of the chunked pass over the head."""

import importlib.util
import math
from typing import Any

import torch
from torch import Tensor, nn

from losses.chunked import head_pass
from losses.reference import IGNORE_INDEX

CHUNK_ROWS = 4096  # smaller chunks leave an H100's products short of full speed
FP16_BOOST = 1024.0  # a probability of 1 / 50304 is below fp16's smallest normal number
HAS_TRITON = importlib.util.find_spec("triton") is not None


def default_path(device: torch.device, dtype: torch.dtype | None = None) -> str:
    if device.type != "cuda" or not HAS_TRITON or torch.cuda.get_device_capability(device) < (7, 5):
        return "torch"
    hopper = torch.version.hip is None and torch.cuda.get_device_capability(device)[0] == 9
    return "triton fused" if hopper and dtype == torch.bfloat16 else "triton"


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


class LinearCrossEntropy(nn.Module):
    """The two functions above with a run's settings. `prepare` fixes the implementation, and names it."""

    def __init__(
        self,
        z_loss_coefficient: float | None = 1e-4,
        backend: str = "auto",
        chunk_rows: int = CHUNK_ROWS,
        fp8: bool = False,
    ) -> None:
        super().__init__()
        z = 0.0 if z_loss_coefficient is None else z_loss_coefficient
        if type(z) not in (int, float) or not 0 <= z < math.inf:
            raise ValueError(f"loss.z_loss_coefficient={z} cannot work: it must be a number, at least 0.")
        if backend not in ("auto", "triton", "torch"):
            raise ValueError(f"loss.backend={backend} cannot work: it must be one of auto, triton, torch.")
        if type(chunk_rows) is not int or chunk_rows < 1:
            raise ValueError(f"loss.chunk_rows={chunk_rows} cannot work: it must be a whole number above 0.")
        if not isinstance(fp8, bool):
            raise ValueError(f"loss.fp8={fp8} cannot work: it must be true or false.")
        self.z_loss_coefficient, self.backend, self.chunk_rows, self.fp8 = z, backend, chunk_rows, fp8
        self.path: str | None = None

    def prepare(self, device: torch.device, dtype: torch.dtype) -> str:
        path = "torch" if self.backend == "torch" else default_path(device)
        if self.backend == "triton" and path != "triton":
            raise ValueError("loss.backend=triton needs a CUDA GPU and Triton.\nSet loss.backend=auto.")
        if self.fp8:
            if path != "triton" or dtype != torch.bfloat16 or torch.cuda.get_device_capability(device) < (8, 9):
                raise ValueError(
                    "fp8 in the loss needs Triton, bf16 and a GPU of compute capability 8.9 or more.\n"
                    "Set model.fp8=false loss.fp8=false."
                )
            path = "triton fp8"
        elif self.backend == "auto":
            path = default_path(device, dtype)
        self.path = path
        return f"{path} (chunked)"

    def forward(
        self, states: Tensor, weight: Tensor, targets: Tensor, divisor: Tensor | float | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        return linear_cross_entropy(
            states,
            weight,
            targets,
            self.z_loss_coefficient,
            divisor=divisor,
            chunk_rows=self.chunk_rows,
            path=self.path,
        )

    def token_logprobs(self, states: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        return linear_token_logprobs(states, weight, targets, chunk_rows=self.chunk_rows, path=self.path)
