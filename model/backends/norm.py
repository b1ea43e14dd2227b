"""The ways to compute RMSNorm, the choice among them, and their trials."""

import copy
import importlib.util
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import torch

from model.backends.choice import Choice, Needs, first_able, load
from model.backends.hardware import triton_obstacle
from model.backends.proof import compare_kernel, scramble, trial
from model.checks.miniature import prove_same
from model.config import DecoderConfig

if TYPE_CHECKING:
    from model.decoder import Decoder
    from model.norm import RMSNorm


class Backend(NamedTuple):
    computes: str
    code: str | None = None  # module.function
    package: str | None = None  # which it needs, beside Triton
    folds: bool = False

    def needs(self, device: torch.device) -> Needs:
        if self.package is None:
            return {}
        no_triton = triton_obstacle(device)
        return {
            f"Triton, {no_triton}": not no_triton,
            f"the package {self.package}, which is not installed": importlib.util.find_spec(self.package),
        }


BACKENDS = {
    "fla": Backend("RMSNorm as one kernel", "norm_fla.fla_rms_norm", "fla"),
    "torch": Backend("RMSNorm with its gain folded into the next matrix", folds=True),
    "torch unfolded": Backend("whatever norm.py says"),
}


def choose(config: DecoderConfig, device: torch.device) -> Choice:
    needs = {name: backend.needs(device) for name, backend in BACKENDS.items()}
    if config.norm.backend == "fla":
        return first_able({"fla": needs["fla"]}, "model.norm.backend=fla")
    # Compiled, Inductor fuses the plain norm with the residual sum, and wins. Uncompiled, FLA wins.
    if config.norm.backend == "torch" or config.compile:
        return Choice("torch")
    return first_able(needs)


def switch(norm: "RMSNorm", name: str, device: torch.device, dtype: torch.dtype) -> None:
    """Put `norm` on that backend, once a copy of it has computed the same with the kernel as without."""
    backend = BACKENDS[name]
    norm.kernel = None
    norm.folds = backend.folds
    if backend.code is None:
        return
    kernel = load(__package__, backend.code)
    with trial(device):
        copied = copy.deepcopy(norm).to(device).train()
        x = torch.randn(2, 32, len(norm.weight), device=device) + 0.5
        x[0] *= norm.eps**0.5  # so small that eps counts
        x = x.to(dtype).requires_grad_()
        inputs = {"the input": x, **scramble(copied, 1.0)}
        tolerance = 1e-4 if dtype == torch.float32 else 0.01
        compare_kernel(copied, kernel, (x,), inputs, tolerance)
    norm.kernel = kernel


def prove_folding(decoder: "Decoder") -> None:
    """Whoever reads a folded norm must apply its gain, so this trial takes a whole model."""

    def fold(small: "Decoder", folds: bool) -> None:
        for part in small.modules():
            if hasattr(part, "folds"):
                part.folds = folds  # type: ignore[assignment]

    large_eps = replace(decoder.config.norm, eps=0.01)
    prove_same(decoder, replace(decoder.config, norm=large_eps), fold)
