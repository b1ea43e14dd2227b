"""The model that a run began from, which a checkpoint describes under `base`:

name        of the published model that it descends from: on the Hub if `on_hub`, else its folder's
max_length  the longest context of that model and of the runs since
dtype       of that model's weights
opening     the tokens that its tokenizer puts before a text
stop_ids    the tokens that end its generation
frozen      only with adapters, whose checkpoints leave out all other weights: the `sources` and `sha256` of those
"""

import hashlib
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from capstan.inference.published import Published, inherited_architecture, is_published, read_weights
from capstan.refusal import Refusal
from capstan.run.code import foreign_targets
from capstan.run.storage.checkpoint_io import CheckpointError, read_checkpoint, read_newest_checkpoint
from model import DecoderConfig
from model.lora import merge_adapters, only_adapters

Checkpoint = dict[str, Any]


def published_settings(source: str) -> dict[str, Any] | None:
    """What a run takes from `init_from`, if that is a published model or descends from one: no experiment has these."""
    if is_published(source):
        return Published(source).settings()
    try:
        record = read_newest_checkpoint(Path(source).expanduser(), warn=lambda _: None, verify=False)[1]["capstan"]
    except CheckpointError:  # starting the run says why
        return None
    if "name" not in (record.get("base") or {}):
        return None
    config = DecoderConfig.from_dict(record["model"])
    if foreign_targets(config):  # only a command may name a class to import
        return None
    return {"model": inherited_architecture(config), "data": record["config"]["data"]}


def begin_from(config: Mapping[str, Any]) -> tuple[Checkpoint | None, dict[str, Any]]:
    """For a new run with this config: the checkpoint that `init_from` names, and the run's `base`.

    Adapters in that checkpoint go on training if the run has adapters, and are merged if it has none.
    """
    adapts = config["model"].get("lora", {}).get("rank") is not None
    if config["init_from"] is None:
        if adapts:
            raise Refusal("model.lora.rank trains adapters on a trained model. Name that with init_from=.")
        return None, {}
    source = str(config["init_from"])
    checkpoint = with_base(read_weights(source, config.get("allow_code_change") is True))
    record, weights = checkpoint["capstan"], checkpoint["state_dict"]
    base = dict(record.get("base") or {})
    base["max_length"] = max(base.get("max_length", 0), record["config"]["data"]["seq_len"])
    if not adapts:
        base.pop("frozen", None)
        checkpoint["state_dict"] = merge_adapters(weights, DecoderConfig.from_dict(record["model"]))
    elif "frozen" not in base:
        sources = [source] if record.get("revision") else _local_sources(source)
        base["frozen"] = {"sources": sources, "revision": record.get("revision"), "sha256": weights_digest(weights)}
    return checkpoint, base


def with_base(checkpoint: Checkpoint, elsewhere: str | None = None, how: str | None = None) -> Checkpoint:
    """The checkpoint with all its weights. A base that is no longer where the run found it may be `elsewhere`.

    `how` tells the user how to give `elsewhere`, if the command has a key for it.
    """
    record = checkpoint["capstan"]
    frozen = (record.get("base") or {}).get("frozen")
    if not frozen:
        return checkpoint
    sources = [*frozen["sources"], *([str(elsewhere)] if elsewhere else [])]
    problems = []
    for source in dict.fromkeys(str(Path(each).absolute()) if Path(each).exists() else each for each in sources):
        try:
            weights = _read_base(source, frozen["revision"], record["model"]["vocab_size"])
        except (Refusal, CheckpointError) as error:
            problems.append(f"is missing or cannot be read: {str(error).splitlines()[0]}")
            continue
        if weights_digest(weights) == frozen["sha256"]:
            frozen["sources"] = list(dict.fromkeys([source, *frozen["sources"]]))
            return checkpoint | {"state_dict": weights | only_adapters(checkpoint["state_dict"])}
        problems.append(f"has changed: the weights in {source} are not those that the adapters were trained on.")
    advice = (
        f"name a copy of it {how}" if how else f"link to a copy of it: ln -s /PATH/TO/COPY {shlex.quote(sources[0])}"
    )
    raise Refusal(
        f"This checkpoint holds only adapters. Its base, {sources[0]}, {problems[-1 if elsewhere else 0]}\n"
        f"Restore the base, or {advice}"
    )


def _local_sources(source: str) -> list[str]:
    """Its whole path, and the path as typed, which still holds when a project's folder has moved."""
    path = Path(source).expanduser()
    return [str(path)] if path.is_absolute() else [str(path.absolute()), f"./{path}"]  # "./" is in no Hub name


def _read_base(source: str, revision: str | None, vocab_size: int) -> dict[str, Tensor]:
    if is_published(source):
        return Published(source, revision).state_dict(vocab_size)
    return read_checkpoint(source)["state_dict"]


def weights_digest(weights: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(f"{name} {list(weights[name].shape)}".encode())
        digest.update(weights[name].flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
