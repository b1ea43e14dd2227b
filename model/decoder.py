"""A pre-norm decoder without biases: embedding, blocks, a final norm, and a head that the loss applies."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from model.attention.backend import Backend
from model.attention.cache import KeyValueCache
from model.attention.key_shift import follows
from model.attention.layer import Attention, Context
from model.attention.mask import Mask
from model.attention.reference import Reference
from model.attention.rope import rotation
from model.attention.value_embedding import hash_bigrams, table_rows
from model.config import DecoderConfig
from model.linear import Linear
from model.mlp.layer import MLP
from model.norm import RMSNorm


class Block(nn.Module):
    def __init__(self, config: DecoderConfig, is_first: bool, table: str | None = None) -> None:
        super().__init__()
        out_std = config.init_std / math.sqrt(2 * config.layers)
        self.attention_norm = RMSNorm(config.width, config.norm.eps)
        self.attention = Attention(config, out_std, is_first, table)
        self.mlp_norm = RMSNorm(config.width, config.norm.eps)
        self.mlp = MLP(config, out_std)

    def forward(self, x: Tensor, context: Context, cache: KeyValueCache | None = None) -> tuple[Tensor, Tensor | None]:
        attended, values = self.attention(self.attention_norm.factored(x), context, cache)
        x = x + attended
        return self.mlp(self.mlp_norm.factored(x), residual=x), values


class Decoder(nn.Module):
    """As built, it runs plain PyTorch in its weights' dtype on any device. `prepare` switches to fast backends."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(config.padded_vocab_size, config.width)
        nn.init.normal_(self.embedding.weight, std=config.init_std)
        tables = map(config.attention.value_embedding, range(config.layers))
        self.blocks = nn.ModuleList(Block(config, layer == 0, table) for layer, table in enumerate(tables))
        self.norm = RMSNorm(config.width, config.norm.eps)
        self.head = None if config.tie_embeddings else Linear(config.width, config.padded_vocab_size, config.init_std)
        self.reference = Reference(config, torch.device("cpu"), torch.float32)
        self.backend: Backend = self.reference
        self.compute_dtype: torch.dtype | None = None

    @property
    def head_weight(self) -> Tensor:
        return self.embedding.weight if self.head is None else self.head.weight

    @property
    def dtype(self) -> torch.dtype:
        return self.compute_dtype or self.embedding.weight.dtype

    def mask(self, document_ids: Tensor, alone: bool = False, layer: int = 0) -> Mask:
        settings = self.config.attention
        ids = document_ids if settings.document_mask or alone else (document_ids != 0).int()
        return Mask(ids, chunk_size=settings.chunk_size, window=settings.kind(layer)[0], chunks_from_text_start=alone)

    def context(
        self, tokens: Tensor, document_ids: Tensor, alone: bool, backend: Backend, layer: int, column: Any = None
    ) -> Context:
        """What the blocks of that layer's kind share."""
        settings, turns = self.config.attention, None
        if theta := settings.kind(layer)[1]:
            turns = rotation(document_ids, self.config.head_dim, theta, self.dtype)[:, :, new_columns(tokens, column)]
        mask = replace(self.mask(document_ids, alone, layer), query_offset=column)
        shift = follows(mask.document_ids) if settings.key_shift else None  # type: ignore[arg-type]
        shift = shift if shift is None or column is None else shift[:, column]
        return Context(backend, backend.plan(mask, tokens), turns, follows=shift, column=column)

    def embed(
        self, tokens: Tensor, document_ids: Tensor, alone: bool, backend: Backend, column: Tensor | None = None
    ) -> tuple[Tensor, Context]:
        """The first block's input and context."""
        return self.embedding(tokens).to(self.dtype), self.context(tokens, document_ids, alone, backend, 0, column)

    def forward(
        self,
        tokens: Tensor,
        document_ids: Tensor | None = None,
        alone: bool = False,
        caches: Sequence[KeyValueCache] | None = None,
        column: Tensor | None = None,
    ) -> Tensor:
        """tokens [batch, length] -> states [batch, length, width].

        `document_ids` is 1, 2, 3... along a sequence and 0 on padding; without it a sequence is one document. With
        `alone`, each text is computed as if nothing else were in its sequence. With `caches`, one per block, `tokens`
        are the new ones, `document_ids` covers the old ones too, and the reference attention runs, uncompiled.
        With `column` [1], the one new token lies there, and `document_ids` is 0 on the columns after it.
        """
        if document_ids is None:
            document_ids = tokens.new_ones(len(tokens), tokens.shape[1] + (caches[0].length if caches else 0))
        backend, kind = self.reference if caches else self.backend, self.config.attention.kind
        uncompiled = bool(caches) and self.config.compile
        x, first = self.embed(tokens, document_ids, alone, backend, column)
        contexts, first_values, bigrams = {kind(0): first}, None, None
        if "bigram" in self.config.value_tables:
            so_far = caches[0].extend_tokens(tokens) if caches else tokens
            has_previous = follows(self.mask(document_ids, alone).document_ids)[:, :, 0, 0]  # type: ignore[arg-type]
            bigrams = hash_bigrams(so_far, has_previous)[:, new_columns(tokens, column)]
        for layer, block in enumerate(self.blocks):
            if kind(layer) not in contexts:
                contexts[kind(layer)] = self.context(tokens, document_ids, alone, backend, layer, column)
            rows = table_rows(self.config, layer, tokens, bigrams)
            context = contexts[kind(layer)]._replace(first_values=first_values, table_rows=rows)
            if caches:
                x, values = (block.forward if uncompiled else block)(x, context, caches[layer])
            elif self.config.activation_checkpointing and torch.is_grad_enabled():
                x, values = checkpoint(block, x, context, use_reentrant=False)
            else:
                x, values = block(x, context)
            first_values = first_values if values is None else values
        return self.norm.forward(x) if uncompiled else self.norm(x)

    def logits(self, states: Tensor) -> Tensor:
        """Over the padded vocabulary, as the loss sees them. Its fast backends never build them all."""
        return F.linear(states, self.head_weight.to(states.dtype)) if self.head is None else self.head(states)

    def prepare(self, device: torch.device | str, dtype: torch.dtype, strict: bool = True) -> Any:
        """Compute in `dtype`, residual stream included, on the backends that the config asks of `device`.

        Returns the `Paths` taken. Without `strict`, a backend that the config names gives way as `auto` does.
        """
        from model.backends.paths import prepare

        return prepare(self, torch.device(device), dtype, strict)


def new_columns(tokens: Tensor, column: Tensor | None) -> slice | Tensor:
    """Where `tokens` lie among the columns of the document ids."""
    return slice(-tokens.shape[1], None) if column is None else column


def plain_decoder(config: DecoderConfig, weights: Mapping[str, Tensor]) -> Decoder:
    """A decoder for inference in plain PyTorch. It shares `weights`, and leaves the random state as it was."""
    with torch.random.fork_rng(devices=[]):
        with torch.device("meta"):
            decoder = Decoder(config.portable())
        held = (value for part in decoder.modules() for value in (*vars(part).values(), *part.buffers(recurse=False)))
        if any(isinstance(value, Tensor) for value in held):  # what is no weight has to be computed
            decoder = Decoder(config.portable())
    decoder.load_state_dict(weights, assign=True)
    return decoder.to(decoder.head_weight.device).requires_grad_(False).eval()
