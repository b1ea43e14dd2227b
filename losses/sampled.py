"""The sampled softmax, as a smaller head that any backend of the loss can take in place of the whole one.

Of V classes it keeps `size`: the m that are targets, and others drawn uniformly without replacement. Each drawn class
stands for (V - m) / (size - m) classes, so its logit gains the log of that, which makes the softmax's sum unbiased.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from losses.reference import IGNORE_INDEX

GROUP_TOKENS = 32768  # that share one sample. In English they hold about 7,200 of GPT-2's tokens
BIAS_CHANNELS = 16  # fp8 products take widths in multiples of 16


class Sample(NamedTuple):
    states: Tensor
    weight: Tensor
    targets: Tensor


def sample_head(states: Tensor, weight: Tensor, targets: Tensor, size: int) -> Sample:
    """states [tokens, width], weight [V, width] -> [tokens, width + 16], [size, width + 16] and the new targets.

    If the targets alone are more than `size` classes, the rarest are ignored. No shape depends on the data.
    """
    classes, valid, device = len(weight), targets != IGNORE_INDEX, weight.device
    targets = targets.long() * valid
    counts = torch.zeros(classes, device=device).index_add_(0, targets, valid.float())
    kept = (counts + torch.rand(classes, device=device)).topk(size, sorted=False).indices
    places = targets.new_full((classes,), IGNORE_INDEX).scatter_(0, kept, torch.arange(size, device=device))
    present = counts.count_nonzero()
    bias = (counts[kept] == 0) * ((classes - present).clamp(min=1) / (size - present).clamp(min=1)).log()

    # The bias enters the product as constant channels of the states. They differ, so that fp8's rounding
    # partly averages out. About 0.02 of it remains, or 2% of a drawn class's weight.
    constants = (4 * 2 ** (torch.arange(BIAS_CHANNELS, device=device) / BIAS_CHANNELS)).to(states.dtype)
    shares = bias[:, None] / (BIAS_CHANNELS * constants.float())
    return Sample(
        torch.cat([states, constants.expand(len(states), -1)], 1),
        torch.cat([weight.index_select(0, kept), shares.to(weight.dtype)], 1),
        torch.where(valid, places[targets], IGNORE_INDEX),
    )
