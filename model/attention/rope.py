"""Rotary position embedding, pairing channel c with channel c + head_dim / 2 as Llama does."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from model.attention.mask import document_starts


def rotation(
    document_ids: Tensor, head_dim: int, theta: float, dtype: torch.dtype, scaling: Mapping[str, float] | None = None
) -> Tensor:
    """cos and sin as [2, rows, length, 1, head_dim / 2], with positions counted from each document's start."""
    dtype = torch.promote_types(dtype, torch.float32)
    device = document_ids.device
    positions = torch.arange(document_ids.shape[1], device=device) - document_starts(document_ids)
    frequencies = theta ** (torch.arange(0, head_dim, 2, dtype=dtype, device=device) / -head_dim)
    if scaling is not None:
        frequencies = _slow_down_low_frequencies(frequencies, scaling)
    angles = positions[..., None, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()])


def _slow_down_low_frequencies(frequencies: Tensor, scaling: Mapping[str, float]) -> Tensor:
    """Llama 3's rule, by the turns that a pair of channels makes in the original context.

    Below `low_freq_factor` turns it is slowed by `factor`, above `high_freq_factor` it stays, and between it blends.
    """
    turns = frequencies * scaling["original_max_position_embeddings"] / (2 * math.pi)
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    share_kept = ((turns - low) / (high - low)).clamp(0, 1)
    return torch.lerp(frequencies / scaling["factor"], frequencies, share_kept)


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """Turn x [rows, length, heads, head_dim], in at least fp32."""
    cos, sin = rotation
    first, second = x.to(rotation.dtype).chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)
