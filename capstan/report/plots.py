"""The runs' curves, their differences from a baseline, and the ladders' fits."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from capstan.refusal import Refusal, say
from capstan.report.compare import Comparison
from capstan.report.ladder import Ladder
from capstan.report.log import X_AXES as X_AXES
from capstan.report.paired import margin
from capstan.report.runs import Run, show
from capstan.report.verdicts import UNITS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LEGEND_CHARACTERS = 90
MOST_POINTS = 100  # of a difference. A longer curve is averaged in this many stretches


def plot_curves(groups: Sequence[Sequence[Run]], labels: Sequence[str], x: str, path: Path) -> None:
    """A colour for each row of the table, and a line for each run."""
    names = [
        text if 0 < len(text) <= LEGEND_CHARACTERS else show(group[0].name)
        for text, group in zip(labels, groups, strict=True)
    ]
    logged = [run for group in groups for run in group if len(run.columns["step"])]
    missing = [run.name for run in logged if np.isnan(run.columns[X_AXES[x]][-1])]
    if missing:
        say(f"Warning: the plot leaves out runs that did not log {X_AXES[x]}: {show(', '.join(missing))}")
    with _figure(path, 11, names) as figure:
        for key, axes in zip(("train/loss", "val/loss"), figure.subplots(1, 2), strict=True):
            axes.set(title=key, xlabel=x, ylabel="cross-entropy (nats per token)")
            for number, group in enumerate(groups):
                for run in group:
                    xs, ys = run.curve(X_AXES[x], key)
                    axes.plot(xs, ys, linewidth=1, marker="." if key == "val/loss" else None, **_style(number))
                    if x == "flops" and len(xs):
                        axes.set_xscale("log")


def plot_differences(comparisons: Sequence[Comparison], x: str, path: Path) -> None:
    """Each variant with a verdict, minus the baseline: the mean over the seeds, in the band of its interval."""
    judged = [each for each in comparisons if each.estimate]
    intervals = sum(len(each.pairs) > 1 for each in judged)
    metric = "val/loss" if any(each.metric == "val/loss" for each in judged) else "val/bits_per_byte"
    with _figure(path, 11, [each.variant[:LEGEND_CHARACTERS] for each in judged]) as figure:
        for key, axes in zip(("train/loss", metric), figure.subplots(1, 2), strict=True):
            unit = UNITS.get(key, UNITS["val/loss"])
            axes.set(title=f"{key} minus the baseline's", xlabel=x, ylabel=f"{unit} (under 0 is better)")
            axes.axhline(0, color="black", linewidth=0.8)
            for number, comparison in enumerate(judged):
                xs, differences = differences_along(comparison.pairs, X_AXES[x], key)
                mean = differences.mean(axis=0)
                style = _style(number)
                axes.plot(xs, mean, linewidth=1, marker="." if key == metric else None, **style)
                if len(differences) > 1:
                    reach = margin(differences, intervals)
                    axes.fill_between(xs, mean - reach, mean + reach, color=style["color"], alpha=0.15, lw=0)
                    axes.vlines(xs[-1:], (mean - reach)[-1:], (mean + reach)[-1:], color=style["color"])


def differences_along(pairs: Sequence[tuple[Run, Run]], x: str, key: str) -> tuple[np.ndarray, np.ndarray]:
    """Places [points] on the stretch of `x` that all the runs logged, and the differences there, [pairs, points]."""
    curves = [run.curve(x, key) for pair in pairs for run in pair]
    if not all(len(xs) for xs, _ in curves):
        return np.empty(0), np.empty((len(pairs), 0))
    start = max(xs[0] for xs, _ in curves)
    end = min(xs[-1] for xs, _ in curves)
    places = np.unique(curves[0][0].clip(min(start, end), end))
    values = np.array([np.interp(places, *curve) for curve in curves])
    differences = values[0::2] - values[1::2]
    stretches = np.array_split(np.arange(len(places)), min(len(places), MOST_POINTS))
    means = np.transpose([differences[:, stretch].mean(axis=1) for stretch in stretches])
    return np.array([places[stretch].mean() for stretch in stretches]), means


def plot_ladders(ladders: Sequence[Ladder], summaries: Sequence[dict[str, Any]], path: Path) -> None:
    """Runs as dots, each fit as a line in the band of its interval, and each prediction as a star."""
    with _figure(path, 7, [ladder.name[:LEGEND_CHARACTERS] for ladder in ladders]) as figure:
        axes = figure.subplots(subplot_kw={"xscale": "log", "xlabel": "training flops", "ylabel": ladders[0].metric})
        for number, (ladder, summary) in enumerate(zip(ladders, summaries, strict=True)):
            flops = ladder.figures("flops")
            losses = ladder.figures(ladder.metric)
            color = _style(number)["color"]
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
def _figure(path: Path, width: float, names: Sequence[str]) -> Iterator["Figure"]:
    """A figure to draw in, which then gets its legend and is saved."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    figure = Figure(figsize=(width, 4.2 + 0.22 * len(names)), dpi=120, layout="constrained")
    yield figure
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    handles = [Line2D([], [], **_style(number)) for number in range(len(names))]
    legend = figure.legend(handles, ["label"] * len(names), loc="outside lower center", frameon=False)
    families, missing = _fonts_for("".join(names))
    if missing:
        say(f"No installed font has some letters in the legend of {path.name}, so it gives their Unicode numbers.")
    escapes = {ord(letter): letter.encode("unicode_escape").decode() for letter in missing}
    for text, name in zip(legend.get_texts(), names, strict=True):
        # `$` and a leading `_` mean something to matplotlib.
        text.set(text=name.translate(escapes), parse_math=False, fontfamily=families)
    with writing(path):
        figure.savefig(path)


def _fonts_for(text: str) -> tuple[list[str], set[str]]:
    """The installed font families that it takes to draw `text`, and the letters that none has."""
    from matplotlib import font_manager

    default = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    families = [default.family_name]
    missing = {letter for letter in text if not default.get_char_index(ord(letter))}
    for font in font_manager.fontManager.ttflist:
        # The last-resort font has a box for every letter. A font can be removed after matplotlib has listed it.
        if missing and font.weight == 400 and "Last Resort" not in font.name and Path(font.fname).is_file():
            glyphs = font_manager.get_font(font.fname)
            drawn = {letter for letter in missing if glyphs.get_char_index(ord(letter))}
            if drawn:
                families.append(font.name)
                missing -= drawn
    return families, missing


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    try:
        yield path
    except OSError as error:
        raise Refusal(f"Cannot write {path}: {error.strerror}.") from error
    say(f"Wrote {path}")
