"""The sampled softmax, as a smaller head that any backend of the loss can take in place of the whole one.

Of V classes it keeps `size`: the m that are targets, and others drawn uniformly without replacement. Each drawn class
stands for (V - m) / (size - m) classes, so its logit gains the log of that, which makes the softmax's sum unbiased.

The tokens of an optimizer step form groups, in the order of its rows. Each group has one sample.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from losses.reference import IGNORE_INDEX

GROUP_TOKENS = 32768  # the most that share one sample. In English they hold about 7,200 of GPT-2's tokens
BIAS_CHANNELS = 16  # fp8 products take widths in multiples of 16


class Sample(NamedTuple):
    states: Tensor
    weight: Tensor
    targets: Tensor


class Draw(NamedTuple):
    """What decides a group's sample. Both are [V]."""

    counts: Tensor  # how often each class is a target
    noise: Tensor  # uniform from 0 to 1


def group_size(tokens: int) -> int:
    """The size of as few groups as `GROUP_TOKENS` allows, as even as can be."""
    return math.ceil(tokens / math.ceil(tokens / GROUP_TOKENS))


def sample_head(states: Tensor, weight: Tensor, targets: Tensor, size: int, draw: Draw | None = None) -> Sample:
    """states [tokens, width], weight [V, width] -> [tokens, width + 16], [size, width + 16] and the new targets.

    `draw` is that of the group which these tokens belong to. Without it, they are a group of their own.
    If the targets alone are more than `size` classes, the rarest are ignored. No shape depends on the data.
    """
    classes = len(weight)
    device = weight.device
    valid = targets != IGNORE_INDEX
    targets = targets.long() * valid
    counts = torch.zeros(classes, device=device).index_add_(0, targets, valid.float())
    if draw is None:
        noise = torch.rand(classes, device=device)
    else:
        noise = draw.noise
        counts = torch.maximum(counts, draw.counts)  # an objective may have other targets than the batch

    kept = (counts + noise).topk(size, sorted=False).indices
    new_class = targets.new_full((classes,), IGNORE_INDEX)
    new_class.scatter_(0, kept, torch.arange(size, device=device))
    present = counts.count_nonzero()
    stands_for = (classes - present).clamp(min=1) / (size - present).clamp(min=1)
    is_drawn = counts[kept] == 0
    bias = is_drawn * stands_for.log()

    # The bias enters the product as constant channels of the states. They differ, so that fp8's rounding
    # partly averages out. About 0.02 of it remains, or 2% of a drawn class's weight.
    exponents = torch.arange(BIAS_CHANNELS, device=device) / BIAS_CHANNELS
    constants = (4 * 2**exponents).to(states.dtype)
    bias_weights = bias[:, None] / (BIAS_CHANNELS * constants.float())
    return Sample(
        states=torch.cat([states, constants.repeat(len(states), 1)], 1),
        weight=torch.cat([weight.index_select(0, kept), bias_weights.to(weight.dtype)], 1),
        targets=torch.where(valid, new_class[targets], IGNORE_INDEX),
    )


class StepDraws:
    """Gives each token the draw that it would have if one rank took the whole step in one micro-batch.

    `shape` is [micro_batches, rows, length] of this rank's targets. `rows` says which of the step's rows they are:
    `range(rank, global_batch_size, ranks)`. Any further ones are padding.

    All micro-batches are cut at the same places, such that no piece holds tokens of two groups, and the pieces'
    draws always lie in the same memory. So one CUDA graph serves them all.
    """

    def __init__(self, shape: torch.Size, rows: range, classes: int, device: torch.device) -> None:
        self.shape = shape
        self.rows = rows
        self.classes = classes
        micro_batches, micro_rows, length = shape
        step_tokens = rows.stop * length
        self.groups = math.ceil(step_tokens / group_size(step_tokens))

        row_numbers = rows.start + rows.step * torch.arange(micro_batches * micro_rows)
        positions = row_numbers[:, None] * length + torch.arange(length)
        token_groups = (positions // group_size(step_tokens)).clamp(max=self.groups - 1).view(micro_batches, -1)
        group_changes = (token_groups[:, 1:] != token_groups[:, :-1]).any(0)
        starts = [0, *(group_changes.nonzero().flatten() + 1).tolist()]
        self.sizes = [end - start for start, end in pairwise([*starts, micro_rows * length])]

        self._token_groups = token_groups.flatten().to(device)
        self._piece_groups = token_groups[:, starts].to(device)
        self._of_groups = torch.empty(self.groups, 2, classes, device=device)
        self._of_pieces = torch.empty(len(starts), 2, classes, device=device)
        self.pieces = [Draw(counts, noise) for counts, noise in self._of_pieces]

    def fits(self, targets: Tensor, classes: int) -> bool:
        """Whether these are the sizes of a micro-batch and of the head that the draws are for."""
        return targets.numel() == self.shape[1:].numel() and classes == self.classes

    def draw(self, targets: Tensor) -> None:
        """Every rank must call this, with its targets of the whole step. The noise is rank 0's."""
        targets = targets.flatten()
        valid = targets != IGNORE_INDEX
        counts = torch.zeros(self.groups * self.classes, device=targets.device)
        counts.index_add_(0, self._token_groups * self.classes + targets * valid, valid.float())
        noise = torch.stack([torch.rand(self.classes, device=targets.device) for _ in range(self.groups)])
        if self.rows.step > 1:
            dist.all_reduce(counts)
            dist.broadcast(noise, src=0)
        torch.stack([counts.view_as(noise), noise], dim=1, out=self._of_groups)

    def select(self, micro_batch: int) -> None:
        """Make `pieces` those of that micro-batch."""
        torch.index_select(self._of_groups, 0, self._piece_groups[micro_batch], out=self._of_pieces)
