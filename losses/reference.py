"""The losses, written out over whole logits. This is the definition that every backend is held to."""

from collections.abc import Callable

import torch
from torch import Tensor

IGNORE_INDEX = -100

Head = Callable[[Tensor], Tensor]  # states -> logits, for a model whose head is more than a product


def _scores(states: Tensor, weight: Tensor, targets: Tensor, ignore: int, head: Head | None) -> tuple[Tensor, Tensor]:
    """Each token's log-probability of its target and its log-sum-exp, both 0 where the target is ignored."""
    logits = states @ weight.to(states.dtype).T if head is None else head(states)
    logits = logits.to(torch.promote_types(states.dtype, torch.float32))
    valid = targets != ignore
    lse = logits.logsumexp(-1)
    picked = logits.gather(-1, (targets * valid)[..., None]).squeeze(-1)
    return (picked - lse) * valid, lse * valid


def reference_token_logprobs(
    states: Tensor, weight: Tensor, targets: Tensor, ignore_index: int = IGNORE_INDEX, head: Head | None = None
) -> Tensor:
    return _scores(states, weight, targets, ignore_index, head)[0]


def reference_cross_entropy(
    states: Tensor,
    weight: Tensor,
    targets: Tensor,
    z_loss_coefficient: float = 1e-4,
    ignore_index: int = IGNORE_INDEX,
    head: Head | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """(objective, cross_entropy, z_loss), as means over the valid targets. The last two are detached."""
    logprobs, lse = _scores(states, weight, targets, ignore_index, head)
    count = (targets != ignore_index).sum().clamp(min=1)
    cross_entropy = -logprobs.sum() / count
    z_loss = lse.square().sum() / count if z_loss_coefficient else torch.zeros_like(cross_entropy)
    return cross_entropy + z_loss_coefficient * z_loss, cross_entropy.detach(), z_loss.detach()
