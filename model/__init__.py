"""The decoder and its parts. Importing this package does not import Lightning."""

from capstan.moved import MOVED
from model.backends.paths import Paths, choose_paths
from model.config import AttentionConfig, DecoderConfig, MLPConfig, NormConfig, SettingError
from model.decoder import Decoder

__all__ = [
    "MOVED",
    "AttentionConfig",
    "Decoder",
    "DecoderConfig",
    "MLPConfig",
    "NormConfig",
    "Paths",
    "SettingError",
    "choose_paths",
]
