"""A block: x += mixer(norm(x)), then x += mlp(norm(x)). The config names the layer in each of the two slots."""

import inspect
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.attention.cache import KeyValueCache
from model.attention.layer import Attention
from model.config import DecoderConfig
from model.layer import Context, Report, keeps_state, run_layer
from model.mlp.layer import MLP
from model.norm import RMSNorm
from model.settings import SettingError, Target, bind, build

# The built-in layers. One that is given by its path is imported only when a model has it.
LAYERS: dict[str, type[nn.Module] | str] = {
    "attention": Attention,
    "dense": MLP,
    "delta": f"{__package__}.layers.delta.Delta",
    "experts": f"{__package__}.layers.experts.Experts",
}


class Block(nn.Module):
    """The mixer's slot is named `attention` whatever fills it, since checkpoints know the weights by that name."""

    def __init__(self, config: DecoderConfig, is_first: bool, table: str | None = None, layer: int = 0) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(config.width, config.norm.eps)
        self.attention = build_layer("model.mixer", config, layer, is_first=is_first, table=table)
        self.mlp_norm = RMSNorm(config.width, config.norm.eps)
        self.mlp = build_layer("model.mlp.layer", config, layer)
        self.dropout = config.dropout

        # Attention and the dense MLP have a faster call than other layers: each applies its norm's gain in its first
        # matrix, and the dense MLP adds the residual in its last.
        self.attends = isinstance(self.attention, Attention)
        self.is_dense = isinstance(self.mlp, MLP)

    def forward(self, x: Tensor, context: Context, cache: KeyValueCache | None = None) -> tuple[Any, ...]:
        """The new x, attention's values if later blocks mix them in, and a `Report` from each of `other_layers`."""
        reports: list[Report] = []
        mixed, values = self._mix(x, context, cache, reports)
        x = x + self._drop(mixed)
        x = self._add_mlp(x, context, cache, reports)
        return x, values, *reports

    def _mix(
        self, x: Tensor, context: Context, cache: KeyValueCache | None, reports: list[Report]
    ) -> tuple[Tensor, Tensor | None]:
        if self.attends:
            return self.attention(self.attention_norm.factored(x), context, cache)
        if cache is not None:
            cache.advance(x.shape[1])
        return self._run("attention", self.attention_norm(x), context, cache, reports), None

    def _add_mlp(self, x: Tensor, context: Context, cache: KeyValueCache | None, reports: list[Report]) -> Tensor:
        if not self.is_dense:
            return x + self._drop(self._run("mlp", self.mlp_norm(x), context, cache, reports))
        normed = self.mlp_norm.factored(x)
        if self.dropout and self.training:  # dropout must spare the residual, so the MLP cannot add it
            return x + self._drop(self.mlp(normed, residual=torch.zeros_like(x)))
        return self.mlp(normed, residual=x)

    @property
    def compilable(self) -> bool:
        return all(getattr(layer, "compilable", True) for layer in other_layers(self).values())

    def _run(
        self, slot: str, x: Tensor, context: Context, cache: KeyValueCache | None, reports: list[Report]
    ) -> Tensor:
        layer = getattr(self, slot)
        if cache is not None and keeps_state(layer):
            state = cache.states.read(slot)
            output = run_layer(layer, x, context, state)
            cache.states.write(slot, state)
        else:
            output = run_layer(layer, x, context)
        reports.append(Report(output.losses, output.metrics))
        return output.value

    def _drop(self, branch: Tensor) -> Tensor:
        return F.dropout(branch, self.dropout, self.training) if self.dropout else branch


def attends(block: nn.Module) -> bool:
    """A block of another class, which a program has put in a decoder, is taken for attention and a dense MLP."""
    return getattr(block, "attends", True)


def other_layers(block: nn.Module) -> dict[str, nn.Module]:
    """A block's layers that are neither attention nor the dense MLP, by the key that names them."""
    found = {}
    if not attends(block):
        found["model.mixer"] = block.get_submodule("attention")
    if not getattr(block, "is_dense", True):
        found["model.mlp.layer"] = block.get_submodule("mlp")
    return found


def bind_layer(key: str, settings: Target) -> partial[nn.Module]:
    """The class that `settings` names, with its arguments."""
    named = LAYERS.get(str(settings.get("_target_")))
    if isinstance(named, str):
        settings = {**settings, "_target_": named}
    target = bind(key, settings, LAYERS)
    if not (isinstance(target.func, type) and issubclass(target.func, nn.Module)):
        raise SettingError(f"{key}._target_={settings['_target_']} must be a subclass of torch.nn.Module.")
    if issubclass(target.func, MLP if key == "model.mixer" else Attention):
        raise SettingError(f"{settings['_target_']} belongs in the block's other slot, not in {key}.")
    return target


def build_layer(key: str, config: DecoderConfig, layer: int, **for_attention: Any) -> nn.Module:
    """Build the layer that `key` names for that block. Its class gets those of these values that it asks for."""
    target = bind_layer(key, config.slots(layer)[key])
    offered: dict[str, Any] = {
        "width": config.width,
        "heads": config.heads,
        "layer": layer,
        "layers": config.layers,
        "init_std": config.init_std,
        "out_std": config.init_std / math.sqrt(2 * config.layers),
        "mlp_width": config.mlp.width,
        "gate_cap": config.mlp.gate_cap,
        "up_cap": config.mlp.up_cap,
    }
    if issubclass(target.func, Attention | MLP):  # type: ignore[arg-type]
        offered |= {"config": config, **for_attention}
    with drawing_for(f"{key} {layer}", config):
        built = build(key, target, **offered)
    try:
        inspect.signature(built.forward).bind("x", "context")
    except TypeError:
        raise SettingError(f"{key}: {type(built).__name__}.forward must take (self, x, context).") from None
    return built


@contextmanager
def drawing_for(part: str, config: DecoderConfig) -> Iterator[None]:
    """With `init_by_name`, a part's first weights follow from the seed and its name, whatever was drawn before."""
    with torch.random.fork_rng(devices=[], enabled=config.init_by_name):
        if config.init_by_name:
            torch.default_generator.manual_seed(zlib.crc32(f"{torch.initial_seed()} {part}".encode()))
        yield
