"""The two sides of model FLOPs utilisation: the work that a step needs, and what the card could do."""

import numpy as np
import torch
from torch import Tensor

from model.config import DecoderConfig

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


def training_flops(config: DecoderConfig, document_ids: Tensor) -> float:
    """6 * tokens * matrix weights + 12 * layers * width * (query, key) pairs that the mask allows.

    `document_ids` [..., length] is on the CPU. Padding and recomputation count for nothing.
    """
    ids = document_ids.flatten(0, -2).numpy()  # NumPy: torch would start threads for this, once every step
    real, at, settings = ids != 0, np.arange(ids.shape[1], dtype=np.int32), config.attention
    texts = ids if settings.document_mask else real
    seen = at + 1 - np.maximum.accumulate((texts != np.roll(texts, 1, 1)) * at, axis=1)
    if settings.chunk_size:
        seen = np.minimum(seen, at % settings.chunk_size + 1)
    if settings.window:
        seen = np.minimum(seen, settings.window)

    per_layer = 2 * (config.heads + config.key_heads) * config.head_dim + 3 * config.mlp.width
    weights = config.width * (config.layers * per_layer + config.padded_vocab_size)
    return 6.0 * int(real.sum()) * weights + 12.0 * config.layers * config.width * int((seen * real).sum())


def peak_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    """FLOP/s, or None for a device or dtype that the table lacks."""
    if device.type != "cuda" or dtype not in (torch.bfloat16, torch.float16):
        return None
    name = torch.cuda.get_device_name(device)
    return next((peak * 1e12 for card, peak in PEAK_TFLOPS.items() if card in name), None)
