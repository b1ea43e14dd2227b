"""A matrix product that is summed into a wider total."""

import torch
from torch import Tensor


def add_product(total: Tensor, a: Tensor, b: Tensor, keep: bool = True) -> None:
    """total = total * keep + a @ b, in total's dtype. Summed in bf16, the error would grow with each chunk."""
    if a.is_cuda and a.dtype != total.dtype:
        torch.addmm(total, a, b, out_dtype=total.dtype, beta=int(keep), out=total)
    else:
        total.addmm_(a.to(total.dtype), b.to(total.dtype), beta=int(keep))
