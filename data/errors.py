"""How the data package speaks to the user."""

import sys
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

from attrs.validators import and_, ge, in_, instance_of, not_

_REAL: Any = instance_of((int, float))
NUMBER: Any = and_(_REAL, not_(instance_of(bool)))


class DataError(ValueError):
    """A mistake in the user's data or data settings. The message names the cause and the fix."""


def say(message: str) -> None:
    """Write a line of progress. Standard output is kept for results."""
    print(message, file=sys.stderr, flush=True)


@cache  # a file may be opened more than once
def say_once(message: str) -> None:
    say(message)


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in a refusal."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]


def check(key: str, value: object, phrase: str, *validators: Callable[..., Any]) -> None:
    """Refuse a setting that one of attrs' validators rejects. `phrase` says what it must be."""
    try:
        for validator in validators:
            validator(None, SimpleNamespace(name=key), value)
    except (TypeError, ValueError):
        raise DataError(f"{key}={value} must be {phrase}.") from None


def check_choice(key: str, value: object, choices: tuple[object, ...]) -> None:
    names = ", ".join("null" if choice is None else str(choice) for choice in choices)
    check(f"data.{key}", value, f"one of: {names}", in_(choices))


def check_count(key: str, value: object, least: int = 1) -> None:
    check(f"data.{key}", value, f"a whole number of at least {least}", NUMBER, instance_of(int), ge(least))
