"""Muon: momentum, then each matrix's update made nearly orthogonal. Weights of one shape are done as one batch."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from model.backends.choice import Choice, Settled, settle
from model.backends.hardware import has_capability, is_hopper, triton_obstacle
from model.backends.private import SkipsOnDevice, allow_compiles, copy_each
from model.backends.proof import Results, compare, trial
from model.backends.sharding import is_sharded, local
from model.backends.streams import IN_TURN
from model.optim.owners import Owners

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Keller Jordan's coefficients, as in torch.optim.Muon
NORMUON_BETA = 0.9
ROUNDS = (3, 2)  # five iterations. The Gram matrix's rounding errors grow twelvefold in each, so it is made afresh once


def symmetric_product(a: Tensor, b: Tensor, polynomial: tuple[float, float, float] | None = None) -> Tensor:
    """a @ b.mT, which must be symmetric. With `polynomial` (p, q, r), it is p * identity + q * a + r * a @ b.mT."""
    if polynomial is None:
        return a @ b.mT
    constant, linear, quadratic = polynomial
    result = torch.baddbmm(a, a, b.mT, beta=linear, alpha=quadratic)
    result.diagonal(dim1=1, dim2=2).add_(constant)
    return result


def orthogonalize(x: Tensor, symmetric: Callable[..., Tensor] = symmetric_product) -> Tensor:
    """Push the singular values of each of [matrices, rows, columns] towards 1. They must be at most 1.

    An iteration is x = p(gram) @ x, where gram = x @ x.T is taken on the short side. The next gram is p @ gram @ p, so
    a round of iterations needs only two products with the long side. The rest are of polynomials in one matrix.
    """
    is_tall = x.shape[1] > x.shape[2]
    for iterations in ROUNDS:
        wide = x.mT if is_tall else x
        gram = symmetric(wide, wide)
        factor = symmetric(gram, gram, NEWTON_SCHULZ)
        product = factor
        for _ in range(iterations - 1):
            gram = symmetric(symmetric(factor, gram), factor)
            factor = symmetric(gram, gram, NEWTON_SCHULZ)
            product = symmetric(factor, product)
        x = x @ product if is_tall else product @ x
    return x


def muon_path(device: torch.device) -> str:
    """The name of the backend that Muon takes on `device`, and of one that it had to leave."""
    name, left = _backend(device)
    return f"{name}; {left}" if left else name


class Muon(SkipsOnDevice):
    """`torch.optim.Muon` with Nesterov momentum and `adjust_lr_fn="match_rms_adamw"`, so AdamW's rates suit it.

    A weight is a matrix, or a stack [count, rows, columns] whose matrices are each treated alone.

    - A group's `parts` splits each matrix into that many, one above another.
    - `normuon` evens out the update over a matrix's longer side (arXiv 2510.05491).
    - `cautious` decays only the elements that the update shrinks too (arXiv 2510.12402).
    - `ranks` is a process group whose members have the same weights and gradients, and share out the work.
    """

    ranks: dist.ProcessGroup | None = None
    streams = IN_TURN
    has_bf16 = False
    whole_state = ("mean_squares",)  # the same on every rank, also where the weights are sharded

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]],
        lr: float,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        normuon: bool = False,
        cautious: bool = False,
        ranks: dist.ProcessGroup | None = None,
    ) -> None:
        self.ranks = ranks
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "parts": 1,
            "normuon": normuon,
            "cautious": cautious,
        }
        super().__init__(params, defaults)
        batches = {(weight.shape, group["parts"]) for group in self.param_groups for weight in group["params"]}
        if any(len(shape) not in (2, 3) for shape, _ in batches):
            raise ValueError("Muon takes only matrices, and stacks of matrices.")
        allow_compiles(len(batches))
        self.has_bf16 = _has_bf16(self.param_groups[0]["params"][0])

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure() if closure else None
        batches = []
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[weight.shape].append(weight)
            batches += [(weights, group) for weights in by_shape.values()]
        self.streams.map(lambda batch: self._update(*batch), batches)
        return loss

    def _update(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        """Step weights of one shape. Momentum and decay go element by element, so each rank does its own rows."""
        own_rows = [local(weight).data for weight in weights]
        gradients = [local(weight.grad) for weight in weights]
        momenta = [self._momentum(weight) for weight in weights]

        first = own_rows[0]
        divisor = first.new_ones(()) if self.grad_scale is None else self.grad_scale
        taken = first.new_ones((), dtype=torch.bool) if self.found_inf is None else self.found_inf == 0
        passes = _passes(first.device)

        dtype = torch.bfloat16 if self.has_bf16 else first.dtype  # not fp16, where a small gradient would underflow
        directions = passes.advance(gradients, momenta, divisor, taken, group["momentum"], dtype)
        updates = self._orthogonal_updates(weights, directions, group, taken)
        size = 0.2 * _longer_side(weights[0], group["parts"]) ** 0.5  # gives the update the RMS that AdamW's has
        rate = taken * group["lr"]  # a tensor, so that a new rate compiles nothing
        passes.apply(own_rows, updates, size, rate, group["weight_decay"], group["cautious"])

    def _orthogonal_updates(
        self, weights: list[Tensor], directions: Tensor, group: dict[str, Any], taken: Tensor
    ) -> Tensor:
        """This needs whole matrices, so one rank does it for each weight. The result has the shape of `directions`."""
        like = weights[0]
        owners = Owners(len(weights), like, self.ranks)
        passes = _passes(like.device)
        matrices_each = like.shape[:-2].numel() * group["parts"]
        states, mean_squares = [], None
        if group["normuon"]:
            shape = (matrices_each, _longer_side(like, group["parts"]))
            states = [self._mean_squares(weight, shape) for weight in weights]
            mean_squares = torch.stack(states)

        def orthogonal(owned: Tensor) -> Tensor:
            return orthogonalize(passes.normalize(owned, matrices_each), passes.symmetric)

        def work(owned: Tensor) -> Tensor:
            updates = self.streams.graphed((id(like), owned.shape, matrices_each), orthogonal)(owned)
            if mean_squares is not None:
                updates = passes.even_out(updates, mean_squares[owners.mine], taken)
            return updates.reshape(owned.shape)

        updates = owners.map(work, directions, torch.float16 if like.is_cuda else like.dtype)
        if mean_squares is not None:
            owners.agree(mean_squares)
            copy_each(states, mean_squares.unbind())
        return updates

    def _momentum(self, weight: Tensor) -> Tensor:
        state = self.state[weight]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(local(weight))
        return state["momentum_buffer"]

    def _mean_squares(self, weight: Tensor, shape: tuple[int, int]) -> Tensor:
        """NorMuon's state, [matrices, longer side]. It starts afresh if a checkpoint split its matrices otherwise."""
        state = self.state[weight]
        if "mean_squares" not in state or state["mean_squares"].shape != shape:
            state["mean_squares"] = local(weight).new_zeros(shape)
        return state["mean_squares"]


