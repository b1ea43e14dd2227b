"""A projection without bias. Its weight stays fp32 and is cast to the input's dtype for each product."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Normed(NamedTuple):
    """A norm's output, `values * gain`, with the multiplication left to the projection that reads it: `linear(*x)`."""

    values: Tensor
    gain: Tensor | None = None


class Linear(nn.Linear):
    """An `nn.Linear`, so that tools such as PEFT know it. Its rows may be `parts` equal matrices, one above another."""

    def __init__(self, fan_in: int, fan_out: int, std: float, parts: int = 1) -> None:
        nn.Module.__init__(self)  # nn.Linear's own would draw a weight of its own first
        self.in_features, self.out_features, self.parts = fan_in, fan_out, parts
        self.weight = nn.Parameter(torch.randn(fan_out, fan_in) * std)
        self.register_parameter("bias", None)

    def scaled_weight(self, gain: Tensor | None) -> Tensor:
        return self.weight if gain is None else self.weight * gain

    def forward(self, x: Tensor, gain: Tensor | None = None) -> Tensor:
        """(x * gain) @ weight.T"""
        return F.linear(x, self.scaled_weight(gain).to(x.dtype))
