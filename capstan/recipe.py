"""Where the recipe's folders are: beside this package in a checkout, and inside it in a wheel.

A wheel's source imports them as `capstan._recipe.model` and so on (see build_hook.py), so a user's own `model.py` is
safe. Configs and score mods still say `model`, and `use_recipe` makes that name mean the same module.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

FOLDERS = ("callbacks", "data", "losses", "model")
_PACKAGE = Path(__file__).resolve().parent
RECIPE = _PACKAGE / "_recipe" if (_PACKAGE / "_recipe" / "model").is_dir() else _PACKAGE.parent
PREFIX = "capstan._recipe." if RECIPE.parent == _PACKAGE else ""


class _PlainNames:
    """A finder and its loader."""

    @classmethod
    def find_spec(cls, name: str, *where: object) -> ModuleSpec | None:
        return ModuleSpec(name, cls) if name.partition(".")[0] in FOLDERS else None  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(PREFIX + module.__name__)


def use_recipe() -> None:
    """Make `import model` and `import data` find the recipe's, whatever the working folder holds."""
    if sys.path[:1] != [str(RECIPE)]:
        sys.path.insert(0, str(RECIPE))
    if PREFIX and _PlainNames not in sys.meta_path:
        sys.meta_path.insert(0, _PlainNames)
