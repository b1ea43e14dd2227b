"""`scaled_dot_product_attention` on one named kernel, with the mask and ALiBi as a dense bias."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from model.attention.backend import Backend
from model.attention.mask import Mask
from model.attention.score_mods import ScoreMod, alibi_slope
from model.config import DecoderConfig

KERNELS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "efficient": SDPBackend.EFFICIENT_ATTENTION, "math": SDPBackend.MATH}
HIDDEN = -3e4  # finite, so that a row with no key stays finite in every kernel; fp16 holds it
ALIGNMENT = 128  # cuDNN has given NaN gradients at other lengths


class Bias(NamedTuple):
    values: Tensor  # [rows, heads or 1, padded length, padded length]
    sees_a_key: Tensor  # [rows, length, 1, 1]


class DenseBias(Backend):
    """A backend that reads the mask and ALiBi as one additive tensor in the compute dtype."""

    def plan(self, mask: Mask, tokens: Tensor) -> Bias:
        length = tokens.shape[1]
        device = tokens.device
        alignment = ALIGNMENT if device.type == "cuda" else 2  # Inductor rewrites no row of length 1
        padding = -length % alignment

        visible = mask.visible(length, length, device)
        padded_visible = F.pad(visible, (0, padding, 0, padding))
        bias = self._alibi(length + padding, device) if self.settings.alibi else torch.zeros((), device=device)
        values = torch.where(padded_visible, bias.to(self.dtype), HIDDEN)
        sees_a_key = visible.any(-1).transpose(1, 2)[..., None]
        return Bias(values, sees_a_key)

    def _alibi(self, length: int, device: torch.device) -> Tensor:
        """[heads, length, length]"""
        positions = torch.arange(length, device=device)
        distances = (positions[:, None] - positions).abs()
        slopes = alibi_slope(torch.arange(self.heads, device=device), self.heads)
        return -slopes[:, None, None] * distances

    def attend(self, qkv: Tensor, plan: Bias, custom: ScoreMod | None, dropout: float) -> Tensor:
        length = qkv.shape[1]
        padding = plan.values.shape[-1] - length
        if padding:
            qkv = F.pad(qkv, (0, 0, 0, 0, 0, padding))
        q, k, v = self.split(qkv, repeat=True)
        out = self.attend_biased(q, k, v, plan.values, dropout)
        return out.transpose(1, 2)[:, :length] * plan.sees_a_key

    def attend_biased(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, dropout: float) -> Tensor:
        """On [rows, heads, padded length, head_dim]."""
        raise NotImplementedError


class SDPA(DenseBias):
    def __init__(self, config: DecoderConfig, device: torch.device, dtype: torch.dtype, kernel: str) -> None:
        super().__init__(config, device, dtype)
        self.kernel = KERNELS[kernel]

    def attend_biased(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, dropout: float) -> Tensor:
        # Chosen here, the kernel is part of the compiled graph and so of the key of Inductor's disk cache.
        with sdpa_kernel(self.kernel):
            return F.scaled_dot_product_attention(q, k, v, bias, dropout)
