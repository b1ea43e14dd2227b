"""The SiTU-GLU MLP: down(cap(gate) * sigmoid(gate) * cap(up)), where cap(x) = c * tanh(x / c)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from model.config import DecoderConfig
from model.linear import Linear, Normed

# (residual, x, gate-and-up weight, down weight, gate cap, up cap) -> residual + MLP(x)
FusedMLP = Callable[[Tensor, Tensor, Tensor, Tensor, float | None, float | None], Tensor]


def cap(x: Tensor, limit: float | None) -> Tensor:
    return x if limit is None else limit * torch.tanh(x / limit)


def situ_glu(gate_up: Tensor, gate_cap: float | None, up_cap: float | None) -> Tensor:
    """[..., 2 * width] -> [..., width]. The sigmoid takes the uncapped gate. Without caps this is SwiGLU."""
    gate, up = gate_up.to(torch.promote_types(gate_up.dtype, torch.float32)).chunk(2, -1)
    return (cap(gate, gate_cap) * torch.sigmoid(gate) * cap(up, up_cap)).to(gate_up.dtype)


class MLP(nn.Module):
    def __init__(self, config: DecoderConfig, out_std: float) -> None:
        super().__init__()
        self.gate_cap, self.up_cap = config.mlp.gate_cap, config.mlp.up_cap
        self.gate_up = Linear(config.width, 2 * config.mlp.width, config.init_std)
        self.down = Linear(config.mlp.width, config.width, out_std)
        self.fused: FusedMLP | None = None

    def use(self, path: str) -> None:
        self.fused = None
        if path == "triton":
            from model.mlp.glu import triton_mlp  # Triton exists on Linux only

            self.fused = triton_mlp
        elif path == "triton fused":
            from model.mlp.fused import fused_mlp

            self.fused = fused_mlp
        elif path == "triton fp8":
            from model.mlp.fp8 import fp8_mlp

            self.fused = fp8_mlp

    def forward(self, x: Normed, residual: Tensor) -> Tensor:
        """residual + MLP(x). The sum is taken here because a matrix product can do it on the way."""
        if self.fused is None:
            return residual + self.down(situ_glu(self.gate_up(*x), self.gate_cap, self.up_cap))
        weights = self.gate_up.scaled_weight(x.gain), self.down.weight
        return self.fused(residual, x.values, *weights, self.gate_cap, self.up_cap)
