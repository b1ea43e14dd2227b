"""Turn a user's mistake into a few lines on stderr and a non-zero exit."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any, TextIO

from hydra.errors import CompactHydraException, OverrideParseException
from omegaconf.errors import OmegaConfBaseException

_PACKAGES = {"callbacks", "capstan", "data", "losses", "model"}


class Refusal(ValueError):
    """A setting or an input that cannot work. The message names the cause and the fix."""


@contextmanager
def refusals() -> Iterator[None]:
    """Print our own errors and those of the config without a traceback, and exit with 1.

    Our own are the subclasses of ValueError that the recipe defines (DataError, SettingError, CheckpointError...).
    They are known by their module, so that this file imports none of them. Anything else is a bug and keeps its
    traceback.
    """
    try:
        yield
    except Exception as error:
        ours = isinstance(error, ValueError) and type(error).__module__.split(".")[0] in _PACKAGES
        if not ours and not isinstance(error, (CompactHydraException, OverrideParseException, OmegaConfBaseException)):
            raise
        say(f"Error: {error}")
        raise SystemExit(1) from None


def require_integer(key: str, value: Any, least: int = 1) -> None:
    from model.settings import Rule, SettingError, require  # only once `use_recipe` has settled what `model` means

    try:
        require(key, value, Annotated[int, Rule("a whole number", ge=least)])
    except SettingError:
        raise Refusal(f"{key} must be a whole number, {least} or more, not {value!r}.") from None


def say(message: str, file: TextIO | None = None) -> None:
    """Progress goes to stderr; standard output is for the result. If nobody reads it any more, the work goes on."""
    file = file or sys.stderr
    try:
        print(message, file=file, flush=True)
    except OSError:  # later writes, and Python's flush at exit, must not fail too
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), file.fileno())
