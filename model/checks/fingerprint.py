"""What today's code computes for a config, as a few numbers that depend on no trained weight, device or version.

A model of which no miniature runs has the fingerprint [].
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from model.backends.proof import seeded
from model.checks.miniature import (
    CPU,
    DOCUMENT_IDS,
    TOKENS,
    NoMiniature,
    fixed,
    miniature,
    narrow_copy,
    with_fixed_weights,
)
from model.config import DecoderConfig
from model.decoder import Decoder

MASK_LENGTH = 2048
TOLERANCE = 1e-4  # of a number's size. Code that is rewritten to work in fp32 stays well within it.


@torch.no_grad()
def fingerprint(config: DecoderConfig) -> list[float]:
    """Mixtures of a miniature's logits at ordinary and at saturating weights, and of each kind of layer's true mask."""
    numbers: list[float] = []
    with seeded(CPU), CPU:
        for layers, gain in ((config.layers, 1.0), (min(config.layers, 2), 4.0)):
            try:
                small = miniature(Decoder, replace(config, layers=layers), gain)
            except NoMiniature:
                return []
            numbers += (_mixtures("logits", _logits(small)) / gain).tolist()

        small.config = config
        ids = torch.ones(1, MASK_LENGTH, dtype=torch.int32)
        for layer in sorted(config.kinds.values()):
            visible = small.mask(ids, layer=layer).visible(MASK_LENGTH, MASK_LENGTH, CPU)
            keys_seen = visible.sum(-1, dtype=torch.int16).double().flatten()
            numbers.append((fixed("mask", MASK_LENGTH) @ keys_seen).item() % 1)
    return numbers


def training_fingerprint(config: DecoderConfig) -> list[float]:
    """What only training shows: the first weights, and in training mode the logits, extra losses and gradients."""
    with seeded(CPU), CPU, torch.inference_mode(False), torch.enable_grad():
        try:
            small = narrow_copy(Decoder, config)
        except NoMiniature:
            return []
        weights = [weight for _, weight in sorted(small.named_parameters())]
        first_weights = torch.stack([_mean_and_size(weight.detach()) for weight in weights]) / config.init_std

        with_fixed_weights(small, 1.0).train().requires_grad_()
        with seeded(CPU), small.reporting() as passes:
            logits = _mixtures("logits", _logits(small))
        extra_loss = sum((loss for report in passes[0] for loss in report.losses.values()), torch.zeros(()))
        gradients = torch.autograd.grad(logits.sum() + extra_loss, weights, materialize_grads=True)
        by_weight = torch.stack([_mean_and_size(gradient) for gradient in gradients])
        mixtures = [_mixtures("weights", first_weights), logits, _mixtures("gradients", by_weight)]
    return [*torch.cat(mixtures).tolist(), extra_loss.item()]


def same_function(one: Sequence[float], other: Sequence[float]) -> bool:
    return len(one) == len(other) and np.allclose(one, other, rtol=TOLERANCE, atol=TOLERANCE, equal_nan=True)


def _logits(small: Decoder) -> Tensor:
    return small.logits(small(TOKENS, DOCUMENT_IDS))[DOCUMENT_IDS != 0]


def _mixtures(name: str, values: Tensor) -> Tensor:
    """Eight sums with fixed random factors, each about as large as one of the values."""
    values = values.double().flatten()
    return fixed(name, 8, len(values)) @ values / len(values) ** 0.5


def _mean_and_size(values: Tensor) -> Tensor:
    values = values.double()
    return torch.stack([values.mean(), values.square().mean().sqrt()])
