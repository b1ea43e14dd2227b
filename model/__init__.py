"""The decoder and its parts. Importing this package does not import Lightning."""

from model.aliases import MOVED
from model.config import AttentionConfig, DecoderConfig, MLPConfig, NormConfig, SettingError
from model.decoder import Decoder
from model.paths import Paths, choose_paths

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
