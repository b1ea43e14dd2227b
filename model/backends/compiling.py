"""Compile a decoder block by block, such that a later run finds the whole compile in PyTorch's cache."""

import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch._library.custom_ops import OPDEFS

from model.backends.private import allow_compiles

if TYPE_CHECKING:
    from model.decoder import Decoder

GRAPHS_OF_A_KIND = 8  # for training and validation, the first layer and the others, and a few shapes


def compile_blocks(decoder: "Decoder") -> None:
    """Blocks of one kind share their graphs, so the compile does not grow with depth."""
    config = decoder.config
    kinds = len(config.kinds) * (1 + len(config.value_tables))
    if (config.mixer, config.mlp.layer) != ("attention", "dense"):
        kinds += config.layers  # other layers may differ from block to block
    allow_compiles(GRAPHS_OF_A_KIND * kinds)

    # Without this, a graph that holds an autograd.Function is differentiated and partitioned again in every run.
    torch._functorch.config.autograd_cache_allow_custom_autograd_functions = True
    cache_key = {"unsafe_marked_cacheable_functions": {"registered backward passes": _registered_backward_passes()}}
    for block in decoder.blocks:
        if getattr(block, "compilable", True):
            block.compile(fullgraph=True, dynamic=False, options=cache_key | decoder.backend.compile_options)
    decoder.norm.compile(fullgraph=True, dynamic=False, options=cache_key)


def trace_whole(function: Callable[..., Any], *arguments: Any) -> None:
    """Raise Dynamo's error unless it can trace the call as one graph whose shapes do not depend on the data."""
    allow_compiles(4 * GRAPHS_OF_A_KIND)
    with torch._dynamo.error_on_graph_break(True):  # fullgraph=True would accept such shapes
        torch.compile(function, backend="eager", dynamic=False)(*arguments)


def _registered_backward_passes() -> str:
    """A digest of their files. The cache's own key holds the traced code, and so misses an edit to one of these."""
    passes = [op._backward_fn for op in OPDEFS.values()]
    files = {Path(inspect.getfile(each)) for each in passes if inspect.isfunction(each)}
    sources = sorted(file.read_bytes() for file in files if file.is_file())
    return hashlib.sha256(b"".join(sources)).hexdigest()
