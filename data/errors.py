"""How the data package speaks to the user."""

import sys
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Annotated, Any, Literal

from attrs.validators import and_, instance_of, not_

from model.settings import Rule, SettingError
from model.settings import require as require_setting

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


def http_status(error: BaseException | None) -> int | None:
    """The HTTP status behind an error, which may come wrapped in others."""
    while error is not None:
        response = getattr(error, "response", None)
        if response is not None:
            return response.status_code
        error = error.__cause__
    return None


def require(key: str, value: object, kind: Any) -> None:
    """`model.settings.require`, with this package's error."""
    try:
        require_setting(key, value, kind)
    except SettingError as error:
        raise DataError(str(error)) from None


def check_choice(key: str, value: object, choices: tuple[object, ...]) -> None:
    names = ", ".join("null" if choice is None else str(choice) for choice in choices)
    require(f"data.{key}", value, Annotated[Literal[choices], Rule(f"one of: {names}")])


def check_count(key: str, value: object, least: int = 1) -> None:
    require(f"data.{key}", value, Annotated[int, Rule(f"a whole number of at least {least}", ge=least)])


def check(key: str, value: object, phrase: str, *validators: Callable[..., Any]) -> None:
    """For programs that check a setting with attrs' validators, such as `NUMBER`. `phrase` says what it must be."""
    try:
        for validator in validators:
            validator(None, SimpleNamespace(name=key), value)
    except (TypeError, ValueError):
        raise DataError(f"{key}={value} must be {phrase}.") from None
