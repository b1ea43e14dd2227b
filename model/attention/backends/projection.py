"""Whether the projection to q, k and v runs in fp8, and the trials that this must pass."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from model.attention.backend import Backend
from model.attention.layer import attention_layers
from model.attention.mask import Mask
from model.backends.choice import Choice, first_able, load
from model.backends.hardware import has_capability
from model.backends.proof import compare, results, trial
from model.checks.miniature import prove_same
from model.config import DecoderConfig

if TYPE_CHECKING:
    from model.decoder import Decoder

TOLERANCE = 0.15  # fp8 rounds by 0.09


def choose(config: DecoderConfig, device: torch.device, dtype: torch.dtype, attention: str) -> Choice:
    """`fp8` or `torch`."""
    settings = config.attention
    switches = (settings.value_residual, settings.key_shift, settings.output_gate, settings.value_embeddings)
    needs = {
        "a GPU of compute capability 8.9 or more": has_capability(device, (8, 9)),
        "trainer.precision=bf16-mixed": dtype == torch.bfloat16,
        "model.attention.backend=triton": attention == "triton",
        "heads of a multiple of 16 channels": config.head_dim % 16 == 0,
        "attention without RoPE, value_residual, key_shift, value_embeddings or output_gate": not (
            config.has_rope or any(switches)
        ),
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


def unrounded(x: Tensor, to_qkv: Tensor, to_out: Tensor, backend: Backend, plan: Any) -> Tensor:
    qkv = F.linear(x, to_qkv.to(x.dtype)).unflatten(-1, (-1, backend.head_dim))
    return F.linear(backend.attend(qkv, plan, None, 0.0).flatten(2), to_out.to(x.dtype))


def _compare_with_formula(
    kernel: Callable[..., Tensor], decoder: "Decoder", device: torch.device, dtype: torch.dtype
) -> None:
    width, backend = decoder.config.width, decoder.backend
    layer = attention_layers(decoder)[0]
    ids = torch.arange(150, device=device).expand(2, -1) // 100 + 1
    plan = backend.plan(Mask(ids.int()), ids)

    x = torch.randn(*ids.shape, width, device=device).to(dtype).requires_grad_()
    to_qkv = (torch.randn(layer.qkv.weight.shape, device=device) * width**-0.5).requires_grad_()
    to_out = (torch.randn(layer.out.weight.shape, device=device) * width**-0.5).requires_grad_()
    inputs = {"the input": x, "qkv": to_qkv, "out": to_out}
    fast = results(lambda: kernel(x, to_qkv, to_out, backend, plan), inputs)
    plain = results(lambda: unrounded(x, to_qkv, to_out, backend, plan), inputs)
    compare(fast, plain, TOLERANCE)


def _set_kernel(decoder: "Decoder", kernel: Callable[..., Tensor] | None) -> None:
    for layer in attention_layers(decoder):
        layer.kernel = kernel
