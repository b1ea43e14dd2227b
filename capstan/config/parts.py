"""Build the data, the loss and the trainer from plain config values, refusing what cannot work."""

import inspect
import logging
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import hydra
from lightning.pytorch import Callback, Trainer
from lightning.pytorch import callbacks as stock
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from capstan.config.ladder import ladder_record
from capstan.config.objective import build_loss
from capstan.config.scaled import describe_derived
from capstan.recipe import target_path
from capstan.refusal import Refusal
from capstan.run.average import WeightAverage
from capstan.run.base import require
from capstan.run.folder import RunFolder
from capstan.run.length import TimeBudget
from capstan.run.parallel.sharded import ShardedStrategy, check_shardable
from capstan.run.parallel.strategy import Hardware, choose_hardware, choose_strategy
from capstan.run.trainer import RunTrainer
from data import TextDataModule, Tokenizer
from model.optim import OptimConfig
from model.settings import Count, Rule

__all__ = ["Hardware", "build_data", "build_loss", "build_trainer", "choose_hardware"]

_ACCUMULATION = "Accumulation follows from data.global_batch_size and data.batch_size."
_EPOCHS = "It counts epochs, while a run counts steps."

# Lightning's arguments that would break "one batch is one optimizer step", and what replaces each.
_NOT_FOR_TRAINER = {
    "accumulate_grad_batches": _ACCUMULATION,
    "gradient_clip_val": "Set optim.grad_clip.",
    "gradient_clip_algorithm": "Set optim.grad_clip.",
    "check_val_every_n_epoch": "Set trainer.val_check_interval, in steps.",
    "enable_checkpointing": "Set callbacks.checkpoints=null to write none.",
    "enable_progress_bar": "Set callbacks.progress=null to hide it.",
    "enable_model_summary": "Add Lightning's ModelSummary under callbacks.NAME.",
    "default_root_dir": "Set run_dir.",
    "use_distributed_sampler": "The loader gives each rank its sequences.",
    "callbacks": "Add them under callbacks.NAME, each with a _target_.",
    "logger": "Set logger=wandb, csv, tensorboard or none.",
    **dict.fromkeys(("plugins", "barebones"), "The recipe sets it itself."),
    **dict.fromkeys(
        ("max_epochs", "min_epochs", "limit_train_batches", "overfit_batches", "fast_dev_run"),
        "Set epochs, total_tokens or trainer.max_steps.",
    ),
}
# Lightning's callbacks that cannot work in such a run, and why.
_NOT_FOR_A_RUN = {
    stock.StochasticWeightAveraging: f"{_EPOCHS} Set trainer.average_weights=true.",
    stock.GradientAccumulationScheduler: f"{_EPOCHS} {_ACCUMULATION}",
    stock.BaseFinetuning: _EPOCHS,
    stock.ModelPruning: _EPOCHS,
    stock.BatchSizeFinder: "It restarts the loop, and would change the global batch. Set data.batch_size.",
    stock.LearningRateFinder: "It restarts the loop, and the schedule sets the rate. Sweep optim.lr with -m.",
}


def build_data(
    config: Mapping[str, Any],
    tokens: int | None,
    resumed: Mapping[str, Any] | None = None,
    tokenizer: Tokenizer | None = None,
) -> TextDataModule:
    """`resumed` is the checkpoint that the run goes on from. `tokenizer` stands for the one that the config names."""
    settings = config["data"] | ({"tokenizer": tokenizer} if tokenizer else {})
    settings |= {"batch_size": 1} if settings["batch_size"] == "auto" else {}  # until `fit_batch` has chosen
    run = {"seed": config["seed"], "cache_dir": config["cache_dir"], "total_tokens": tokens}
    return TextDataModule(**settings, **run, resumed=resumed and resumed["capstan"]["data"])


def build_trainer(
    config: Mapping[str, Any], steps: int, hardware: Hardware, run: RunFolder, command: Sequence[str]
) -> RunTrainer:
    for key in config["trainer"].keys() & _NOT_FOR_TRAINER.keys():
        raise Refusal(f"trainer.{key} does not apply here. {_NOT_FOR_TRAINER[key]}")
    settings = dict(config["trainer"])
    at_start = settings.pop("validate_at_start", False)
    require("trainer.validate_at_start", at_start, bool)
    average_mode, span = settings.pop("average_weights", False), settings.pop("average_span", 0.1)
    average = None if average_mode is False else WeightAverage(average_mode, span)
    budget = TimeBudget.from_config(config, steps)
    if budget:
        steps = budget.begin(run.resumed)
    require(
        "trainer.max_time", settings.get("max_time"), Annotated[str | dict | None, Rule("DD:HH:MM:SS or {hours:4}")]
    )
    _check_keys("trainer", settings, Trainer)
    arguments = _build_each("trainer", settings)
    if at_start and not run.resumed:
        arguments["num_sanity_val_steps"] = -1
    minutes = config.get("rank_timeout_minutes", 30)
    arguments["strategy"] = choose_strategy(arguments["strategy"], hardware.ranks, minutes)
    if config["model"]["cuda_graph"] is True and isinstance(arguments["strategy"], ParallelStrategy):
        raise Refusal("model.cuda_graph=true works on one GPU, without DDP or FSDP2. Set model.cuda_graph=false.")
    require("trainer.val_check_interval", arguments["val_check_interval"], Count | Literal["auto"] | None)
    require("trainer.log_every_n_steps", arguments["log_every_n_steps"], Count)
    del arguments["precision"]  # no autocast: the module is given the dtype
    arguments |= {"accelerator": hardware.device.type, "devices": hardware.devices, "max_steps": steps}

    _hush_lightning()
    named = {f"callbacks.{name}": settings for name, settings in (config.get("callbacks") or {}).items()}
    named |= _name_loggers(config.get("logger") or {})
    watchers = [_build_watcher(key, settings, run.path) for key, settings in named.items() if settings]
    callbacks = [watcher for watcher in watchers if isinstance(watcher, Callback)]
    loggers = [watcher for watcher in watchers if isinstance(watcher, Logger)]
    if average and any(isinstance(callback, stock.WeightAveraging) for callback in callbacks):
        raise Refusal("trainer.average_weights and Lightning's WeightAveraging both replace the weights. Choose one.")
    if isinstance(arguments["strategy"], ShardedStrategy):
        check_shardable(OptimConfig.from_dict(config["optim"]), callbacks)
    run.command, run.notes = list(command), [*describe_derived({} if run.resumed else config), *run.notes]
    run.code |= ladder_record(config)
    try:
        return RunTrainer(
            run, callbacks, hardware.environment, loggers=loggers, budget=budget, average=average, **arguments
        )
    except (MisconfigurationException, RuntimeError) as error:
        raise Refusal(f"A trainer setting is wrong: {error}") from error


