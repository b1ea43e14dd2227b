"""The trial that a backend of the loss must pass: reference.py's results and gradients, on a small input."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from losses.backends import Backend
from losses.reference import IGNORE_INDEX, reference_cross_entropy, reference_token_logprobs

TOKENS = 64
Z = 0.01  # large enough to show


def mismatch(
    loss: Callable[..., Any],
    logprobs: Callable[..., Tensor],
    backend: Backend,
    device: torch.device,
    dtype: torch.dtype,
    shape: tuple[int, int] | None,
) -> str | None:
    """How the two functions differ from the reference, as a clause, or None. A kernel is tried on a head of `shape`."""
    if backend.capabilities is None:  # the same code on any device, so it is tried where that is exact and quick
        device, dtype, shape = torch.device("cpu"), torch.float32, None
    (vocab, width), random = shape or (256, 64), torch.Generator(device).manual_seed(0)
    with torch.inference_mode(False), torch.enable_grad(), torch.compiler.set_stance("force_eager"):
        for size, tolerance in zip((1.0, 6.0), backend.tolerances, strict=False):
            states = torch.randn(TOKENS, width, device=device, generator=random).to(dtype)
            weight = torch.randn(vocab, width, device=device, generator=random).mul_(size * width**-0.5).to(dtype)
            targets = torch.randint(vocab, (TOKENS,), device=device, generator=random)
            targets[::2], targets[1::8] = (states[::2] @ weight.T).argmax(1), IGNORE_INDEX
            fast = _results(loss, logprobs, states, weight.float(), targets)
            plain = _results(reference_cross_entropy, reference_token_logprobs, states.float(), weight.float(), targets)
            for name, truth in plain.items():
                error = ((fast[name] - truth).norm() / truth.norm()).item()
                if not error <= (1e-4 if dtype == torch.float32 and device.type == "cpu" else tolerance):
                    return f"its {name} differs from the plain code's by {100 * error:.3g}%"
    return None


def _results(loss: Any, logprobs: Any, states: Tensor, weight: Tensor, targets: Tensor) -> dict[str, Tensor]:
    inputs = states.detach().requires_grad_(), weight.detach().requires_grad_()
    objective, cross_entropy, z_loss = loss(*inputs, targets, Z)
    gradients = torch.autograd.grad(objective * 1024, inputs)  # as under a loss scale, or fp16 would round them away
    return {
        "objective": objective.detach(),
        "cross-entropy": cross_entropy,
        "z-loss": z_loss,
        "log-probability": logprobs(states, weight, targets),
        **dict(zip(("gradient of the states", "gradient of the head"), gradients, strict=True)),
    }


@torch.no_grad()
def head_mismatch(decoder: Any) -> str | None:
    """Every backend takes the logits to be states @ head_weight.T. This looks at small ones and at very large ones."""
    weight = decoder.head_weight
    states = torch.randn(4, weight.shape[1], generator=torch.Generator().manual_seed(0), device="cpu").to(weight)
    states *= states.new_tensor([[1.0], [10.0], [100.0], [1000.0]])
    plain, assumed = decoder.logits(states[None])[0], states @ weight.T
    same = plain.shape == assumed.shape and not ((plain - assumed).norm(dim=1) > 2e-3 * assumed.norm(dim=1)).any()
    return None if same else "Decoder.logits is more than a product with the head"
