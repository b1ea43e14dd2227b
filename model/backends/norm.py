"""The ways to compute RMSNorm, the choice among them, and their trials."""

import copy
import importlib.util
import pkgutil
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from model.backends.hardware import triton_obstacle
from model.backends.proof import compare_kernel, scramble, trial
from model.checks.miniature import prove_same
from model.config import DecoderConfig
from model.settings import SettingError


class Backend(NamedTuple):
    computes: str
    code: str | None = None  # module.function, imported only when it is chosen: FLA takes seconds
    package: str | None = None  # which it needs, beside Triton
    folds: bool = False


BACKENDS = {
    "fla": Backend("RMSNorm as one kernel", "norm_fla.fla_rms_norm", "fla"),
    "torch": Backend("RMSNorm with its gain folded into the next matrix", folds=True),
    "torch unfolded": Backend("whatever norm.py says"),
}


def choose(config: DecoderConfig, device: torch.device) -> tuple[str, str | None]:
    """The backend, and the setting that names a kernel if one does."""
    # Compiled, Inductor fuses the plain norm with the residual add, and wins. Uncompiled, FLA wins.
    name = {"auto": "torch" if config.compile else "fla"}.get(config.norm.backend, config.norm.backend)
    if (package := BACKENDS[name].package) is None:
        return name, None
    needs = triton_obstacle(device) and f"Triton, {triton_obstacle(device)}"
    needs = needs or (None if importlib.util.find_spec(package) else f"the package {package}, which is not installed")
    if config.norm.backend == "auto":
        return "torch" if needs else name, None
    if needs:
        raise SettingError(f"model.norm.backend={name} needs {needs}.\nSet model.norm.backend=auto.")
    return name, f"model.norm.backend={name}"


def switch(norm: Any, name: str, device: torch.device, dtype: torch.dtype) -> None:
    """Put `norm` on that backend, once a copy of it has computed the same with the kernel as without."""
    backend = BACKENDS[name]
    norm.kernel, norm.folds = None, backend.folds
    if backend.code is None:
        return
    kernel = pkgutil.resolve_name(f"{__package__}.{backend.code}")
    with trial(device):
        twin = copy.deepcopy(norm).to(device).train()
        x = torch.randn(2, 32, len(twin.weight), device=device) + 0.5
        x[0] *= norm.eps**0.5  # so small that eps counts
        x = x.to(dtype).requires_grad_()
        inputs = {"the input": x, **scramble(twin, 1.0)}
        compare_kernel(twin, kernel, (x,), inputs, 1e-4 if dtype == torch.float32 else 0.01)
    norm.kernel = kernel


def prove_folding(decoder: Any) -> None:
    """Whoever reads a folded norm must apply its gain, so this trial takes a whole model."""

    def fold(twin: Any, folds: bool) -> None:
        for part in twin.modules():
            if hasattr(part, "folds"):
                part.folds = folds

    prove_same(decoder, replace(decoder.config, norm=replace(decoder.config.norm, eps=0.01)), fold)
