"""The trial of an attention backend: its mask and its scores against the reference's."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from model.attention.backend import Backend
from model.attention.mask import Mask
from model.backends.proof import Mismatch, compare, results, trial

# For ordinary scores, three or more times what rounding gives. At the cap, room for the approximate tanh's worst case.
TOLERANCES = {torch.float32: (0.002, 0.03), torch.float16: (0.002, 0.03), torch.bfloat16: (0.01, 0.03)}


def prove(backend: Backend, decoder: Any) -> None:
    """Raise Mismatch unless `backend` attends as the decoder's reference does, in each kind of layer."""
    config, device, settings = decoder.config, backend.device, decoder.config.attention
    length = 384 if device.type == "cuda" else 96
    with trial(device):
        ids, custom = _documents(length, device), copy.deepcopy(decoder.blocks[0].attention.score_mod)
        custom = custom and custom.to(device).requires_grad_(False)
        for layer in config.kinds.values():
            if backend.reads_first_keys:
                for alone in (False, True):
                    _prove_first_keys(decoder, layer, alone, device)
            mask = decoder.mask(ids, layer=layer)  # its limits shrink, so as to lie within the input
            mask = replace(mask, window=mask.window and min(mask.window, 45), chunk_size=mask.chunk_size and 70)
            sizes = (1.2, (settings.softcap / 2) ** 0.5) if settings.softcap else (1.2,)
            for size, tolerance in zip(sizes, TOLERANCES.get(backend.dtype, (1e-4, 1e-4)), strict=False):
                qkv = torch.randn(2, length, config.heads + 2 * config.key_heads, config.head_dim, device=device)
                qkv = (size * qkv).to(backend.dtype).requires_grad_()
                sides = (partial(b.attend, qkv, b.plan(mask, ids), custom, 0.0) for b in (backend, decoder.reference))
                fast, plain = (results(side, {"q, k and v": qkv}) for side in sides)
                compare(fast, plain, tolerance)


def _documents(length: int, device: torch.device) -> Tensor:
    """Two sequences: one document, and three with padding."""
    at = torch.arange(length, device=device)
    return torch.stack([torch.ones_like(at), (1 + (at > 6) + (at > length // 3)) * (at < length - 5)]).int()


def _prove_first_keys(decoder: Any, layer: int, alone: bool, device: torch.device) -> None:
    """A mask can differ only far back, or past a window's end. Booleans are cheap enough to look that far."""
    limits = decoder.config.attention.kind(layer)[0] or 0, decoder.config.attention.chunk_size or 0
    length = min(max(4096 if device.type == "cuda" else 256, 2 * max(limits)), 8192)
    mask: Mask = decoder.mask(_documents(length, device), alone, layer)
    at = torch.arange(length, device=device)
    run = (at >= mask.first_keys(length, length, device)[..., None]) & (at <= at[:, None])
    if (run[:, None] != mask.visible(length, length, device)).any():
        raise Mismatch("its mask, from Mask.first_keys, differs from Mask.visible")
