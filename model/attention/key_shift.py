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
    head_dim = k.shape[3]
    quarter = torch.arange(head_dim, device=k.device) * 4 // head_dim
    moves = quarter % 2 == 1
    all_but_last = k[:, :-1]
    previous = F.pad(all_but_last, (0, 0, 0, 0, 1, 0)) if before is None else torch.cat([before, all_but_last], 1)
    return torch.where(has_previous & moves, previous, k)
