"""Modules that have moved. Importing an old path gives the very module that is now at the new one."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "callbacks.base": "capstan.run.base",
    "callbacks.checkpoint_io": "capstan.run.checkpoint_io",
    "callbacks.failures": "capstan.run.failures",
    "callbacks.metrics": "capstan.run.metrics",
    "callbacks.run_folder": "capstan.run.folder",
    "callbacks.stop": "capstan.run.stop",
    "callbacks.trainer": "capstan.run.trainer",
    "model.attention.fused": "model.attention.triton_backend",
    "model.attention.fused_kernel": "model.attention.triton_kernel",
    "model.gradient_guard": "model.optim.guard",
    "model.mlp_fp8": "model.mlp.fp8",
    "model.mlp_fused": "model.mlp.fused",
    "model.mlp_fused_kernel": "model.mlp.fused_kernel",
    "model.mlp_kernel": "model.mlp.glu_kernel",
    "model.mlp_triton": "model.mlp.glu",
    "model.muon": "model.optim.muon",
    "model.muon_kernel": "model.optim.muon_kernel",
}
_HOME = __name__.removesuffix("model.aliases")  # of the recipe's folders: nothing in a checkout, a prefix in a wheel


class _Moved:
    """Python's last resort for an import: a finder and its loader."""

    def find_spec(self, name: str, *where: object) -> ModuleSpec | None:
        moved = name.startswith(_HOME) and name.removeprefix(_HOME) in MOVED
        return ModuleSpec(name, self) if moved else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        new = MOVED[module.__name__.removeprefix(_HOME)]
        sys.modules[module.__name__] = import_module(new if new.startswith("capstan.") else _HOME + new)


sys.meta_path.append(_Moved())
