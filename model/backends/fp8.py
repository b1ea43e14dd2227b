"""Products in fp8, with one scale to a tensor. Inductor fuses these casts into the kernels that make their inputs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from model.backends.private import scaled_product

E4M3 = torch.float8_e4m3fn
E5M2 = torch.float8_e5m2
E4M3_MAX = 448.0
INPUT_SCALE = 8.0  # a norm's output has RMS 1, so it is at most sqrt(width); this clips at 56
ALIGNMENT = 16  # of the dimension that a product sums over


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """x as e4m3 values and the unit that they count in."""
    unit = largest(x) / E4M3_MAX
    return _to_e4m3(x.float() * unit.reciprocal()), unit


def quantize_normed(x: Tensor) -> tuple[Tensor, Tensor]:
    """The same for a norm's output, whose unit is known beforehand."""
    unit = x.new_full((), 1 / INPUT_SCALE, dtype=torch.float32)
    return _to_e4m3(x.float() * INPUT_SCALE), unit


def _to_e4m3(x: Tensor) -> Tensor:
    return x.clamp(-E4M3_MAX, E4M3_MAX).to(E4M3)


def largest(x: Tensor) -> Tensor:
    """The largest magnitude in x. It is taken row by row first, which the kernel that makes x can do."""
    return torch.linalg.vector_norm(x, torch.inf, -1).amax().float().clamp(min=1e-30)


def pad_tokens(x: Tensor) -> Tensor:
    """[tokens, channels] with rows of zeros added, since a weight's gradient sums over the tokens."""
    missing = -len(x) % ALIGNMENT
    return F.pad(x, (0, 0, 0, missing)) if missing else x


def product(a: Tensor, a_unit: Tensor, b: Tensor, b_unit: Tensor, dtype: torch.dtype, fast: bool = False) -> Tensor:
    """a @ b.T"""
    return scaled_product(a.contiguous(), b.contiguous().T, a_unit, b_unit, dtype, fast)
