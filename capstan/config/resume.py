"""The settings that a run takes from its checkpoint, and those that the command puts on top.

resume=RUN                        the run's own config, with the command's overrides on top
experiment=NAME ... resume=RUN    the command is the whole config...
experiment=speedrun ...           ...but what a retuned experiment sets stays as it was when the run began
experiment=auto init_from=RUN     what a release or `auto` chose of the architecture stays as the weights have it
init_from=LLAMA                   the architecture and the tokenizer are those of that published model
resume=auto ... resume=RUN        from RUN, until run_dir has a checkpoint of its own
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from capstan.recipe import RECIPE
from capstan.refusal import Refusal, say
from capstan.text import escape, flatten

TOKENIZER = ("data.tokenizer", "data.vocab_size", "data.end_of_text")
_RETUNED = ("experiment/speedrun", "experiment/scaled", "experiment/auto")  # they change between releases
_RETUNED_ARCHITECTURE = {"model.attention.window", "model.attention.bigram_rows"}  # what they have changed of it
_CHOSEN_ARCHITECTURE = {
    "model.layers",
    "model.width",
    "model.heads",
    "model.mlp.width",
    "model.attention.value_embeddings",
}
_RETUNED_RECIPES = ("recipe/finetune", "recipe/lora")
_OF_THIS_START = ("run_dir", "resume", "init_from", "best", "init_optimizer", "allow_code_change", "trust")
_LENGTH = ("trainer.max_steps", "epochs", "total_tokens")  # the first that is set counts
_KEEP_LAST = "callbacks.checkpoints.keep_last"
_STOCK = (
    r"(lightning\.pytorch\.(callbacks|strategies)|torch\.(nn|optim(\.lr_scheduler)?))\.[A-Z]\w*|datetime\.timedelta"
)
_BUILT_IN = ("attention", "dense", "delta", "experts", "next_token", "distill")  # may stand as a `_target_`
_ABSENT: Any = object()

Files = list[tuple[str, dict[str, Any]]]  # each config file's name and values, in the order in which they apply


def with_saved_settings(cfg: DictConfig, config_name: str, overrides: Sequence[str]) -> DictConfig:
    """`cfg`, which the current Hydra has composed from these overrides, completed from the checkpoint that it names."""
    resume, folder = cfg.get("resume"), cfg.get("run_dir")
    if resume and "resume=auto" in overrides and _saved_config(folder):  # a batch script's, and then its user's
        cfg.resume = resume = "auto"
    if cfg.get("best", False) is not False and not (resume == "auto" and _saved_config(folder)):
        _name_best_checkpoint(cfg)
        resume = cfg.resume
    saved = _saved_config(folder if resume == "auto" else resume)
    published = _published_config(cfg.get("init_from"))
    earlier = saved or published or _saved_config(cfg.get("init_from"))
    if not earlier:
        return cfg
    typed, fresh = _typed_keys(overrides), cfg
    cfg = OmegaConf.create(OmegaConf.to_container(cfg))  # type: ignore[assignment]
    if saved:
        files = _config_files(config_name, overrides)
        experiments = [name for name, _ in files if name.startswith("experiment/")]
        whole = "experiment" in typed or experiments != ["experiment/tiny"] or config_name != "config"
        for key in () if whole else sorted(typed & {"depth", "tokens_per_parameter"} & saved.keys()):
            raise Refusal(f"{key} sizes a run only as it begins. To make this one longer, give total_tokens.")
        if kept := [name for name in experiments if name in _RETUNED or not whole]:
            cfg = _inherit(fresh, saved, files, kept[-1], typed)
            if whole:
                _follow_the_command(cfg, fresh)
            _refuse_unasked_classes(cfg, fresh)
        _keep_recipe_values(cfg, saved, files, typed)
        setters = [name for name, values in files if _KEEP_LAST in values]  # a mere default deletes nothing
        if _KEEP_LAST not in typed and setters == ["callbacks/default"] and _raw(cfg, _KEEP_LAST) is not _ABSENT:
            _set(cfg, _KEEP_LAST, escape(flatten(saved).get(_KEEP_LAST, _raw(cfg, _KEEP_LAST))))
    elif not published:
        _keep_architecture(cfg, earlier, _config_files(config_name, overrides), typed)
    for key, value in flatten(published["model"] if published else {}, "model.").items():
        if typed.isdisjoint((key, key.rpartition(".")[0])):  # rope_scaling has keys of its own
            _set(cfg, key, value)
    if typed.isdisjoint(TOKENIZER) and "data.tokenizer" in flatten(earlier):
        for key in TOKENIZER:
            _set(cfg, key, escape(flatten(earlier).get(key)))
    OmegaConf.set_struct(cfg, True)
    return cfg


def _name_best_checkpoint(cfg: DictConfig) -> None:
    """`best=true`: name the file, in place of the run that `resume` or `init_from` names."""
    from capstan.run.storage.checkpoint_io import best_checkpoint  # imports torch

    key = "init_from" if cfg.resume in (None, "auto") else "resume"
    if cfg.best is not True or cfg[key] is None:
        raise Refusal("best=true takes the best checkpoint of the run that resume=RUN or init_from=RUN names.")
    cfg[key] = escape(str(best_checkpoint(str(cfg[key]))))


def _saved_config(source: Any) -> dict[str, Any] | None:
    """None also for a checkpoint that cannot be read: starting the run says why."""
    if source is None or not (path := Path(str(source)).expanduser()).exists():
        return None
    from capstan.run.storage.checkpoint_io import CheckpointError, read_newest_checkpoint  # imports torch

    try:
        return read_newest_checkpoint(path, warn=lambda _: None, verify=False)[1]["capstan"].get("config")
    except CheckpointError:
        return None


def _published_config(source: Any) -> dict[str, Any] | None:
    if source is None:
        return None
    from capstan.inference.base import published_settings  # imports torch

    return published_settings(str(source))


def _typed_keys(overrides: Sequence[str]) -> set[str]:
    keys: set[str] = set()
    for override in OverridesParser.create().parse_overrides(list(overrides)):
        key, value = override.key_or_group, override.value()
        keys |= set(flatten({key: value})) if isinstance(value, dict) and "_target_" not in value else {key}
    return {key for key in keys if not key.startswith("hydra")}


def _config_files(config_name: str, overrides: Sequence[str]) -> Files:
    loader, files = GlobalHydra.instance().config_loader(), []
    for entry in loader.compute_defaults_list(config_name, list(overrides), RunMode.RUN).defaults:
        name = str(entry.config_path)
        source = next((source for source in loader.get_sources() if source.is_config(name)), None)
        if source and not name.startswith("hydra/"):
            values: Any = OmegaConf.to_container(source.load_config(name).config)
            values = {key: value for key, value in values.items() if key not in ("defaults", "hydra")}
            files.append((name, flatten(values, f"{entry.package}." * bool(entry.package))))
    return files


def _inherit(fresh: DictConfig, saved: dict[str, Any], files: Files, last_kept: str, typed: set[str]) -> DictConfig:
    """The defaults, then the saved config in place of the files up to `last_kept`, then the later files and `typed`."""
    cfg, given = OmegaConf.create(), set[str]()
    chosen = {name.split("/")[0] for name, _ in files if "/" in name} & typed  # groups, such as data=fineweb_edu
    boundary = [name for name, _ in files].index(last_kept)
    for number, (name, values) in enumerate(files):
        group = name.split("/")[0]
        given = given | set(values) if number > boundary or group in chosen - {"experiment"} else given - set(values)
        if number < boundary and group not in ("experiment", "callbacks", "logger"):
            for key, value in values.items():
                _set(cfg, key, value)  # so that a key which the checkpoint lacks has its default
    for key, value in saved.items():
        both = isinstance(value, dict) and isinstance(cfg.get(key), DictConfig)
        for leaf, item in (flatten({key: value}) if both else {key: value}).items():
            _set(cfg, leaf, escape(item))

    for key, link in flatten(OmegaConf.to_container(fresh)).items():  # type: ignore[arg-type]
        if "${" in str(link) and (before := _raw(cfg, key)) is not _ABSENT:  # such as loss.fp8, which follows model.fp8
            value = OmegaConf.select(cfg, key)
            _set(cfg, key, link)
            if OmegaConf.select(cfg, key, default=_ABSENT, throw_on_resolution_failure=False) != value:
                _set(cfg, key, before)

    given |= {*_OF_THIS_START, *(typed - (chosen - {"callbacks", "logger"}))}
    touched = {".".join(key.split(".")[:2]) for key in given if key.startswith("callbacks.")}
    given |= {name for name in touched if _raw(cfg, f"{name}._target_") is _ABSENT}  # one that the run did not have
    for key in sorted(given):
        _set(cfg, key, _raw(fresh, key))
    if isinstance(derived := _raw(cfg, "derived"), list):
        _set(cfg, "derived", [key for key in derived if key not in given])
    lengths = [key for key in _LENGTH if key in given and OmegaConf.select(fresh, key) is not None]
    for key in _LENGTH[: _LENGTH.index(lengths[0])] if lengths else ():
        _set(cfg, key, None)
    if "minutes" in given and fresh.get("minutes") is not None:
        if "trainer.max_steps" not in lengths and not cfg.get("minutes_at_most"):
            _set(cfg, "trainer.max_steps", None)
    elif lengths:
        _set(cfg, "minutes", None)
    return cfg


def _follow_the_command(cfg: DictConfig, fresh: DictConfig) -> None:
    """Drop the callbacks and trainer arguments that a whole command no longer adds, and say what was kept."""
    for group in ("callbacks", "trainer"):
        for name in set(cfg.get(group) or ()) - set(fresh.get(group) or ()):
            del cfg[group][name]
    ours, theirs = (flatten(OmegaConf.to_container(each)) for each in (cfg, fresh))  # type: ignore[arg-type]
    _say_kept([key for key, value in theirs.items() if ours.get(key, value) != value and key != "derived"])


def _keep_recipe_values(cfg: DictConfig, saved: dict[str, Any], files: Files, typed: set[str]) -> None:
    """A run of the earlier fine-tuning recipe keeps all that today's sets. A key that it lacks has its default.

    Any other run keeps its batch, which may have shrunk to suit its data.
    """
    defaults = {key: value for name, values in files if name.endswith("/default") for key, value in values.items()}
    began = defaults | flatten(saved)
    from_recipe = _set_last_by(_RETUNED_RECIPES, files) - typed - set(_LENGTH)
    if began.get("data.prefer_conversations"):  # which the earlier recipe did not set
        from_recipe &= {"data.global_batch_size"}
    kept = sorted(key for key in from_recipe if key in began and began[key] != OmegaConf.select(cfg, key))
    for key in kept:
        _set(cfg, key, escape(began[key]))
    _say_kept(kept)


def _keep_architecture(cfg: DictConfig, earlier: dict[str, Any], files: Files, typed: set[str]) -> None:
    """The weights of `init_from` may be from another release, or have a shape that `auto` chose for another text."""
    retuned = _RETUNED_ARCHITECTURE & _set_last_by(_RETUNED, files)
    chosen = _CHOSEN_ARCHITECTURE & _set_last_by(["experiment/auto"], files)
    kept = (retuned | chosen) - typed
    for key, value in flatten(earlier).items():
        if key in kept:
            _set(cfg, key, escape(value))


def _set_last_by(names: Sequence[str], files: Files) -> set[str]:
    """The keys whose value comes from one of the files with these names."""
    last_setter = {key: name for name, values in files for key in values}
    return {key for key, name in last_setter.items() if name in names}


def _say_kept(keys: Sequence[str]) -> None:
    if keys:
        say(f"The run keeps the values that it began with for {', '.join(keys)}. An override changes one.")


def _refuse_unasked_classes(cfg: DictConfig, fresh: DictConfig) -> None:
    """A checkpoint may come from anyone, and importing a class runs its code."""
    shipped = "".join(file.read_text("utf-8") for file in (RECIPE / "configs").glob("*/*.yaml"))
    known = {*re.findall(r"_target_: ([\w.]+)", shipped), *_BUILT_IN, *_targets(OmegaConf.to_container(fresh)).values()}
    named = _targets(OmegaConf.to_container(cfg))
    unasked = {key: name for key, name in named.items() if name not in known and not re.fullmatch(_STOCK, name)}
    if not unasked:
        return
    from capstan.run.code import require_trusted_targets  # imports torch

    trust = fresh.get("trust")
    try:
        require_trusted_targets(unasked.values(), list(trust) if OmegaConf.is_list(trust) else trust)
    except Refusal as refusal:
        overrides = " ".join(f"++{key}={name}" for key, name in unasked.items())
        plain = re.fullmatch(r"(\+\+[A-Za-z_.]+=[\w.]+ ?)+", overrides)  # the advice gets pasted into a shell
        raise Refusal(f"{refusal}\nOr add {overrides}" if plain else str(refusal)) from None


def _targets(value: Any, key: str = "") -> dict[str, str]:
    """Every `_target_` at any depth, by its key."""
    if key.endswith("._target_"):
        return {key[1:]: str(value)}
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return {found: name for part, item in items for found, name in _targets(item, f"{key}.{part}").items()}


def _raw(cfg: DictConfig, key: str) -> Any:
    """The value as it is written, with its interpolations."""
    value: Any = OmegaConf.to_container(cfg)
    for name in key.split("."):
        value = value.get(name, _ABSENT) if isinstance(value, Mapping) else _ABSENT
    return value


def _set(cfg: DictConfig, key: str, value: Any) -> None:
    if value is not _ABSENT:
        OmegaConf.update(cfg, key, value, merge=False)
    elif _raw(cfg, key) is not _ABSENT:
        parent, _, name = key.rpartition(".")
        del (OmegaConf.select(cfg, parent) if parent else cfg)[name]
