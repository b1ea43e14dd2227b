"""A row for each group of seeds, as Markdown, CSV or JSON."""

import csv
import io
import json
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from capstan.report.runs import Run, show

Groups = Sequence[Sequence[Run]]
Table = list[dict[str, Any]]

COSTS = {"parameters": ",.0f", "parameters_without_tables": ",.0f", "flops": ".3g"}
MEASURED = {"val/loss": ".4f", "val/bits_per_byte": ".4f", "train/loss": ".4f", "tokens/s": ",.0f"}
BEST = {"best_step": ",.0f", "best_val_loss": ".4f"}
_NO_VALUE = object()


@dataclass(frozen=True)
class Spread:
    """One figure of a group's runs."""

    mean: float
    deviation: float | None
    form: str

    @classmethod
    def of(cls, values: Sequence[Any], form: str) -> "Spread":
        if not all(map(math.isfinite, values)):
            return cls(math.nan, None, form)
        return cls(statistics.mean(values), statistics.stdev(values) if len(values) > 1 else None, form)

    def __str__(self) -> str:
        return f"{self.mean:{self.form}}" + ("" if self.deviation is None else f" +- {self.deviation:{self.form}}")


def validation_sets(groups: Groups) -> list[str]:
    return [*dict.fromkeys(group[0].summary["valid_data"] for group in groups if "valid_data" in group[0].summary)]


def tabulate(groups: Groups, differing: Sequence[str], with_code: bool) -> Table:
    evals = sorted({key for group in groups for run in group for key in run.summary if key.startswith("eval/")})
    forms = COSTS | MEASURED | BEST | dict.fromkeys(evals, ".4f")
    sets = validation_sets(groups)
    with_warnings = any(group[0].warning for group in groups)
    rows = []
    for group in groups:
        first = group[0]
        row = {key: first.settings.get(key, _NO_VALUE) for key in differing}
        if with_code:
            row["code"] = first.code
        row["seeds"] = tuple(run.seed for run in group)
        steps = [run.summary["step"] for run in group]
        equally_long = len(set(steps)) == 1  # runs that were given a time need not be
        row["step"] = steps[0] if equally_long else Spread.of(steps, ",.0f")
        for key, form in forms.items():
            runs = [first] if key in COSTS and equally_long else group  # seeds cost the same
            values = [run.figure(key) for run in runs]
            row[key] = _NO_VALUE if None in values else Spread.of(values, form)
        if len(sets) > 1:
            own_set = first.summary.get("valid_data")
            row["validation set"] = sets.index(own_set) + 1 if own_set in sets else _NO_VALUE
        row["status"] = first.summary["status"]
        if with_warnings:
            row["warning"] = first.warning or _NO_VALUE
        row["runs"] = tuple(run.name for run in group)
        rows.append(row)
    return rows


def _text(value: Any) -> str:
    if isinstance(value, tuple):
        return ", ".join(map(show, value))
    if isinstance(value, Spread):
        return str(value)
    return "-" if value is _NO_VALUE else show(value)


def _markdown(rows: Table) -> str:
    from rich.cells import cell_len

    cells = [[_text(cell).replace("|", "\\|") for cell in line] for line in (rows[0], *map(dict.values, rows))]
    widths = [max(3, *map(cell_len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    padded = (
        [cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)] for line in cells
    )
    return "\n".join(f"| {' | '.join(line)} |" for line in padded)


def _numbers(rows: Table) -> Table:
    """Means under their names, and deviations under NAME_std where any row has one. None for NaN and no value."""
    spread = {key for row in rows for key, v in row.items() if isinstance(v, Spread) and v.deviation is not None}

    def columns(key: str, value: Any) -> dict[str, Any]:
        mean, deviation = (value.mean, value.deviation) if isinstance(value, Spread) else (value, None)
        known = mean is not _NO_VALUE and (not isinstance(mean, float) or math.isfinite(mean))
        return {key: mean if known else None} | ({f"{key}_std": deviation} if key in spread else {})

    return [{name: cell for pair in row.items() for name, cell in columns(*pair).items()} for row in rows]


def _csv(rows: Table) -> str:
    def cell(value: Any) -> Any:
        if value is None or type(value) in (int, float):
            return value
        text = _text(value)
        is_formula = text.startswith(("=", "+", "-", "@"))  # to a spreadsheet
        return f"'{text}" if is_formula else text

    rows = _numbers(rows)
    out = io.StringIO()
    csv.writer(out, lineterminator="\n").writerows(map(cell, line) for line in (rows[0], *map(dict.values, rows)))
    return out.getvalue().removesuffix("\n")


def _json(rows: Table) -> str:
    return json.dumps(_numbers(rows), indent=2)


FORMATS: dict[str, Callable[[Table], str]] = {"markdown": _markdown, "csv": _csv, "json": _json}
