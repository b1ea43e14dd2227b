"""What a step needs of each GPU: memory, and bytes sent to the others."""

from typing import NamedTuple

import torch
from torch import nn

from model.decoder import Decoder

LOSS_CHUNK = 4096  # tokens whose logits exist at once


class _Sizes(NamedTuple):
    """Counts of weights."""

    all: int
    block: int  # of the largest block
    outside: int  # the blocks
    matrices: int  # in the blocks, without lookup tables: Muon's


def state_memory(decoder: Decoder, optimizer: str = "adamw", ranks: int = 1, sharded: bool = False) -> int:
    """Bytes of a rank's weights, gradients and optimizer state, all fp32. AdamW keeps two moments, and Muon one."""
    sizes = _sizes(decoder)
    return 4 * (4 * sizes.all - sizes.matrices * (optimizer == "muon")) // (ranks if sharded else 1)


def gpu_memory(
    decoder: Decoder,
    tokens: int,
    dtype: torch.dtype = torch.bfloat16,
    optimizer: str = "adamw",
    micro_batches: int = 1,
    ranks: int = 1,
    sharded: bool = False,
    seq_len: int = 2048,
) -> int:
    """The most bytes that PyTorch allocates in a step, with micro-batches of `tokens`. `decoder` may be on `meta`.

    That is where the backward pass starts. It holds for compiled blocks; uncompiled ones keep more.
    """
    config, sizes, size = decoder.config, _sizes(decoder), dtype.itemsize
    state = state_memory(decoder, optimizer, ranks, sharded)
    # A block keeps its two normalised inputs, q, k, v, attention's output, two MLP activations, and its cast matrices.
    channels = 4 * config.width + 2 * config.key_heads * config.head_dim + 2 * config.mlp.width
    block = size * (tokens * channels + sizes.matrices // config.layers * (size < 4))
    scores, attention = tokens * config.heads * seq_len, config.attention
    copies = 2 if attention.backend == "reference" else int(list(attention.sdpa_backends or ())[:1] == ["math"])
    block += 4 * copies * scores  # only these backends write the scores out, in fp32
    kept = config.layers * block
    if config.activation_checkpointing:
        kept = 2 * block + config.layers * size * tokens * config.width
    logits = min(tokens, LOSS_CHUNK) * config.padded_vocab_size
    passing = size * (logits + 3 * tokens * config.width) + (4 + size) * decoder.head_weight.numel()
    passing += 6 * scores * bool(copies) + (2 * logits + 7 * tokens * config.mlp.width) * config.fp8
    gathered = 4 * (sizes.outside + 3 * sizes.block) * sharded
    # The first micro-batch finds no gradients, except in DDP's buckets.
    no_gradients = micro_batches == 1 and (sharded or ranks == 1)
    absent = 4 * sizes.all // ranks * no_gradients
    return state + gathered + max(kept + passing - absent, 0)


def bytes_sent(
    decoder: Decoder,
    dtype: torch.dtype = torch.bfloat16,
    optimizer: str = "adamw",
    micro_batches: int = 1,
    ranks: int = 1,
    sharded: bool = False,
) -> int:
    """What a rank sends in a step, on average, with ring collectives. Muon's matrices travel in `dtype`."""
    sizes = _sizes(decoder)
    muon = dtype.itemsize * sizes.matrices * (optimizer == "muon")
    if sharded:  # all weights for the forward pass, the blocks' again for the backward pass, and all gradients
        total = micro_batches * 4 * (3 * sizes.all - sizes.outside) + 2 * muon // ranks
    else:
        total = 2 * 4 * sizes.all + muon
    return total * (ranks - 1) // ranks


def _sizes(decoder: Decoder) -> _Sizes:
    def count(module: nn.Module) -> int:
        return sum(weight.numel() for weight in module.parameters())

    tables = {part.weight for part in decoder.modules() if isinstance(part, nn.Embedding)}
    matrices = sum(w.numel() for w in decoder.blocks.parameters() if w.ndim == 2 and w not in tables)
    return _Sizes(count(decoder), max(map(count, decoder.blocks)), count(decoder) - count(decoder.blocks), matrices)
