"""AdamW, or Muon with AdamW, as one optimizer; and the schedule of its rate."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from model import Decoder, SettingError
from model.muon import Muon


@dataclass(frozen=True)
class OptimConfig:
    """The `optim` group. configs/optim/default.yaml explains each key."""

    name: str = "adamw"
    lr: float = 1e-3
    embedding_lr: float | None = None
    weight_decay: float = 0.1
    embedding_weight_decay: float | None = None
    betas: tuple[float, float] = (0.9, 0.95)
    eps: float = 1e-8
    momentum: float = 0.95
    schedule: str = "wsd"
    warmup: float = 0.1
    decay: float = 0.4
    min_lr_share: float = 0.0
    grad_clip: float | None = 1.0
    spike_factor: float | None = None
    max_skips_in_a_row: int | None = 50

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> "OptimConfig":
        known = [field.name for field in fields(cls)]
        for key in settings.keys() - known:
            raise SettingError(f"optim.{key} is not a setting. There are: {', '.join(known)}.")
        return cls(**settings)

    def __post_init__(self) -> None:
        for key, choices in {"name": ("adamw", "muon"), "schedule": ("wsd", "cosine")}.items():
            if getattr(self, key) not in choices:
                raise SettingError(f"optim.{key}={getattr(self, key)} is unknown. Choose from {', '.join(choices)}.")
        self._require("lr eps", lambda x: x > 0, "a number above 0")
        self._require("embedding_lr grad_clip max_skips_in_a_row", lambda x: x > 0, "a number above 0, or null")
        self._require("weight_decay", lambda x: x >= 0, "a number, 0 or more")
        self._require("embedding_weight_decay", lambda x: x >= 0, "a number, 0 or more, or null")
        self._require("warmup decay", lambda x: 0 <= x <= 1, "a share of the run, from 0 to 1")
        self._require("min_lr_share", lambda x: 0 <= x <= 1, "a share of the rate, from 0 to 1")
        self._require("momentum", lambda x: 0 <= x < 1, "a number from 0 to below 1")
        self._require("spike_factor", lambda x: x > 1, "a number above 1, or null")
        pair = isinstance(self.betas, (list, tuple)) and len(self.betas) == 2
        if not pair or not all(_is_number(beta) and 0 <= beta < 1 for beta in self.betas):
            raise SettingError(
                f"optim.betas must be two numbers from 0 to below 1, such as [0.9,0.95], not {self.betas}."
            )

    def _require(self, keys: str, holds: Callable[[float], bool], wanted: str) -> None:
        for key in keys.split():
            value = getattr(self, key)
            if not (wanted.endswith("null") if value is None else _is_number(value) and holds(value)):
                raise SettingError(f"optim.{key} must be {wanted}, not {value!r}.")

    def factor(self, step: int, steps: int) -> float:
        """The share of the full rate that the update after `step` finished ones uses.

        wsd:     min((step + 1) / (warmup * steps), 1, (steps - step) / (decay * steps))
        cosine:  the same rise, then half a cosine wave that reaches 0 at `steps`
        `min_lr_share` lifts the end of the fall from 0 to that share.
        """
        warmup = self.warmup * steps
        rise = (step + 1) / warmup if warmup else 1.0
        if self.schedule == "wsd":
            fall = min(1.0, (steps - step) / (self.decay * steps)) if self.decay else 1.0
        else:
            fall = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2 if step > warmup else 1.0
        return min(rise, self.min_lr_share + (1 - self.min_lr_share) * fall)

    def describe(self, steps: int) -> str:
        warmup = round(self.warmup * steps)
        if self.schedule == "cosine":
            return f"warmup to step {warmup}, then cosine decay"
        return f"warmup to step {warmup}, linear decay from step {round((1 - self.decay) * steps)}"


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool) and math.isfinite(value)


class DecoderOptimizer(torch.optim.Optimizer):
    """Fused AdamW on everything, or Muon on the blocks' matrices and AdamW on the rest.

    Lightning counts a step per optimizer, so the parts are wrapped as one. The state is saved by parameter name and
    without hyperparameters: those always come from the config.
    """

    def __init__(self, decoder: Decoder, config: OptimConfig) -> None:
        self._names: dict[Tensor, str] = {p: name for name, p in decoder.named_parameters() if p.requires_grad}
        in_blocks = set(decoder.blocks.parameters())
        vectors = [p for p in self._names if p.ndim < 2]
        matrices = [p for p in self._names if p.ndim == 2 and p in in_blocks]
        tables = [p for p in self._names if p is decoder.embedding.weight or p is decoder.head_weight]
        others = [p for p in self._names if p not in {*vectors, *matrices, *tables}]
        table_lr = config.lr if config.embedding_lr is None else config.embedding_lr
        table_decay = config.weight_decay if config.embedding_weight_decay is None else config.embedding_weight_decay

        self.parts: list[torch.optim.Optimizer] = []
        if config.name == "muon":
            self.parts.append(Muon(matrices, config.lr, config.weight_decay, config.momentum))
        else:
            others = matrices + others
        groups = [
            {"params": others, "weight_decay": config.weight_decay},
            {"params": tables, "lr": table_lr, "weight_decay": table_decay},
            {"params": vectors, "weight_decay": 0.0},
        ]
        betas = (float(config.betas[0]), float(config.betas[1]))
        filled = [group for group in groups if group["params"]]
        self.parts.append(torch.optim.AdamW(filled, config.lr, betas, config.eps, fused=True))
        super().__init__([group for part in self.parts for group in part.param_groups], {})
        self._full_rates = [group["lr"] for group in self.param_groups]
        self.weights: list[Tensor] = list(self._names)

    def set_rate(self, factor: float) -> None:
        groups = (group for part in self.parts for group in part.param_groups)
        for group, rate in zip(groups, self._full_rates, strict=True):
            group["lr"] = rate * factor

    def step(  # type: ignore[override]
        self, closure: Callable[[], Any] | None = None, divisor: Tensor | None = None, skip: Tensor | None = None
    ) -> None:
        """Update with `gradient / divisor`, or change nothing if `skip` is 1. Both are 0-d fp32, read on the device."""
        if closure is not None:
            closure()
        for part in self.parts:
            part.grad_scale, part.found_inf = divisor, skip  # type: ignore[attr-defined]
            part.step()

    def state_dict(self) -> dict[str, Any]:
        return {"state": {self._names[p]: dict(state) for part in self.parts for p, state in part.state.items()}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for part in self.parts:
            names = [self._names[p] for group in part.param_groups for p in group["params"]]
            # Copied, since the checkpoint's tensors are views of its memory-mapped file.
            state = {
                index: {key: v.clone() if isinstance(v, Tensor) else v for key, v in state_dict["state"][name].items()}
                for index, name in enumerate(names)
                if name in state_dict["state"]
            }
            part.load_state_dict({"state": state, "param_groups": part.state_dict()["param_groups"]})
        self.param_groups = [group for part in self.parts for group in part.param_groups]
