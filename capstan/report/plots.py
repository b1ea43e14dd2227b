"""The runs' curves, and the ladders' fits."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from capstan.refusal import Refusal, say
from capstan.report.ladder import Ladder
from capstan.report.runs import Run, show

X_AXES = {"step": "step", "tokens": "tokens", "seconds": "perf/train_seconds", "flops": "flops"}
LEGEND_CHARACTERS = 90


def plot_curves(groups: Sequence[Sequence[Run]], labels: Sequence[str], x: str, path: Path) -> None:
    """A colour for each row of the table, and a line for each run."""
    names = [t if 0 < len(t) <= LEGEND_CHARACTERS else show(g[0].name) for t, g in zip(labels, groups, strict=True)]
    if missing := [run.name for group in groups for run in group if run.rows and X_AXES[x] not in run.rows[-1]]:
        say(f"Warning: the plot leaves out runs that did not log {X_AXES[x]}: {show(', '.join(missing))}")
    with _figure(path, 11, names) as figure:
        for key, axes in zip(("train/loss", "val/loss"), figure.subplots(1, 2), strict=True):
            axes.set(title=key, xlabel=x, ylabel="cross-entropy (nats per token)")
            for number, group in enumerate(groups):
                for run in group:
                    points = [row for row in run.rows if row.get(key) is not None and X_AXES[x] in row]
                    xs, ys = ([float(row[name]) for row in points] for name in (X_AXES[x], key))
                    axes.plot(xs, ys, linewidth=1, marker="." if key == "val/loss" else None, **_style(number))
                    if x == "flops" and xs:
                        axes.set_xscale("log")


def plot_ladders(ladders: Sequence[Ladder], summaries: Sequence[dict[str, Any]], path: Path) -> None:
    """Runs as dots, each fit as a line in the band of its interval, and each prediction as a star."""
    with _figure(path, 7, [ladder.name[:LEGEND_CHARACTERS] for ladder in ladders]) as figure:
        axes = figure.subplots(subplot_kw={"xscale": "log", "xlabel": "training flops", "ylabel": ladders[0].metric})
        for number, (ladder, summary) in enumerate(zip(ladders, summaries, strict=True)):
            flops, losses, color = ladder.figures("flops"), ladder.figures(ladder.metric), _style(number)["color"]
            marks = {run.settings["depth"]: (x, y) for run, x, y in zip(ladder.runs, flops, losses, strict=True)}
            axes.plot(flops, losses, "o", color=color)
            if ladder.fit:
                goal = summary["prediction"]
                marks.setdefault(goal["depth"], (goal["flops"], goal["loss"]))
                xs = np.geomspace(min(flops[0], goal["flops"]), max(flops[-1], goal["flops"]), 40)
                axes.plot(xs, [*map(ladder.fit.law.loss, xs)], linewidth=1, **_style(number))
                axes.fill_between(xs, *np.transpose([*map(ladder.fit.interval, xs)]), color=color, alpha=0.15, lw=0)
                axes.plot(goal["flops"], goal["loss"], "*", color=color, markersize=11)
            for depth, place in marks.items():
                axes.annotate(f"depth {depth}", place, (5, 5), textcoords="offset points", color=color, fontsize=8)


def _style(number: int) -> dict[str, Any]:
    return {"color": f"C{number % 10}", "linestyle": ("-", "--", ":", "-.")[number // 10 % 4]}


@contextmanager
def _figure(path: Path, width: float, names: Sequence[str]) -> Iterator[Any]:
    """A figure to draw in, which then gets its legend and is saved."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    figure = Figure(figsize=(width, 4.2 + 0.22 * len(names)), dpi=120, layout="constrained")
    yield figure
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    handles = [Line2D([], [], **_style(number)) for number in range(len(names))]
    legend = figure.legend(handles, ["label"] * len(names), loc="outside lower center", frameon=False)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, parse_math=False)  # `$` and a leading `_` mean something to matplotlib
    with writing(path):
        figure.savefig(path)


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    try:
        yield path
    except OSError as error:
        raise Refusal(f"Cannot write {path}: {error.strerror}.") from error
    say(f"Wrote {path}")
