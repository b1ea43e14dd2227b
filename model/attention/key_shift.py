"""Key shift: half of each key's channels come from the token before it.

One head can then find what followed an earlier occurrence of the current token, which otherwise takes two layers.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def follows(document_ids: Tensor) -> Tensor:
    """Whether each token has one before it in its document, [rows, length, 1, 1]."""
    return F.pad(document_ids[:, 1:] == document_ids[:, :-1], (1, 0))[:, :, None, None]


def shift_keys(k: Tensor, has_previous: Tensor, before: Tensor | None = None) -> Tensor:
    """k is [rows, length, heads, head_dim]. The second and fourth quarters move, which keeps RoPE's pairs together.

    `before` is the key before the first, which a cache keeps.
    """
    moves = torch.arange(k.shape[3], device=k.device) * 4 // k.shape[3] % 2 == 1
    previous = F.pad(k[:, :-1], (0, 0, 0, 0, 1, 0)) if before is None else torch.cat([before, k[:, :-1]], 1)
    return torch.where(has_previous & moves, previous, k)
