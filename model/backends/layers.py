"""Set up the layers that are neither attention nor the dense MLP, knowing only the contract in model/layer.py.

A copy of each, with random weights, runs on the run's device. That shows whether its own backend is right, whether it
is causal, and whether it can be compiled and recorded in a CUDA graph.
"""

import random
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from model.backends.choice import Choice, settle
from model.backends.compiling import trace_whole
from model.backends.copying import SavedBuffers, independent_copy, sharing_copy
from model.backends.proof import compare, in_brief, results, scramble, seeded, trial, waits_for_gpu
from model.block import other_layers
from model.checks.miniature import CPU, DOCUMENT_IDS, NoMiniature, is_left_out, layer_context, miniature
from model.checks.soundness import leak_in
from model.decoder import Decoder
from model.layer import run_layer

_ADVICE = "A token may read only the `context.positions` tokens before it: see docs/layers.md"


@dataclass
class LayerPaths:
    lines: dict[str, str] = field(default_factory=dict)  # by the layer's name in the config: where and how it runs
    warning: str = ""
    capturable: bool = True  # in a CUDA graph


def prepare_layers(decoder: Decoder, device: torch.device, dtype: torch.dtype, seq_len: int) -> LayerPaths:
    paths = LayerPaths()
    if not decoder.has_other_layers:
        return paths
    config = decoder.config
    left_out = _left_out_of_the_miniature(decoder)
    places: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))  # by name and description
    obstacles: dict[str, str | None] = {}  # to compiling. Layers that are alike share one trial.

    for number, block in enumerate(decoder.blocks):
        for key, layer in other_layers(block).items():
            settings = config.slots(number)[key]
            name = str(settings["_target_"])
            with seeded(device), torch.inference_mode(False), torch.enable_grad():
                tried = _Tried(layer, config.width, device, dtype)
                notes = [tried.prepare()]
                leak = leak_in(tried.copy, (seq_len, config.width), device, dtype)
                updates_buffers = tried.updates_buffers()
                likeness = repr((settings, notes))
                if likeness not in obstacles and (config.compile or config.cuda_graph is True):
                    obstacles[likeness] = tried.obstacle_to_compiling()

            if leak and not paths.warning:
                paths.warning = f"{leak} ({name} in layer {number}). {_ADVICE}"
            if obstacles.get(likeness):
                vars(layer)["compilable"] = False
                paths.capturable = False
                notes.append(f"its blocks are not compiled, and no CUDA graph is used, since {obstacles[likeness]}")
            elif config.compile:
                notes[0] += " (compiled)"
            if updates_buffers:  # recomputing a block, or recording a graph, runs it twice
                vars(block)["recomputable"] = False
                paths.capturable = False
                notes.append("it updates its buffers, so it gets no CUDA graph and no activation checkpointing")
            if (number, key) in left_out:
                notes.append("its narrow copy does not run on the CPU, so the fingerprint and the cache leave it out")
            if key == "model.mixer" and config.attention.value_embedding(number):
                notes.append("it takes no value embedding")
            places[name]["; ".join(notes)].append(number)

    for name, descriptions in places.items():
        paths.lines[name] = ". ".join(f"{_in_layers(numbers)}: {text}" for text, numbers in descriptions.items())
    return paths


class _Tried:
    """A layer, a copy of it to try, and an input."""

    def __init__(self, layer: nn.Module, width: int, device: torch.device, dtype: torch.dtype) -> None:
        self.layer: Any = layer
        self.device = device
        self.dtype = dtype
        self.copy: Any = independent_copy(layer).to(device)
        self.x = torch.randn(2, DOCUMENT_IDS.shape[1], width, device=device).to(dtype).requires_grad_()
        self.inputs = {"the input": self.x, **scramble(self.copy, 1.0)}
        self.context = layer_context(DOCUMENT_IDS.to(device).expand(2, -1).contiguous())

    def run(self, layer: nn.Module) -> Tensor:
        return run_layer(layer, self.x, self.context).value

    def prepare(self) -> str:
        """Let the layer take its own backend, if it has one that computes what the layer does without."""
        if not hasattr(self.layer, "prepare"):
            return "torch"
        buffers = SavedBuffers(self.copy)
        plain = results(lambda: self.run(self.copy), self.inputs)
        buffers.restore()
        prepared = sharing_copy(self.copy)

        def switch(name: str) -> None:
            if name != "torch":
                with trial(self.device):
                    tolerance = 0.01 if self.dtype.itemsize > 2 else 0.05  # both sides round, and fp32 may be TF32
                    compare(results(lambda: self.run(prepared), self.inputs), plain, tolerance)

        settled = settle("layer", Choice(prepared.prepare(self.device, self.dtype)), switch, "torch", strict=False)
        if settled.left:
            return f"torch; {settled.left}"
        self.copy = prepared
        return self.layer.prepare(self.device, self.dtype)

    def updates_buffers(self) -> bool:
        buffers = SavedBuffers(self.copy)
        if buffers.values:
            self.run(self.copy)
        return buffers.have_changed()

    def obstacle_to_compiling(self) -> str | None:
        """Compiled code and a CUDA graph repeat what the layer did once, whatever its Python would do the next time."""
        if not getattr(self.copy, "compilable", True):
            return "it says that it cannot be compiled"
        results(lambda: self.run(self.copy), self.inputs)  # a first call may fill a cache, or build a kernel
        before = self._python_state()
        if self.device.type != "cuda":
            self.run(self.copy)
        elif waits_for_gpu(lambda: self.run(self.copy).sum().backward()):
            return "it makes the host wait for the GPU"
        if self._python_state() != before:
            return "it sets an attribute as it runs, or draws from Python's random numbers"
        try:
            trace_whole(run_layer, self.copy, self.x, self.context)
        except Exception as error:  # Dynamo has many kinds
            return f"torch.compile cannot trace it whole ({in_brief(error)})"
        return None

    def _python_state(self) -> list[Any]:
        attributes = [value for part in self.copy.modules() for value in vars(part).values()]
        attributes += self.copy.buffers()
        numbers = [value for value in attributes if isinstance(value, int | float)]
        # A pair is compared by its id first. It holds the tensor, so that no other can come to have that id.
        tensors = [(id(value), value) for value in attributes if isinstance(value, Tensor)]
        return [random.getstate(), numbers, tensors]


def _left_out_of_the_miniature(decoder: Decoder) -> set[tuple[int, str]]:
    try:
        with seeded(CPU), CPU:
            blocks = miniature(type(decoder), decoder.config).blocks
    except NoMiniature:  # which the run says in a line of its own
        return set()
    slots = ((number, key, layer) for number, block in enumerate(blocks) for key, layer in other_layers(block).items())
    return {(number, key) for number, key, layer in slots if is_left_out(layer)}


def _in_layers(numbers: list[int]) -> str:
    if len(numbers) == 1:
        return f"layer {numbers[0]}"
    if numbers == list(range(numbers[0], numbers[-1] + 1)):
        return f"layers {numbers[0]} to {numbers[-1]}"
    return f"layers {', '.join(map(str, numbers))}"
