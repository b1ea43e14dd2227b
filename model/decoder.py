"""A pre-norm decoder without biases: embedding, blocks, a final norm, and a head that the loss applies."""

import math
from collections.abc import Sequence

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
from model.config import DecoderConfig
from model.linear import Linear
from model.mlp.layer import MLP
from model.norm import RMSNorm
from model.paths import Paths, build_backend, choose_paths


class Block(nn.Module):
    def __init__(self, config: DecoderConfig, is_first: bool) -> None:
        super().__init__()
        out_std = config.init_std / math.sqrt(2 * config.layers)
        self.attention_norm = RMSNorm(config.width, config.norm.eps)
        self.attention = Attention(config, out_std, is_first)
        self.mlp_norm = RMSNorm(config.width, config.norm.eps)
        self.mlp = MLP(config, out_std)

    def forward(self, x: Tensor, context: Context, cache: KeyValueCache | None = None) -> tuple[Tensor, Tensor | None]:
        attended, values = self.attention(self.attention_norm.factored(x), context, cache)
        x = x + attended
        return self.mlp(self.mlp_norm.factored(x), residual=x), values


class Decoder(nn.Module):
    """As built, it runs plain PyTorch in its weights' dtype on any device. `prepare` switches to the fast paths."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(config.padded_vocab_size, config.width)
        nn.init.normal_(self.embedding.weight, std=config.init_std)
        self.blocks = nn.ModuleList(Block(config, layer == 0) for layer in range(config.layers))
        self.norm = RMSNorm(config.width, config.norm.eps)
        self.head = None if config.tie_embeddings else Linear(config.width, config.padded_vocab_size, config.init_std)
        self.reference = Reference(config, torch.device("cpu"), torch.float32)
        self.backend: Backend = self.reference
        self.compute_dtype: torch.dtype | None = None

    @property
    def head_weight(self) -> Tensor:
        return self.embedding.weight if self.head is None else self.head.weight

    def prepare(self, device: torch.device, dtype: torch.dtype) -> Paths:
        """Compute in `dtype`, residual stream included, on the implementations that the config asks of `device`."""
        paths = choose_paths(self.config, device, dtype)
        self.backend = build_backend(paths.attention, self.config, device, dtype)
        self.compute_dtype = dtype
        for module in self.modules():
            if isinstance(module, RMSNorm | MLP):
                module.use(paths.mlp if isinstance(module, MLP) else paths.norm)
        if self.config.compile:
            # The blocks share one graph, so the compile does not grow with depth.
            for block in self.blocks:
                block.compile(fullgraph=True, dynamic=False, options=self.backend.compile_options or None)
            self.norm.compile(fullgraph=True, dynamic=False)
        return paths

    def mask(self, document_ids: Tensor, alone: bool = False) -> Mask:
        settings = self.config.attention
        ids = document_ids if settings.document_mask or alone else (document_ids != 0).int()
        return Mask(ids, chunk_size=settings.chunk_size, window=settings.window, chunks_from_text_start=alone)

    def embed(self, tokens: Tensor, document_ids: Tensor, alone: bool, backend: Backend) -> tuple[Tensor, Context]:
        """The first block's input, and what all blocks share."""
        x = self.embedding(tokens).to(self.compute_dtype or self.embedding.weight.dtype)
        turns = None
        if theta := self.config.attention.rope_theta:
            turns = rotation(document_ids, self.config.head_dim, theta, x.dtype)[:, :, -tokens.shape[1] :]
        mask = self.mask(document_ids, alone)
        shift = follows(mask.document_ids) if self.config.attention.key_shift else None  # type: ignore[arg-type]
        return x, Context(backend, backend.plan(mask, tokens), turns, follows=shift)

    def forward(
        self,
        tokens: Tensor,
        document_ids: Tensor | None = None,
        alone: bool = False,
        caches: Sequence[KeyValueCache] | None = None,
    ) -> Tensor:
        """tokens [rows, length] -> states [rows, length, width].

        `document_ids` is 1, 2, 3... along a row and 0 on padding; without it a row is one document. With `alone`, each
        text is computed as if nothing else were in its row. With `caches`, one per block, `tokens` are the new ones,
        `document_ids` covers the old ones too, and the reference attention runs, uncompiled.
        """
        if document_ids is None:
            document_ids = tokens.new_ones(len(tokens), tokens.shape[1] + (caches[0].length if caches else 0))
        x, context = self.embed(tokens, document_ids, alone, self.reference if caches else self.backend)
        for layer, block in enumerate(self.blocks):
            if caches:
                x, values = block.forward(x, context, caches[layer])
            elif self.config.activation_checkpointing and torch.is_grad_enabled():
                x, values = checkpoint(block, x, context, use_reentrant=False)
            else:
                x, values = block(x, context)
            if values is not None:
                context = context._replace(first_values=values)
        return self.norm.forward(x) if caches else self.norm(x)

    def logits(self, states: Tensor) -> Tensor:
        """Over the padded vocabulary, as the loss sees them. Training never builds them all."""
        return F.linear(states, self.head_weight.to(states.dtype))