def _longer_side(weight: Tensor, parts: int) -> int:
    rows, columns = weight.shape[-2:]
    return max(rows // parts, columns)


def _has_bf16(weight: Tensor) -> bool:
    """Whether its card has. A sharded weight's directions travel between the cards, so then all of them must."""
    has_bf16 = has_capability(weight.device, (8, 0))
    if not (weight.is_cuda and is_sharded(weight)):
        return has_bf16
    vote = torch.tensor(int(has_bf16), device=weight.device)
    dist.all_reduce(vote, dist.ReduceOp.MIN, weight.device_mesh.get_group())  # type: ignore[attr-defined]
    return bool(vote)


def _advance(
    gradients: list[Tensor], momenta: list[Tensor], divisor: Tensor, taken: Tensor, momentum: float, dtype: torch.dtype
) -> Tensor:
    """Move the momenta, and return the Nesterov directions, stacked and in `dtype`."""
    directions = []
    for gradient, average in zip(gradients, momenta, strict=True):
        gradient = torch.where(taken, gradient / divisor, average)  # so a skipped step leaves the average as it is
        average.lerp_(gradient, 1 - momentum)
        directions.append(gradient.lerp(average, momentum).to(dtype))
    return torch.stack(directions)


def _normalize(directions: Tensor, matrices_each: int) -> Tensor:
    """Split each direction into that many matrices of norm 1, in fp16 on a GPU."""
    count = len(directions) * matrices_each
    matrices = _at_least_fp32(directions).reshape(count, -1, directions.shape[-1]).contiguous()
    norms = torch.linalg.matrix_norm(matrices, keepdim=True)
    unit = matrices / norms.clamp(min=1e-7)
    return unit.half() if unit.is_cuda else unit


def _even_out(updates: Tensor, mean_squares: Tensor, taken: Tensor) -> Tensor:
    """Divide each row, or each column if there are more of those, by its running RMS. Each matrix keeps its norm."""
    shorter_side = 2 if updates.shape[1] >= updates.shape[2] else 1
    squares = _at_least_fp32(updates).square().mean(shorter_side)
    before = mean_squares.flatten(0, 1)
    after = torch.where(taken, before.lerp(squares, 1 - NORMUON_BETA), before)
    mean_squares.copy_(after.view_as(mean_squares))

    factors = after.clamp(min=1e-12).rsqrt()
    old_total = squares.sum(1, keepdim=True)
    new_total = (squares * factors.square()).sum(1, keepdim=True)
    factors = factors * (old_total / new_total.clamp(min=1e-12)).sqrt()
    return (updates * factors.unsqueeze(shorter_side)).to(updates.dtype)


def _apply(weights: list[Tensor], updates: Tensor, size: float, rate: Tensor, decay: float, cautious: bool) -> None:
    for weight, update in zip(weights, updates.to(weights[0].dtype), strict=True):
        decayed = weight * (weight * update >= 0) if cautious else weight
        weight.sub_(rate * (decay * decayed + size * update))


def _at_least_fp32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


class _Passes(NamedTuple):
    """The functions above, as one device runs them."""

    advance: Callable[..., Tensor]
    normalize: Callable[..., Tensor]
    even_out: Callable[..., Tensor]
    apply: Callable[..., None]
    symmetric: Callable[..., Tensor]


@functools.cache
def _passes(device: torch.device) -> _Passes:
    return _passes_of(_backend(device).name)


def _passes_of(backend: str) -> _Passes:
    if backend == "torch":
        return _Passes(_advance, _normalize, _even_out, _apply, symmetric_product)
    compiled = torch.compile(fullgraph=True, dynamic=False)
    if backend == "triton":
        from model.optim.muon_kernel import triton_advance, triton_apply, triton_symmetric_product  # Linux only

        return _Passes(
            triton_advance, compiled(_normalize), compiled(_even_out), triton_apply, triton_symmetric_product
        )
    return _Passes(compiled(_advance), compiled(_normalize), compiled(_even_out), compiled(_apply), symmetric_product)


@functools.cache
def _backend(device: torch.device) -> Settled:
    if triton_obstacle(device):
        return Settled("torch")
    wanted = Choice("triton" if is_hopper(device) else "torch (compiled)")
    return settle("update", wanted, functools.partial(_prove, device=device), "torch (compiled)", strict=False)


def _prove(backend: str, device: torch.device) -> None:
    """Raise Mismatch unless the kernels move momenta and weights as `_advance` and `_apply` do."""

    def step_with(passes: _Passes, cautious: bool) -> Results:
        with trial(device):
            gradients, momenta, weights = torch.randn(3, 2, 32, 48, device=device)
            divisor = torch.tensor(3.0, device=device)
            taken = torch.ones((), dtype=torch.bool, device=device)
            directions = passes.advance(list(gradients), list(momenta), divisor, taken, 0.8, torch.float32)
            passes.apply(list(weights), directions, 2.0, taken * 0.25, 0.5, cautious)
        return {"direction": directions, "momentum": momenta, "weight": weights}

    if backend == "triton":
        for cautious in (False, True):
            compare(step_with(_passes_of(backend), cautious), step_with(_passes_of("torch"), cautious), 1e-5)
