"""Compose the config, and read the run's length from it."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import hydra
from omegaconf import MISSING, DictConfig, MissingMandatoryValue, OmegaConf

from capstan.config.resume import with_saved_settings
from capstan.config.scaled import interpolate
from capstan.recipe import RECIPE as RECIPE
from capstan.recipe import use_recipe as use_recipe
from capstan.refusal import Refusal, require_integer
from capstan.text import escape as escape
from capstan.text import flatten as flatten
from capstan.text import quote_if_needed
from capstan.text import text_override as text_override

_GROUPS = ("model", "data", "loss", "optim", "trainer", "callbacks", "logger")


def _first_set(*values: Any) -> Any:
    return next(value for value in values if value is not None)


OmegaConf.register_new_resolver("first_set", _first_set, replace=True)
OmegaConf.register_new_resolver("at_most", lambda value: value, replace=True)  # a batch that epochs.py may shrink
OmegaConf.register_new_resolver("scaled", interpolate, replace=True)
OmegaConf.register_new_resolver("unless_set", lambda other, value: value if other is None else None, replace=True)


def compose(overrides: Sequence[str] = ()) -> DictConfig:
    """The config that `python train.py OVERRIDES` would run with."""
    overrides = [quote_if_needed(override) for override in overrides]
    with hydra.initialize_config_dir(str(RECIPE / "configs"), version_base="1.3"):
        return with_saved_settings(hydra.compose("config", overrides), "config", overrides)


def refuse_unknown_keys(cfg: DictConfig, also_known: Iterable[str] = ()) -> None:
    """A top-level key is a group, or stands in configs/config.yaml, or is there for some `${...}` to refer to."""
    known = {*map(str, OmegaConf.load(RECIPE / "configs" / "config.yaml")), *_GROUPS} - {"defaults"}
    if "derived" in cfg:
        known |= {"derived", "depth", "tokens_per_parameter"}  # experiment=scaled's resolver reads the last two
    links = " ".join(re.findall(r"\$\{.*", OmegaConf.to_yaml(cfg)))
    for key in set(map(str, cfg)) - known - set(also_known):
        if not re.search(rf"\b{re.escape(key)}\b", links):
            near = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(key, known, 1))
            raise Refusal(f"{key} is not a setting.{near}\nAt the top level there are: {', '.join(sorted(known))}.")


def resolve(cfg: DictConfig) -> dict[str, Any]:
    """Plain values, with every interpolation filled in. `???` marks a missing setting, but in a list it is text."""
    config = cast(dict[str, Any], OmegaConf.to_container(cfg, resolve=True))
    for key, value in flatten(config).items():
        if value == MISSING:
            raise MissingMandatoryValue(f"Missing mandatory value: {key}")
    return config


def planned_length(config: Mapping[str, Any]) -> tuple[int | None, int | None]:
    """`run_length`, unless the length follows from the data (`epochs`) or from the clock alone (`minutes`)."""
    if config["trainer"]["max_steps"] is None:
        if config.get("epochs") is not None:
            return None, None
        if config.get("minutes") and config["total_tokens"] is None:
            return 1, None
    return run_length(config)


def run_length(config: Mapping[str, Any]) -> tuple[int, int]:
    """Optimizer steps and their tokens: `trainer.max_steps` if it is given, else the whole steps in `total_tokens`."""
    batch = config["data"]["global_batch_size"]
    length = config["data"]["seq_len"]
    steps = config["trainer"]["max_steps"]
    tokens = config["total_tokens"]
    require_integer("data.global_batch_size", batch)
    require_integer("data.seq_len", length)
    if steps is not None:
        require_integer("trainer.max_steps", steps)
    elif type(tokens) not in (int, float) or not batch * length <= tokens < float("inf"):
        raise Refusal(
            f"total_tokens is {tokens!r}, and one step takes {batch * length:,} tokens.\n"
            "Set total_tokens to at least that (such as total_tokens=2e9), or set epochs or trainer.max_steps."
        )
    else:
        steps = int(tokens) // (batch * length)
    return steps, steps * batch * length
