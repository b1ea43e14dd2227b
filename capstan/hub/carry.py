"""Copy the model's own source into an export: the Transformers wrapper, and every file of ours that it imports.

Transformers fetches only a flat folder with relative imports, so model/attention/mask.py becomes attention_mask.py.
A function that imports attrs or a file of ours inside its body is set-up code, for checks and kernels. It is emptied.
"""

import ast
import importlib.util
import sys
import sysconfig
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from capstan.refusal import Refusal
from model.config import DecoderConfig
from model.settings import bind

WRAPPER = f"{__package__}.modeling_capstan"
_MODEL = DecoderConfig.__module__.removesuffix(".config")
_INSTALLED = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]


def carried_files(config: DecoderConfig) -> dict[str, str]:
    """Source text by file name."""
    waiting, sources, extra = [WRAPPER], {}, []
    if not isinstance(named := config.mlp.activation, str):
        own: Any = bind("model.mlp.activation", named).func
        if _is_ours(own.__module__ or "torch"):
            waiting.append(own.__module__)
            extra = [
                "from .mlp_layer import ACTIVATIONS",
                f"from .{_flat(own.__module__)} import {own.__name__} as _activation",
                f"ACTIVATIONS[{named['_target_']!r}] = _activation",
            ]
    while waiting:
        if (module := waiting.pop()) not in sources:
            sources[module] = _rewritten(module, waiting)
    every = [f"from .{_flat(module)} import __doc__ as _" for module in sorted(sources) if module != WRAPPER]
    note = "# Some releases of Transformers fetch only the files that this one imports itself."
    sources[WRAPPER] += "\n".join(["\n", note, *every, *extra, ""])
    return {f"{_flat(module)}.py": source for module, source in sources.items()}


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
    """Of the model or of the user, as opposed to an installed package."""
    if f"{module}.".startswith(f"{_MODEL}."):
        return True
    top = None if module.partition(".")[0] in sys.stdlib_module_names else _spec(module.partition(".")[0])
    folders = [top.origin] if top and top.origin else list(top.submodule_search_locations or ()) if top else []
    return any(
        not {"site-packages", "dist-packages"} & set(Path(folder).parts)
        and not any(map(Path(folder).is_relative_to, _INSTALLED))
        for folder in folders
    )


def _rewritten(module: str, waiting: list[str]) -> str:
    """The module's text as the export holds it. The modules that this imports are added to `waiting`."""
    spec: Any = _spec(module)
    lines = spec.loader.get_source(module).split("\n")

    def source_of(node: ast.ImportFrom) -> str:
        return importlib.util.resolve_name("." * node.level + (node.module or ""), spec.parent)

    def is_set_up(node: ast.AST) -> bool:
        return isinstance(node, ast.ImportFrom) and (source_of(node) == "attrs" or _is_ours(source_of(node)))

    def edits(parent: ast.AST) -> Iterator[tuple[ast.stmt, ast.stmt, str]]:
        for node in ast.iter_child_nodes(parent):
            if isinstance(node, ast.FunctionDef) and any(map(is_set_up, node.body)):
                yield node.body[0], node.body[-1], '"""Set-up code, which an export leaves out."""'
            elif isinstance(node, ast.ImportFrom) and _is_ours(source := source_of(node)):
                yield node, node, "; ".join(_relative(source, node.names, waiting))
            elif isinstance(node, ast.Import) and (ours := [each.name for each in node.names if _is_ours(each.name)]):
                raise Refusal(f"An export cannot carry `import {ours[0]}` in {module}. Write `from ... import ...`.")
            else:
                yield from edits(node)

    for first, last, text in reversed(list(edits(ast.parse("\n".join(lines))))):
        lines[first.lineno - 1 : last.end_lineno] = [" " * first.col_offset + text]
    return "\n".join(lines)


def _relative(source: str, names: list[ast.alias], waiting: list[str]) -> Iterator[str]:
    modules = [name for name in names if _spec(f"{source}.{name.name}")]
    for name in modules:
        waiting.append(f"{source}.{name.name}")
        yield f"from . import {_flat(waiting[-1])} as {name.asname or name.name}"
    if others := [ast.unparse(name) for name in names if name not in modules]:
        waiting.append(source)
        yield f"from .{_flat(source)} import {', '.join(others)}"
