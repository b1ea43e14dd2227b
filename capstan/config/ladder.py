"""What the runs of a ladder record, so that `report` can tell that they share their code."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from capstan.config.scaled import at_depth
from capstan.text import escape
from model.checks.fingerprint import fingerprint, training_fingerprint
from model.config import DecoderConfig
from model.settings import SettingError


def ladder_record(config: Mapping[str, Any]) -> dict[str, Any]:
    """For a run of experiment=scaled, the fingerprint at one small depth, which the runs of a ladder have in common."""
    if "depth" in config and isinstance(config.get("derived"), list):
        with suppress(SettingError):  # its overrides do not fit that depth
            model = DecoderConfig.from_dict(at_depth(escape(config), 3)["model"] | {"vocab_size": 1})
            return {
                "fingerprint_at_depth_3": fingerprint(model),
                "training_fingerprint_at_depth_3": training_fingerprint(model),
            }
    return {}
