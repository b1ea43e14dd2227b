"""What a step needs of each GPU: memory, and bytes sent to the others."""

from collections.abc import Iterable
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from model.block import attends, build_layer, other_layers
from model.checks.activations import Kept, measure_layer
from model.config import DecoderConfig
from model.decoder import Decoder
from model.optim.weights import muon_weights, sparse_tables, value_tables

LOSS_CHUNK = 4096  # tokens whose logits exist at once, by default


class Extras(NamedTuple):
    """What counts beside the model and the batch."""

    chunk_rows: int = LOSS_CHUNK
    sampled_softmax: int | None = None
    teacher: int = 0  # bytes of the frozen weights that the objective holds
    copies: int = 0  # of the trained weights, in fp32: their average, or gradients beside DDP's buckets
    device: torch.device = torch.device("cpu")  # for which layers choose their kernels
    sparse_step: int | None = None  # with optim.sparse_tables: the tokens of a step, on all ranks


_NO_EXTRAS = Extras()


class _Sizes(NamedTuple):
    """Counts of weights."""

    all: int
    trained: int
    muon: int
    block: int  # of the largest block
    outside: int  # the blocks


class _Tables(NamedTuple):
    """What `optim.sparse_tables` changes."""

    by_row: int  # weights that have no moments of their own
    sparse: int  # weights that have no dense gradient
    by_token: int  # numbers in the gradients that stand in for those


def state_memory(
    decoder: Decoder, optimizer: str = "adamw", ranks: int = 1, sharded: bool = False, extras: Extras = _NO_EXTRAS
) -> int:
    """Bytes of a rank's weights, gradients and optimizer state, all fp32."""
    sizes = _sizes(decoder)
    tables = _tables(decoder, sharded, extras)
    moments = _moments(sizes, optimizer, tables.by_row)
    gradients = sizes.trained - tables.sparse + tables.by_token
    return 4 * (sizes.all + gradients + moments) // (ranks if sharded else 1)


def checkpoint_size(decoder: Decoder, optimizer: str, sparse_tables: bool) -> int:
    """Bytes of the weights and the optimizer's state. Of a model with adapters, only those are saved."""
    sizes = _sizes(decoder)
    by_row = _count(value_tables(decoder)) if sparse_tables else 0
    return 4 * (sizes.trained + _moments(sizes, optimizer, by_row))


def _moments(sizes: _Sizes, optimizer: str, by_row: int) -> int:
    """AdamW keeps two for each weight, Muon one, and a table that is updated by row next to none."""
    return 2 * (sizes.trained - by_row) - (sizes.muon if optimizer == "muon" else 0)


def gpu_memory(
    decoder: Decoder,
    tokens: int,
    dtype: torch.dtype = torch.bfloat16,
    optimizer: str = "adamw",
    micro_batches: int = 1,
    ranks: int = 1,
    sharded: bool = False,
    seq_len: int = 2048,
    extras: Extras = _NO_EXTRAS,
) -> int:
    """The most bytes that PyTorch allocates in a step, with micro-batches of `tokens`. `decoder` may be on `meta`.

    That is usually where the backward pass starts. It holds for compiled blocks; uncompiled ones keep more.
    """
    config = decoder.config
    sizes = _sizes(decoder)
    tables = _tables(decoder, sharded, extras)
    trained = 4 * sizes.trained // (ranks if sharded else 1)
    gradients = trained - 4 * (tables.sparse - tables.by_token)
    held = state_memory(decoder, optimizer, ranks, sharded, extras) + extras.copies * trained + extras.teacher
    held += dtype.itemsize * tables.by_token  # before they are summed by row
    if sharded:
        held += 4 * (sizes.outside + 3 * sizes.block)  # gathered

    blocks = [kept.total(tokens) for kept in _kept_by_blocks(decoder, seq_len, dtype, extras.device)]
    activations = sum(blocks)
    if config.activation_checkpointing:
        activations = 2 * max(blocks) + len(blocks) * dtype.itemsize * tokens * config.width

    training = activations + _passing(decoder, tokens, dtype, seq_len, extras)
    validating = dtype.itemsize * min(tokens, extras.chunk_rows) * config.padded_vocab_size  # never sampled
    # Gradients exist only from the first backward pass to the end of a step, except in DDP's buckets.
    if sharded or ranks == 1:
        validating -= gradients
        training -= gradients if micro_batches == 1 else 0
    # Without activations, the health check copies the weights, and DDP replaces its buckets once.
    return held + max(training, validating, trained)


