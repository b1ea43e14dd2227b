"""The context of each block in one forward pass. All that attention's switches need beside a block's input is here."""

from dataclasses import replace

import torch
from torch import Tensor

from model.attention.backend import Backend
from model.attention.cache import KeyValueCache
from model.attention.key_shift import follows
from model.attention.mask import Mask, document_starts
from model.attention.rope import rotation
from model.attention.value_embedding import hash_bigrams, table_rows
from model.config import DecoderConfig
from model.layer import Context


def build_mask(config: DecoderConfig, document_ids: Tensor, alone: bool, layer: int) -> Mask:
    settings = config.attention
    if not (settings.document_mask or alone):
        document_ids = (document_ids != 0).int()
    window, _ = settings.kind(layer)
    return Mask(document_ids, chunk_size=settings.chunk_size, window=window, chunks_from_text_start=alone)


def new_columns(tokens: Tensor, column: Tensor | None) -> slice | Tensor:
    """Where `tokens` lie among the columns of the document ids, which cover the cached tokens too."""
    return slice(-tokens.shape[1], None) if column is None else column


def attention_context(
    config: DecoderConfig,
    tokens: Tensor,
    document_ids: Tensor,
    mask: Mask,
    backend: Backend,
    layer: int,
    dtype: torch.dtype,
    column: Tensor | None,
) -> Context:
    """What the attention layers of that layer's kind share."""
    settings = config.attention
    _, theta = settings.kind(layer)
    turns = None
    if theta:
        turns = rotation(document_ids, config.head_dim, theta, dtype, settings.rope_scaling)
        turns = turns[:, :, new_columns(tokens, column)]

    has_previous = None
    if settings.key_shift:
        has_previous = follows(_ids(mask))
        if column is not None:
            has_previous = has_previous[:, column]

    plan = backend.plan(replace(mask, query_offset=column), tokens)
    return Context(backend, plan, turns, follows=has_previous, column=column)


def with_documents(context: Context, mask: Mask, tokens: Tensor, column: Tensor | None) -> Context:
    """Add what layers other than attention read. They see the same documents as attention's mask does."""
    ids = _ids(mask)
    positions = torch.arange(ids.shape[1], device=ids.device) - document_starts(ids)
    new = new_columns(tokens, column)
    return context._replace(document_ids=ids[:, new], positions=positions[:, new])


class Handover:
    """What an attention layer takes from outside its block: the rows of its table, and the first layer's values."""

    def __init__(
        self, config: DecoderConfig, tokens: Tensor, mask: Mask, cache: KeyValueCache | None, column: Tensor | None
    ) -> None:
        self.config = config
        self.tokens = tokens
        self.first_values: Tensor | None = None
        self.bigrams: Tensor | None = None
        if "bigram" in config.value_tables:
            all_tokens = tokens if cache is None else cache.extend_tokens(tokens)
            has_previous = follows(_ids(mask))[:, :, 0, 0]
            self.bigrams = hash_bigrams(all_tokens, has_previous)[:, new_columns(tokens, column)]

    def give(self, context: Context, layer: int) -> Context:
        rows = table_rows(self.config, layer, self.tokens, self.bigrams)
        return context._replace(first_values=self.first_values, table_rows=rows)

    def take(self, values: Tensor | None) -> None:
        if values is not None:
            self.first_values = values


def _ids(mask: Mask) -> Tensor:
    assert mask.document_ids is not None
    return mask.document_ids
