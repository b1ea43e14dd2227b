"""Import the libraries of a run in as little time as can be. Only the command line does this."""

import atexit
import gc
import importlib
import importlib.metadata
import importlib.util
import logging
import sys
from importlib.machinery import ModuleSpec
from typing import Any

_KNOWN = {"lightning": "2.6.", "torchmetrics": "1.9."}  # `_import_lightning` relies on what these import


def import_libraries() -> None:
    """They make objects that last, and each of Python's collections would visit them all: two seconds of a start."""
    gc.disable()
    is_known = all(importlib.metadata.version(name).startswith(release) for name, release in _KNOWN.items())
    if is_known and "torchmetrics" not in sys.modules:
        _import_lightning()
    importlib.import_module("capstan.config.parts")
    gc.freeze()
    gc.enable()
    triton = sys.modules.get("triton")
    if triton and not triton.__version__.startswith(("3.6.", "3.7.")):
        atexit.register(gc.unfreeze)  # or it reports them as leaks. Collecting them costs the exit over a second


def _import_lightning() -> None:
    """It needs two classes of torchmetrics, whose `__init__` loads SciPy, torchvision and Transformers: three seconds.

    So the package gets only those classes. Whoever imports it later runs the rest, in the same module.
    """
    spec: Any = importlib.util.find_spec("torchmetrics")
    package: Any = importlib.util.module_from_spec(spec)
    sys.modules["torchmetrics"] = package
    package.__version__ = importlib.metadata.version("torchmetrics")
    package._logger = logging.getLogger("torchmetrics")
    importlib.import_module("torchmetrics.utilities")  # first, since it and `metric` import each other
    package.Metric = importlib.import_module("torchmetrics.metric").Metric
    package.MetricCollection = importlib.import_module("torchmetrics.collections").MetricCollection
    importlib.import_module("lightning.pytorch")

    del sys.modules["torchmetrics"]
    spec.loader.create_module = lambda spec: package
    sys.meta_path.insert(0, _Finder(spec))


class _Finder:
    """Has the next import of a module use this spec."""

    def __init__(self, spec: ModuleSpec) -> None:
        self.spec = spec

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return self.spec if name == self.spec.name else None
