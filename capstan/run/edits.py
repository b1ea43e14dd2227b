"""Notice edits to the code that trains a model. The model's own code has its fingerprints."""

import ast
import hashlib
import inspect
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from hydra.utils import get_object

from capstan.recipe import target_path
from capstan.text import flatten
from data import TextDataModule
from losses import LinearCrossEntropy
from model.checks.fingerprint import same_function
from model.module import LanguageModel
from model.optim import OptimConfig


def training_source(config: Mapping[str, Any]) -> dict[str, str]:
    """A hash of the source of each part, and of the file of each class that `loss` or `optim` names."""
    files: dict[str, Iterable[Path]] = {
        "losses/": _file_of(LinearCrossEntropy).parent.rglob("*.py"),
        "model/optim/": _file_of(OptimConfig).parent.rglob("*.py"),
        "model/module.py": [_file_of(LanguageModel)],
        "data/order/": _file_of(TextDataModule).with_name("order").rglob("*.py"),
    }
    settings = flatten({group: config.get(group) for group in ("loss", "optim")})
    for key, target in settings.items():
        # A name without a module is built in.
        if key.endswith("._target_") and "." in target and not target.startswith("torch."):
            module = inspect.getmodule(get_object(target_path(target)))
            source = getattr(module, "__file__", None) or ""
            if source.endswith(".py"):  # a notebook's class has no file
                files[target] = [Path(source)]
    return {part: _hash(paths) for part, paths in files.items()}


def _file_of(kind: type) -> Path:
    return Path(inspect.getfile(kind))


def _hash(paths: Iterable[Path]) -> str:
    """Comments, docstrings, layout and imports do not count."""
    digest = hashlib.sha256()
    for path in sorted(paths):
        if not path.name.startswith("."):  # an editor's lock file, or macOS's attributes
            digest.update(_statements(path.read_bytes()).encode())
    return digest.hexdigest()[:16]


@cache
def _statements(source: bytes) -> str:
    try:
        tree = ast.parse(source)
    except SyntaxError:  # a draft, which nothing can have imported
        return ""
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            body = node.body if ast.get_docstring(node) is None else node.body[1:]
            node.body = [each for each in body if not isinstance(each, ast.Import | ast.ImportFrom)]
    return ast.unparse(tree)


def carry_edits(earlier: Mapping[str, Any], code: dict[str, Any], step: int) -> list[str]:
    """At a resume, list in `code["edited_at_steps"]` each step at which the run went on under other code.

    `earlier` is the checkpoint's record of its code. Returns a notice if what training computes has changed.
    """
    source = earlier.get("training_source", {})
    edited = [part for part, digest in source.items() if code["training_source"].get(part, digest) != digest]
    if _differs("training_fingerprint", earlier, code):
        edited.insert(0, "the model")
    steps = list(earlier.get("edited_at_steps", []))
    if edited or _differs("fingerprint", earlier, code):  # `check_code` has warned of the second
        steps.append(step)
    if steps:
        code["edited_at_steps"] = steps
    if not edited:
        return []
    return [
        f"Warning: the training code has changed since this checkpoint, in {', '.join(edited)}. "
        "The run goes on with the new code, and `report` keeps it apart from other seeds."
    ]


def _differs(fingerprint: str, earlier: Mapping[str, Any], code: Mapping[str, Any]) -> bool:
    """An older checkpoint may lack it."""
    if not earlier.get(fingerprint) or not code.get(fingerprint):
        return False
    return not same_function(earlier[fingerprint], code[fingerprint])
