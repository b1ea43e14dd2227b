"""Compose the config, and move text in and out of Hydra's grammar unchanged."""

import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import OverrideParseException
from omegaconf import DictConfig, OmegaConf

from capstan.refusal import Refusal, require_integer

_PACKAGE = Path(__file__).resolve().parent
# The folder of train.py, configs/, model/...: inside the package in a wheel, beside it in a checkout.
RECIPE = _PACKAGE / "_recipe" if (_PACKAGE / "_recipe").is_dir() else _PACKAGE.parent


def _first_set(*values: Any) -> Any:
    return next(value for value in values if value is not None)


OmegaConf.register_new_resolver("first_set", _first_set, replace=True)


def use_recipe() -> None:
    """Make `import model` and `import data` find the recipe's, whatever the working folder holds."""
    if sys.path[:1] != [str(RECIPE)]:
        sys.path.insert(0, str(RECIPE))


def compose(overrides: Sequence[str] = ()) -> DictConfig:
    """The config that `python train.py OVERRIDES` would run with."""
    with hydra.initialize_config_dir(str(RECIPE / "configs"), version_base="1.3"):
        return hydra.compose("config", [quote_if_needed(override) for override in overrides])


def resolve(cfg: DictConfig) -> dict[str, Any]:
    """Plain values, with every interpolation filled in."""
    return cast(dict[str, Any], OmegaConf.to_container(cfg, resolve=True, throw_on_missing=True))


def run_length(config: Mapping[str, Any]) -> tuple[int, int]:
    """Optimizer steps and their tokens: `trainer.max_steps` if it is given, else the whole steps in `total_tokens`."""
    rows, length = config["data"]["global_batch_size"], config["data"]["seq_len"]
    steps, tokens = config["trainer"]["max_steps"], config["total_tokens"]
    require_integer("data.global_batch_size", rows)
    require_integer("data.seq_len", length)
    if steps is not None:
        require_integer("trainer.max_steps", steps)
    elif isinstance(tokens, bool) or not isinstance(tokens, (int, float)) or not rows * length <= tokens < float("inf"):
        raise Refusal(
            f"total_tokens is {tokens!r}, and one step takes {rows * length:,} tokens.\n"
            "Set total_tokens to at least that (such as total_tokens=2e9), or set trainer.max_steps."
        )
    else:
        steps = int(tokens) // (rows * length)
    return steps, steps * rows * length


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
    """Quote a value that Hydra's grammar rejects but that can only be text, such as `data.path=café (1).txt`."""
    key, _, value = override.partition("=")
    if key.startswith("-") or not value or re.match(r"""[\[{'"]|\w+\(""", value) or "," in value:
        return override
    try:
        OverridesParser.create().parse_overrides([override])
    except OverrideParseException:
        return f"{key}={QuotedString(value, Quote.double).with_quotes()}"
    return override


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"optim": {"lr": 1}}` as `{"optim.lr": 1}`."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat
