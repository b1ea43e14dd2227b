"""Replay a micro-batch's forward and backward pass as one CUDA graph, so that the speed of the CPU does not count."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor


class GraphedStep:
    """Stands in for `step`, which takes tensors and numbers, adds to the weights' gradients and returns a tensor.

    The first call records the graph. Shapes must not change after it.
    """

    def __init__(self, step: Callable[..., Tensor], weights: Iterable[Tensor]) -> None:
        self.step, self.weights = step, [weight for weight in weights if weight.requires_grad]
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *arguments: Tensor | float) -> Tensor:
        earlier: list[Any] = [weight.grad for weight in self.weights]
        if self.graph is None:
            self.graph = self._record(arguments)
        if earlier[0] is self.grads[0]:  # the replay is about to overwrite them
            earlier = [grad.clone() for grad in earlier]
        for slot, value in zip(self.inputs, arguments, strict=True):
            slot.copy_(value) if isinstance(value, Tensor) else slot.fill_(value)
        self.graph.replay()
        if earlier[0] is not None:
            torch._foreach_add_(earlier, self.grads)
        self._set_grads(self.grads if earlier[0] is None else earlier)
        return self.result.clone()

    def _record(self, arguments: Iterable[Tensor | float]) -> torch.cuda.CUDAGraph:
        self.inputs = [torch.as_tensor(value, device=self.weights[0].device).clone() for value in arguments]
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        torch.cuda.empty_cache()  # cached memory serves only the stream that it was taken on
        self._set_grads([None] * len(self.weights))
        with torch.random.fork_rng([self.weights[0].device]), torch.cuda.stream(stream):  # the replay draws them again
            self.step(*self.inputs)  # compiling, autotuning and a stream's first matrix product cannot be recorded
        self._set_grads([None] * len(self.weights))
        # thread_local: the loader's thread may pin memory meanwhile.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            self.result = self.step(*self.inputs)
        self.grads: list[Any] = [weight.grad for weight in self.weights]
        return graph

    def _set_grads(self, grads: list[Any]) -> None:
        for weight, grad in zip(self.weights, grads, strict=True):
            weight.grad = grad
