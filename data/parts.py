"""From `data.path` and `data.valid_path` to sources: one, or the several of a mixture."""

import re
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from data.errors import DataError, require
from data.read.hub import open_source
from data.read.records import ReadSettings
from data.read.sources import Source
from model.settings import Positive

READ_KEYS = tuple(field.name for field in fields(ReadSettings))


@dataclass(frozen=True)
class Part:
    """One source of a mixture, or the only one."""

    name: str
    source: Source
    valid_source: Source | None
    weight: float | None


def open_parts(
    path: Any, valid_path: Any, shared: dict[str, Any], cache_dir: Path, training: bool = True
) -> tuple[list[Part], Part | None]:
    """The parts, and the validation set that a mixture shares.

    Without `training`, and if all validation is given, its sources stand in for the training text, which may be gone.
    """
    if not isinstance(path, list | tuple):
        return [_part(shared | {"path": path, "valid_path": valid_path}, cache_dir, training)], None
    entries = [shared | (entry if isinstance(entry, dict) else {"path": entry}) for entry in path]
    if not entries or not all("path" in entry for entry in entries):
        raise DataError("Each source in the list data.path needs a path: 'data.path=[{path:a.jsonl,weight:3},...]'.")
    common = None
    if valid_path is not None:
        common = _part(shared | {"path": valid_path, "split": shared["valid_split"], "valid_split": None}, cache_dir)
    training = training or not (common or all(entry.get("valid_path") is not None for entry in entries))
    parts = [_part(entry, cache_dir, training, common.source if common else None) for entry in entries]
    needs_weights = any(part.weight or (part.source.streamed and len(parts) > 1) for part in parts)
    if needs_weights and not all(part.weight for part in parts) and training:
        raise DataError("Give every source in data.path a weight. Only local sources can go without, and then all do.")
    names = [part.name for part in parts]
    return [
        replace(part, name=f"{part.name}_{number + 1}") if names.count(part.name) > 1 else part
        for number, part in enumerate(parts)
    ], common


def _part(entry: dict[str, Any], cache_dir: Path, training: bool = True, common: Source | None = None) -> Part:
    own = ("path", "name", "weight", "valid_path", "valid_split")
    if unknown := sorted(set(entry) - {*own, *READ_KEYS}):
        raise DataError(f"{unknown[0]} is not a data setting. A source takes: {', '.join(own + READ_KEYS)}.")
    settings = ReadSettings(**{key: entry[key] for key in READ_KEYS if key in entry})
    path, valid_path, weight = entry.get("path"), entry.get("valid_path"), entry.get("weight")
    if weight is not None:
        require(f"{path}: weight", weight, Positive)
    valid, valid_split = None, entry["valid_split"] and str(entry["valid_split"])
    if valid_path is not None:
        other = settings if valid_path == path else replace(settings, subset=None, revision=None)
        valid = open_source(valid_path, replace(other, split=valid_split), cache_dir=cache_dir)
    source = None if training else valid or common
    if source is None:
        apart = valid or (common if settings.rules > 1 else None)
        source = open_source(path, settings, apart, cache_dir, also=None if valid or common else valid_split)
    name = re.sub(r"[^\w.-]+", "_", str(entry.get("name") or source.name))
    return Part(name, source, valid or getattr(source, "beside", None), weight)
