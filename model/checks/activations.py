"""Measure what a layer of any kind keeps for the backward pass, by running it on one sequence."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from model.layer import Context, run_layer

# Parts of the names of the ops that the compiler does not recompute. Padding is one of them, beside the products.
_PRODUCTS = ("mm", "convolution", "attention", "rnn", "fft", "pad")
_SHORT = 2  # tokens


class Kept(NamedTuple):
    """Bytes."""

    fixed: float  # such as weights cast to the compute dtype
    per_token: float

    def total(self, tokens: int) -> int:
        return int(self.fixed + tokens * self.per_token)


def measure_layer(
    build: Callable[[], nn.Module], width: int, seq_len: int, device: torch.device, dtype: torch.dtype, compiled: bool
) -> Kept:
    """A layer that will be compiled runs on tensors without values, if it can, and so starts no kernel."""

    def measure(place: torch.device) -> Kept:
        with torch.random.fork_rng(devices=[]), place:
            layer = build()
        if hasattr(layer, "prepare"):
            layer.prepare(device, dtype)  # type: ignore[operator]
        fused = compiled and getattr(layer, "compilable", True)
        short = _kept_bytes(layer, torch.zeros(1, _SHORT, width, device=place, dtype=dtype), fused)
        whole = _kept_bytes(layer, torch.zeros(1, seq_len, width, device=place, dtype=dtype), fused)
        per_token = (whole - short) / max(seq_len - _SHORT, 1)
        return Kept(whole - seq_len * per_token, per_token)

    if compiled:
        with suppress(Exception), FakeTensorMode():  # any other error comes again below
            return measure(torch.device("cpu"))
    with torch.cuda.device(device if device.type == "cuda" else -1):
        return measure(device)


def _kept_bytes(layer: nn.Module, x: Tensor, fused: bool) -> int:
    """What autograd saves. Compiled code keeps the products' operands and results, and recomputes what lies between."""
    saved: list[Tensor] = []
    positions = torch.arange(x.shape[1], device=x.device)[None]
    context = Context(document_ids=torch.ones_like(positions), positions=positions)
    collecting = torch.autograd.graph.saved_tensors_hooks(saved.append, torch.as_tensor)  # no backward pass unpacks
    with torch.enable_grad(), collecting, _Products() as products:
        run_layer(layer, x.normal_().requires_grad_(), context)

    kept = _storages(saved)
    if fused:
        kept = (kept & _storages(products.operands)) | _storages(products.results)
    return sum(storage.nbytes() for storage in kept - _storages(layer.parameters()))


def _storages(values: Iterable[Any]) -> set[torch.UntypedStorage]:
    return {value.untyped_storage() for value in values if isinstance(value, Tensor)}


class _Products(TorchDispatchMode):
    """Collects what goes into and comes out of products and custom kernels."""

    def __init__(self) -> None:
        super().__init__()
        self.operands: list[Any] = []
        self.results: list[Any] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        is_custom = op.namespace not in ("aten", "prim")
        if is_custom or any(part in op.name() for part in _PRODUCTS):
            self.operands += tree_leaves(args)
            self.results += tree_leaves(result)
        return result
