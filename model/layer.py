"""What a layer and an objective take and return. docs/layers.md is the manual.

A layer is an `nn.Module` that fills one of a block's two slots:

    class Mine(nn.Module):
        def __init__(self, width, taps=4): ...

        def forward(self, x, context):  # x: [batch, length, width], normalised, in the compute dtype
            return y                    # or Output(y, losses={...}, metrics={...})

It may also have:

    state=None              a third argument of `forward`: in generation, a dict that it fills and gets back
    needs_gpu = True        it cannot run on a CPU
    compilable = False      its blocks are neither compiled nor recorded in a CUDA graph
    prepare(device, dtype)  it switches to a faster backend there, and returns that backend's name, or "torch"
"""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from model.settings import SettingError

State = dict[str, Tensor]


class Output(NamedTuple):
    """A layer's output, or an objective's loss, with named scalars. Each is logged as `train/NAME`.

    `losses` are added to the objective, summed over the layers. `metrics` are averaged over the layers.
    """

    value: Tensor
    losses: Mapping[str, Tensor] = {}
    metrics: Mapping[str, Tensor] = {}


class Report(NamedTuple):
    """The scalars of one layer's `Output`."""

    losses: Mapping[str, Tensor]
    metrics: Mapping[str, Tensor]


class MicroBatch(NamedTuple):
    """What an objective gets, each [batch, length]. A target of -100 is not to be learned."""

    inputs: Tensor
    targets: Tensor
    document_ids: Tensor


class Context(NamedTuple):
    """What a layer is told about its input. `document_ids` and `positions` are for every layer, not only attention."""

    backend: Any = None
    plan: Any = None  # the mask, in the form that the backend reads
    rotation: Tensor | None = None  # for RoPE
    first_values: Tensor | None = None  # for the value residual
    follows: Tensor | None = None  # for the key shift
    table_rows: Tensor | None = None  # for this layer's value embedding
    column: Tensor | None = None  # of the one new token, in a cache of fixed shape

    document_ids: Tensor = None  # type: ignore[assignment]  # [batch, length]: 1, 2, 3... along a row, 0 on padding
    positions: Tensor = None  # type: ignore[assignment]  # [batch, length]: 0 at each document's first token

    table_probe: Tensor | None = None  # takes the gradient of the value embedding's rows: see optim/tables.py

    def mean(self, values: Tensor) -> Tensor:
        """The mean of [batch, length, ...] over the tokens that are not padding, in at least fp32."""
        values = values.to(torch.promote_types(values.dtype, torch.float32))
        by_token = values.reshape(*self.document_ids.shape, -1).mean(-1)
        real = self.document_ids != 0
        return torch.where(real, by_token, 0).sum() / real.sum().clamp(min=1)


def keeps_state(layer: nn.Module) -> bool:
    return "state" in inspect.signature(layer.forward).parameters


def require_device(layer: nn.Module, device: torch.device) -> None:
    if getattr(layer, "needs_gpu", False) and device.type != "cuda":
        raise SettingError(f"The layer {type(layer).__name__} needs a CUDA GPU, and this is the {device.type.upper()}.")


def run_layer(layer: nn.Module, x: Tensor, context: Context, state: State | None = None) -> Output:
    """Call a layer. Its weights are fp32, so in half precision it runs under autocast."""
    require_device(layer, x.device)
    half = x.dtype in (torch.bfloat16, torch.float16)
    with torch.autocast(x.device.type, x.dtype if half else None, enabled=half, cache_enabled=False):
        output = layer(x, context) if state is None else layer(x, context, state=state)
    if not isinstance(output, Output):
        output = Output(output)
    _check(output, x, type(layer).__name__)
    value = output.value.to(x.dtype)
    if torch.is_grad_enabled():
        value = value + _zero_from_every_weight(layer)
    return Output(value, output.losses, output.metrics)


def _check(output: Output, x: Tensor, layer: str) -> None:
    if not isinstance(output.value, Tensor):
        raise SettingError(f"{layer}.forward must return a tensor or an Output, not a {type(output.value).__name__}.")
    if output.value.shape != x.shape:
        raise SettingError(
            f"{layer}.forward must keep the shape [batch, length, width]. "
            f"It got {list(x.shape)}, and returned {list(output.value.shape)}."
        )
    for name, figure in (*output.losses.items(), *output.metrics.items()):
        if isinstance(figure, Tensor) and figure.numel() != 1:
            raise SettingError(
                f"{layer}.forward gave {name} the shape {list(figure.shape)}. "
                "A loss or a metric is one number: use context.mean(...)."
            )


def _zero_from_every_weight(layer: nn.Module) -> Tensor | int:
    """Gives a weight that no token used a gradient of 0. DDP and FSDP2 would wait for it otherwise."""
    empty_slices = [weight.flatten()[:0] for weight in layer.parameters() if weight.requires_grad]
    return sum(empty.sum() for empty in empty_slices)
