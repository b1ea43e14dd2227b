"""Write checkpoints atomically, and read them without running any code from them."""

import json
import math
import pickle
import re
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from capstan.run.storage.files import atomic_file
from capstan.run.storage.files import link as link
from capstan.run.storage.logs import last_logged_step

FORMAT_VERSION = 1
_IS_A_FOLDER = 0x10  # in a zip entry's attributes. Python reads such an entry, and PyTorch silently does not


class CheckpointError(ValueError):
    """A checkpoint that cannot be read or written."""


class DamagedCheckpoint(CheckpointError):
    """Cut short or altered, so that an older one may serve."""


def write_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(path) as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:  # after a failed write, PyTorch's writer fails again as it closes
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def step_of(path: Path) -> int | None:
    """The step in a name such as step-000100.ckpt or keep-000100.ckpt."""
    match = re.fullmatch(r"(?:step|keep)-(\d+)\.ckpt", path.name)
    return int(match[1]) if match else None


def list_checkpoints(folder: Path) -> list[Path]:
    """The checkpoints of a run folder, or of its checkpoints/ folder: last.ckpt, newest to oldest, best.ckpt."""
    if (folder / "checkpoints").is_dir():
        folder = folder / "checkpoints"
    numbered = sorted(((step_of(path), path) for path in folder.glob("*.ckpt") if step_of(path)), reverse=True)
    paths = [folder / "last.ckpt", *(path for _, path in numbered), folder / "best.ckpt"]
    return [path for path in paths if path.is_file()]


def best_checkpoint(source: str | Path) -> Path:
    """What `best=true` opens: the best.ckpt of a run folder, or of its checkpoints/ folder."""
    folder = Path(source).expanduser()
    if not folder.is_dir():
        raise CheckpointError(f"best=true takes a run's best checkpoint, and {source} is not a run folder.")
    for path in list_checkpoints(folder):
        if path.name == "best.ckpt":
            return path
    raise CheckpointError(
        f"{source} has no best.ckpt, which a run saves at a validation if callbacks.checkpoints.keep_best is on.\n"
        "Leave best=true out."
    )


def read_checkpoint(source: str | Path) -> dict[str, Any]:
    """A checkpoint file, or the newest of a run folder. Its tensors are on the CPU, mapped from the file."""
    path = _candidates(Path(source).expanduser())[0]
    try:
        return _read(path)
    except DamagedCheckpoint as error:
        raise DamagedCheckpoint(f"{error}\nName another checkpoint, or copy this one again.") from error


def read_newest_checkpoint(
    source: Path, warn: Callable[[str], None], verify: bool = True
) -> tuple[Path, dict[str, Any]]:
    """Like `read_checkpoint`, but a run's damaged newest checkpoint gives way to the one before, with a warning."""
    damage: list[str] = []
    found = None
    if source.name == "last.ckpt" and source.is_file() and not (source.parent / "checkpoints").is_dir():
        source = source.parent
    for path in _candidates(source):
        try:
            checkpoint = _read(path, verify)
        except DamagedCheckpoint as error:
            damage.append(str(error))
            continue
        if not (damage and _abandoned(path, checkpoint)):
            found = path, checkpoint
            break
        found = found or (path, checkpoint)  # if all are ahead of the log, it is the log that has lost rows
    if found is None:
        damage.append("There is no whole checkpoint to resume from. Restore one from a copy.")
        raise CheckpointError("\n".join(damage))
    if damage:
        warn("\n".join([*damage, f"Falling back to {found[0]}, step {found[1]['global_step']}."]))
    return found


def saved_step(path: Path) -> int | None:
    """The step that a checkpoint holds, without reading its tensors. None if it cannot be read."""
    with suppress(CheckpointError):
        return _read(path, verify=False)["global_step"]
    return None


def goes_on_after(folder: Path, step: int) -> bool:
    """Whether the run in `folder` has a whole checkpoint of a later step."""
    for path in (path for path in list_checkpoints(folder) if (step_of(path) or math.inf) > step):
        with suppress(CheckpointError):
            checkpoint = _read(path, verify=False)
            reached = step_of(path) or checkpoint["global_step"]  # the name holds even if `cp` wrote through a link
            if reached > step and not _abandoned(path, checkpoint) and _read(path):
                return True
    return False


def _abandoned(path: Path, checkpoint: dict[str, Any]) -> bool:
    """A run logs before it saves. A checkpoint ahead of both its log and its summary was left behind by a rollback."""
    if path.name == "last.ckpt":
        return False
    run = path.parent.parent
    reached = last_logged_step(run / "metrics.jsonl")
    with suppress(OSError, ValueError, LookupError, TypeError):
        reached = max(reached, json.loads((run / "summary.json").read_bytes())["step"])
    return checkpoint["capstan"].get("metrics", {}).get("step", 0) > reached


def _candidates(source: Path) -> list[Path]:
    if not source.exists():
        raise CheckpointError(f"{source} does not exist. Name a run folder or a .ckpt file.")
    paths = list_checkpoints(source) if source.is_dir() else [source]
    if not paths:
        if other := max(source.glob("checkpoints/*.ckpt"), default=None):
            raise CheckpointError(f"{source} holds no checkpoint of the run's own. Name a file, such as {other}.")
        raise CheckpointError(f"{source} holds no checkpoint. Name a run folder with checkpoints/, or a .ckpt file.")
    return paths


def _read(path: Path, verify: bool = True) -> dict[str, Any]:
    try:
        # torch.load does not check the archive's CRCs, and would load flipped bits as weights.
        with zipfile.ZipFile(path) as archive:
            pickles = [name for name in archive.namelist() if name.endswith(".pkl")]
            for name in pickles:  # even without `verify`: only the tensors take long
                archive.read(name)
            if pickles and any(entry.external_attr & _IS_A_FOLDER for entry in archive.infolist()):
                raise DamagedCheckpoint(f"{path} is damaged: its directory is wrong.")
            if verify and archive.testzip() is not None:
                raise DamagedCheckpoint(f"{path} is damaged: its content does not match its checksums.")
    except PermissionError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}.") from error
    except DamagedCheckpoint:
        raise
    except (zipfile.BadZipFile, zlib.error, OSError, EOFError, ValueError, RuntimeError) as error:
        raise DamagedCheckpoint(f"{path} is truncated or damaged, or is not a checkpoint.") from error
    foreign = f"{path} is not a Capstan checkpoint"
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise CheckpointError(f"{foreign}: it holds Python objects, and loading those could run code.") from error
    except (RuntimeError, ValueError, EOFError) as error:
        if pickles:  # PyTorch wrote it. The archive's directory has no checksum
            raise DamagedCheckpoint(f"{path} is damaged: PyTorch cannot read it.") from error
        raise CheckpointError(f"{foreign}: PyTorch cannot read it.") from error
    record = checkpoint.get("capstan") if isinstance(checkpoint, dict) else None
    if not isinstance(record, dict) or not isinstance(record.get("format_version"), int):
        raise CheckpointError(f"{foreign}. Name a run folder, or a file from its checkpoints/.")
    if record["format_version"] > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format version {record['format_version']}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade Capstan."
        )
    return checkpoint
