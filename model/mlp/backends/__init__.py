"""The ways to compute the MLP, the choice among them, and the trial that a kernel must pass."""

import copy
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from model.backends.hardware import has_capability, is_hopper, triton_obstacle
from model.backends.proof import compare_kernel, scramble, trial
from model.config import DecoderConfig
from model.linear import Normed
from model.settings import SettingError

Needs = dict[str, Any]  # each need in words, and whether it is met


def _glu_needs(config: DecoderConfig, device: torch.device, dtype: torch.dtype) -> Needs:
    return {
        f"Triton, {triton_obstacle(device)}": not triton_obstacle(device),
        "model.mlp.activation=situ_glu": config.mlp.activation == "situ_glu",
    }


def _fused_needs(config: DecoderConfig, device: torch.device, dtype: torch.dtype) -> Needs:
    return _glu_needs(config, device, dtype) | {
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


class Backend(NamedTuple):
    computes: str
    code: str | None = None  # module.function, imported only when it is chosen: Triton exists on Linux only
    needs: Callable[[DecoderConfig, torch.device, torch.dtype], Needs] = lambda *_: {}
    tolerances: tuple[float, float] = (0.01, 0.01)  # on ordinary values and at the caps; bf16 rounds by 0.004
    dtype: torch.dtype = torch.float32  # to try it in, unless the caller names one


# fp8 rounds by 0.09, and by 0.4 at the caps, where its error in a gate is as wide as the sigmoid.
BACKENDS = {
    "triton fp8": Backend("SiTU-GLU, with all products in fp8", "fp8.fp8_mlp", _fp8_needs, (0.15, 0.6), torch.bfloat16),
    "triton fused": Backend("SiTU-GLU inside its products", "fused.fused_mlp", _fused_needs, dtype=torch.bfloat16),
    "triton": Backend("SiTU-GLU as one kernel between its products", "glu.triton_mlp", _glu_needs),
    "torch": Backend("whatever layer.py says"),
}


def choose(config: DecoderConfig, device: torch.device, dtype: torch.dtype) -> tuple[str, str | None]:
    """The backend, and the setting that names it if one does."""
    unmet = {
        name: next((need for need, met in backend.needs(config, device, dtype).items() if not met), None)
        for name, backend in BACKENDS.items()
    }
    if config.fp8:
        name, setting, otherwise = "triton fp8", "model.fp8=true", "model.fp8=false"
    elif (name := config.mlp.backend) != "auto":
        setting, otherwise = f"model.mlp.backend={name}", "model.mlp.backend=auto"
    else:
        return next(name for name in BACKENDS if name != "triton fp8" and not unmet[name]), None
    if unmet[name]:
        raise SettingError(f"{setting} needs {unmet[name]}.\nChange that, or set {otherwise}.")
    return name, setting


def switch(mlp: Any, name: str, device: torch.device, dtype: torch.dtype | None) -> None:
    """Give `mlp` that backend's kernel, once a copy of it has computed the same with the kernel as without."""
    backend, mlp.kernel = BACKENDS[name], None
    if backend.code is None:
        return
    dtype, kernel = dtype or backend.dtype, pkgutil.resolve_name(f"{__package__}.{backend.code}")
    if name == "triton fp8":  # it validates on this one, whose trial is also the finer
        switch(mlp, "triton", device, dtype)
        mlp.kernel = None
    with trial(device):
        twin, width = copy.deepcopy(mlp).to(device).train(), mlp.down.weight.shape[0]
        sizes = 1.5, max(mlp.gate_cap or 4.0, mlp.up_cap or 4.0)
        for size, tolerance in zip(sizes, backend.tolerances, strict=True):
            x, residual = torch.randn(2, 2, 32, width, device=device).to(dtype)
            gain = 1 + 0.3 * torch.randn(width, device=device)
            inputs = {"the input": x, "the norm's gain": gain, "the residual": 0.1 * residual}
            inputs = {key: value.clone().requires_grad_() for key, value in inputs.items()}
            x, gain, residual = inputs.values()
            tolerance /= 10 if dtype == torch.float32 and name == "triton" else 1
            inputs |= scramble(twin, size)
            twin.down.weight.data /= size
            compare_kernel(twin, kernel, (Normed(x, gain), residual), inputs, tolerance)
    mlp.kernel = kernel
