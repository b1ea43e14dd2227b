"""Watch the decoder's own forward pass for what its caps and z-loss are there to hold down."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from model.attention.reference import Reference, attend
from model.backends.copying import sharing_copy
from model.decoder import Decoder
from model.mlp.layer import MLP

NEAR = 0.9  # a value is near its cap once the cap's output passes this share of it
LONGEST = 1024  # tokens looked at, since all their scores are held at once


@torch.no_grad()
def probe(decoder: Decoder, tokens: Tensor, document_ids: Tensor) -> dict[str, Tensor]:
    """Statistics of each sequence's first tokens, as 0-d tensors. Nothing is compiled, and no random number drawn.

    For each attention layer: the largest q.k score before any bias or cap, and the share of scores near the cap.
    For each dense MLP: the share of gates near their cap. For the model: the mean log-partition.
    """
    tokens = tokens[:, :LONGEST]
    document_ids = document_ids[:, :LONGEST]
    watcher = _Watcher(decoder, real=document_ids != 0)
    watched = sharing_copy(decoder, {id(decoder.backend): decoder.reference}).eval()
    watched.backend = watcher

    for layer, block in enumerate(watched.blocks):
        block.register_forward_pre_hook(partial(watcher.enter_layer, layer))
    for part in watched.modules():
        if isinstance(part, MLP) and part.gate_cap and decoder.config.mlp.activation == "situ_glu":
            part.kernel = None
            part.gate_up.register_forward_hook(partial(watcher.see_gates, part.gate_cap))

    logits = watched.logits(watched(tokens, document_ids))
    return watcher.found | {"log_partition": _mean(logits.float().logsumexp(-1), watcher.real)}


class _Watcher(Reference):
    def __init__(self, decoder: Decoder, real: Tensor) -> None:
        super().__init__(decoder.config, real.device, decoder.dtype)
        self.real = real
        self.layer = 0
        self.found: dict[str, Tensor] = {}

    def enter_layer(self, layer: int, block: nn.Module, inputs: Any) -> None:
        self.layer = layer

    def see_gates(self, cap: float, projection: nn.Module, inputs: Any, gate_up: Tensor) -> None:
        gates, _ = gate_up.chunk(2, -1)
        self.found[f"gates_near_cap/layer_{self.layer}"] = _mean(_near(gates, cap).float().mean(-1), self.real)

    def attend_split(self, q: Tensor, k: Tensor, v: Tensor, plan: Tensor, *rest: Any) -> Tensor:  # type: ignore[override]
        scores = attend(q, k, v, lambda score, *_: score, plan).scores
        assert scores is not None
        self.found[f"max_score/layer_{self.layer}"] = scores.max()
        if self.settings.softcap:
            near = _near(scores, self.settings.softcap)
            self.found[f"scores_near_cap/layer_{self.layer}"] = _mean(near, plan.expand_as(scores))
        return super().attend_split(q, k, v, plan, *rest)


def _near(values: Tensor, cap: float) -> Tensor:
    return torch.tanh(values.float() / cap).abs() > NEAR


def _mean(values: Tensor, counted: Tensor) -> Tensor:
    return (values * counted).sum() / counted.sum().clamp(min=1)
