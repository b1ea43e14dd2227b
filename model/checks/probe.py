"""Watch the decoder's own forward pass for what its caps and z-loss are there to hold down."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor

from model.attention.reference import Reference, attend
from model.decoder import Decoder
from model.mlp.layer import MLP

NEAR = 0.9  # a value is near its cap once the cap's output passes this share of it
LONGEST = 1024  # tokens looked at, since all their scores are held at once


class _Watcher(Reference):
    found: dict[str, Tensor]
    layer = 0

    def attend_split(self, q: Tensor, k: Tensor, v: Tensor, plan: Tensor, *rest: Any) -> Tensor:  # type: ignore[override]
        scores: Any = attend(q, k, v, lambda score, *_: score, plan).scores
        self.found[f"max_score/layer_{self.layer}"] = scores.max()
        if softcap := self.settings.softcap:
            self.found[f"scores_near_cap/layer_{self.layer}"] = _mean(_near(scores, softcap), plan.expand_as(scores))
        return super().attend_split(q, k, v, plan, *rest)


@torch.no_grad()
def probe(decoder: Decoder, tokens: Tensor, document_ids: Tensor) -> dict[str, Tensor]:
    """Statistics of each sequence's first tokens, as 0-d tensors. Nothing is compiled, and no random number drawn.

    Per layer: the largest q.k score before any bias or cap, and the shares of scores and of gates near their cap.
    """
    tokens, document_ids = tokens[:, :LONGEST], document_ids[:, :LONGEST]
    settings, real = decoder.config.mlp, document_ids != 0
    shared = (*decoder.parameters(), *decoder.buffers(), decoder.backend)
    twin = copy.deepcopy(decoder, {id(part): part for part in shared}).eval()  # a copy is not compiled
    twin.backend = watcher = _Watcher(decoder.config, tokens.device, decoder.dtype)
    watcher.found = found = {}

    def see_gates(projection: Any, inputs: Any, gate_up: Tensor) -> None:
        near = _near(gate_up[..., : settings.width], settings.gate_cap)  # type: ignore[arg-type]
        found[f"gates_near_cap/layer_{watcher.layer}"] = _mean(near.float().mean(-1), real)

    for layer, block in enumerate(twin.blocks):
        block.register_forward_pre_hook(partial(lambda layer, *_: setattr(watcher, "layer", layer), layer))
    for part in twin.modules():
        if isinstance(part, MLP) and settings.gate_cap and settings.activation == "situ_glu":
            part.kernel = None
            part.gate_up.register_forward_hook(see_gates)
    found["log_partition"] = _mean(twin.logits(twin(tokens, document_ids)).float().logsumexp(-1), real)
    return found


def _near(values: Tensor, cap: float) -> Tensor:
    return torch.tanh(values.float() / cap).abs() > NEAR


def _mean(values: Tensor, real: Tensor) -> Tensor:
    return (values * real).sum() / real.sum().clamp(min=1)
