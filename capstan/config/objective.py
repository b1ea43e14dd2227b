"""Build the loss and the objective from plain config values, refusing what cannot work."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from capstan.inference.base import weights_digest
from capstan.inference.published import is_published
from capstan.inference.scoring import with_fast_attention
from capstan.inference.trained import Trained, load
from capstan.refusal import Refusal
from capstan.run.folder import RunFolder
from capstan.run.parallel.strategy import Hardware
from capstan.text import text_override
from data import Tokenizer, load_tokenizer
from losses import LinearCrossEntropy
from losses.distill import Distill, DistillConfig
from losses.objectives import NextToken
from model import DecoderConfig
from model.settings import Target, bind, build, require

_OBJECTIVE_KEYS = ("objective", "distill")  # the keys under `loss` that are no arguments of LinearCrossEntropy


def build_loss(settings: Mapping[str, Any], hardware: Hardware) -> LinearCrossEntropy:
    known = [*inspect.signature(LinearCrossEntropy).parameters, *_OBJECTIVE_KEYS]
    for key in settings:
        if key not in known:
            raise Refusal(f"loss.{key} is not a setting. There are: {', '.join(known)}.")
    arguments = {key: value for key, value in settings.items() if key not in _OBJECTIVE_KEYS}
    try:
        loss = LinearCrossEntropy(**arguments)
        loss.choose(hardware.device, hardware.dtype)
    except ValueError as error:
        raise Refusal(str(error)) from error
    return loss


def check_objective(config: Mapping[str, Any]) -> None:
    """Refuse the settings that cannot work, as far as that takes no tokenizer and no download."""
    objective = _objective_setting(config)
    require("loss.objective", objective, Literal["next_token", "distill"] | Target)
    DistillConfig.from_dict(config["loss"].get("distill", {}))
    takes_teacher = objective == "distill"
    needs_teacher = takes_teacher
    if isinstance(objective, Mapping):
        parameters = _parameters_of(objective)
        takes_teacher = "teacher" in parameters
        needs_teacher = takes_teacher and parameters["teacher"].default is inspect.Parameter.empty

    teacher = config.get("teacher")
    if teacher is None:
        if needs_teacher:
            raise Refusal("This objective needs a teacher. Add teacher=RUN: a run folder, a checkpoint or a Hub name.")
    elif not takes_teacher:
        raise Refusal("teacher is set, but loss.objective would ignore it. Add +recipe=distill, or set teacher=null.")
    elif not is_published(teacher) and not Path(str(teacher)).expanduser().exists():
        raise Refusal(f"The teacher {teacher} does not exist. Say where it is with teacher=RUN.")


def build_objective(
    config: Mapping[str, Any],
    loss: LinearCrossEntropy,
    tokenizer: Tokenizer,
    hardware: Hardware,
    run: RunFolder | None = None,
) -> nn.Module:
    """After `check_objective`. `run` records the teacher's weights, and a resumed one is held to those it recorded."""
    objective = _objective_setting(config)
    if objective == "next_token":
        return NextToken(loss)

    student = DecoderConfig.from_dict({**config["model"], "vocab_size": tokenizer.vocab_size})
    offered: dict[str, Any] = {"loss": loss}
    if config.get("teacher") is not None:
        teacher = _open_teacher(config, tokenizer)
        teacher.decoder.config = _with_fast_backends(teacher.decoder.config, student.compile, hardware)
        offered["teacher"] = teacher.decoder
        if run is not None:
            _record_teacher(teacher, run)
    if objective == "distill":
        return Distill(**offered, config=DistillConfig.from_dict(config["loss"].get("distill", {})))

    offered |= {"tokenizer": tokenizer, "vocab_size": student.vocab_size, "width": student.width}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config["seed"])  # its weights are not saved, so a resume draws them again
        return build("loss.objective", bind("loss.objective", objective), **offered)


def _objective_setting(config: Mapping[str, Any]) -> Any:
    return config["loss"].get("objective", "next_token")


def _parameters_of(objective: Mapping[str, Any]) -> Mapping[str, inspect.Parameter]:
    """Import the user's class, and refuse settings that it does not take."""
    bound = bind("loss.objective", objective)
    if not (isinstance(bound.func, type) and issubclass(bound.func, nn.Module)):
        raise Refusal(f"loss.objective._target_ must name a torch.nn.Module, and {objective['_target_']} is none.")
    signature = inspect.signature(bound.func)
    try:
        signature.bind_partial(**bound.keywords)
    except TypeError as error:
        raise Refusal(f"loss.objective does not fit the arguments of {bound.func.__name__}: {error}") from None
    return signature.parameters


def _open_teacher(config: Mapping[str, Any], tokenizer: Tokenizer) -> Trained:
    source = str(config["teacher"])
    if is_published(source):  # before its weights are downloaded
        _require_same_tokenizer(load_tokenizer(source), tokenizer, text_override("data.tokenizer", source))
    teacher = load(source, allow_code_change=config.get("allow_code_change", False), trust=config.get("trust") or ())
    fix = "data.tokenizer to the teacher's run folder, which holds its tokenizer.json"
    if teacher.tokenizer.state()["kind"] == "bytes":
        fix = "data.tokenizer=bytes"
    _require_same_tokenizer(teacher.tokenizer, tokenizer, fix)
    return teacher


def _require_same_tokenizer(theirs: Tokenizer, ours: Tokenizer, fix: str) -> None:
    if theirs.fingerprint != ours.fingerprint:
        raise Refusal(f"The teacher has another tokenizer than this run, so its token ids mean other text.\nSet {fix}.")


def _with_fast_backends(plain: DecoderConfig, compiled: bool, hardware: Hardware) -> DecoderConfig:
    """The teacher runs on what this run's device has, whatever it was trained on."""
    config = replace(plain, compile=compiled, cuda_graph="auto", mlp=replace(plain.mlp, backend="auto"))
    return with_fast_attention(config, hardware.device, hardware.dtype)


def _record_teacher(teacher: Trained, run: RunFolder) -> None:
    source = run.config["teacher"]
    run.code["teacher"] = {"step": teacher.step, "weights": weights_digest(teacher.decoder.state_dict())}
    parameters = sum(weight.numel() for weight in teacher.decoder.parameters())
    run.notes.append(f"The teacher is {source} at step {teacher.step}, with {parameters:,} parameters.")
    if teacher.seq_len < run.config["data"]["seq_len"]:
        run.notes.append(f"Warning: the teacher was trained on only {teacher.seq_len} tokens at a time.")
    if not run.resumed:
        return

    record = run.resumed["capstan"]
    earlier = record.get("code", {}).get("teacher")
    earlier_source = record["config"].get("teacher")
    if earlier == run.code["teacher"]:
        return
    if earlier and earlier_source == source:
        raise Refusal(
            f"Cannot resume: the teacher {source} has other weights than when this run was saved.\n"
            f"Name its checkpoint of step {earlier['step']} with teacher=FILE. "
            "To go on with the new weights, name them by another path."
        )
    run.notes.append(f"Changed: the teacher was {earlier_source or 'null'}, and now has other weights.")
