"""The import paths of earlier releases. Nothing in the source uses them.

Importing this module makes them work, so each of the recipe's packages imports it.
"""

import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from capstan.recipe import PREFIX

# Modules that have moved whole. Importing the old path gives the very module that is now at the new one.
MOVED = {
    "callbacks.base": "capstan.run.base",
    "callbacks.checkpoint_io": "capstan.run.storage.checkpoint_io",
    "callbacks.failures": "capstan.run.failures",
    "callbacks.metrics": "capstan.run.metrics",
    "callbacks.run_folder": "capstan.run.folder",
    "callbacks.stop": "capstan.run.stop",
    "callbacks.trainer": "capstan.run.trainer",
    "capstan.chat": "capstan.commands.chat",
    "capstan.eval": "capstan.commands.eval",
    "capstan.export": "capstan.commands.export",
    "capstan.fit": "capstan.config.fit",
    "capstan.generate": "capstan.commands.generate",
    "capstan.harness": "capstan.inference.harness",
    "capstan.keys": "capstan.commands.keys",
    "capstan.launch": "capstan.commands.launch",
    "capstan.parts": "capstan.config.parts",
    "capstan.prepare": "capstan.commands.prepare",
    "capstan.published": "capstan.inference.published",
    "capstan.resume": "capstan.config.resume",
    "capstan.run.checkpoint_io": "capstan.run.storage.checkpoint_io",
    "capstan.run.files": "capstan.run.storage.files",
    "capstan.run.logs": "capstan.run.storage.logs",
    "capstan.run.ranks": "capstan.run.parallel.ranks",
    "capstan.run.saver": "capstan.run.storage.saver",
    "capstan.run.sharded": "capstan.run.parallel.sharded",
    "capstan.run.strategy": "capstan.run.parallel.strategy",
    "capstan.scaled": "capstan.config.scaled",
    "capstan.scoring": "capstan.inference.scoring",
    "capstan.start": "capstan.config.start",
    "capstan.trained": "capstan.inference.trained",
    "data.archives": "data.read.archives",
    "data.build": "data.store.build",
    "data.checksums": "data.store.checksums",
    "data.conversations": "data.chat.conversations",
    "data.fidelity": "data.store.fidelity",
    "data.files": "data.read.files",
    "data.holdout": "data.order.holdout",
    "data.hub": "data.read.hub",
    "data.packing": "data.order.packing",
    "data.read_binary": "data.read.binary",
    "data.read_text": "data.read.text",
    "data.readers": "data.read.formats",
    "data.records": "data.read.records",
    "data.rows": "data.order.rows",
    "data.sources": "data.read.sources",
    "data.splits": "data.read.splits",
    "data.streams": "data.read.streams",
    "data.tokenizer_files": "data.tokenizer.files",
    "data.word_cache": "data.tokenizer.word_cache",
    "data.workers": "data.tokenizer.workers",
    "losses.chunked": "losses.backends.chunked",
    "losses.fp8": "losses.backends.fp8",
    "losses.fused": "losses.backends.fused",
    "losses.fused_kernel": "losses.backends.fused_kernel",
    "losses.kernel": "losses.backends.kernel",
    "losses.products": "losses.backends.products",
    "losses.proof": "losses.backends.proof",
    "model.aliases": "capstan.moved",
    "model.attention.flash": "model.attention.backends.flash",
    "model.attention.flex": "model.attention.backends.flex",
    "model.attention.fp8": "model.attention.backends.fp8",
    "model.attention.fused": "model.attention.backends.triton_backend",
    "model.attention.fused_kernel": "model.attention.backends.triton_kernel",
    "model.attention.inductor": "model.attention.backends.inductor",
    "model.attention.projection": "model.attention.backends.projection",
    "model.attention.proof": "model.attention.backends.proof",
    "model.attention.sdpa": "model.attention.backends.sdpa",
    "model.attention.support": "model.attention.backends.support",
    "model.attention.tanh": "model.attention.backends.tanh",
    "model.attention.tiles": "model.attention.backends.tiles",
    "model.attention.triton_backend": "model.attention.backends.triton_backend",
    "model.attention.triton_kernel": "model.attention.backends.triton_kernel",
    "model.compiling": "model.backends.compiling",
    "model.cuda_graph": "model.backends.cuda_graph",
    "model.decoding": "model.generation",
    "model.decoding.attention_kernel": "model.generation.attention_kernel",
    "model.decoding.backends": "model.generation.backends",
    "model.decoding.sampling": "model.generation.sampling",
    "model.decoding.step": "model.generation.step",
    "model.fingerprint": "model.checks.fingerprint",
    "model.flops": "model.checks.flops",
    "model.footprint": "model.checks.footprint",
    "model.fp8": "model.backends.fp8",
    "model.gradient_guard": "model.optim.guard",
    "model.hardware": "model.backends.hardware",
    "model.llama": "capstan.inference.llama",
    "model.miniature": "model.checks.miniature",
    "model.mlp.fp8": "model.mlp.backends.fp8",
    "model.mlp.fused": "model.mlp.backends.fused",
    "model.mlp.fused_kernel": "model.mlp.backends.fused_kernel",
    "model.mlp.glu": "model.mlp.backends.glu",
    "model.mlp.glu_kernel": "model.mlp.backends.glu_kernel",
    "model.mlp_fp8": "model.mlp.backends.fp8",
    "model.mlp_fused": "model.mlp.backends.fused",
    "model.mlp_fused_kernel": "model.mlp.backends.fused_kernel",
    "model.mlp_kernel": "model.mlp.backends.glu_kernel",
    "model.mlp_triton": "model.mlp.backends.glu",
    "model.muon": "model.optim.muon",
    "model.muon_kernel": "model.optim.muon_kernel",
    "model.norm_backends": "model.backends.norm",
    "model.norm_fla": "model.backends.norm_fla",
    "model.paths": "model.backends.paths",
    "model.probe": "model.checks.probe",
    "model.proof": "model.backends.proof",
    "model.sharding": "model.backends.sharding",
    "model.soundness": "model.checks.soundness",
}

# Modules that still exist, and the modules that now hold some of their names.
SPLIT = {
    "capstan.report": ["capstan.commands.report"],
    "capstan.run.code": ["capstan.config.ladder"],
    "data.chat": ["data.chat.template"],
    "data.store": ["data.store.tokens"],
    "data.tokenizer": ["data.tokenizer.encoding"],
    "losses.cross_entropy": ["losses.sampled"],
    "model.generation": ["model.generation.generator"],
}


def _import(name: str) -> ModuleType:
    return import_module(name if name.startswith("capstan.") else PREFIX + name)


class _MovedLoader:
    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = _import(MOVED[module.__name__.removeprefix(PREFIX)])


class _SplitLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module)["__getattr__"] = partial(_find_split_name, module)


def _find_split_name(module: ModuleType, name: str) -> Any:
    is_submodule = PathFinder.find_spec(name, vars(module).get("__path__", [])) is not None
    if not name.startswith("__") and not is_submodule:
        for home in map(_import, SPLIT[module.__name__.removeprefix(PREFIX)]):
            if name in vars(home):
                return vars(home)[name]
    raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        plain_name = name.removeprefix(PREFIX)
        if not name.startswith((PREFIX, "capstan.")):
            return None
        if plain_name in MOVED:
            return ModuleSpec(name, _MovedLoader())  # type: ignore[arg-type]
        if plain_name not in SPLIT:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is not None and spec.origin is not None:
            spec.loader = _SplitLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, _Finder())
