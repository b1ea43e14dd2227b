"""A pre-norm decoder: embedding, blocks, a final norm, and a head that the loss applies."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from model.attention.backend import Backend
from model.attention.cache import KeyValueCache
from model.attention.context import Handover, attention_context, build_mask, with_documents
from model.attention.context import new_columns as new_columns
from model.attention.mask import Mask
from model.attention.reference import Reference
from model.block import Block as Block
from model.block import attends, drawing_for, other_layers
from model.config import DecoderConfig
from model.layer import Context, Report, keeps_state
from model.linear import Linear
from model.lora import add_adapters, merge_adapters, without_adapters
from model.norm import RMSNorm


class Decoder(nn.Module):
    """As built, it runs plain PyTorch in its weights' dtype on any device. `prepare` switches to fast backends."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(config.padded_vocab_size, config.width)
        nn.init.normal_(self.embedding.weight, std=config.init_std)
        self.blocks = nn.ModuleList()
        for layer in range(config.layers):
            table = config.attention.value_embedding(layer)
            no_attention_yet = not any(map(attends, self.blocks))
            self.blocks.append(Block(config, is_first=no_attention_yet, table=table, layer=layer))
        self.norm = RMSNorm(config.width, config.norm.eps)
        self.head: Linear | None = None
        if not config.tie_embeddings:
            with drawing_for("head", config):
                self.head = Linear(config.width, config.padded_vocab_size, config.init_std)
        add_adapters(self, config)

        self.reference = Reference(config, torch.device("cpu"), torch.float32)
        self.backend: Backend = self.reference
        self.compute_dtype: torch.dtype | None = None
        self.before_block: Callable[[nn.Module, Context], Context] | None = None  # may add to a block's context
        self._reports: list[list[Report]] | None = None

    def forward(
        self,
        tokens: Tensor,
        document_ids: Tensor | None = None,
        alone: bool = False,
        caches: Sequence[KeyValueCache] | None = None,
        column: Tensor | None = None,
    ) -> Tensor:
        """tokens [batch, length] -> states [batch, length, width].

        document_ids  1, 2, 3... along a sequence, and 0 on padding. Without them, a sequence is one document.
        alone         compute each text as if nothing else were in its sequence, as validation does.
        caches        one for each block. `tokens` are then the new ones, and `document_ids` covers the old ones too.
        column        [1]: where the one new token lies in a cache of fixed shape. Later `document_ids` are 0.
        """
        if document_ids is None:
            cached = caches[0].length if caches else 0
            document_ids = tokens.new_ones(len(tokens), cached + tokens.shape[1])
        backend = self.reference if caches else self.backend

        # A context holds what a block needs beside x, such as the mask. The handover adds what differs by layer.
        x, first_context = self.embed(tokens, document_ids, alone, backend, column)
        contexts = self._contexts(first_context, tokens, document_ids, alone, column)
        handover = Handover(self.config, tokens, self.mask(document_ids, alone), caches[0] if caches else None, column)

        reports: list[Report] = []
        for layer, block in enumerate(self.blocks):
            context = handover.give(contexts[layer], layer)
            if self.before_block is not None:
                context = self.before_block(block, context)
            x, values, *block_reports = self._run_block(block, x, context, caches[layer] if caches else None)
            handover.take(values)
            reports += block_reports
        if self._reports is not None:
            self._reports.append(reports)

        norm = self._uncompiled(self.norm) if caches else self.norm
        return norm(x)

    def logits(self, states: Tensor) -> Tensor:
        """Over the padded vocabulary, as the loss sees them. Its fast backends never build them all."""
        if self.head is None:
            return F.linear(states, self.head_weight.to(states.dtype))
        return self.head(states)

    def embed(
        self, tokens: Tensor, document_ids: Tensor, alone: bool, backend: Backend, column: Tensor | None = None
    ) -> tuple[Tensor, Context]:
        """The first block's input and context."""
        x = self.embedding(tokens).to(self.dtype)
        return x, self.context(tokens, document_ids, alone, backend, 0, column)

    def mask(self, document_ids: Tensor, alone: bool = False, layer: int = 0) -> Mask:
        return build_mask(self.config, document_ids, alone, layer)

    def context(
        self,
        tokens: Tensor,
        document_ids: Tensor,
        alone: bool,
        backend: Backend,
        layer: int,
        column: Tensor | None = None,
    ) -> Context:
        """What the blocks of that layer's kind share. It holds only the parts that this model's layers read."""
        mask = self.mask(document_ids, alone, layer)
        context = Context(backend)
        if self.has_attention:
            context = attention_context(self.config, tokens, document_ids, mask, backend, layer, self.dtype, column)
        if self.has_other_layers:
            context = with_documents(context, mask, tokens, column)
        return context

    def _contexts(
        self, first: Context, tokens: Tensor, document_ids: Tensor, alone: bool, column: Tensor | None
    ) -> list[Context]:
        """One for each block, made once for each kind."""
        kinds = [self.config.attention.kind(layer) for layer in range(len(self.blocks))]
        made = {self.config.attention.kind(0): first}
        for layer, kind in enumerate(kinds):
            if kind not in made:
                made[kind] = self.context(tokens, document_ids, alone, first.backend, layer, column)
        return [made[kind] for kind in kinds]

    def _run_block(self, block: nn.Module, x: Tensor, context: Context, cache: KeyValueCache | None) -> tuple[Any, ...]:
        if cache is not None:
            return self._uncompiled(block)(x, context, cache)
        recompute = self.config.activation_checkpointing and getattr(block, "recomputable", True)
        if recompute and torch.is_grad_enabled():
            return checkpoint(block, x, context, use_reentrant=False)
        return block(x, context)

    def _uncompiled(self, part: nn.Module) -> Callable[..., Any]:
        """For generation, where shapes change at every step. Calling `forward` skips the compiled code."""
        return part.forward if self.config.compile else part

    @contextmanager
    def reporting(self) -> Iterator[list[list[Report]]]:
        """Collect the layers' losses and metrics: a list of reports for each forward pass."""
        self._reports = []
        try:
            yield self._reports
        finally:
            self._reports = None

    @property
    def head_weight(self) -> Tensor:
        return self.embedding.weight if self.head is None else self.head.weight

    @property
    def dtype(self) -> torch.dtype:
        return self.compute_dtype or self.embedding.weight.dtype

    @property
    def has_attention(self) -> bool:
        return any(map(attends, self.blocks))

    @property
    def has_state(self) -> bool:
        """Whether a layer other than attention keeps something between the steps of generation."""
        return any(keeps_state(layer) for block in self.blocks for layer in other_layers(block).values())

    @property
    def has_other_layers(self) -> bool:
        return any(map(other_layers, self.blocks))

    def prepare(self, device: torch.device | str, dtype: torch.dtype, strict: bool = True, seq_len: int = 64) -> Any:
        """Compute in `dtype`, residual stream included, on the backends that the config asks of `device`.

        Returns the `Paths` taken. Without `strict`, a backend that the config names gives way as `auto` does.
        Layers other than attention and the dense MLP are checked for causality on sequences of `seq_len`.
        """
        from model.backends.paths import prepare

        return prepare(self, torch.device(device), dtype, strict, seq_len)


def plain_decoder(config: DecoderConfig, weights: Mapping[str, Tensor]) -> Decoder:
    """A decoder for inference in plain PyTorch. It shares `weights`, and leaves the random state as it was."""
    weights = merge_adapters(weights, config)
    config = without_adapters(config).portable()
    decoder = outline(config)
    if _may_hold_more_than_weights(decoder):  # those tensors have to be computed
        with torch.random.fork_rng(devices=[]):
            decoder = Decoder(config)
    decoder.load_state_dict(weights, assign=True)
    return decoder.to(decoder.head_weight.device).requires_grad_(False).eval()


def outline(config: DecoderConfig) -> Decoder:
    """A decoder for its shapes alone. It takes no memory, unless a layer reads values while it is built."""
    with torch.random.fork_rng(devices=[]):
        try:
            with torch.device("meta"):
                return Decoder(config)
        except (RuntimeError, NotImplementedError):
            return Decoder(config)


def _may_hold_more_than_weights(decoder: Decoder) -> bool:
    if decoder.has_other_layers:  # they may keep tensors anywhere
        return True
    attributes = [value for part in decoder.modules() for value in vars(part).values()]
    return any(isinstance(value, Tensor) for value in (*attributes, *decoder.buffers()))
