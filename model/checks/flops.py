"""The two sides of model FLOPs utilisation: the work that a step needs, and what the card could do."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from model.config import DecoderConfig
from model.decoder import Decoder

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
_MEASURED: dict[tuple[str, int], tuple[int, np.ndarray]] = {}  # by config and sequence length


def count_parameters(decoder: nn.Module) -> tuple[int, int]:
    """All of them, and those outside lookup tables. A tied head is a lookup table."""
    weights, tables = list(decoder.parameters()), _tables(decoder)
    return sum(w.numel() for w in weights), sum(w.numel() for w in weights if w not in tables)


def training_flops(config: DecoderConfig, document_ids: Tensor, sampled_softmax: int | None = None) -> float:
    """6 * tokens * matrix weights + 12 * width * the (query, key) pairs that each layer's mask allows.

    `document_ids` [..., length] is on the CPU. Padding and recomputation count for nothing, and of the head only
    the classes that a sampled softmax takes.
    """
    ids = document_ids.flatten(0, -2).numpy()  # NumPy: torch would start threads for this, once every step
    real, at, settings = ids != 0, np.arange(ids.shape[1], dtype=np.int32), config.attention
    texts = ids if settings.document_mask else real
    positions = at - np.maximum.accumulate((texts != np.roll(texts, 1, 1)) * at, axis=1)
    if settings.chunk_size:
        positions = np.minimum(positions, at % settings.chunk_size)
    if (key := (repr(config), len(at))) not in _MEASURED:
        _MEASURED[key] = _measure(config, len(at))
    weights, keys_seen = _MEASURED[key]
    weights -= config.width * max(0, config.padded_vocab_size - (sampled_softmax or config.padded_vocab_size))
    return 6.0 * int(real.sum()) * weights + 12.0 * config.width * int((keys_seen[positions] * real).sum())


def sequence_flops(config: DecoderConfig, length: int, sampled_softmax: int | None = None) -> float:
    """For a sequence that is one document. It depends on the settings alone, so it compares runs on any text."""
    return training_flops(config, torch.ones(1, length, dtype=torch.int32), sampled_softmax)


def _measure(config: DecoderConfig, length: int) -> tuple[int, np.ndarray]:
    """From the model itself: the weights of its products, and the keys that a text's nth token sees in all layers."""
    with torch.device("meta"):
        decoder = Decoder(config)
    lookups = _tables(decoder) - {decoder.head_weight}
    weights = sum(weight.numel() for weight in decoder.parameters() if weight.ndim > 1 and weight not in lookups)
    ids, seen = torch.ones(1, length, dtype=torch.int32), {}
    for kind, layer in config.kinds.items():
        masks = (replace(decoder.mask(ids, layer=layer), query_offset=first) for first in range(0, length, 512))
        seen[kind] = torch.cat([mask.visible(512, length, ids.device)[0, 0].count_nonzero(1) for mask in masks]).numpy()
    return weights, np.sum([seen[config.attention.kind(layer)] for layer in range(config.layers)], axis=0)


def _tables(decoder: nn.Module) -> set[Tensor]:
    return {part.weight for part in decoder.modules() if isinstance(part, nn.Embedding)}


def peak_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    """FLOP/s, or None for a device or dtype that the table lacks."""
    if device.type != "cuda" or dtype not in (torch.bfloat16, torch.float16):
        return None
    name = torch.cuda.get_device_name(device)
    return next((peak * 1e12 for card, peak in PEAK_TFLOPS.items() if card in name), None)
