"""Find and read run folders, and group those that differ only in their seed."""

import hashlib
import json
import math
import os
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from capstan.refusal import say
from capstan.text import flatten

# Settings that say where a run is kept and what watches it, not what it computes.
BOOKKEEPING = ("seed", "run_dir", "cache_dir", "resume", "logger", "callbacks", "hydra", "derived")


@dataclass(frozen=True)
class Run:
    name: str
    config: dict[str, Any]
    summary: dict[str, Any]
    rows: list[dict[str, Any]]
    code: str  # of runs with the same model settings, those that compute the same have the same

    @cached_property
    def settings(self) -> dict[str, Any]:
        flat = flatten(self.config)
        return {key: _plain(value) for key, value in flat.items() if key.split(".")[0] not in BOOKKEEPING}

    @property
    def derived(self) -> list[str]:
        """The keys that follow from `depth`."""
        return self.config.get("derived", [])

    def figure(self, key: str) -> float | None:
        """None if the run has not logged it. A run logs null for NaN."""
        keys = ("perf/mean_tokens_per_s", "perf/tokens_per_s") if key == "tokens/s" else (key,)
        values = [self.summary[name] for name in keys if name in self.summary]
        return None if not values else values[0] if isinstance(values[0], int | float) else math.nan


def find_runs(root: Path) -> list[Run]:
    runs: list[Run] = []
    for run in _read_runs(root):
        peers = [other for other in runs if other.config.get("model") == run.config.get("model")]
        taken = {other.code for other in peers}
        own = run.code if run.code not in taken else f"{run.code} ({len(taken) + 1})"
        runs.append(replace(run, code=next((other.code for other in peers if same_model(run, other)), own)))
    return runs


def same_model(*runs: Run, by: str = "fingerprint") -> bool:
    one, other = (run.summary.get("code", {}).get(by) for run in runs)
    if one == other or not (one and other):
        return one == other
    from model.checks.fingerprint import same_function  # imports torch, which most reports can do without

    return same_function(one, other)


def code_differs(runs: Sequence[Run]) -> bool:
    """Whether any of them have the same model settings, and yet another model."""
    codes: dict[str, str] = {}
    return any(codes.setdefault(show(run.config.get("model")), run.code) != run.code for run in runs)


def _read_runs(root: Path) -> Iterator[Run]:
    for parent, folders, files in os.walk(root):
        folders[:] = sorted((name for name in folders if not name.startswith(".")), key=_natural)
        links = [Path(parent, name) for name in folders if Path(parent, name).is_symlink()]
        for folder in [Path(parent)] * ("config.yaml" in files) + links:
            if (folder / "summary.json").is_file() or (folder / "metrics.jsonl").is_file():
                try:
                    yield _read_run(folder, str(folder.relative_to(root)) if folder != root else root.resolve().name)
                except Exception as error:  # YAML, JSON and decoding errors share no base class
                    say(f"Warning: left out {folder}, which cannot be read ({' '.join(str(error).split())[:200]})")


def _natural(name: str) -> list[tuple[int, str]]:
    """Job 2 before job 10."""
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", name)]


def _read_run(folder: Path, name: str) -> Run:
    config: Any = OmegaConf.to_container(OmegaConf.load(folder / "config.yaml"))  # not resolved: it is only shown
    rows = _read_lines(folder / "metrics.jsonl")
    summary: dict[str, Any] = {"status": "running", "step": 0}
    if (folder / "summary.json").is_file():
        summary |= json.loads((folder / "summary.json").read_bytes())
    if summary["status"] == "running":  # going on or killed: the rows are newer than the summary
        for row in rows:
            summary |= row
    try:
        for saved in _read_lines(folder / "evals.jsonl"):
            if (saved["step"], saved["val/loss"]) == (summary["step"], summary.get("val/loss")):
                summary |= saved["metrics"]
    except (ValueError, TypeError, KeyError) as error:
        say(f"Warning: left out {folder / 'evals.jsonl'}, which cannot be read ({error!r})")
    code = summary.get("code", {})
    source = (code.get("commit") or "no commit")[:9] if code else "not recorded"
    if code.get("dirty"):
        diffs = b"".join(path.read_bytes() for path in sorted(folder.glob("code*.diff")))
        source += f" dirty {hashlib.sha256(diffs).hexdigest()[:4]}"
    return Run(name, dict(config.items()), summary, rows, source)


def _read_lines(path: Path) -> list[dict[str, Any]]:
    *whole, last = (path.read_text("utf-8-sig") if path.is_file() else "").split("\n")
    whole += [last] * last.rstrip().endswith("}")  # a kill can cut the last line short
    return [dict(json.loads(line)) for line in whole if line.strip()]


def _plain(value: Any) -> Any:
    """Text as it was before config.yaml escaped its `${`, and 2e9 as the whole number that it is."""
    if isinstance(value, str):
        return re.sub(r"(\\*)\1\\\$\{", r"\1${", value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def show(value: Any) -> str:
    """One line of text."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def differing_settings(runs: Sequence[Run]) -> list[str]:
    """Without those that follow from `depth` in every run."""
    keys = dict.fromkeys(key for run in runs for key in run.settings if key not in run.derived)
    return [key for key in keys if len({show(run.settings.get(key, "-")) for run in runs}) > 1]


def label(run: Run, keys: Sequence[str], with_code: bool) -> str:
    return ", ".join([f"{key}={show(run.settings.get(key, '-'))}" for key in keys] + [show(run.code)] * with_code)


def group_seeds(runs: Sequence[Run]) -> list[list[Run]]:
    """Only runs of one model that came equally far on one validation set are averaged. The lowest loss is first."""
    groups: dict[str, list[Run]] = {}
    for run in runs:
        state = [run.summary.get(key) for key in ("status", "step", "valid_data")]
        groups.setdefault(json.dumps([run.settings, run.code, state], sort_keys=True), []).append(run)

    def rank(group: list[Run]) -> float:
        losses = [run.figure("val/loss") for run in group]
        return statistics.fmean(math.inf if loss is None or math.isnan(loss) else loss for loss in losses)

    return sorted(groups.values(), key=rank)
