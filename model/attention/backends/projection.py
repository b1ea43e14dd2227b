"""Whether the projection to q, k and v runs in fp8, and the trials that this must pass."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from model.attention.layer import Attention
from model.attention.mask import Mask
from model.backends.hardware import has_capability
from model.backends.proof import compare, results, trial
from model.checks.miniature import prove_same
from model.config import DecoderConfig
from model.settings import SettingError

TOLERANCE = 0.15  # fp8 rounds by 0.09


def choose(config: DecoderConfig, device: torch.device, dtype: torch.dtype, attention: str) -> tuple[str, str | None]:
    """`fp8` or `torch`, and the setting that names it if one does."""
    settings = config.attention
    between = settings.value_residual, settings.key_shift, settings.output_gate, settings.value_embeddings
    needs = {
        "a GPU of compute capability 8.9 or more": has_capability(device, (8, 9)),
        "trainer.precision=bf16-mixed": dtype == torch.bfloat16,
        "model.attention.backend=triton": attention == "triton",
        "heads of a multiple of 16 channels": config.head_dim % 16 == 0,
        "attention without head_dim, qk_norm or qkv_bias": not (
            settings.head_dim or settings.qk_norm or settings.qkv_bias
        ),
        "attention without RoPE, value_residual, key_shift, value_embeddings or output_gate": not any(
            (*between, *(theta for _, theta in config.kinds))
        ),
    }
    unmet = next((need for need, met in needs.items() if not met), None)
    if settings.fp8 is not True:
        return "fp8" if settings.fp8 and config.fp8 and not unmet else "torch", None
    if unmet:
        raise SettingError(f"model.attention.fp8=true needs {unmet}.\nChange that, or set model.attention.fp8=auto.")
    return "fp8", "model.attention.fp8=true"


def switch(decoder: Any, name: str, device: torch.device, dtype: torch.dtype) -> None:
    """The kernel stands in for the whole layer. Rounding would hide a small edit, so it is tried in two steps."""
    _give(decoder, None)
    if name == "torch":
        return
    from model.attention.backends.fp8 import fp8_attention

    config, backend = decoder.config, decoder.backend
    prove_same(decoder, config, lambda twin, fast: _give(twin, unrounded if fast else None))
    with trial(device):
        ids = torch.arange(150, device=device).expand(2, -1) // 100 + 1
        plan, shapes = backend.plan(Mask(ids.int()), ids), decoder.blocks[0].attention
        inputs = {"the input": torch.randn(*ids.shape, config.width, device=device).to(dtype)}
        for key in ("qkv", "out"):
            inputs[key] = torch.randn(getattr(shapes, key).weight.shape, device=device) * config.width**-0.5
        arguments: Any = *(tensor.requires_grad_() for tensor in inputs.values()), backend, plan
        fast, plain = (results(partial(side, *arguments), inputs) for side in (fp8_attention, unrounded))
        compare(fast, plain, TOLERANCE)
    _give(decoder, fp8_attention)


def _give(decoder: Any, kernel: Any) -> None:
    for part in decoder.modules():
        if isinstance(part, Attention):
            part.kernel = kernel


def unrounded(x: Tensor, to_qkv: Tensor, to_out: Tensor, backend: Any, plan: Any) -> Tensor:
    qkv = F.linear(x, to_qkv.to(x.dtype)).unflatten(-1, (-1, backend.head_dim))
    return F.linear(backend.attend(qkv, plan, None, 0.0).flatten(2), to_out.to(x.dtype))
