"""Look inside the decoder at what its caps and z-loss are there to hold down."""

from typing import cast

import torch
from torch import Tensor

from model.attention.reference import attend
from model.decoder import Block, Decoder

NEAR = 0.9  # a value is near its cap once the cap's output passes this share of it
LONGEST = 1024  # tokens looked at, since all their scores are held at once


@torch.no_grad()
def probe(decoder: Decoder, tokens: Tensor, document_ids: Tensor) -> dict[str, Tensor]:
    """Statistics of the first tokens of each row, as 0-d tensors. Nothing is compiled, and no random number drawn.

    Per layer: the largest q.k score before any bias or cap, and the shares of scores and of gates near their cap.
    """
    tokens, document_ids = tokens[:, :LONGEST], document_ids[:, :LONGEST]
    config, backend = decoder.config, decoder.reference
    x, context = decoder.embed(tokens, document_ids, False, backend)
    visible, real = context.plan, document_ids != 0
    found = {}
    for layer, block in enumerate(cast(list[Block], decoder.blocks)):
        attention = block.attention
        q, k, v = backend.split(attention.project(block.attention_norm.factored(x), context), repeat=True)
        if layer == 0:
            context = context._replace(first_values=v[:, :: config.heads // config.key_heads].transpose(1, 2))
        scores = q.float() @ k.float().mT * config.head_dim**-0.5
        found[f"max_score/layer_{layer}"] = scores.masked_fill(~visible, -torch.inf).max()
        if softcap := config.attention.softcap:
            near = torch.tanh(scores / softcap).abs() > NEAR
            found[f"scores_near_cap/layer_{layer}"] = (near & visible).sum() / (visible.sum() * config.heads).clamp(
                min=1
            )

        score_mod = backend.scoring(attention.score_mod).score_mod(config.heads)
        x = x + attention.out(attend(q, k, v, score_mod, visible).out.transpose(1, 2).flatten(2))
        normed = block.mlp_norm.factored(x)
        if gate_cap := config.mlp.gate_cap:
            gates = block.mlp.gate_up(*normed)[..., : config.mlp.width].float()
            found[f"gates_near_cap/layer_{layer}"] = _mean(
                (torch.tanh(gates / gate_cap).abs() > NEAR).float().mean(-1), real
            )
        x = block.mlp(normed, residual=x)
    found["log_partition"] = _mean(decoder.logits(decoder.norm.forward(x)).float().logsumexp(-1), real)
    return found


def _mean(values: Tensor, real: Tensor) -> Tensor:
    return (values * real).sum() / real.sum().clamp(min=1)
