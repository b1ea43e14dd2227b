"""Print the runs under a folder as a Markdown table, and draw their curves into report.png there.

Runs that differ only in their seed share a row, as mean +- sample standard deviation.
"""

import json
import math
import os
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from capstan.config import flatten
from capstan.keys import Key, parse, say
from capstan.refusal import Refusal

X_AXES = {"step": "step", "tokens": "tokens", "seconds": "perf/train_seconds"}
KEYS = {
    "runs": Key("a folder with runs in it, at any depth", "outputs", "name"),
    "x": Key(f"the plot's horizontal axis: {', '.join(X_AXES)}", "tokens"),
}
# Settings that say where a run is kept and what watches it, not what it computes.
BOOKKEEPING = ("seed", "run_dir", "cache_dir", "resume", "logger", "callbacks", "hydra")
FIGURES = {"val/loss": ".4f", "val/bits_per_byte": ".4f", "train/loss": ".4f", "tokens/s": ",.0f"}
LEGEND_CHARACTERS = 90


@dataclass(frozen=True)
class Run:
    name: str
    seed: Any
    settings: dict[str, str]
    summary: dict[str, Any]
    rows: list[dict[str, Any]]

    def figure(self, key: str) -> float | None:
        """None if the run has not logged it. A run logs null for NaN."""
        keys = ("perf/mean_tokens_per_s", "perf/tokens_per_s") if key == "tokens/s" else (key,)
        values = [self.summary[name] for name in keys if name in self.summary]
        return None if not values else values[0] if isinstance(values[0], int | float) else math.nan


def main(arguments: list[str]) -> None:
    options = parse("report", __doc__, KEYS, arguments)
    if options["x"] not in tuple(X_AXES):
        raise Refusal(f"x={options['x']} is not known. Choose from {', '.join(X_AXES)}.")
    folder = Path(options["runs"]).expanduser()
    runs = list(_find_runs(folder))
    if not runs:
        raise Refusal(f"There is no run under {folder}. Set runs to a folder that holds run folders, such as outputs.")

    keys = dict.fromkeys(key for run in runs for key in run.settings)
    differing = [key for key in keys if len({run.settings.get(key) for run in runs}) > 1]
    groups = _group(runs, differing)
    sets = [*dict.fromkeys(group[0].summary["valid_data"] for group in groups if "valid_data" in group[0].summary)]
    print(_table(groups, differing, sets))
    if len(sets) > 1:
        say(
            f"Warning: these runs have {len(sets)} different validation sets (text, tokenizer or data.seq_len). "
            "Compare losses only within one."
        )
    _plot(groups, differing, options["x"], folder / "report.png")


def _find_runs(root: Path) -> Iterator[Run]:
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
    settings = {key: _show(value) for key, value in flatten(config).items() if key.split(".")[0] not in BOOKKEEPING}
    rows, summary = [], {}
    if (folder / "metrics.jsonl").is_file():
        *whole, last = (folder / "metrics.jsonl").read_text("utf-8-sig").split("\n")
        whole += [last] * last.rstrip().endswith("}")  # a kill can cut the last line short
        rows = [json.loads(line) for line in whole if line.strip()]
    if (folder / "summary.json").is_file():
        summary = json.loads((folder / "summary.json").read_bytes())
    if summary.get("status", "running") == "running":  # going on or killed: the rows are newer than the summary
        for row in rows:
            summary |= row
    return Run(name, config.get("seed"), settings, {"status": "running", "step": 0} | summary, rows)


def _show(value: Any) -> str:
    """Text as it was before config.yaml escaped its `${`, and the rest as JSON."""
    if isinstance(value, str):
        return re.sub(r"(\\*)\1\\\$\{", r"\1${", value)
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value, ensure_ascii=False)


def _group(runs: Sequence[Run], differing: Sequence[str]) -> list[list[Run]]:
    """Only runs that came equally far on one validation set are averaged. The lowest validation loss is first."""
    groups: dict[tuple[Any, ...], list[Run]] = {}
    for run in runs:
        state = (str(run.summary.get(key)) for key in ("status", "step", "valid_data"))
        groups.setdefault((*map(run.settings.get, differing), *state), []).append(run)

    def rank(group: list[Run]) -> float:
        losses = [run.figure("val/loss") for run in group]
        return statistics.fmean(math.inf if loss is None or math.isnan(loss) else loss for loss in losses)

    return sorted(groups.values(), key=rank)


def _spread(values: Sequence[float | None], form: str) -> str:
    known = [value for value in values if value is not None]
    if len(known) < len(values):
        return "-"
    if not all(map(math.isfinite, known)):
        return "nan"
    return f"{statistics.fmean(known):{form}}" + (f" +- {statistics.stdev(known):{form}}" if len(known) > 1 else "")


def _table(groups: Sequence[Sequence[Run]], differing: Sequence[str], sets: Sequence[str]) -> str:
    from rich.cells import cell_len

    rows = []
    for group in groups:
        summary = group[0].summary
        row = {key: group[0].settings.get(key, "-") for key in differing}
        row |= {"seeds": ", ".join(str(run.seed) for run in group), "step": str(summary["step"])}
        row |= {key: _spread([run.figure(key) for run in group], form) for key, form in FIGURES.items()}
        if len(sets) > 1:
            row["validation set"] = str(sets.index(summary["valid_data"]) + 1) if "valid_data" in summary else "-"
        rows.append(row | {"status": str(summary["status"]), "runs": ", ".join(run.name for run in group)})
    cells = [[_printable(cell).replace("|", "\\|") for cell in line] for line in (rows[0], *map(dict.values, rows))]
    widths = [max(3, *map(cell_len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    padded = (
        [cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)] for line in cells
    )
    return "\n".join(f"| {' | '.join(line)} |" for line in padded)


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def _plot(groups: Sequence[Sequence[Run]], differing: Sequence[str], x: str, path: Path) -> None:
    """A colour for each row of the table, and a line for each run."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    figure = Figure(figsize=(11, 4.2 + 0.22 * len(groups)), dpi=120, layout="constrained")
    panels = dict(zip(("train/loss", "val/loss"), figure.subplots(1, 2), strict=True))
    handles, labels = [], []
    for number, group in enumerate(groups):
        style: Any = {"color": f"C{number % 10}", "linestyle": ("-", "--", ":", "-.")[number // 10 % 4]}
        for run in group:
            for key, axes in panels.items():
                points = [row for row in run.rows if row.get(key) is not None and X_AXES[x] in row]
                xs, ys = ([row[name] for row in points] for name in (X_AXES[x], key))
                axes.plot(xs, ys, linewidth=1, marker="." if key == "val/loss" else None, **style)
        label = _printable(", ".join(f"{key}={group[0].settings.get(key, '-')}" for key in differing))
        handles.append(Line2D([], [], **style))
        labels.append(label if 0 < len(label) <= LEGEND_CHARACTERS else _printable(group[0].name))
    for key, axes in panels.items():
        axes.set(title=key, xlabel=x, ylabel="cross-entropy (nats per token)")
        axes.grid(alpha=0.3)
    legend = figure.legend(handles, ["label"] * len(labels), loc="outside lower center", frameon=False)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)  # `$` and a leading `_` mean something to matplotlib
    try:
        figure.savefig(path)
    except OSError as error:
        raise Refusal(f"Cannot write {path}: {error.strerror}.") from error
    say(f"Wrote {path}")
