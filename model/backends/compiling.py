"""Compile a decoder block by block, such that a later run finds the whole compile in PyTorch's cache."""

import hashlib
import inspect
from pathlib import Path
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS


def compile_blocks(decoder: Any) -> None:
    """Blocks of one kind share their graphs, so the compile does not grow with depth."""
    config, limits = decoder.config, torch._dynamo.config
    limits.recompile_limit = max(limits.recompile_limit, 8 * len(config.kinds) * (1 + len(config.value_tables)))
    # Without this, a graph that holds an autograd.Function is differentiated and partitioned again in every run.
    torch._functorch.config.autograd_cache_allow_custom_autograd_functions = True
    key = {"unsafe_marked_cacheable_functions": {"registered backward passes": _registered_backward_passes()}}
    for block in decoder.blocks:
        block.compile(fullgraph=True, dynamic=False, options=key | decoder.backend.compile_options)
    decoder.norm.compile(fullgraph=True, dynamic=False, options=key)


def _registered_backward_passes() -> str:
    """A digest of their files. The cache's own key holds the traced code, and so misses an edit to one of these."""
    files = {inspect.getfile(op._backward_fn) for op in OPDEFS.values() if inspect.isfunction(op._backward_fn)}
    sources = sorted(Path(file).read_bytes() for file in files if Path(file).is_file())
    return hashlib.sha256(b"".join(sources)).hexdigest()
