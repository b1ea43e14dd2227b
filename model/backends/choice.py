"""The one way to pick a backend: take the first whose needs are met, try it, and say why if it had to be left.

Each op has a table of backends with their needs, a `choose` that calls `first_able`, and a `switch` that runs the
trials of proof.py. A backend that a setting names is refused where `auto` would take the plain code.
"""

import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from model.backends.proof import Mismatch
from model.settings import SettingError

Needs = dict[str, Any]  # each need in words, and whether it is met

_SWITCHES = ("model.fp8", "loss.fp8")  # these have no `auto`


class Choice(NamedTuple):
    name: str
    setting: str | None = None  # `key=value`, if the user asked for this backend


class Settled(NamedTuple):
    name: str
    left: str | None = None  # the backend that failed its trial, and how


def first_unmet(needs: Needs) -> str | None:
    return next((need for need, met in needs.items() if not met), None)


def first_able(candidates: Mapping[str, Needs], setting: str | None = None) -> Choice:
    """The first candidate that can run. Without a `setting` that names them, the last must need nothing."""
    unmet = None
    for name, needs in candidates.items():
        unmet = first_unmet(needs)
        if unmet is None:
            return Choice(name, setting)
    assert setting is not None
    raise SettingError(f"{setting} needs {unmet}.\nChange that, or set {_way_out(setting)}.")


def settle(op: str, choice: tuple[str, str | None], switch: Callable[[str], None], plain: str, strict: bool) -> Settled:
    """Call `switch(name)`, which raises Mismatch if the backend fails its trial. Then `plain` takes its place."""
    name, setting = choice
    try:
        switch(name)
    except Mismatch as mismatch:
        if setting and strict:
            raise SettingError(
                f"{setting} is refused: {name} does not compute this model's {op}, since {mismatch}.\n"
                f"Set {_way_out(setting)} to train on the plain code."
            ) from mismatch
        switch(plain)
        return Settled(plain, f"left {name}, since {mismatch}")
    return Settled(name)


def load(package: str | None, code: str) -> Any:
    """A backend's `module.name` in `package`. It is imported only when chosen, since Triton exists on Linux only."""
    return pkgutil.resolve_name(f"{package}.{code}")


def _way_out(setting: str) -> str:
    key = setting.partition("=")[0]
    return f"{key}=false" if key in _SWITCHES else f"{key}=auto"
