"""Whether the projection to q, k and v runs in fp8, and the trials that this must pass."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from model.attention.backend import Backend
from model.attention.key_shift import follows, shift_keys
from model.attention.layer import Attention, attention_layers
from model.attention.mask import Mask
from model.backends.choice import Choice, first_able, load
from model.backends.hardware import has_capability
from model.backends.proof import compare, results, trial
from model.checks.miniature import prove_same
from model.config import DecoderConfig
from model.layer import Context
from model.linear import Normed

if TYPE_CHECKING:
    from model.decoder import Decoder

TOLERANCE = 0.15  # fp8 rounds by 0.09


class Switches(NamedTuple):
    """What happens around the attention itself. Each is None when it is off."""

    follows: Tensor | None = None  # for the key shift
    added_values: Tensor | None = None  # [rows, length, key_heads, head_dim]
    gate: Tensor | None = None  # of the output, [rows, length, heads, 1]


NO_SWITCHES = Switches()


def choose(config: DecoderConfig, device: torch.device, dtype: torch.dtype, attention: str) -> Choice:
    """`fp8` or `torch`."""
    settings = config.attention
    needs = {
        "a GPU of compute capability 8.9 or more": has_capability(device, (8, 9)),
        "trainer.precision=bf16-mixed": dtype == torch.bfloat16,
        "model.attention.backend=triton": attention == "triton",
        "heads of a multiple of 16 channels": config.head_dim % 16 == 0,
        "attention without RoPE": not config.has_rope,
        "model.width in multiples of 16": config.width % 16 == 0,
        "attention without qk_norm or qkv_bias": not (settings.qk_norm or settings.qkv_bias),
    }
    if settings.fp8 is True:
        return first_able({"fp8": needs}, "model.attention.fp8=true")
    if settings.fp8 == "auto" and config.fp8:
        return first_able({"fp8": needs, "torch": {}})
    return Choice("torch")


def switch(decoder: "Decoder", name: str, device: torch.device, dtype: torch.dtype) -> None:
    """The kernel stands in for the whole layer, and rounding would hide a small edit to that. So there are two trials.

    First `unrounded`, the kernel's formula, must equal the layer. Then the kernel must come close to `unrounded`.
    """
    _set_kernel(decoder, None)
    if name == "torch":
        return

    def use_formula(small: "Decoder", on: bool) -> None:
        _set_kernel(small, unrounded if on else None)

    prove_same(decoder, decoder.config, use_formula)
    kernel = load(__package__, "fp8.fp8_attention")
    with trial(device):
        _compare_with_formula(kernel, decoder, device, dtype)
    _set_kernel(decoder, kernel)


def unrounded(
    x: Tensor, to_qkv: Tensor, to_out: Tensor, backend: Backend, plan: Any, switches: Switches = NO_SWITCHES
) -> Tensor:
    qkv = F.linear(x, to_qkv.to(x.dtype)).unflatten(-1, (-1, backend.head_dim))
    q, k, v = qkv.split([backend.heads, backend.key_heads, backend.key_heads], 2)
    k, v = switched(k, v, switches.follows, switches.added_values)
    out = backend.attend(torch.cat([q, k, v], 2), plan, None, 0.0)
    if switches.gate is not None:
        out = (out * switches.gate).to(x.dtype)
    return F.linear(out.flatten(2), to_out.to(x.dtype))


def switched(k: Tensor, v: Tensor, has_previous: Tensor | None, added_values: Tensor | None) -> tuple[Tensor, Tensor]:
    if has_previous is not None:
        k = shift_keys(k, has_previous)
    if added_values is not None:
        v = (v + added_values).to(v.dtype)
    return k, v


def _as_layer(
    kernel: Callable[..., Tensor], layer: Attention, x: Normed, context: Context
) -> tuple[Tensor, Tensor | None]:
    """`Attention.forward`, by a function with the arguments of `unrounded`."""
    to_qkv = layer.qkv.scaled_weight(x.gain)
    value_rows = layer.key_heads * layer.head_dim
    to_qk, to_v = to_qkv[:-value_rows], to_qkv[-value_rows:]

    added = []
    if layer.value_mix is not None:  # the share of the layer's own values goes into the weight
        to_qkv = torch.cat([to_qk, (1 - layer.value_mix) * to_v])
        assert context.first_values is not None
        added.append(layer.value_mix * context.first_values)
    if layer.value_embedding is not None:
        added.append(layer.value_embedding(x, context.table_rows, context.table_probe))
    added_values = sum(added[1:], start=added[0]) if added else None
    gate = None if layer.output_gate is None else layer.output_gate(x)
    switches = Switches(context.follows, added_values, gate)
    out = kernel(x.values, to_qkv, layer.out.weight, context.backend, context.plan, switches)

    if not layer.settings.value_residual or layer.value_mix is not None:
        return out, None
    values = F.linear(x.values, to_v.to(out.dtype)).unflatten(-1, (layer.key_heads, -1))  # all later layers read them
    return out, sum(added, start=values).to(out.dtype)


def _compare_with_formula(
    kernel: Callable[..., Tensor], decoder: "Decoder", device: torch.device, dtype: torch.dtype
) -> None:
    config, backend = decoder.config, decoder.backend
    width, settings = config.width, config.attention
    layer = attention_layers(decoder)[0]
    ids = torch.arange(150, device=device).expand(2, -1) // 100 + 1
    plan = backend.plan(Mask(ids.int()), ids)

    x = torch.randn(*ids.shape, width, device=device).to(dtype)
    to_qkv = torch.randn(layer.qkv.weight.shape, device=device) * width**-0.5
    to_out = torch.randn(layer.out.weight.shape, device=device) * width**-0.5
    inputs = {"the input": x, "qkv": to_qkv, "out": to_out}
    if settings.value_residual or config.value_tables:
        inputs["the added values"] = torch.randn(*ids.shape, config.key_heads, config.head_dim, device=device)
    if settings.output_gate:
        inputs["the gate"] = 2 * torch.rand(*ids.shape, config.heads, 1, device=device)
    for tensor in inputs.values():
        tensor.requires_grad_()
    has_previous = follows(ids) if settings.key_shift else None
    switches = Switches(has_previous, inputs.get("the added values"), inputs.get("the gate"))

    fast = results(lambda: kernel(x, to_qkv, to_out, backend, plan, switches), inputs)
    plain = results(lambda: unrounded(x, to_qkv, to_out, backend, plan, switches), inputs)
    compare(fast, plain, TOLERANCE)


def _set_kernel(decoder: "Decoder", kernel: Callable[..., Tensor] | None) -> None:
    as_layer = None if kernel is None else partial(_as_layer, kernel)
    for layer in attention_layers(decoder):
        layer.kernel = as_layer
