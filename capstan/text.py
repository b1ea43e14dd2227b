"""Move text in and out of Hydra's grammar unchanged."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import OverrideParseException

_FOLDERS = ("run_dir", "cache_dir", "resume", "init_from", "teacher")
_NAMES = (
    r"run_dir|cache_dir|resume|init_from|teacher|logger\.(project|entity|name|group)|logger\.(.*\.)?save_dir"
    r"|data\.(path|valid_path|tokenizer|text_field|subset|revision|split|valid_split)"
)


def escape(value: Any) -> Any:
    """Escape `${` in every string, so that OmegaConf reads it back as text."""
    if isinstance(value, dict):
        return {key: escape(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escape(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def text_override(key: str, text: object) -> str:
    """The override that sets `key` to exactly this text."""
    text = str(text)
    if re.fullmatch(r"[A-Za-z0-9_./-]*/[A-Za-z0-9_./-]*", text):
        return f"{key}={text}"
    return f"{key}={QuotedString(escape(text), Quote.double).with_quotes()}"


def quote_if_needed(override: str) -> str:
    """Quote a value that Hydra's grammar rejects but that can only be text, such as `data.path=café (1).txt`.

    So is a name that it would read as a number, such as `run_dir=2026_12_25`, or as a list: `run_dir=[old]`.
    """
    key, _, value = override.partition("=")
    quoted = f"{key}={QuotedString(value, Quote.double).with_quotes()}"
    if key.lstrip("+") in _FOLDERS and value.startswith(("[", "{")) and "," not in value:
        return quoted
    if key.startswith("-") or not value or re.match(r"""[\[{'"]|\w+\(""", value) or "," in value:
        return override
    with suppress(OverrideParseException):
        read = OverridesParser.create().parse_overrides([override])[0].value()
        if not (isinstance(read, int | float) and re.fullmatch(_NAMES, key.lstrip("+"))):
            return override
    return quoted


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"optim": {"lr": 1}}` as `{"optim.lr": 1}`."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat
