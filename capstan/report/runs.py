"""Find and read run folders, and group those that differ only in their seed."""

import hashlib
import json
import math
import os
import re
import statistics
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from omegaconf import OmegaConf

from capstan.refusal import say
from capstan.report.log import Columns, LoggedRows, read_rows, scan
from capstan.run.storage.logs import Row
from capstan.text import flatten

# Settings that say where a run is kept and what watches it, not what it computes.
BOOKKEEPING = ("seed", "run_dir", "cache_dir", "resume", "logger", "callbacks", "hydra", "derived", "trust")


@dataclass(frozen=True)
class Run:
    name: str
    config: dict[str, Any]
    summary: dict[str, Any]
    rows: Sequence[Row]
    code: str  # of runs with the same model settings, those that compute the same in training have the same
    source: str = ""  # its own commit, and a hash of any uncommitted changes

    @cached_property
    def settings(self) -> dict[str, Any]:
        flat = flatten(self.config)
        return {key: plain(value) for key, value in flat.items() if key.split(".")[0] not in BOOKKEEPING}

    @cached_property
    def columns(self) -> Columns:
        return self.rows.columns if isinstance(self.rows, LoggedRows) else scan(self.rows)[0]

    @property
    def derived(self) -> list[str]:
        """The keys that follow from `depth`."""
        return self.config.get("derived", [])

    @property
    def seed(self) -> int | None:
        return self.config.get("seed")

    @property
    def finished(self) -> bool:
        return self.summary["status"] == "finished"

    @property
    def warning(self) -> str | None:
        """Why its losses do not mean what they usually do, such as that the model sees later tokens."""
        return self.summary.get("paths", {}).get("warning")

    def figure(self, key: str) -> float | None:
        """None if the run has not logged it. A run logs null for NaN."""
        if key == "tokens/s":
            return self.figure("perf/mean_tokens_per_s") or self._early_speed()
        if key not in self.summary:
            return None
        value = self.summary[key]
        return value if isinstance(value, int | float) else math.nan

    def _early_speed(self) -> float | None:
        """Before there is a mean. It goes by the training time, as the costs beside a verdict do."""
        tokens, seconds = self.figure("tokens"), self.figure("perf/train_seconds")
        return tokens / seconds if tokens and seconds else None

    def curve(self, x: str, y: str) -> tuple[np.ndarray, np.ndarray]:
        """Two columns of its log, where both have a number."""
        known = np.isfinite(self.columns[x]) & np.isfinite(self.columns[y])
        return self.columns[x][known], self.columns[y][known]


def find_runs(root: Path) -> list[Run]:
    runs: list[Run] = []
    versions: dict[str, list[Run]] = {}  # for each design, one run of each version of its code
    for run in _read_runs(root):
        known = versions.setdefault(_design(run), [])
        version = next((other for other in known if same_code(run, other)), None)
        if version is None:
            taken = any(other.code == run.code for other in known)
            version = replace(run, code=f"{run.code} ({len(known) + 1})") if taken else run
            known.append(version)
        runs.append(replace(run, code=version.code))
    return runs


def _design(run: Run) -> str:
    """The settings that a run's record of its code depends on."""
    classes = [value for key, value in run.settings.items() if re.fullmatch(r"(loss|optim)\..*_target_", key)]
    return json.dumps([run.config.get("model"), classes], sort_keys=True)


def same_model(*runs: Run, by: str = "fingerprint") -> bool:
    one, other = (run.summary.get("code", {}).get(by) for run in runs)
    if one == other or not (one and other):
        return one == other
    from model.checks.fingerprint import same_function  # imports torch, which most reports can do without

    return same_function(one, other)


def same_code(*runs: Run, fingerprints: Sequence[str] = ("fingerprint", "training_fingerprint")) -> bool:
    """Whether two runs' models agree, in training mode too, and the same code trained them from start to end."""
    one, other = (run.summary.get("code", {}) for run in runs)
    same_source = all(one.get(key) == other.get(key) for key in ("training_source", "edited_at_steps"))
    return same_source and all(same_model(*runs, by=name) for name in fingerprints)


def code_differs(runs: Sequence[Run]) -> bool:
    """Whether any of them have the same model settings, and yet other code."""
    return any(len({run.code for run in peers}) > 1 for peers in split(runs, _design))


def _read_runs(root: Path) -> Iterator[Run]:
    for parent, folders, files in os.walk(root):
        folders[:] = sorted((name for name in folders if not name.startswith(".")), key=_natural)
        candidates = [Path(parent)] if "config.yaml" in files else []
        candidates += [Path(parent, name) for name in folders if Path(parent, name).is_symlink()]
        for folder in candidates:
            if not (folder / "summary.json").is_file() and not (folder / "metrics.jsonl").is_file():
                continue
            name = root.resolve().name if folder == root else str(folder.relative_to(root))
            try:
                yield _read_run(folder, name)
            except Exception as error:  # YAML, JSON and decoding errors share no base class
                say(f"Warning: left out {folder}, which cannot be read ({' '.join(str(error).split())[:200]})")


def _natural(name: str) -> list[tuple[int, str]]:
    """Job 2 before job 10."""
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", name)]


def _read_run(folder: Path, name: str) -> Run:
    config: Any = OmegaConf.to_container(OmegaConf.load(folder / "config.yaml"))  # not resolved: it is only shown
    log = LoggedRows(folder / "metrics.jsonl")
    summary: dict[str, Any] = {"status": "running", "step": 0}
    if (folder / "summary.json").is_file():
        summary |= _read_summary(folder / "summary.json")
    if summary["status"] == "running":  # going on or killed: the rows are newer than the summary
        summary |= log.latest
    if summary["status"] == "running" or "best_step" not in summary:
        summary |= _best(log.columns)
    for saved in read_rows(folder / "evals.jsonl"):
        is_current = saved.get("step") == summary["step"] and saved.get("val/loss") == summary.get("val/loss")
        if is_current and isinstance(saved.get("metrics"), dict):
            summary |= saved["metrics"]
    record = summary.get("code", {})
    source = _source(folder, record)
    code = source
    if record.get("edited_at_steps"):
        code += f" from step {record['edited_at_steps'][-1]}"
    return Run(name, dict(config.items()), summary, log, code, source)


def _read_summary(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path.name}: {error}") from error


def _best(columns: Columns) -> Row:
    losses = columns["val/loss"]
    if not np.isfinite(losses).any():
        return {}
    best = np.nanargmin(losses)
    return {"best_step": plain(float(columns["step"][best])), "best_val_loss": float(losses[best])}


def _source(folder: Path, record: dict[str, Any]) -> str:
    if not record:
        return "not recorded"
    commit = (record.get("commit") or "no commit")[:9]
    if not record.get("dirty"):
        return commit
    diffs = b"".join(path.read_bytes() for path in sorted(folder.glob("code*.diff")))
    return f"{commit} dirty {hashlib.sha256(diffs).hexdigest()[:4]}"


def plain(value: Any) -> Any:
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
    parts = [f"{key}={show(run.settings.get(key, '-'))}" for key in keys]
    if with_code:
        parts.append(show(run.code))
    return ", ".join(parts)


def split(runs: Iterable[Run], key: Callable[[Run], Hashable]) -> list[list[Run]]:
    groups: dict[Hashable, list[Run]] = {}
    for run in runs:
        groups.setdefault(key(run), []).append(run)
    return list(groups.values())


def group_variants(runs: Sequence[Run]) -> list[list[Run]]:
    """Runs with the same settings and code, whatever became of them. No group has a seed twice."""
    variants = []
    for alike in split(runs, _variant):
        finished_seeds = {run.seed for run in alike if run.finished}
        current = [run for run in alike if run.finished or run.seed not in finished_seeds]
        superseded = [run for run in alike if not run.finished and run.seed in finished_seeds]
        variants += _separate_repeats(current) + _separate_repeats(superseded)
    return variants


def has_repeats(runs: Sequence[Run]) -> bool:
    return not all(_seeds_are_distinct(alike) for alike in split(runs, _variant))


def _variant(run: Run) -> str:
    return json.dumps([run.settings, run.code], sort_keys=True)


def _separate_repeats(runs: list[Run]) -> list[list[Run]]:
    """A seed is usually run again because something has changed, so each commit and each sweep stays together."""
    if _seeds_are_distinct(runs):
        return [runs] if runs else []
    groups = []
    for same_source in split(runs, lambda run: run.source):
        sweeps = []
        for same_folder in split(same_source, lambda run: Path(run.name).parent):
            sweeps += _join([run] for run in same_folder)
        groups += _join(sweeps)
    return groups


def _join(parts: Iterable[list[Run]]) -> list[list[Run]]:
    """Add each part to the first group that has none of its seeds."""
    groups: list[list[Run]] = []
    for part in parts:
        group = next((group for group in groups if _seeds_are_distinct(group + part)), None)
        if group is None:
            groups.append(part)
        else:
            group.extend(part)
    return groups


def _seeds_are_distinct(runs: Sequence[Run]) -> bool:
    return len({run.seed for run in runs}) == len(runs)


def group_seeds(runs: Sequence[Run]) -> list[list[Run]]:
    """The table's rows: runs of one variant that came equally far on one validation set.

    The lowest loss is first, and runs with a warning are last.
    """

    def outcome(run: Run) -> Hashable:
        used_its_time = run.finished and run.settings.get("minutes")  # in however many steps
        step = None if used_its_time else run.summary["step"]
        return run.summary["status"], step, run.summary.get("valid_data"), run.warning

    def rank(group: list[Run]) -> tuple[bool, float]:
        losses = [run.figure("val/loss") for run in group]
        mean = statistics.fmean(math.inf if loss is None or math.isnan(loss) else loss for loss in losses)
        return bool(group[0].warning), mean

    groups = [group for variant in group_variants(runs) for group in split(variant, outcome)]
    return sorted(groups, key=rank)