def bytes_sent(
    decoder: Decoder,
    dtype: torch.dtype = torch.bfloat16,
    optimizer: str = "adamw",
    micro_batches: int = 1,
    ranks: int = 1,
    sharded: bool = False,
    extras: Extras = _NO_EXTRAS,
) -> int:
    """What a rank sends in a step, on average, with ring collectives. Muon's matrices travel in `dtype`."""
    sizes = _sizes(decoder)
    muon = dtype.itemsize * sizes.muon if optimizer == "muon" else 0
    if sharded:  # all weights for the forward pass, the blocks' again for the backward pass, and the gradients
        total = micro_batches * 4 * (2 * sizes.all - sizes.outside + sizes.trained) + 2 * muon // ranks
    else:
        tables = _tables(decoder, sharded, extras)
        total = 2 * 4 * (sizes.trained - tables.sparse) + dtype.itemsize * tables.by_token + muon
    return total * (ranks - 1) // ranks


def _passing(decoder: Decoder, tokens: int, dtype: torch.dtype, seq_len: int, extras: Extras) -> int:
    """Bytes that come and go on top of the activations: the loss's buffers, and the last block's gradients."""
    config = decoder.config
    classes = min(extras.sampled_softmax or config.padded_vocab_size, config.padded_vocab_size)
    logits = min(tokens, extras.chunk_rows) * classes
    head = (4 + dtype.itemsize) * decoder.head_weight.numel()  # its gradient, and its cast copy

    total = dtype.itemsize * (logits + 3 * tokens * config.width) + head
    if extras.teacher:  # its logits and the student's gradient, and a second gradient of the head
        total += 2 * dtype.itemsize * logits + head
    if config.fp8:
        total += 2 * logits + 7 * tokens * config.mlp.width
    if decoder.has_attention and _copies_of_scores(config):
        total += 6 * tokens * config.heads * seq_len
    return total


@lru_cache(maxsize=2)
def _kept_by_blocks(decoder: Decoder, seq_len: int, dtype: torch.dtype, device: torch.device) -> list[Kept]:
    """For the backward pass. Attention and the dense MLP have formulas, and each other kind of layer is measured."""
    config = decoder.config
    measured: dict[tuple[str, int], Kept] = {}
    blocks = []
    for layer, block in enumerate(decoder.blocks):
        others = other_layers(block)
        slots = [Kept(_cast_matrices(block, others.values(), dtype), 0)]
        if attends(block):  # its input, q, k, v and its output
            channels = config.width + 2 * (config.heads + config.key_heads) * config.head_dim
            scores = 4 * _copies_of_scores(config) * config.heads * seq_len
            slots.append(Kept(0, dtype.itemsize * channels + scores))
        if "model.mlp.layer" not in others:  # its input and two activations
            slots.append(Kept(0, dtype.itemsize * (config.width + 2 * config.mlp.width)))
        for key, module in others.items():
            kind = repr(config.slots(layer)[key]), _count(module.parameters())
            if kind not in measured:
                build = partial(build_layer, key, config, layer)
                measured[kind] = measure_layer(build, config.width, seq_len, device, dtype, config.compile)
            slots.append(measured[kind])
        blocks.append(Kept(sum(slot.fixed for slot in slots), sum(slot.per_token for slot in slots)))
    return blocks


def _cast_matrices(block: nn.Module, measured: Iterable[nn.Module], dtype: torch.dtype) -> int:
    """Bytes of the projections' weights in the compute dtype."""
    if dtype == torch.float32:
        return 0
    left_out = {part for layer in measured for part in layer.modules()}
    projections = [part for part in block.modules() if isinstance(part, nn.Linear) and part not in left_out]
    return dtype.itemsize * sum(part.in_features * part.out_features for part in projections)


def _copies_of_scores(config: DecoderConfig) -> int:
    """Only these backends write the attention scores out, in fp32."""
    if config.attention.backend == "reference":
        return 2
    return int(list(config.attention.sdpa_backends or ())[:1] == ["math"])


def _sizes(decoder: Decoder) -> _Sizes:
    everything = _count(decoder.parameters())
    return _Sizes(
        all=everything,
        trained=_count(weight for weight in decoder.parameters() if weight.requires_grad),
        muon=_count(muon_weights(decoder)),
        block=max(_count(block.parameters()) for block in decoder.blocks),
        outside=everything - _count(decoder.blocks.parameters()),
    )


def _tables(decoder: Decoder, sharded: bool, extras: Extras) -> _Tables:
    if extras.sparse_step is None:
        return _Tables(0, 0, 0)
    sparse = sparse_tables(decoder, extras.sparse_step, sharded)
    channels = sum(table.shape[1] for table in sparse)
    return _Tables(_count(value_tables(decoder)), _count(sparse), extras.sparse_step * channels)


def _count(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in weights)
