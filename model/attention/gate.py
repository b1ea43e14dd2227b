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
        count = min(width, CHANNELS)
        self.heads, self.first, self.count = heads, (width - count) * last, count
        self.weight = nn.Parameter(torch.zeros(heads * count))  # flat, so that it trains as the vectors do

    def forward(self, x: Normed) -> Tensor:
        """[batch, length, heads, 1], in at least fp32."""
        weight, read = self.weight.view(self.heads, -1), slice(self.first, self.first + self.count)
        weight = weight if x.gain is None else weight * x.gain[read]
        logits = F.linear(x.values[..., read], weight.to(x.values.dtype))
        return 2 * torch.sigmoid(logits.to(torch.promote_types(logits.dtype, torch.float32)))[..., None]
