"""A learned factor for each head and token, read from a few channels of the layer's input."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.linear import Normed

CHANNELS = 16


class HeadGate(nn.Module):
    """2 sigmoid(G x), where x is the input's first or last 16 channels. G starts at 0, so the factor starts at 1."""

    def __init__(self, width: int, heads: int, last: bool = False) -> None:
        super().__init__()
        self.heads = heads
        self.count = min(width, CHANNELS)
        self.first = width - self.count if last else 0
        self.weight = nn.Parameter(torch.zeros(heads * self.count))  # flat, so that it trains as the vectors do

    def forward(self, x: Normed) -> Tensor:
        """[batch, length, heads, 1], in at least fp32."""
        channels = slice(self.first, self.first + self.count)
        weight = self.weight.view(self.heads, -1)
        if x.gain is not None:
            weight = weight * x.gain[channels]
        logits = F.linear(x.values[..., channels], weight.to(x.values.dtype))
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return 2 * torch.sigmoid(logits)[..., None]
