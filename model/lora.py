"""Low-rank adapters (LoRA, arXiv 2106.09685): a projection uses W + (alpha / rank) B A, and only A and B train.

The sum takes the place of the weight, so every kernel runs as it does without adapters.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor, nn

from model.config import DecoderConfig

A, B = "lora_a", "lora_b"


class Adapted(nn.Module):
    """Mixed into the class of a projection. Its parameter `weight` stays W, and the attribute `weight` is the sum."""

    lora_a: Tensor  # [rank, in]
    lora_b: Tensor  # [out, rank]
    lora_scale: float

    @property
    def weight(self) -> Tensor:
        return _sum(self._parameters["weight"], self.lora_a, self.lora_b, self.lora_scale)  # type: ignore[arg-type]


def add_adapters(decoder: nn.Module, config: DecoderConfig) -> None:
    """Freeze the decoder, and give each `nn.Linear` in its blocks an adapter. B starts at 0, so nothing changes yet."""
    rank = config.lora.rank
    if rank is None:
        return
    decoder.requires_grad_(False)
    decoder.get_submodule("embedding").register_forward_hook(_ask_for_gradient)
    for part in decoder.get_submodule("blocks").modules():
        if isinstance(part, nn.Linear):
            bound = part.in_features**-0.5
            part.lora_a = nn.Parameter(part.weight.new_empty(rank, part.in_features).uniform_(-bound, bound))
            part.lora_b = nn.Parameter(part.weight.new_zeros(part.out_features, rank))
            part.lora_scale = _scale(config)  # type: ignore[assignment]
            part.__class__ = _adapted(type(part))  # type: ignore[arg-type]


def without_adapters(config: DecoderConfig) -> DecoderConfig:
    """The model that `merge_adapters` gives the weights of."""
    return replace(config, lora=type(config.lora)())


def only_adapters(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: weight for name, weight in weights.items() if name.endswith((f".{A}", f".{B}"))}


@torch.no_grad()
def merge_adapters(weights: Mapping[str, Tensor], config: DecoderConfig) -> dict[str, Tensor]:
    """The weights of the same model without adapters. `weights` is a state dict, and stays as it is."""
    merged = dict(weights)
    for part in [name.removesuffix(A) for name in weights if name.endswith(f".{A}")]:
        a, b = merged.pop(part + A), merged.pop(part + B)
        merged[part + "weight"] = _sum(merged[part + "weight"], a, b, _scale(config))
    return merged


def _ask_for_gradient(embedding: nn.Module, tokens: tuple[Tensor], states: Tensor) -> None:
    """The first block's input is then like the others', and needs no compile of its own."""
    if torch.is_grad_enabled():
        states.requires_grad_()


def _sum(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    return torch.addmm(weight, b, a, alpha=scale)


def _scale(config: DecoderConfig) -> float:
    assert config.lora.rank
    return config.lora.alpha / config.lora.rank


@cache
def _adapted(kind: type) -> type:
    """One class for all projections of a kind, so that the blocks still share their compiled code."""
    return type(f"Adapted{kind.__name__}", (Adapted, kind), {})
