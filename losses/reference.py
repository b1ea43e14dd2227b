"""The losses written out over whole logits. The chunked versions are tested against these."""

import torch
from torch import Tensor

IGNORE_INDEX = -100


def _scores(states: Tensor, weight: Tensor, targets: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Each row's log-probability of its target and its log-sum-exp, both 0 on ignored rows."""
    logits = (states @ weight.to(states.dtype).T).to(torch.promote_types(states.dtype, torch.float32))
    valid = targets != ignore_index
    lse = logits.logsumexp(-1)
    picked = logits.gather(-1, (targets * valid)[..., None]).squeeze(-1)
    return (picked - lse) * valid, lse * valid


def reference_token_logprobs(
    states: Tensor, weight: Tensor, targets: Tensor, ignore_index: int = IGNORE_INDEX
) -> Tensor:
    return _scores(states, weight, targets, ignore_index)[0]


def reference_cross_entropy(
    states: Tensor, weight: Tensor, targets: Tensor, z_loss_coefficient: float = 1e-4, ignore_index: int = IGNORE_INDEX
) -> tuple[Tensor, Tensor, Tensor]:
    logprobs, lse = _scores(states, weight, targets, ignore_index)
    count = (targets != ignore_index).sum().clamp(min=1)
    cross_entropy = -logprobs.sum() / count
    z_loss = lse.square().sum() / count if z_loss_coefficient else torch.zeros_like(cross_entropy)
    return cross_entropy + z_loss_coefficient * z_loss, cross_entropy.detach(), z_loss.detach()
