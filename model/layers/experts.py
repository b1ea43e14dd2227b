"""A mixture of experts: each token goes through the `active` SiTU-GLU MLPs that a router prefers. None is dropped.

    p = softmax(x W_router), in fp32
    y = sum over the chosen experts e of  active * p[e] / sum(p[chosen])  *  expert[e](x)

With one active expert its factor is p[e], or the router would get no gradient. The balance loss is

    balance * experts * sum over e of (e's share of the choices) * (the mean of p[e])

Shares are taken within each sequence and without padding, so the loss does not depend on the micro-batch.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.layer import Context, Output
from model.mlp.layer import situ_glu
from model.settings import Count, NonNegative, SettingError, require


class Experts(nn.Module):
    """Unless `hidden` is given, the active experts together are as wide as the dense MLP would be."""

    compilable = False  # the plain code reads each expert's number of tokens on the host

    def __init__(
        self,
        width: int,
        mlp_width: int,
        init_std: float,
        out_std: float,
        gate_cap: float | None,
        up_cap: float | None,
        experts: int = 8,
        active: int = 2,
        hidden: int | None = None,
        balance: float = 0.01,
    ) -> None:
        super().__init__()
        require("model.mlp.layer.experts", experts, Count)
        require("model.mlp.layer.active", active, Count)
        require("model.mlp.layer.hidden", hidden, Count | None)
        require("model.mlp.layer.balance", balance, NonNegative)
        if active > experts:
            raise SettingError(f"model.mlp.layer.active={active} is more than its {experts} experts.")
        self.experts = experts
        self.active = active
        self.balance = balance
        self.caps = (gate_cap, up_cap)

        hidden = hidden or max(1, mlp_width // active)
        self.router = nn.Parameter(torch.randn(experts, width) * init_std)
        self.gate_up = nn.Parameter(torch.randn(experts, 2 * hidden, width) * init_std)
        self.down = nn.Parameter(torch.randn(experts, width, hidden) * out_std)
        self.weight_parts = {"gate_up": 2}  # for optim.split_matrices
        self.grouped = False
        self.activation: Callable[..., Tensor] = situ_glu

    def prepare(self, device: torch.device, dtype: torch.dtype) -> str:
        """PyTorch's grouped product has a kernel for bf16 on Hopper and on the B200. Elsewhere it is a loop too."""
        has_kernel = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10)
        aligned = all(size % 8 == 0 for size in self.down.shape[1:])
        self.grouped = self.compilable = has_kernel and aligned and dtype == torch.bfloat16
        self.activation = _kernel_for_activation() if self.grouped else situ_glu
        return "grouped products" if self.grouped else "torch"

    def forward(self, x: Tensor, context: Context) -> Output:
        with torch.autocast(x.device.type, enabled=False):
            wide = torch.promote_types(x.dtype, torch.float32)
            probabilities = F.linear(x.to(wide), self.router.to(wide)).softmax(-1)
        factors, chosen = probabilities.topk(self.active)
        if self.active > 1:
            factors = self.active * factors / factors.sum(-1, keepdim=True)
        is_chosen = (chosen[..., None] == torch.arange(self.experts, device=x.device)).any(2)

        outputs = self._apply_experts(x, chosen, counts=is_chosen.sum((0, 1)))
        y = (outputs * factors[..., None]).sum(2)

        real = (context.document_ids != 0)[..., None]
        choices = (is_chosen & real).sum(1, keepdim=True).to(wide)
        load = self.experts * choices / choices.sum(-1, keepdim=True).clamp(min=1)  # 1 for an even share
        imbalance = context.mean((load * probabilities).sum(-1))
        busiest = context.mean(load.amax(-1).expand(x.shape[:2]))
        return Output(y, losses={"balance": self.balance * imbalance}, metrics={"busiest_expert": busiest})

    def _apply_experts(self, x: Tensor, chosen: Tensor, counts: Tensor) -> Tensor:
        """Sort the choices by expert, apply each expert to its run, and sort back: [batch, length, active, width]."""
        order = chosen.flatten().short().argsort(stable=True)  # a radix sort takes a pass for each byte
        places = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=x.device))
        copies = x[:, :, None].expand(-1, -1, self.active, -1)
        rows = _Permute.apply(copies.flatten(0, 2), order, places)
        hidden = self.activation(self._product(rows, self.gate_up, counts), *self.caps)
        rows = self._product(hidden, self.down, counts)
        return _Permute.apply(rows, places, order).view(copies.shape)

    def _product(self, rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        """The first counts[0] rows times weights[0].T, and so on."""
        weights = weights.to(rows.dtype)
        if self.grouped:
            return F.grouped_mm(rows, weights.mT, offs=counts.cumsum(0).int())
        runs = rows.split(counts.tolist())
        return torch.cat([F.linear(run, weight) for run, weight in zip(runs, weights.unbind(), strict=True)])


def _kernel_for_activation() -> Callable[..., Tensor]:
    from model.mlp.backends.activation import triton_situ_glu  # Triton exists on Linux only

    return triton_situ_glu


class _Permute(torch.autograd.Function):
    """rows[order]. Its gradient is a lookup too, where autograd would add into zeros."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return rows[order]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (inverse,) = ctx.saved_tensors
        return grad[inverse], None, None
