"""Replay a micro-batch's forward and backward pass as one CUDA graph, so that the speed of the CPU does not count."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from model.backends.private import add_each


class GraphedStep:
    """Stands in for `step`, which takes tensors and numbers, adds to the weights' gradients and returns a tensor.

    The first call records the graph. Shapes must not change after it. A weight may get no gradient.
    """

    def __init__(self, step: Callable[..., Tensor], weights: Iterable[Tensor]) -> None:
        self.step = step
        self.weights = [weight for weight in weights if weight.requires_grad]
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *arguments: Tensor | float) -> Tensor:
        totals = [weight.grad for weight in self.weights]  # of the step's earlier micro-batches
        if self.graph is None:
            self.graph = self._record(arguments)
        for index, recorded in enumerate(self.grads):
            if recorded is not None and totals[index] is recorded:  # the replay is about to overwrite it
                totals[index] = recorded.clone()

        for slot, value in zip(self.inputs, arguments, strict=True):
            if isinstance(value, Tensor):
                slot.copy_(value)
            else:
                slot.fill_(value)
        self.graph.replay()
        self._accumulate(totals)
        return self.result.clone()

    def _accumulate(self, totals: Sequence[Tensor | None]) -> None:
        """Give each weight the sum of its earlier gradient and the replay's. Either may be absent."""
        sums, addends = [], []
        for weight, total, recorded in zip(self.weights, totals, self.grads, strict=True):
            weight.grad = recorded if total is None else total
            if total is not None and recorded is not None:
                sums.append(total)
                addends.append(recorded)
        if sums:
            add_each(sums, addends)

    def _record(self, arguments: Iterable[Tensor | float]) -> torch.cuda.CUDAGraph:
        device = self.weights[0].device
        self.inputs = [torch.as_tensor(value, device=device).clone() for value in arguments]
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        torch.cuda.empty_cache()  # cached memory serves only the stream that it was taken on

        # Compiling, autotuning and a stream's first matrix product cannot be recorded, so the step runs once before.
        # The replay draws the same random numbers again.
        self._drop_grads()
        with torch.random.fork_rng([device]), torch.cuda.stream(stream):
            self.step(*self.inputs)

        self._drop_grads()
        graph = torch.cuda.CUDAGraph()
        # thread_local: the loader's thread may pin memory meanwhile.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            self.result = self.step(*self.inputs)
        self.grads = [weight.grad for weight in self.weights]
        return graph

    def _drop_grads(self) -> None:
        for weight in self.weights:
            weight.grad = None


class GraphedFunction:
    """Stands in for a pure function of one tensor, on a stream other than the default. Its second call is recorded.

    From then on, each call overwrites the last one's result.
    """

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self.function = function
        self.has_run = False
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if not self.has_run:  # it may compile
            self.has_run = True
            return self.function(x)
        if self.graph is None:
            self.input = torch.empty_like(x)
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph, stream=torch.cuda.current_stream(), capture_error_mode="thread_local"):
                self.result = self.function(self.input)
        self.input.copy_(x)
        self.graph.replay()
        return self.result
