"""A narrow copy of a model, with fixed weights in fp64, which shows in milliseconds what the code computes.

Checkpoints hold its answers. Nothing here may change what it returns for a released config.
"""

import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from model.backends.proof import compare, results, trial
from model.config import DecoderConfig

DOCUMENT_IDS = torch.tensor([[1] * 5 + [2] * 48 + [3] * 9 + [0] * 2], device="cpu")
TOKENS = (torch.arange(64, device="cpu")[None] ** 2 * 7 + 3) % 61


def fixed(name: str, *shape: int) -> torch.Tensor:
    """Normal numbers that depend on `name` alone. NumPy has frozen this generator's stream."""
    return torch.tensor(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape))


def miniature(kind: Any, config: DecoderConfig, gain: float = 1.5) -> Any:
    """A decoder of the class `kind`, with every switch, layer and head of `config`. It draws random numbers."""

    def within(limit: Any) -> Any:
        return [within(each) for each in limit] if isinstance(limit, list | tuple) else limit and 5 + limit % 13

    config = replace(config.portable(), vocab_size=128, activation_checkpointing=False)
    limits = {"window": within(config.attention.window), "chunk_size": within(config.attention.chunk_size)}
    config = replace(config, attention=replace(config.attention, bigram_rows=256, **limits))
    try:
        decoder = kind(replace(config, width=16 * config.heads, mlp=replace(config.mlp, width=32))).double()
        decoder(TOKENS, DOCUMENT_IDS)
    except (RuntimeError, IndexError, AssertionError, ValueError):  # the code has a size of its own: no shrinking
        decoder = kind(config).double()
    for name, weight in decoder.requires_grad_(False).named_parameters():
        weight.copy_(fixed(name, *weight.shape) * (gain * weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.5))
    return decoder.eval()


def prove_same(decoder: Any, config: DecoderConfig, switch: Callable[[Any, bool], None]) -> None:
    """Raise Mismatch unless a miniature trains alike after `switch(it, True)` and after `switch(it, False)`."""
    with trial(TOKENS.device), TOKENS.device:
        twin, sides = miniature(type(decoder), replace(config, layers=min(config.layers, 4))).train(), []
        for fast in (True, False):
            switch(twin, fast)
            sides.append(results(partial(twin, TOKENS, DOCUMENT_IDS), dict(twin.requires_grad_().named_parameters())))
        compare(sides[0], sides[1], 1e-4)
