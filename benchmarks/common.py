"""What the benchmarks share: packed rows of real text, and a clock for GPU work."""

import argparse
import glob
import itertools
import statistics
from collections.abc import Callable
from pathlib import Path

import torch

from data import TextDataModule


def corpus_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, help="a folder such as `python -m benchmarks.corpus` writes")
    return parser


def parse_for_a_gpu(parser: argparse.ArgumentParser) -> argparse.Namespace:
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("needs a CUDA GPU")
    return options


def corpus_settings(corpus: Path) -> dict[str, str]:
    """The training text may be in numbered parts, and the tokenizer in the folder above."""
    corpus = corpus.resolve()
    train = corpus / "train.jsonl.xz"
    above = corpus.parent / "gpt2-tokenizer.json"
    tokenizer = above if above.is_file() and not (corpus / above.name).is_file() else corpus / above.name
    return {
        "path": str(train) if train.is_file() else f"{glob.escape(str(corpus))}/train*.jsonl.xz",
        "valid_path": str(corpus / "valid.jsonl.xz"),
        "tokenizer": str(tokenizer),
    }


def packed_text(corpus: Path, rows: int, length: int) -> TextDataModule:
    module = TextDataModule(**corpus_settings(corpus), seq_len=length, global_batch_size=rows, batch_size=rows)
    module.prepare()
    return module


def batches_on_gpu(module: TextDataModule, steps: int) -> list[tuple[torch.Tensor, ...]]:
    """(inputs, targets, document ids) of the first steps of `train.py` on this data."""
    keys = ("inputs", "targets", "document_ids")
    return [tuple(batch[key][0].cuda() for key in keys) for batch in itertools.islice(module.train_dataloader(), steps)]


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
    return statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(marks[1:]))
