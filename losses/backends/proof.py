"""The trial that a backend of the loss must pass: reference.py's results and gradients, on a small input."""

from collections.abc import Callable

import torch
from torch import Tensor

from losses.backends import Backend
from losses.reference import IGNORE_INDEX, reference_cross_entropy, reference_token_logprobs
from model.backends.proof import Mismatch, Results, compare, trial
from model.decoder import Decoder

TOKENS = 64
Z = 0.01  # large enough to show
LOGIT_SIZES = (1.0, 6.0)  # ordinary and large, as a backend's tolerances are listed
CPU_TOLERANCE = 1e-4  # in fp32

Loss = Callable[..., tuple[Tensor, Tensor, Tensor]]
Logprobs = Callable[..., Tensor]


def mismatch(
    loss: Loss,
    logprobs: Logprobs,
    backend: Backend,
    device: torch.device,
    dtype: torch.dtype,
    shape: tuple[int, int] | None,
) -> str | None:
    """How the two functions differ from the reference, as a clause, or None. A kernel is tried on a head of `shape`."""
    if backend.capabilities is None:  # the same code on any device, so it is tried where that is exact and quick
        device, dtype, shape = torch.device("cpu"), torch.float32, None
    vocab, width = shape or (256, 64)
    is_exact = dtype == torch.float32 and device.type == "cpu"
    try:
        with trial(device), torch.compiler.set_stance("force_eager"):
            for size, tolerance in zip(LOGIT_SIZES, backend.tolerances, strict=False):
                states, weight, targets = _inputs(vocab, width, size, device, dtype)
                fast = _results(loss, logprobs, states, weight, targets)
                plain = _results(reference_cross_entropy, reference_token_logprobs, states.float(), weight, targets)
                compare(fast, plain, CPU_TOLERANCE if is_exact else tolerance)
    except Mismatch as error:
        return str(error)
    return None


@torch.no_grad()
def head_mismatch(decoder: Decoder) -> str | None:
    """Every backend takes the logits to be states @ head_weight.T. This looks at small ones and at very large ones."""
    weight = decoder.head_weight
    directions = torch.randn(4, weight.shape[1], generator=torch.Generator().manual_seed(0), device="cpu").to(weight)
    states = directions * weight.new_tensor([[1.0], [10.0], [100.0], [1000.0]])
    logits = decoder.logits(states[None])[0]
    product = states @ weight.T
    if logits.shape != product.shape or ((logits - product).norm(dim=1) > 2e-3 * product.norm(dim=1)).any():
        return "Decoder.logits is more than a product with the head"
    return None


def _inputs(
    vocab: int, width: int, size: float, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """States in `dtype`, an fp32 head that `dtype` holds exactly, and targets. The logits have about that `size`."""
    states = torch.randn(TOKENS, width, device=device).to(dtype)
    weight = torch.randn(vocab, width, device=device).mul_(size * width**-0.5).to(dtype)
    targets = torch.randint(vocab, (TOKENS,), device=device)
    targets[::2] = (states[::2] @ weight.T).argmax(1)  # as a trained model's often are
    targets[1::8] = IGNORE_INDEX
    return states, weight.float(), targets


def _results(loss: Loss, logprobs: Logprobs, states: Tensor, weight: Tensor, targets: Tensor) -> Results:
    inputs = (states.detach().requires_grad_(), weight.detach().requires_grad_())
    objective, cross_entropy, z_loss = loss(*inputs, targets, Z)
    # As under a loss scale, or fp16 would round the gradients away.
    grad_states, grad_weight = torch.autograd.grad(objective * 1024, inputs)
    return {
        "objective": objective.detach(),
        "cross-entropy": cross_entropy,
        "z-loss": z_loss,
        "log-probability": logprobs(states, weight, targets),
        "gradient of the states": grad_states,
        "gradient of the head": grad_weight,
    }
