"""What a run records about its code, and what a checkpoint may ask of the code that opens it."""

import itertools
import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import torch

from capstan.refusal import Refusal
from model.attention.score_mods import LEARNED_ALIBI
from model.block import LAYERS
from model.checks.fingerprint import fingerprint, same_function, training_fingerprint
from model.config import DecoderConfig
from model.settings import Rule, bind, require

_ROOT = Path(__file__).resolve().parents[2]
_SOURCE = ("--", "*.py", "*.yaml", ":!outputs")
_HARMLESS = {LEARNED_ALIBI, *(f"torch.nn.{name}" for name in torch.nn.modules.activation.__all__)}


def code_record(config: DecoderConfig) -> dict[str, Any]:
    """The `code` entry of a checkpoint and of summary.json. Outside a git checkout, `commit` and `dirty` are None."""
    commit, diff = _source()
    return {
        "commit": commit,
        "dirty": bool(diff) if commit else None,
        "fingerprint": fingerprint(config),
        "training_fingerprint": training_fingerprint(config),
    }


def write_diff(folder: Path) -> None:
    """Keep the uncommitted changes as code.diff. Other ones, at a resume, go into code-2.diff and so on."""
    diff = _source()[1]
    for path in (folder / f"code{f'-{number}' * (number > 1)}.diff" for number in itertools.count(1)):
        if diff and not path.exists():
            path.write_bytes(diff)
        if not diff or path.read_bytes() == diff:
            return


def foreign_targets(config: DecoderConfig) -> dict[str, str]:
    """The classes that building this model would import, other than our own and torch's activations, by their key."""
    targets = {}
    for key, settings in (("score_mod", config.attention.score_mod), ("activation", config.mlp.activation)):
        if isinstance(settings, Mapping) and str(settings.get("_target_")) not in _HARMLESS:
            targets[key] = str(settings.get("_target_"))
    for key, setting in (("mixer", config.mixer), ("MLP", config.mlp.layer)):
        layers = setting if isinstance(setting, list | tuple) else [setting]
        named = [str(layer.get("_target_")) for layer in layers if isinstance(layer, Mapping)]
        targets |= {f"{key} {target}": target for target in named if target not in LAYERS}
    return targets


def require_trusted(config: DecoderConfig, trust: str | Sequence[str] | None) -> None:
    """Refuse a model that names a class outside the modules in `trust`. Only trusted modules are imported."""
    require_trusted_targets(foreign_targets(config).values(), trust)


def require_trusted_targets(targets: Iterable[str], trust: str | Sequence[str] | None) -> None:
    """An entry of `trust` is a module, a package above it, or one whole target."""
    require("trust", trust, Annotated[str | list | tuple | None, Rule("a module's name, or a list of them")])
    trusted = [trust] if isinstance(trust, str) else [str(name) for name in trust or ()]
    targets = sorted(set(targets))
    strangers = [target for target in targets if not _lies_in(target, trusted)]
    if strangers:
        modules = dict.fromkeys([*trusted, *map(_module_of, strangers)])
        advice = f"trust={next(iter(modules))}" if len(modules) == 1 else f"'trust=[{','.join(modules)}]'"
        raise Refusal(
            f"This checkpoint names the class {', '.join(map(repr, strangers))}, and importing that would run its "
            f"code.\nIf you trust it, put its folder on PYTHONPATH and add {advice}"
        )
    for target in targets:
        if target not in trusted:
            _require_own_name(target, trusted)


def _lies_in(name: str, trusted: Sequence[str]) -> bool:
    return any(name == each or name.startswith((f"{each}.", f"{each}:")) for each in trusted)


def _module_of(target: str) -> str:
    """The advice gets pasted into a shell, so only a plain name is repeated."""
    if not re.fullmatch(r"\w[\w.]*[.:]\w+", target):
        return "MODULE"
    return re.sub(r"[.:]\w+$", "", target)


def _require_own_name(target: str, trusted: Sequence[str]) -> None:
    """A trusted module's imports are names in it too, as `mine.os.system` is."""
    found = bind("The checkpoint's model", {"_target_": target}).func
    is_layer = isinstance(found, type) and issubclass(found, torch.nn.Module)
    if not is_layer and not _lies_in(str(getattr(found, "__module__", "")), trusted):
        raise Refusal(f"This checkpoint names {target!r}, which is defined outside the trusted modules.")


def check_code(record: Mapping[str, Any], allow_change: bool) -> str | None:
    """Refuse a checkpoint whose model today's code computes differently, or with `allow_change` return a warning.

    `record` is its `capstan` entry. This builds the model, so the caller must trust its `foreign_targets`.
    """
    code = record.get("code")
    if not code:
        return None
    config = DecoderConfig.from_dict(record["model"])
    with suppress(IndexError, RuntimeError):  # code that fails on these settings is not the code that trained on them
        if same_function(code["fingerprint"], fingerprint(config)):
            return None
    changed = "The model's code has changed since this checkpoint: it computes something else, or has other weights."
    if allow_change:
        return changed
    commit = "".join(filter(str.isalnum, str(code["commit"] or "")))[:12]
    theirs = (
        f"commit {commit}" + " with code.diff from the run's folder" * bool(code["dirty"]) if commit else "that code"
    )
    raise Refusal(f"{changed}\nGo back to {theirs}, or add allow_code_change=true to go on regardless.")


@cache
def _source() -> tuple[str | None, bytes]:
    """The commit and the changes since, new files included, as this process first found them."""

    def git(*arguments: str) -> bytes:
        return subprocess.run(["git", "--no-optional-locks", *arguments], cwd=_ROOT, capture_output=True).stdout

    if not shutil.which("git") or not git("ls-files", "model/decoder.py"):
        return None, b""
    plain = "--no-color", "--no-ext-diff"
    new = map(os.fsdecode, git("ls-files", "-z", "--others", "--exclude-standard", *_SOURCE).split(b"\0")[:-1])
    diffs = [git("diff", *plain, "--relative", "HEAD", *_SOURCE)]
    diffs += [git("diff", *plain, "--no-index", "--", os.devnull, name) for name in new if not _in_a_run(name)]
    return git("rev-parse", "--verify", "--quiet", "HEAD").decode().strip() or None, b"".join(diffs)


def _in_a_run(name: str) -> bool:
    """Run folders and exports inside the checkout hold .yaml and .py files that are no source."""
    marks = (".lock", "summary.json", "model.safetensors", "multirun.yaml")
    return any((_ROOT / folder / mark).exists() for folder in Path(name).parents[:-1] for mark in marks)
