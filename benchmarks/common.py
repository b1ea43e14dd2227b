"""What the benchmarks share: packed rows of real text, and a clock for GPU work."""

import statistics
from collections.abc import Callable
from pathlib import Path

import torch


def kernel_ms(work: Callable[[], object], repeats: int = 10) -> float:
    """The median GPU time of `work`, replayed as a CUDA graph so that Python's launch time stays out of it."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
        work()
    with torch.cuda.graph(graph, stream=stream):
        work()
    return wall_ms(graph.replay, repeats)


def wall_ms(work: Callable[[], object], repeats: int = 10) -> float:
    """The median time between the ends of consecutive calls, on the GPU's clock."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 2)]
    for mark in marks:
        work()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in zip(marks[1:], marks[2:], strict=False))
