"""Muon: momentum, then each matrix's update made nearly orthogonal. Matrices of one shape are done as one batch."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from model.backends.hardware import is_hopper, triton_obstacle
from model.backends.sharding import local
from model.optim.owners import Owners

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Keller Jordan's coefficients, as in torch.optim.Muon
NORMUON_BETA = 0.9
ROUNDS = (3, 2)  # five iterations. The Gram matrix's rounding errors grow twelvefold in each, so it is made afresh once


def symmetric_product(a: Tensor, b: Tensor, polynomial: tuple[float, float, float] | None = None) -> Tensor:
    """a @ b.mT, which must be symmetric. With `polynomial`, the sum of the identity, a, and that, weighted by it."""
    if polynomial is None:
        return a @ b.mT
    result = torch.baddbmm(a, a, b.mT, beta=polynomial[1], alpha=polynomial[2])
    result.diagonal(dim1=1, dim2=2).add_(polynomial[0])
    return result


def orthogonalize(x: Tensor, symmetric: Callable[..., Tensor] = symmetric_product) -> Tensor:
    """Push the singular values of each of [matrices, rows, columns] towards 1. They must be at most 1.

    An iteration is x = p(gram) @ x, where gram = x @ x.T is taken on the short side. The next gram is p @ gram @ p, so
    a round of iterations needs only two products with the long side. The rest are of polynomials in one matrix.
    """
    tall = x.shape[1] > x.shape[2]
    for iterations in ROUNDS:
        gram = symmetric(x.mT, x.mT) if tall else symmetric(x, x)
        product = factor = symmetric(gram, gram, NEWTON_SCHULZ)
        for _ in range(iterations - 1):
            gram = symmetric(symmetric(factor, gram), factor)
            factor = symmetric(gram, gram, NEWTON_SCHULZ)
            product = symmetric(factor, product)
        x = x @ product if tall else product @ x
    return x


def muon_path(device: torch.device) -> str:
    return "torch" if triton_obstacle(device) else "triton" if is_hopper(device) else "torch (compiled)"


class Muon(torch.optim.Optimizer):
    """`torch.optim.Muon` with Nesterov momentum and `adjust_lr_fn="match_rms_adamw"`, so AdamW's rates suit it.

    Like fused AdamW, it divides gradients by the tensor `grad_scale`, and changes nothing when the tensor `found_inf`
    is 1. That is how a step is clipped or skipped without waiting for the GPU.

    A group's `parts` treats each weight as that many matrices, one above another. `normuon` evens out the update over
    a matrix's longer side (arXiv 2510.05491). `cautious` decays only what the update shrinks too (arXiv 2510.12402).
    `ranks` is a process group whose members have the same weights and gradients, and share out the matrices.
    """

    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None
    ranks: Any = None
    whole_state = ("mean_squares",)  # the same on every rank, also where the weights are sharded
    _step_supports_amp_scaling = True  # how torch marks an optimizer that reads those two

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        normuon: bool = False,
        cautious: bool = False,
        ranks: Any = None,
    ) -> None:
        self.ranks = ranks
        switches = {"parts": 1, "normuon": normuon, "cautious": cautious}
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, **switches})
        if any(weight.ndim != 2 for group in self.param_groups for weight in group["params"]):
            raise ValueError("Muon takes only matrices.")

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[weight.shape].append(weight)
            for weights in by_shape.values():
                self._update(weights, group)
        return loss

    def _update(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        """Momentum and decay go element by element, on every rank. The rest needs whole matrices, and has one owner."""
        rows, like, parts = [local(weight).data for weight in weights], weights[0], group["parts"]
        for weight, own in zip(weights, rows, strict=True):
            if not self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(own)
        scale = rows[0].new_ones(()) if self.grad_scale is None else self.grad_scale
        taken = rows[0].new_ones((), dtype=torch.bool) if self.found_inf is None else self.found_inf == 0
        grads = [local(weight.grad) for weight in weights]
        momenta = [self.state[weight]["momentum_buffer"] for weight in weights]
        squares = [self._mean_squares(weight, parts) for weight in weights] if group["normuon"] else []
        running = torch.stack(squares) if squares else None
        owners, passes = Owners(len(weights), like, self.ranks), _passes(like.device)

        def work(directions: Tensor) -> Tensor:
            updates = orthogonalize(passes.normalize(directions, parts), passes.symmetric)
            if running is not None:
                updates = passes.even_out(updates, running[owners.mine], taken)
            return updates.reshape(directions.shape)

        dtype = torch.float16 if like.is_cuda else like.dtype
        updates = owners.map(work, passes.advance(grads, momenta, scale, taken, group["momentum"]), dtype)
        if running is not None:
            owners.agree(running)
            torch._foreach_copy_(squares, running.unbind())
        size = 0.2 * max(len(like) // parts, like.shape[1]) ** 0.5  # gives the update the RMS that AdamW's has
        rate = taken * group["lr"]  # a tensor, so that a new rate compiles nothing
        passes.apply(rows, updates, size, rate, group["weight_decay"], group["cautious"])

    def _mean_squares(self, weight: Tensor, parts: int) -> Tensor:
        """NorMuon's state, [parts, longer side]. It starts afresh if a checkpoint split its matrices otherwise."""
        shape, state = (parts, max(len(weight) // parts, weight.shape[1])), self.state[weight]
        if "mean_squares" not in state or state["mean_squares"].shape != shape:
            state["mean_squares"] = local(weight).new_zeros(shape)
        return state["mean_squares"]


def _advance(grads: list[Any], momenta: list[Tensor], scale: Tensor, taken: Tensor, momentum: float) -> Tensor:
    """Move the momenta, and return the Nesterov directions stacked, in bf16 on a GPU."""
    directions = []
    for grad, average in zip(grads, momenta, strict=True):
        grad = torch.where(taken, grad / scale, average)
        average.lerp_(grad, 1 - momentum)
        directions.append(grad.lerp(average, momentum).to(torch.bfloat16 if grad.is_cuda else grad.dtype))
    return torch.stack(directions)


def _normalize(directions: Tensor, parts: int) -> Tensor:
    """Split each matrix into `parts` of norm 1, in fp16 on a GPU."""
    split = _wide(directions).view(len(directions) * parts, -1, directions.shape[2])
    unit = split / torch.linalg.matrix_norm(split, keepdim=True).clamp(min=1e-7)
    return unit.half() if unit.is_cuda else unit


def _even_out(updates: Tensor, running: Tensor, taken: Tensor) -> Tensor:
    """Divide each row, or column if there are more, by its running RMS. Each matrix keeps its norm."""
    across = 2 if updates.shape[1] >= updates.shape[2] else 1
    now, before = _wide(updates).square().mean(across), running.flatten(0, 1)
    after = torch.where(taken, before.lerp(now, 1 - NORMUON_BETA), before)
    running.copy_(after.view_as(running))
    factors = after.clamp(min=1e-12).rsqrt()
    restore = now.sum(1, keepdim=True) / (now * factors.square()).sum(1, keepdim=True).clamp(min=1e-12)
    return (updates * (factors * restore.sqrt()).unsqueeze(across)).to(updates.dtype)


def _apply(weights: list[Tensor], updates: Tensor, size: float, rate: Tensor, decay: float, cautious: bool) -> None:
    for weight, update in zip(weights, updates.to(weights[0].dtype), strict=True):
        decayed = weight * (weight * update >= 0) if cautious else weight
        weight.sub_(rate * (decay * decayed + size * update))


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


@functools.cache
def _passes(device: torch.device) -> SimpleNamespace:
    """The functions above. Compiled, each makes few passes over memory."""
    path, symmetric = muon_path(device), symmetric_product
    if path == "triton":
        from model.optim.muon_kernel import triton_symmetric_product as symmetric  # Triton exists on Linux only

    passes: dict[str, Any] = {"advance": _advance, "normalize": _normalize, "even_out": _even_out, "apply": _apply}
    if path != "torch":
        passes = {name: torch.compile(each, fullgraph=True, dynamic=False) for name, each in passes.items()}
    return SimpleNamespace(**passes, symmetric=symmetric)
