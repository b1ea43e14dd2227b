"""Copy a module's structure, so that its backends and hooks can be changed while the original goes on."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

Module = TypeVar("Module", bound=nn.Module)


def sharing_copy(module: Module, replaced: Mapping[int, Any] | None = None) -> Module:
    """An uncompiled copy that shares every tensor. `replaced` gives other objects for some parts, by their `id`."""
    shared = {id(weight): weight for weight in module.parameters()}
    with _ShareTensors():
        return copy.deepcopy(module, {**shared, **(replaced or {})})


def independent_copy(module: Module) -> Module:
    """The same with weights and buffers of its own."""
    own = {id(tensor): copy.deepcopy(tensor) for tensor in (*module.parameters(), *module.buffers())}
    return sharing_copy(module, own)


class SavedBuffers:
    """A layer may update its buffers as it runs, and two passes compare only if they start from the same values."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.values = {name: buffer.clone() for name, buffer in module.named_buffers()}

    def have_changed(self) -> bool:
        return not all(torch.equal(self.module.get_buffer(name), value) for name, value in self.values.items())

    def restore(self) -> None:
        for name, value in self.values.items():
            owner, _, attribute = name.rpartition(".")
            setattr(self.module.get_submodule(owner), attribute, value.clone())


class _ShareTensors(TorchFunctionMode):
    """A module may hold any tensor, such as its last loss. One that has a gradient's history cannot be copied."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            return args[0]
        return func(*args, **(kwargs or {}))
