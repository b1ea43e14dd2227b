"""The dense MLP: down(activation(gate_up(x))).

Its usual activation is SiTU-GLU, the sigmoid-tanh-unit gated linear unit: SwiGLU with both factors softly capped.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.config import DecoderConfig, MLPConfig
from model.linear import Linear, Normed
from model.settings import SettingError, bind, build, offer

# (residual, x, gate-and-up weight, down weight, gate cap, up cap) -> residual + MLP(x)
FusedMLP = Callable[[Tensor, Tensor, Tensor, Tensor, float | None, float | None], Tensor]

_KEY = "model.mlp.activation"


def cap(x: Tensor, limit: float | None) -> Tensor:
    return x if limit is None else limit * torch.tanh(x / limit)


def situ_glu(gate_up: Tensor, gate_cap: float | None, up_cap: float | None) -> Tensor:
    """[..., 2 * width] -> [..., width]. The sigmoid takes the uncapped gate. Without caps this is SwiGLU."""
    gate, up = gate_up.to(torch.promote_types(gate_up.dtype, torch.float32)).chunk(2, -1)
    return (cap(gate, gate_cap) * torch.sigmoid(gate) * cap(up, up_cap)).to(gate_up.dtype)


def relu2(x: Tensor) -> Tensor:
    return F.relu(x).square()


ACTIVATIONS: dict[str, Any] = {"situ_glu": situ_glu, "relu2": relu2, "gelu": F.gelu}


class MLP(nn.Module):
    def __init__(self, config: DecoderConfig, out_std: float) -> None:
        super().__init__()
        self.gate_cap = config.mlp.gate_cap
        self.up_cap = config.mlp.up_cap
        self.activation, self.options, channels = build_activation(config.mlp)
        self.gate_up = Linear(config.width, channels, config.init_std, parts=channels // config.mlp.width)
        self.down = Linear(config.mlp.width, config.width, out_std)
        self.kernel: FusedMLP | None = None

    def forward(self, x: Normed, residual: Tensor) -> Tensor:
        """residual + MLP(x). The sum is taken here because a matrix product can do it on the way."""
        if self.kernel is not None:
            gate_up = self.gate_up.scaled_weight(x.gain)
            return self.kernel(residual, x.values, gate_up, self.down.weight, self.gate_cap, self.up_cap)
        hidden = self.activation(self.gate_up(*x), **self.options)
        return residual + self.down(hidden)

    def use(self, path: str, device: torch.device | None = None, dtype: torch.dtype | None = None) -> None:
        """Switch to that backend. Raises SettingError if its kernel computes something else."""
        from model.mlp.backends import switch

        switch(self, path, device or self.down.weight.device, dtype)


def build_activation(settings: MLPConfig) -> tuple[Callable[..., Tensor], dict[str, Any], int]:
    """The activation, its further arguments, and the channels that it reads: twice the MLP's width if it is gated."""
    named = settings.activation
    if isinstance(named, str):
        if named not in ACTIVATIONS:
            choices = ", ".join(ACTIVATIONS)
            raise SettingError(f"{_KEY} must be one of {choices}, or {{_target_: module.Name}}. Got {named}.")
        named = {"_target_": named}
    target = bind(_KEY, named, ACTIVATIONS)
    target = offer(target, gate_cap=settings.gate_cap, up_cap=settings.up_cap, width=settings.width)

    if isinstance(target.func, type):
        activation, options = build(_KEY, target), {}
    else:
        activation, options = target.func, target.keywords
    return activation, options, _channels_read(activation, options, settings.width)


def _channels_read(activation: Callable[..., Tensor], options: dict[str, Any], width: int) -> int:
    if isinstance(activation, nn.Module):  # it may have been built on the meta device
        activation = copy.deepcopy(activation).to_empty(device="cpu")
    reason = ""
    for channels in (2 * width, width):
        try:
            out = activation(torch.zeros(1, 1, channels, device="cpu"), **options)
        except (RuntimeError, TypeError) as error:  # a weight for each channel fits only one of the two
            reason = f"\nIt raised {type(error).__name__}: {str(error).splitlines()[0]}"
            continue
        if out.shape == (1, 1, width):
            return channels
    raise SettingError(f"{_KEY} must map [..., {width}], or [..., {2 * width}] if gated, to [..., {width}].{reason}")
