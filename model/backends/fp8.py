"""Products in fp8, with one scale to a tensor. Inductor fuses these casts into the kernels that make their inputs."""

import torch
from torch import Tensor

E4M3, E5M2, E4M3_MAX = torch.float8_e4m3fn, torch.float8_e5m2, 448.0
INPUT_SCALE = 8.0  # a norm's output has RMS 1, so it is at most sqrt(width); this clips at 56


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """x as e4m3 values and the unit that they count in."""
    unit = largest(x) / E4M3_MAX
    return (x.float() * unit.reciprocal()).clamp(-E4M3_MAX, E4M3_MAX).to(E4M3), unit


def quantize_normed(x: Tensor) -> tuple[Tensor, Tensor]:
    """The same for a norm's output, whose unit is known beforehand."""
    unit = x.new_full((), 1 / INPUT_SCALE, dtype=torch.float32)
    return (x.float() * INPUT_SCALE).clamp(-E4M3_MAX, E4M3_MAX).to(E4M3), unit


def largest(x: Tensor) -> Tensor:
    """Row by row first, which the kernel that makes x can do."""
    return x.abs().amax(-1).amax().float().clamp(min=1e-30)


def product(a: Tensor, a_unit: Tensor, b: Tensor, b_unit: Tensor, dtype: torch.dtype, fast: bool = False) -> Tensor:
    """a @ b.T"""
    return torch._scaled_mm(a.contiguous(), b.contiguous().T, a_unit, b_unit, out_dtype=dtype, use_fast_accum=fast)
