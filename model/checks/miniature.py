"""A narrow copy of a model, with every layer and with fixed weights in fp64. It shows quickly what the code computes.

Checkpoints hold its answers. Nothing here may change what it returns for a released config.
"""

import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from model.attention.context import with_documents
from model.attention.mask import Mask
from model.backends.copying import SavedBuffers
from model.backends.proof import compare, in_brief, results, telling_size, trial
from model.block import other_layers
from model.config import DecoderConfig
from model.decoder import Decoder
from model.layer import Context, run_layer

CPU = torch.device("cpu")
DOCUMENT_IDS = torch.tensor([[1] * 5 + [2] * 48 + [3] * 9 + [0] * 2], device=CPU)
TOKENS = (torch.arange(64, device=CPU)[None] ** 2 * 7 + 3) % 61
_GENERATOR = np.random.RandomState()  # making one takes far longer than seeding it


class NoMiniature(RuntimeError):
    """The model cannot be built or run as a copy on the CPU. The message is the error that it raised."""


def miniature(kind: type[Decoder], config: DecoderConfig, gain: float = 1.5) -> Decoder:
    """A decoder of the class `kind`, with every switch, layer and head of `config`. It draws random numbers."""
    return with_fixed_weights(narrow_copy(kind, config), gain)


def narrow_copy(kind: type[Decoder], config: DecoderConfig) -> Decoder:
    """The miniature with the weights that its code gives it at the start."""
    config = _with_small_tables_and_windows(config)
    attention = replace(config.attention, head_dim=config.attention.head_dim and 24)
    narrow = replace(config, width=16 * config.heads, attention=attention, mlp=replace(config.mlp, width=32))
    try:
        return _built_and_run(kind, narrow)
    except NoMiniature:  # the code may have a size of its own. A few layers show cheaply whether that is the cause.
        _built_and_run(kind, replace(config, layers=min(config.layers, 2)))
        return _built_and_run(kind, config)


def with_fixed_weights(decoder: Decoder, gain: float) -> Decoder:
    for name, weight in decoder.requires_grad_(False).named_parameters():
        weight.copy_(fixed(name, *weight.shape) * telling_size(weight, gain))
    return decoder.eval()


def fixed(name: str, *shape: int) -> Tensor:
    """Normal numbers that depend on `name` alone. NumPy has frozen this generator's stream."""
    _GENERATOR.seed(zlib.crc32(name.encode()))
    return torch.tensor(_GENERATOR.standard_normal(shape))


def prove_same(decoder: Decoder, config: DecoderConfig, switch: Callable[[Decoder, bool], None]) -> None:
    """Raise Mismatch unless a miniature trains alike after `switch(it, True)` and after `switch(it, False)`."""
    with trial(CPU), CPU:
        small = miniature(type(decoder), config).train().requires_grad_()
        buffers = SavedBuffers(small)
        sides = []
        for fast in (True, False):
            buffers.restore()
            switch(small, fast)
            sides.append(results(lambda: small(TOKENS, DOCUMENT_IDS), dict(small.named_parameters())))
        compare(sides[0], sides[1], 1e-4)


def is_left_out(layer: nn.Module) -> bool:
    """Whether this layer of a miniature gives zeros, because it does not run on the CPU."""
    return vars(layer).get("forward") is _zeros


def layer_context(document_ids: Tensor) -> Context:
    """For trying one of the `other_layers` alone."""
    return with_documents(Context(), Mask(document_ids), document_ids, column=None)


def _with_small_tables_and_windows(config: DecoderConfig) -> DecoderConfig:
    config = config.portable()
    attention = replace(
        config.attention,
        bigram_rows=256,
        window=_within_the_text(config.attention.window),
        chunk_size=_within_the_text(config.attention.chunk_size),
    )
    return replace(config, vocab_size=128, activation_checkpointing=False, attention=attention)


def _within_the_text(limit: Any) -> Any:
    if isinstance(limit, list | tuple):
        return [_within_the_text(each) for each in limit]
    return None if limit is None else 5 + limit % 13


def _built_and_run(kind: type[Decoder], config: DecoderConfig) -> Decoder:
    try:
        decoder = kind(config).double().eval()  # in training mode, a layer may update its buffers
        for block in decoder.blocks:
            for layer in other_layers(block).values():
                _fit_to_the_cpu(layer, config.width)
        decoder(TOKENS, DOCUMENT_IDS)
    except Exception as error:  # whatever edited code raises
        raise NoMiniature(in_brief(error)) from error
    return decoder


def _fit_to_the_cpu(layer: nn.Module, width: int) -> None:
    """Keep the layer in fp64 if it runs so, or else in fp32. One that runs in neither is left out."""
    if _runs(layer, width):
        return
    layer.float().register_forward_pre_hook(_input_in_fp32)
    if not _runs(layer, width):
        vars(layer).update(forward=_zeros, needs_gpu=False)


def _runs(layer: nn.Module, width: int) -> bool:
    x = torch.ones(*DOCUMENT_IDS.shape, width, dtype=torch.float64)
    try:
        run_layer(layer, x, layer_context(DOCUMENT_IDS))
    except Exception:  # if the fault is the layer's own, its trial on the run's device shows it
        return False
    return True


def _input_in_fp32(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return inputs[0].float(), *inputs[1:]


def _zeros(x: Tensor, context: Context) -> Tensor:
    return torch.zeros_like(x)
