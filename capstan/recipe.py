"""Where the recipe's folders are: beside this package in a checkout, and inside it in a wheel.

A wheel's source imports them as `capstan._recipe.model` and so on (see build_hook.py), so the plain names are free
for a user's own `model.py`. Configs and checkpoints still say `model`, and `target_path` finds what they mean.
"""

import pkgutil
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

FOLDERS = ("callbacks", "data", "losses", "model")
_PACKAGE = Path(__file__).resolve().parent
RECIPE = _PACKAGE / "_recipe" if (_PACKAGE / "_recipe" / "model").is_dir() else _PACKAGE.parent
PREFIX = "capstan._recipe." if RECIPE.parent == _PACKAGE else ""


class _PlainNames:
    """A finder and its loader, which make the plain names of `folders` mean the wheel's modules."""

    def __init__(self) -> None:
        self.folders: set[str] = set()

    def take(self, folder: str) -> None:
        self.folders.add(folder)
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, *where: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name.partition(".")[0] in self.folders else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(PREFIX + module.__name__)


_PLAIN_NAMES = _PlainNames()


def use_recipe() -> None:
    """Make `import model` and `import data` find the recipe's, whatever the working folder holds."""
    if sys.path[:1] != [str(RECIPE)]:
        sys.path.insert(0, str(RECIPE))
    if PREFIX:
        for folder in FOLDERS:
            _PLAIN_NAMES.take(folder)


def offer_recipe() -> None:
    """For the commands. From a wheel, the recipe takes only those plain names that the user has no module for."""
    if not PREFIX:
        return use_recipe()
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != RECIPE]  # Python adds a script's folder
    for folder in FOLDERS:
        if not _is_users(folder):
            _PLAIN_NAMES.take(folder)


def _is_users(name: str) -> bool:
    """Python takes any folder for a package, so one without code, such as a `data/` full of text, does not count."""
    found = find_spec(name)
    if found is None or found.origin is not None:
        return found is not None
    return any(any(Path(folder).glob("*.py")) for folder in found.submodule_search_locations or ())


def target_path(target: str) -> str:
    """Where to import a `_target_` from. One that names something of the recipe's means that, whatever else exists."""
    if not PREFIX or target.partition(".")[0] not in FOLDERS:
        return target
    try:
        pkgutil.resolve_name(PREFIX + target)
    except (ImportError, AttributeError, ValueError):
        return target
    return PREFIX + target
