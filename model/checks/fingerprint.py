"""What today's code computes for a config, as a few numbers that depend on no trained weight, device or version."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from model.checks.miniature import DOCUMENT_IDS, TOKENS, fixed, miniature
from model.config import DecoderConfig
from model.decoder import Decoder

MASK_LENGTH = 2048
TOLERANCE = 1e-4  # of a number's size. Code that is rewritten to work in fp32 stays well within it.


@torch.no_grad()
def fingerprint(config: DecoderConfig) -> list[float]:
    """Mixtures of a miniature's logits at ordinary and at saturating weights, and of each kind of layer's true mask."""
    numbers: list[float] = []
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        for layers, gain in ((config.layers, 1.0), (min(config.layers, 2), 4.0)):
            decoder = miniature(Decoder, replace(config, layers=layers), gain)
            logits = decoder.logits(decoder(TOKENS, DOCUMENT_IDS))[DOCUMENT_IDS != 0].double().flatten()
            numbers += (fixed("logits", 8, len(logits)) @ logits / len(logits) ** 0.5 / gain).tolist()
        decoder.config, ids = config, torch.ones(1, MASK_LENGTH, dtype=torch.int32)
        for layer in sorted(config.kinds.values()):
            seen = decoder.mask(ids, layer=layer).visible(MASK_LENGTH, MASK_LENGTH, ids.device).count_nonzero(-1)
            numbers.append((fixed("mask", MASK_LENGTH) @ seen.double().flatten()).item() % 1)
    return numbers


def same_function(one: Sequence[float], other: Sequence[float]) -> bool:
    return len(one) == len(other) and np.allclose(one, other, rtol=TOLERANCE, atol=TOLERANCE, equal_nan=True)
