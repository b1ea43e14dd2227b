"""Copy the model's own source into an export: the Transformers wrapper, and every file of ours that it imports.

Transformers fetches only a flat folder with relative imports, so model/attention/mask.py becomes attention_mask.py.
A function that imports attrs or a file of ours inside its body is set-up code, for checks and kernels. It is emptied.
"""

import ast
import importlib.util
import re
import sys
import sysconfig
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from capstan.refusal import Refusal
from model.block import bind_layer
from model.config import DecoderConfig
from model.settings import bind

WRAPPER = f"{__package__}.modeling_capstan"
_MODEL = DecoderConfig.__module__.removesuffix(".config")
_INSTALLED = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]


def carried_files(config: DecoderConfig) -> dict[str, str]:
    """Source text by file name."""
    waiting = [WRAPPER]
    registrations = ["from .block import LAYERS", "from .mlp_layer import ACTIVATIONS"]
    for (table, target), found in _named_classes(config).items():
        if _is_ours(found.__module__ or "torch"):
            waiting.append(found.__module__)
            module, name = f".{_flat(found.__module__)}", found.__name__
        else:
            module, name = re.split(r"[.:](?=\w+$)", target)
        registrations += [f"from {module} import {name} as _named", f"{table}[{target!r}] = _named"]

    sources: dict[str, str] = {}
    while waiting:
        module = waiting.pop()
        if module not in sources:
            sources[module] = _rewritten(module, waiting)
    every = [f"from .{_flat(module)} import __doc__ as _" for module in sorted(sources) if module != WRAPPER]
    note = "# Some releases of Transformers fetch only the files that this one imports itself."
    sources[WRAPPER] += "\n".join(["\n", note, *every, "", *registrations, ""])
    return {f"{_flat(module)}.py": source for module, source in sources.items()}


def _named_classes(config: DecoderConfig) -> dict[tuple[str, str], Any]:
    """What the config names, by the table that lists it and its name there. An export imports nothing by name."""
    named = {}
    activation = config.mlp.activation
    if not isinstance(activation, str):
        named["ACTIVATIONS", activation["_target_"]] = bind("model.mlp.activation", activation).func
    for layer in range(config.layers):
        for key, settings in config.slots(layer).items():
            named["LAYERS", settings["_target_"]] = bind_layer(key, settings).func
    return named


def _flat(module: str) -> str:
    if module == WRAPPER or module.startswith(f"{_MODEL}."):
        return module.removeprefix(f"{__package__}.").removeprefix(f"{_MODEL}.").replace(".", "_")
    return "own_" + module.replace(".", "_")


def _spec(module: str) -> ModuleSpec | None:
    try:
        return importlib.util.find_spec(module)
    except (ImportError, ValueError):  # it names something inside a module
        return None


def _is_ours(module: str) -> bool:
    """Of Capstan or of the user, as opposed to an installed package."""
    top_name = module.partition(".")[0]
    if top_name in ("capstan", _MODEL):
        return True
    top = None if top_name in sys.stdlib_module_names else _spec(top_name)
    if top is None:
        return False
    places = [top.origin] if top.origin else top.submodule_search_locations or []
    return not all(_is_installed(Path(place)) for place in places)


def _is_installed(path: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & set(path.parts)) or any(map(path.is_relative_to, _INSTALLED))


def _rewritten(module: str, waiting: list[str]) -> str:
    """The module's text as the export holds it. The modules that this imports are added to `waiting`."""
    spec: Any = _spec(module)
    lines = spec.loader.get_source(module).split("\n")

    def source_of(node: ast.ImportFrom) -> str:
        name = importlib.util.resolve_name("." * node.level + (node.module or ""), spec.parent)
        return getattr(sys.modules.get(name), "__name__", name)  # a module may have several names

    def is_set_up(node: ast.AST) -> bool:
        return isinstance(node, ast.ImportFrom) and (source_of(node) == "attrs" or _is_ours(source_of(node)))

    def edits(parent: ast.AST) -> Iterator[tuple[ast.stmt, ast.stmt, str]]:
        """The first and the last statement to replace, and the line that takes their place."""
        for node in ast.iter_child_nodes(parent):
            if isinstance(node, ast.FunctionDef) and any(map(is_set_up, node.body)):
                yield node.body[0], node.body[-1], '"""Set-up code, which an export leaves out."""'
            elif isinstance(node, ast.ImportFrom) and _is_ours(source_of(node)):
                imports = [_relative(source_of(node), name, waiting) for name in node.names]
                yield node, node, "; ".join(imports)
            elif isinstance(node, ast.Import):
                for name in filter(_is_ours, (each.name for each in node.names)):
                    raise Refusal(f"An export cannot carry `import {name}` in {module}. Write `from ... import ...`.")
            else:
                yield from edits(node)

    for first, last, text in reversed(list(edits(ast.parse("\n".join(lines))))):
        lines[first.lineno - 1 : last.end_lineno] = [" " * first.col_offset + text]
    return "\n".join(lines)


def _relative(source: str, name: ast.alias, waiting: list[str]) -> str:
    """The export's form of `from source import name`."""
    if _spec(f"{source}.{name.name}"):
        waiting.append(f"{source}.{name.name}")
        return f"from . import {_flat(waiting[-1])} as {name.asname or name.name}"
    if source in ("capstan", _MODEL):  # these two only pass names on
        source = getattr(importlib.import_module(source), name.name).__module__
    waiting.append(source)
    return f"from .{_flat(source)} import {ast.unparse(name)}"