def _name_loggers(settings: Any) -> dict[str, Any]:
    """The group is one logger itself if it has a `_target_`, and each entry that has one is another."""
    if not isinstance(settings, Mapping):
        return {f"logger.{n}": each for n, each in enumerate(settings if isinstance(settings, list) else [settings])}
    others = {key: value for key, value in settings.items() if _has_target(value) or "_target_" not in settings}
    first = {key: value for key, value in settings.items() if key not in others}
    return {"logger": first} | {f"logger.{key}": value for key, value in others.items()}


def _build_watcher(key: str, settings: Any, folder: Path) -> Callback | Logger:
    target = _find_class(key, settings)
    if not issubclass(target, Callback | Logger):
        raise Refusal(f"{key}._target_ must name a Lightning callback or logger, not {target.__name__}.")
    if reason := _why_not(target, settings):
        raise Refusal(f"{key}: {target.__name__} cannot work here. {reason}")
    if issubclass(target, Logger) and "save_dir" in inspect.signature(target).parameters:
        settings = {**settings, "save_dir": str(settings.get("save_dir") or folder)}
    return _build(key, settings)


def _why_not(target: type, settings: Mapping[str, Any]) -> str | None:
    for key, value in settings.items() if target.__module__.startswith("lightning.") else ():
        each_validation = (key, value) == ("every_n_epochs", 1)  # ModelCheckpoint's default
        if value == "epoch" or ("epoch" in key and value and not each_validation):
            return f"With {key}={value} it counts epochs, while a run counts steps."
        if key == "train_time_interval" and value:
            return f"Lightning ignores {key} under manual optimization. Set callbacks.checkpoints.every_n_minutes."
    return next((reason for kind, reason in _NOT_FOR_A_RUN.items() if issubclass(target, kind)), None)


def _build(key: str, settings: Mapping[str, Any]) -> Any:
    """Like Hydra's `instantiate`, which would read `${...}` in a resolved string a second time."""
    target = _find_class(key, settings)
    arguments = {name: value for name, value in settings.items() if name != "_target_"}
    _check_keys(key, arguments, target)
    lightning_s = target.__module__.startswith("lightning.")  # a class of the user's gets its settings as they are
    arguments = _build_each(key, arguments) if lightning_s else arguments
    try:
        return target(**arguments)
    except (ImportError, MisconfigurationException, TypeError, ValueError) as error:
        if isinstance(error, TypeError | ValueError) and not lightning_s:
            raise
        raise Refusal(f"{key}: {target.__name__} cannot be set up. {error}") from error


def _build_each(group: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _build(f"{group}.{key}", value) if _has_target(value) else value for key, value in settings.items()}


def _has_target(settings: Any) -> bool:
    return isinstance(settings, Mapping) and "_target_" in settings


def _find_class(key: str, settings: Any) -> type:
    if not _has_target(settings):
        raise Refusal(f"{key} needs a _target_ that names a Lightning callback or logger, or null to switch it off.")
    try:
        return hydra.utils.get_class(target_path(str(settings["_target_"])))
    except (ImportError, ValueError) as error:
        raise Refusal(f"{key}._target_ cannot be loaded: {error}") from error


def _check_keys(group: str, settings: Mapping[str, Any], target: type) -> None:
    try:
        parameters = inspect.signature(target).parameters
    except ValueError:  # a class written in C, such as timedelta
        return
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for key in settings.keys() - parameters.keys():
            raise Refusal(f"{group}.{key} is not a setting. There are: {', '.join(parameters)}.")


def _hush_lightning() -> None:
    """Its tips (more workers, an unused GPU, cloud loggers) would bury the run's own summary. Its callbacks speak."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    logging.getLogger("lightning").propagate = False  # it has a handler of its own, beside Hydra's
    for name in ("lightning.pytorch.callbacks", "lightning.pytorch.profilers"):
        logging.getLogger(name).setLevel(logging.INFO)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    unfounded = ".*LeafSpec.*is deprecated", "You have overridden `transfer_batch", "Using ModelCheckpoint with manual"
    warnings.filterwarnings("ignore", message="|".join([*unfounded, ".*WeightAveraging .* overrides the configure_"]))
