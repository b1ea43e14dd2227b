"""The two sides of model FLOPs utilisation: the work that a step needs, and what the card could do."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from model.attention.reference import Reference
from model.backends.proof import seeded
from model.block import Block, attends
from model.checks.miniature import CPU, layer_context
from model.config import DecoderConfig
from model.decoder import Decoder, outline
from model.lora import without_adapters

# Dense half-precision TFLOP/s from NVIDIA's data sheets. The first name that the card's contains applies.
PEAK_TFLOPS = {
    "B200": 2250,
    "H200 NVL": 835,
    "H200": 989,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "A100": 312,
    "L40S": 362,
    "V100": 125,
    "RTX 4090": 165,
    "RTX 3090": 71,
    "Tesla T4": 65,
}
COUNTED_LENGTH = 32  # a block's products are counted on this many tokens, and on twice as many


class _Costs(NamedTuple):
    """Of one token in a forward pass, in FLOPs."""

    products: np.ndarray  # by its position in its text
    attention: np.ndarray  # by the number of earlier tokens in its text and chunk


_MEASURED: dict[tuple[str, int], _Costs] = {}  # by config and sequence length


def count_parameters(decoder: nn.Module) -> tuple[int, int]:
    """All of them, and those outside lookup tables. A tied head is a lookup table."""
    weights = list(decoder.parameters())
    tables = _tables(decoder)
    return sum(w.numel() for w in weights), sum(w.numel() for w in weights if w not in tables)


def training_flops(config: DecoderConfig, document_ids: Tensor, sampled_softmax: int | None = None) -> float:
    """Three forward passes: the products that a token goes through, and attention over the keys that it may see.

    `document_ids` [..., length] is on the CPU. Padding and recomputation count for nothing, and of the head only
    the classes that a sampled softmax takes.
    """
    ids = document_ids.flatten(0, -2).numpy()  # NumPy: torch would start threads for this, once every step
    real = ids != 0
    columns = np.arange(ids.shape[1], dtype=np.int32)
    texts = ids if config.attention.document_mask else real
    starts = np.maximum.accumulate((texts != np.roll(texts, 1, 1)) * columns, axis=1)
    positions = columns - starts
    in_chunk = positions
    if config.attention.chunk_size:
        in_chunk = np.minimum(positions, columns % config.attention.chunk_size)

    key = (repr(config), len(columns))
    if key not in _MEASURED:
        _MEASURED[key] = _measure(config, len(columns))
    costs = _MEASURED[key]
    unsampled = max(0, config.padded_vocab_size - (sampled_softmax or config.padded_vocab_size))
    by_token = costs.products[positions] + costs.attention[in_chunk] - 2 * config.width * unsampled
    return 3.0 * float(by_token[real].sum())


def sequence_flops(config: DecoderConfig, length: int, sampled_softmax: int | None = None) -> float:
    """For a sequence that is one document. It depends on the settings alone, so it compares runs on any text."""
    return training_flops(config, torch.ones(1, length, dtype=torch.int32), sampled_softmax)


def peak_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    """FLOP/s, or None for a device or dtype that the table lacks."""
    if device.type != "cuda" or dtype not in (torch.bfloat16, torch.float16):
        return None
    name = torch.cuda.get_device_name(device)
    return next((peak * 1e12 for card, peak in PEAK_TFLOPS.items() if card in name), None)


def _measure(config: DecoderConfig, length: int) -> _Costs:
    config = without_adapters(config).portable()
    config = replace(config, attention=replace(config.attention, output_gate=False))  # too small to count
    decoder = outline(config)
    outside_blocks = set(decoder.parameters()) - set(decoder.blocks.parameters())
    lookups = _tables(decoder) - {decoder.head_weight}
    products = np.full(length, _flops_by_weights(outside_blocks - lookups))
    attention = np.zeros(length)

    counted: dict[str, np.ndarray] = {}  # blocks that are alike are counted once
    keys_seen = {kind: _keys_seen(decoder, layer, length) for kind, layer in config.kinds.items()}
    for layer, block in enumerate(decoder.blocks):
        matrices = [weight for weight in block.parameters() if weight.ndim > 1 and weight not in lookups]
        likeness = repr((config.slots(layer), [weight.shape for weight in matrices]))
        if likeness not in counted:
            try:
                counted[likeness] = _count_block(config, layer, length)
            except Exception:  # it does not run on the CPU, which the run's opening lines say
                counted[likeness] = np.full(length, _flops_by_weights(set(matrices)))
        products += counted[likeness]
        if attends(block):
            attention += 4 * config.heads * config.head_dim * keys_seen[config.attention.kind(layer)]
    return _Costs(products, attention)


def _count_block(config: DecoderConfig, layer: int, length: int) -> np.ndarray:
    """Run the block, and count its products. Two lengths tell the cost of a token from that of a pair of tokens."""
    from torch.utils.flop_counter import FlopCounterMode  # takes a second

    def count(tokens: int) -> int:
        context = layer_context(torch.ones(1, tokens, dtype=torch.int32))
        context = context._replace(backend=_WithoutScores(config, CPU, torch.float32))
        with FlopCounterMode(display=False) as counter:
            block(torch.randn(1, tokens, config.width), context)
        return counter.get_total_flops()

    # The counter does not know the CPU's fused attention and LSTM, so PyTorch must write them out.
    without_onednn = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
    with seeded(CPU), CPU, torch.no_grad(), sdpa_kernel(SDPBackend.MATH), without_onednn:
        block = Block(config, True, None, layer).requires_grad_(False)
        short, long = count(COUNTED_LENGTH), count(2 * COUNTED_LENGTH)
    by_pair = max(0, long - 2 * short) / (2 * COUNTED_LENGTH**2)
    by_token = short / COUNTED_LENGTH - by_pair * COUNTED_LENGTH
    return by_token + by_pair * (2 * np.arange(length) + 1)


class _WithoutScores(Reference):
    """Attention's own work is counted from its mask."""

    def attend(self, qkv: Tensor, plan: Any, custom: Any, dropout: float) -> Tensor:
        return qkv[:, :, : self.heads]


def _keys_seen(decoder: Decoder, layer: int, length: int) -> np.ndarray:
    """By each token of a text, in that layer."""
    mask = decoder.mask(torch.ones(1, length, dtype=torch.int32, device=CPU), layer=layer)
    counts = []
    for first in range(0, length, 512):
        visible = replace(mask, query_offset=first).visible(512, length, CPU)
        counts.append(visible[0, 0].count_nonzero(1))
    return torch.cat(counts)[:length].numpy()


def _flops_by_weights(weights: set[Any]) -> float:
    return 2.0 * sum(weight.numel() for weight in weights if weight.ndim > 1)


def _tables(decoder: nn.Module) -> set[Tensor]:
    return {part.weight for part in decoder.modules() if isinstance(part, nn.Embedding)}
