"""What `experiment=auto` goes by: the amount of text, and the device's speed. Neither differs from start to start."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from capstan.run.parallel.strategy import choose_hardware
from data.bpe import read_texts
from data.cache import Memo, writing_to
from data.corpus import Corpus
from data.read.sources import Source
from model.backends.hardware import has_capability, triton_obstacle
from model.checks.flops import peak_flops

MUCH_BYTES = 300_000_000  # counting stops here, since only the tokens of more text matter

# Training speeds, as FLOP/s in the model's products. A timing would differ between the runs of a sweep.
CPU_THREAD_FLOPS = 35e9
CPU_THREAD_POWER = 0.6  # small models gain little from many threads
MULTIPROCESSOR_FLOPS = 1.2e12  # the peak, for a card that is not in the table
SHARE_OF_PEAK = 0.31
UNCOMPILED_SHARE_OF_PEAK = 0.15


@dataclass(frozen=True)
class Machine:
    device: torch.device
    name: str
    ranks: int
    flops: float  # a second, of all ranks
    fast: bool  # has bf16, and compiles attention kernels
    is_rank_zero: bool = True


def measure_machine(trainer: Mapping[str, Any]) -> Machine:
    hardware = choose_hardware({**trainer, "precision": "32-true"})
    device = hardware.device
    if device.type != "cuda":
        threads = torch.get_num_threads() if hardware.ranks == 1 else 1  # the first rank may start with more
        flops = hardware.ranks * CPU_THREAD_FLOPS * threads**CPU_THREAD_POWER
        return Machine(
            device, f"{hardware.ranks * threads} CPU thread(s)", hardware.ranks, flops, False, hardware.is_rank_zero
        )

    assert isinstance(hardware.devices, list)
    device = torch.device("cuda", hardware.devices[0])  # all ranks must choose alike, also on unlike cards
    card = torch.cuda.get_device_properties(device)
    fast = has_capability(device, (8, 0)) and not triton_obstacle(device)
    peak = peak_flops(device, torch.float16) or MULTIPROCESSOR_FLOPS * card.multi_processor_count
    flops = hardware.ranks * peak * (SHARE_OF_PEAK if fast else UNCOMPILED_SHARE_OF_PEAK)
    name = f"{hardware.ranks} x {card.name}"
    if hardware.ranks < torch.cuda.device_count():
        name += f", of the {torch.cuda.device_count()} GPUs that trainer.devices=auto would take"
    return Machine(device, name, hardware.ranks, flops, fast, hardware.is_rank_zero)


def open_corpus(config: Mapping[str, Any], tokens: float | None, **changes: Any) -> Corpus:
    """The run's data, of which a stream is read as far as `tokens`."""
    settings = {key: value for key, value in config["data"].items() if key not in Corpus.FOR_THE_LOADER}
    return Corpus(**settings | changes, seed=config["seed"], cache_dir=config["cache_dir"], total_tokens=tokens)


def count_bytes(config: Mapping[str, Any]) -> float:
    """Of the text in `data.path`, before there is a tokenizer. It is infinite from `MUCH_BYTES` on."""
    corpus = open_corpus(config, None, tokenizer="bytes", vocab_size=None, seq_len=1, valid_fraction=0)
    return sum(_source_bytes(part.source, corpus.cache_dir) for part in corpus.parts)


def _source_bytes(source: Source, cache_dir: Path) -> float:
    if source.pretokenized:
        return 2 * (source.plain_size() or math.inf)  # two bytes stand for about four of text
    with writing_to(cache_dir):
        memo = Memo(cache_dir, "bytes of text", MUCH_BYTES, source.key(cache_dir))
    size = memo.read()
    if size is None:
        size = 0
        for _, text in read_texts(source):
            size += len(text.encode())
            if size >= MUCH_BYTES:
                break
        memo.write(size)
    return size if size < MUCH_BYTES else math.inf


def count_tokens(corpus: Corpus) -> float:
    """In one pass over the training text. It is infinite if a stream has more than the run needs."""
    sources = [rows.documents for rows in corpus.splits()[0]]
    for part, documents in zip(corpus.parts, sources, strict=True):
        # An earlier, longer run may have read the stream to its end, which must not change the answer.
        ends_in_time = documents.store.manifest.finished and len(documents.store.tokens) <= (corpus.total_tokens or 0)
        if part.source.streamed and corpus.total_tokens and not ends_in_time:
            return math.inf
    return sum(int(documents.lengths.sum()) for documents in sources)
