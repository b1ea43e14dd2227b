"""What happens to a score between q.k and the softmax.

A score mod maps (score, row, head, query position, key position) to a score. Flex calls it on scalars inside its
kernel. The reference calls the same function on index tensors that broadcast to [rows, heads, queries, keys].
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from model.settings import SettingError, bind, build

ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


def alibi_slope(head: Tensor, heads: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """2^(-8 (head + 1) / heads)."""
    return torch.exp2((head + 1).to(dtype) * (-8 / heads))


def alibi(heads: int, slopes: Tensor | None = None) -> ScoreMod:
    """score - slope[h] * |i - j|."""

    def add_alibi(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        # fp32 holds every position below 2^24 exactly. Converting first costs once a row, not once a score.
        dtype = torch.float64 if score.dtype == torch.float64 else torch.float32
        slope = alibi_slope(h, heads, dtype) if slopes is None else slopes[h]
        distance = (i.to(dtype) - j.to(dtype)).abs()
        return score - slope * distance

    return add_alibi


def head_bias(bias: Tensor) -> ScoreMod:
    """score + bias[b, h]."""

    def add_head_bias(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return score + bias[b, h]

    return add_head_bias


def softcap(cap: float, tanh: Callable[[Tensor], Tensor] = torch.tanh) -> ScoreMod:
    """cap * tanh(score / cap)."""

    def apply_softcap(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return cap * tanh(score * (1 / cap))

    return apply_softcap


@dataclass(frozen=True)
class Scoring:
    """All that shapes the scores. `head_bias` and `custom` act right after ALiBi, on its side of the cap."""

    scale: float | None = None
    softcap: float | None = None
    alibi: bool = False
    order: str = "alibi_then_cap"
    slopes: Tensor | None = None
    head_bias: Tensor | None = None
    custom: ScoreMod | None = None
    tanh: Callable[[Tensor], Tensor] = torch.tanh

    def score_mod(self, heads: int, offset: int | Tensor = 0, key_offset: int = 0) -> ScoreMod:
        """All of it as one mod, which takes a query's row and a key's column in place of their positions.

        Key column 0 has the position `key_offset`, and query row 0 lies on key column `offset`.
        """
        biases = []
        if self.alibi:
            biases.append(alibi(heads, self.slopes))
        if self.head_bias is not None:
            biases.append(head_bias(self.head_bias))
        if self.custom is not None:
            biases.append(self.custom)
        caps = [softcap(self.softcap, self.tanh)] if self.softcap else []
        mods = biases + caps if self.order == "alibi_then_cap" else caps + biases

        def apply_all(score: Tensor, b: Tensor, h: Tensor, row: Tensor, column: Tensor) -> Tensor:
            i = row + (offset + key_offset)
            j = column + key_offset
            for mod in mods:
                score = mod(score, b, h, i, j)
            return score

        return apply_all


class LearnedAlibi(nn.Module):
    """ALiBi whose slopes train, starting from the usual ones: the worked example of `model.attention.score_mod`."""

    def __init__(self, heads: int) -> None:
        super().__init__()
        slopes = alibi_slope(torch.arange(heads), heads)
        self.log_slopes = nn.Parameter(slopes.log())

    def forward(self, score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return score - self.log_slopes[h].exp() * (i - j).abs()


LEARNED_ALIBI = "model.attention.score_mods.LearnedAlibi"  # as checkpoints name it, wherever this file is imported from


def build_score_mod(settings: Mapping[str, Any], heads: int) -> nn.Module:
    """Build the module that `_target_` names from the other settings. It gets `heads` if it asks for that."""
    target = bind("model.attention.score_mod", settings, {LEARNED_ALIBI: LearnedAlibi})
    if not (isinstance(target.func, type) and issubclass(target.func, nn.Module)):
        raise SettingError(
            f"model.attention.score_mod._target_={settings['_target_']} must be a subclass of torch.nn.Module."
        )
    return build("model.attention.score_mod", target, heads=heads)
