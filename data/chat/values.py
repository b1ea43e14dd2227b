"""The values in a row: numbers that keep their spelling, and lists and objects that a table holds as JSON."""

import json
import math
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from data.errors import DataError

MAX_DEPTH = 50
NUMBER = re.compile(r"-?\d+(\.\d*)?")


class Numeral(str):
    """A number as JSON spells it, so that 7 does not become 7.0 and a long one keeps its digits."""


class Cell(str):
    """A text in a table, which has no other way to hold a list than to spell it in JSON."""


# Raw tabs inside strings are let through.
EXACT_JSON = json.JSONDecoder(strict=False, parse_int=Numeral, parse_float=Numeral)


def parse_cell(value: Any) -> Any:
    """The list or object that a text spells in JSON. Any other value is returned as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return EXACT_JSON.decode(value)
    except (ValueError, RecursionError):
        return value


def parse_flag(value: Any) -> Any:
    """True or False for a cell that spells it. Any other value is returned as it is."""
    return {"true": True, "false": False}.get(value.strip().lower(), value) if isinstance(value, str) else value


def parse_value(value: Any) -> Any:
    """The flag, number, list or object that a cell spells, in plain types. Other text is returned as it is."""
    is_number = isinstance(value, str) and NUMBER.fullmatch(value.strip())
    return plain(Numeral(value) if is_number else parse_flag(parse_cell(value)))


def as_text(value: Any) -> str | None:
    """A text or a number, as it is written. None for anything else."""
    if isinstance(value, float):  # a table's column of numbers has one type, so 7 beside 2.5 is stored as 7.0
        return repr(value).removesuffix(".0") if math.isfinite(value) else None
    if isinstance(value, str | int | Decimal) and not isinstance(value, bool):
        return str(value)
    return None


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value in ([], {}) or (isinstance(value, float) and math.isnan(value))


def plain(value: Any, depth: int = 0) -> Any:
    """The value in the types that `json.loads` gives, which are those that a template expects."""
    if depth > MAX_DEPTH:
        raise DataError(f"a field is nested more than {MAX_DEPTH} levels deep")
    if isinstance(value, dict):
        return {key: plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, depth + 1) for item in value]
    if isinstance(value, Numeral):
        try:
            return int(value)
        except ValueError:
            return float(value)
    return value if isinstance(value, str | int | float | None) else str(value)


def texts_in(value: Any) -> Iterator[str]:
    """Every text at any depth."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)
