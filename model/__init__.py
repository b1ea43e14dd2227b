"""The decoder and its parts.

The names below load on first use, so that `model.settings` and `model.config` can be imported without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from capstan.moved import MOVED
from model.config import AttentionConfig, DecoderConfig, MLPConfig, NormConfig
from model.settings import SettingError

if TYPE_CHECKING:
    from model.backends.paths import Paths, choose_paths
    from model.decoder import Decoder
    from model.layer import Context, MicroBatch, Output

__all__ = [
    "MOVED",
    "AttentionConfig",
    "Context",
    "Decoder",
    "DecoderConfig",
    "MLPConfig",
    "MicroBatch",
    "NormConfig",
    "Output",
    "Paths",
    "SettingError",
    "choose_paths",
]

_HOMES = {
    "Context": ".layer",
    "Decoder": ".decoder",
    "MicroBatch": ".layer",
    "Output": ".layer",
    "Paths": ".backends.paths",
    "choose_paths": ".backends.paths",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
