"""The trial of an attention backend: its mask and its scores against the reference's."""

import copy
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from model.attention.backend import Backend
from model.attention.layer import attention_layers
from model.attention.mask import Mask
from model.backends.proof import Mismatch, compare, results, trial

if TYPE_CHECKING:
    from model.decoder import Decoder

# For ordinary scores, three or more times what rounding gives. At the cap, room for the approximate tanh's worst case.
TOLERANCES = {torch.float32: (0.002, 0.03), torch.float16: (0.002, 0.03), torch.bfloat16: (0.01, 0.03)}


def prove(backend: Backend, decoder: "Decoder") -> None:
    """Raise Mismatch unless `backend` attends as the decoder's reference does, in each kind of layer."""
    device = backend.device
    with trial(device):
        score_mod = copy.deepcopy(attention_layers(decoder)[0].score_mod)
        if score_mod is not None:
            score_mod.to(device).requires_grad_(False)
        for layer in decoder.config.kinds.values():
            if backend.reads_first_keys:
                _prove_first_keys(decoder, layer, alone=False, device=device)
                _prove_first_keys(decoder, layer, alone=True, device=device)
            _prove_scores(backend, decoder, layer, score_mod)


def _prove_scores(backend: Backend, decoder: "Decoder", layer: int, score_mod: nn.Module | None) -> None:
    config, device = decoder.config, backend.device
    length = 384 if device.type == "cuda" else 96
    ids = _documents(length, device)
    mask = decoder.mask(ids, layer=layer)
    if mask.window:  # the limits shrink, so as to lie within the input
        mask = replace(mask, window=min(mask.window, 45))
    if mask.chunk_size:
        mask = replace(mask, chunk_size=70)

    def attend(side: Backend, qkv: Tensor) -> dict[str, Tensor]:
        plan = side.plan(mask, ids)
        return results(lambda: side.attend(qkv, plan, score_mod, 0.0), {"q, k and v": qkv})

    ordinary, at_the_cap = TOLERANCES.get(backend.dtype, (1e-4, 1e-4))
    cases = [(1.2, ordinary)]
    if config.attention.softcap:
        cases.append(((config.attention.softcap / 2) ** 0.5, at_the_cap))
    for size, tolerance in cases:
        qkv = size * torch.randn(2, length, config.heads + 2 * config.key_heads, config.head_dim, device=device)
        qkv = qkv.to(backend.dtype).requires_grad_()
        compare(attend(backend, qkv), attend(decoder.reference, qkv), tolerance)


def _prove_first_keys(decoder: "Decoder", layer: int, alone: bool, device: torch.device) -> None:
    """A mask can differ only far back, or past a window's end. Booleans are cheap enough to look that far."""
    window, _ = decoder.config.attention.kind(layer)
    reach = max(window or 0, decoder.config.attention.chunk_size or 0)
    shortest = 4096 if device.type == "cuda" else 256
    length = min(max(shortest, 2 * reach), 8192)

    mask: Mask = decoder.mask(_documents(length, device), alone, layer)
    columns = torch.arange(length, device=device)
    first_keys = mask.first_keys(length, length, device)
    in_the_run = (columns >= first_keys[..., None]) & (columns <= columns[:, None])
    if (in_the_run[:, None] != mask.visible(length, length, device)).any():
        raise Mismatch("its mask, from Mask.first_keys, differs from Mask.visible")


def _documents(length: int, device: torch.device) -> Tensor:
    """Two sequences: one document, and three with padding."""
    columns = torch.arange(length, device=device)
    three = 1 + (columns > 6) + (columns > length // 3)
    three[-5:] = 0
    return torch.stack([torch.ones_like(three), three]).int()
