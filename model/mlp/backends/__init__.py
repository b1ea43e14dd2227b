"""The ways to compute the dense MLP, the choice among them, and the trial that a kernel must pass."""

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch

from model.backends.choice import Choice, first_able, load
from model.backends.choice import Needs as Needs
from model.backends.hardware import has_capability, is_hopper, triton_obstacle
from model.backends.proof import compare_kernel, scramble, trial
from model.config import DecoderConfig
from model.linear import Normed

if TYPE_CHECKING:
    from model.mlp.layer import MLP, FusedMLP


def _no_needs(config: DecoderConfig, device: torch.device, dtype: torch.dtype) -> Needs:
    return {}


def _glu_needs(config: DecoderConfig, device: torch.device, dtype: torch.dtype) -> Needs:
    no_triton = triton_obstacle(device)
    return {
        f"Triton, {no_triton}": not no_triton,
        "model.mlp.activation=situ_glu": config.mlp.activation == "situ_glu",
    }


def _fused_needs(config: DecoderConfig, device: torch.device, dtype: torch.dtype) -> Needs:
    return {
        **_glu_needs(config, device, dtype),
        "bf16 on a Hopper GPU": is_hopper(device) and dtype == torch.bfloat16,
        "widths in multiples of 8": config.width % 8 == config.mlp.width % 8 == 0,
    }


def _fp8_needs(config: DecoderConfig, device: torch.device, dtype: torch.dtype) -> Needs:
    return {
        "a GPU of compute capability 8.9 or more": has_capability(device, (8, 9)),
        **_glu_needs(config, device, dtype),
        "trainer.precision=bf16-mixed": dtype == torch.bfloat16,
        "model.mlp.backend=auto": config.mlp.backend != "torch",
        "both MLP caps, which bound the values that it casts": config.mlp.gate_cap and config.mlp.up_cap,
        "model.width and model.mlp.width in multiples of 16": config.width % 16 == config.mlp.width % 16 == 0,
    }


def _fused_fp8_needs(config: DecoderConfig, device: torch.device, dtype: torch.dtype) -> Needs:
    return {
        **_fp8_needs(config, device, dtype),
        "a Hopper GPU": is_hopper(device),
        "model.mlp.backend=auto": config.mlp.backend == "auto",
    }


class Backend(NamedTuple):
    computes: str
    code: str | None = None  # module.function
    needs: Callable[[DecoderConfig, torch.device, torch.dtype], Needs] = _no_needs
    tolerances: tuple[float, float] = (0.01, 0.01)  # on ordinary values and at the caps; bf16 rounds by 0.004
    dtype: torch.dtype = torch.float32  # to try it in, unless the caller names one
    validates_on: str | None = None  # the backend that it takes without gradients, whose trial is also the finer


# fp8 rounds by 0.09, and by 0.4 at the caps, where its error in a gate is as wide as the sigmoid.
_FP8 = (0.15, 0.6)
BACKENDS = {
    "triton fused fp8": Backend(
        "SiTU-GLU inside fp8 products",
        "fused_fp8.fused_fp8_mlp",
        _fused_fp8_needs,
        _FP8,
        torch.bfloat16,
        "triton fused",
    ),
    "triton fp8": Backend("SiTU-GLU between fp8 products", "fp8.fp8_mlp", _fp8_needs, _FP8, torch.bfloat16, "triton"),
    "triton fused": Backend("SiTU-GLU inside its products", "fused.fused_mlp", _fused_needs, dtype=torch.bfloat16),
    "triton": Backend("SiTU-GLU as one kernel between its products", "glu.triton_mlp", _glu_needs),
    "torch": Backend("whatever layer.py says"),
}


def choose(config: DecoderConfig, device: torch.device, dtype: torch.dtype) -> Choice:
    if config.fp8:
        names, setting = ["triton fused fp8", "triton fp8"], "model.fp8=true"
    elif config.mlp.backend != "auto":
        names, setting = [config.mlp.backend], f"model.mlp.backend={config.mlp.backend}"
    else:
        names, setting = ["triton fused", "triton", "torch"], None
    return first_able({name: BACKENDS[name].needs(config, device, dtype) for name in names}, setting)


def switch(mlp: "MLP", name: str, device: torch.device, dtype: torch.dtype | None) -> None:
    """Give `mlp` that backend's kernel, once a copy of it has computed the same with the kernel as without."""
    backend = BACKENDS[name]
    mlp.kernel = None
    if backend.code is None:
        return
    dtype = dtype or backend.dtype
    if backend.validates_on:
        switch(mlp, backend.validates_on, device, dtype)
        mlp.kernel = None

    kernel = load(__package__, backend.code)
    at_the_caps = max(mlp.gate_cap or 4.0, mlp.up_cap or 4.0)
    with trial(device):
        copied = copy.deepcopy(mlp).to(device).train()
        for size, tolerance in zip((1.5, at_the_caps), backend.tolerances, strict=True):
            if name == "triton" and dtype == torch.float32:
                tolerance /= 10
            _compare(copied, kernel, size, dtype, tolerance)
    mlp.kernel = kernel


def _compare(mlp: "MLP", kernel: "FusedMLP", size: float, dtype: torch.dtype, tolerance: float) -> None:
    """On new weights, with which the gates have about that `size`."""
    width, device = mlp.down.out_features, mlp.down.weight.device
    x, residual = torch.randn(2, 2, 32, width, device=device).to(dtype)
    x = x.clone().requires_grad_()
    residual = (0.1 * residual).requires_grad_()
    gain = (1 + 0.3 * torch.randn(width, device=device)).requires_grad_()
    weights = scramble(mlp, size)
    for weight in mlp.down.parameters():
        weight.data /= size
    inputs = {"the input": x, "the norm's gain": gain, "the residual": residual, **weights}
    compare_kernel(mlp, kernel, (Normed(x, gain), residual), inputs, tolerance)
