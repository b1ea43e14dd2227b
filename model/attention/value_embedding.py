"""Value embeddings: a layer adds to its values a row of its own table, chosen by the token or by the last two.

A lookup adds knowledge without adding products. A table of bigrams is hashed, so pairs of tokens share rows.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.attention.gate import HeadGate
from model.config import DecoderConfig
from model.linear import Normed


class ValueEmbedding(nn.Module):
    def __init__(self, config: DecoderConfig, kind: str) -> None:
        super().__init__()
        rows = config.padded_vocab_size if kind == "token" else config.attention.bigram_rows
        self.heads = config.key_heads
        self.table = nn.Embedding.from_pretrained(torch.zeros(rows, self.heads * config.head_dim), freeze=False)
        self.gate = HeadGate(config.width, self.heads, last=True)

    def forward(self, x: Normed, rows: Tensor, probe: Tensor | None = None) -> Tensor:
        """[batch, length] -> [batch, length, key_heads, head_dim]. A `probe` of zeros takes the table's gradient."""
        if probe is None:
            values = self.table(rows)
        else:
            values = F.embedding(rows, self.table.weight.detach()).to(probe.dtype) + probe
        return self.gate(x) * values.unflatten(-1, (self.heads, -1))


def hash_bigrams(tokens: Tensor, has_previous: Tensor) -> Tensor:
    """A number for each token and the one before it in its document, with modded-nanogpt's two multipliers."""
    tokens = tokens.long()
    previous = F.pad(tokens[:, :-1] + 1, (1, 0)) * has_previous  # 0 stands for none
    return (36313 * tokens) ^ (27191 * previous)


def table_rows(config: DecoderConfig, layer: int, tokens: Tensor, bigrams: Tensor | None) -> Tensor | None:
    """The rows that a layer reads. Each has its own modulus, so that the collisions differ."""
    kind = config.attention.value_embedding(layer)
    if kind == "bigram" and bigrams is not None:
        return bigrams % max(1, config.attention.bigram_rows - 1 - 2 * layer)
    return tokens if kind else None
