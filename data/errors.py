"""How the data package speaks to the user."""

import sys


class DataError(ValueError):
    """A mistake in the user's data or data settings. The message names the cause and the fix."""


def say(message: str) -> None:
    """Write a line of progress. Standard output is kept for results."""
    print(message, file=sys.stderr, flush=True)


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in a refusal."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]


def check_choice(key: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        names = ", ".join("null" if choice is None else str(choice) for choice in choices)
        raise DataError(f"data.{key}={value} is not known. Choose one of: {names}.")


def check_count(key: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise DataError(f"data.{key}={value} must be a whole number of at least {least}.")
