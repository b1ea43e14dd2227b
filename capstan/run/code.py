"""What a run records about its code, and what a checkpoint may ask of the code that opens it."""

import itertools
import os
import shutil
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from capstan.refusal import Refusal
from model.attention.score_mods import LEARNED_ALIBI
from model.checks.fingerprint import fingerprint, same_function
from model.config import DecoderConfig

_ROOT = Path(__file__).resolve().parents[2]
_SOURCE = ("--", "*.py", "*.yaml", ":!outputs")
_HARMLESS = {LEARNED_ALIBI, *(f"torch.nn.{name}" for name in torch.nn.modules.activation.__all__)}


def code_record(config: DecoderConfig) -> dict[str, Any]:
    """The `code` entry of a checkpoint and of summary.json. Outside a git checkout, `commit` and `dirty` are None."""
    commit, diff = _source()
    return {"commit": commit, "dirty": bool(diff) if commit else None, "fingerprint": fingerprint(config)}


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
    named = {"score_mod": config.attention.score_mod, "activation": config.mlp.activation}
    targets = {key: str(value.get("_target_")) for key, value in named.items() if isinstance(value, Mapping)}
    return {key: target for key, target in targets.items() if target not in _HARMLESS}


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
