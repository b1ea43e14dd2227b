"""What every attention backend does: `plan` once per micro-batch, then attend in each layer."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from model.attention.mask import Mask
from model.attention.score_mods import ScoreMod, Scoring
from model.config import DecoderConfig


class Backend(ABC):
    reads_first_keys = False  # in place of the whole mask

    def __init__(self, config: DecoderConfig, device: torch.device, dtype: torch.dtype) -> None:
        self.settings = config.attention
        self.heads = config.heads
        self.key_heads = config.key_heads
        self.head_dim = config.head_dim
        self.device = device
        self.dtype = dtype
        self.tanh: Callable[[Tensor], Tensor] = torch.tanh
        self.compile_options: dict[str, Any] = {}  # for Inductor, wherever this backend's code is compiled

    @abstractmethod
    def plan(self, mask: Mask, tokens: Tensor) -> Any:
        """The mask over `tokens` [rows, length], in the form that this backend reads."""

    @abstractmethod
    def attend(self, qkv: Tensor, plan: Any, custom: ScoreMod | None, dropout: float) -> Tensor:
        """[rows, length, heads + 2 * key_heads, head_dim] -> [rows, length, heads, head_dim]."""

    def scoring(self, custom: ScoreMod | None = None) -> Scoring:
        settings = self.settings
        return Scoring(None, settings.softcap, settings.alibi, settings.order, custom=custom, tanh=self.tanh)

    def split(self, qkv: Tensor, repeat: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v as [rows, heads, length, head_dim]. With `repeat`, each query head gets its own k and v."""
        q, k, v = qkv.split([self.heads, self.key_heads, self.key_heads], 2)
        if repeat and self.key_heads != self.heads:
            group = self.heads // self.key_heads
            k = k.repeat_interleave(group, 2)
            v = v.repeat_interleave(group, 2)
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
