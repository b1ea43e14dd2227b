"""Rotary position embedding, pairing channel c with channel c + head_dim / 2 as Llama does."""

import torch
from torch import Tensor

from model.attention.mask import document_starts


def rotation(document_ids: Tensor, head_dim: int, theta: float, dtype: torch.dtype) -> Tensor:
    """cos and sin as [2, rows, length, 1, head_dim / 2], with positions counted from each document's start."""
    dtype, device = torch.promote_types(dtype, torch.float32), document_ids.device
    positions = torch.arange(document_ids.shape[1], device=device) - document_starts(document_ids)
    frequencies = theta ** (torch.arange(0, head_dim, 2, dtype=dtype, device=device) / -head_dim)
    angles = positions[..., None, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()])


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """Turn x [rows, length, heads, head_dim], in at least fp32."""
    cos, sin = rotation
    first, second = x.to(rotation.dtype).chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)
