"""Notice edits to the code that trains a model. The model's own code has its fingerprints."""

import ast
import hashlib
import inspect
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from hydra.utils import get_object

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
        if key.endswith("._target_") and not target.startswith("torch."):
            source = getattr(inspect.getmodule(get_object(target)), "__file__", None) or ""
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
            digest.update(_statements(path).encode())
    return digest.hexdigest()[:16]


def _statements(path: Path) -> str:
    try:
        tree = ast.parse(path.read_bytes())
    except SyntaxError:  # a draft, which nothing can have imported
        return ""
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            body = node.body if ast.get_docstring(node) is None else node.body[1:]
            node.body = [each for each in body if not isinstance(each, ast.Import | ast.ImportFrom)]
    return ast.unparse(tree)


def carry_edits(earlier: Mapping[str, Any], code: dict[str, Any], step: int) -> list[str]:
    """At a resume, list in `code["edited_at_steps"]` each step at which the run went on under other code.

    `earlier` is the checkpoint's record of its code. Returns a notice if the source of training has changed.
    """
    source = earlier.get("training_source", {})
    edited = [part for part, digest in source.items() if code["training_source"].get(part, digest) != digest]
    recorded = [key for key in ("fingerprint", "training_fingerprint") if earlier.get(key) and code.get(key)]
    same_model = all(same_function(earlier[key], code[key]) for key in recorded)
    steps = list(earlier.get("edited_at_steps", []))
    if edited or not same_model:
        steps.append(step)
    if steps:
        code["edited_at_steps"] = steps
    if not edited:
        return []
    return [f"The training code has changed since this checkpoint, in {', '.join(edited)}. The run goes on with it."]
