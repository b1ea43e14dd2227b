"""Turn a user's mistake into a few lines on stderr and a non-zero exit."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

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
        print(f"Error: {error}", file=sys.stderr, flush=True)
        raise SystemExit(1) from None


def require_integer(key: str, value: Any, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise Refusal(f"{key} must be a whole number, {least} or more, not {value!r}.")
