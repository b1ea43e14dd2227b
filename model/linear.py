"""A projection. Its weight stays fp32, and is cast to the input's dtype for each product."""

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

    def __init__(self, fan_in: int, fan_out: int, std: float, parts: int = 1, bias: bool = False) -> None:
        nn.Module.__init__(self)  # nn.Linear's own would draw a weight of its own first
        self.in_features = fan_in
        self.out_features = fan_out
        self.parts = parts
        self.weight = nn.Parameter(torch.randn(fan_out, fan_in) * std)
        self.register_parameter("bias", nn.Parameter(torch.zeros(fan_out)) if bias else None)

    def scaled_weight(self, gain: Tensor | None) -> Tensor:
        return self.weight if gain is None else self.weight * gain

    def forward(self, x: Tensor, gain: Tensor | None = None) -> Tensor:
        """(x * gain) @ weight.T + bias"""
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return F.linear(x, self.scaled_weight(gain).to(x.dtype), bias)
