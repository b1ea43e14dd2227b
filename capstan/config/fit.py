"""Whether a micro-batch fits in the GPU's memory, worked out before anything is compiled."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from capstan.refusal import Refusal, say
from capstan.run.parallel.strategy import Hardware
from data import TextDataModule
from data.batches import split_step
from model import Decoder, DecoderConfig
from model.checks.footprint import gpu_memory

GIB = 2**30
_USABLE, _RESERVED = 0.92, GIB // 2  # the allocator's gaps and CUDA itself take the rest
_SURELY_TOO_MUCH = 1.05  # times the card's memory; the estimate can be a few percent high
_WITHOUT_A_GPU = 8


def fit_batch(
    model: DecoderConfig,
    optimizer: str,
    data: TextDataModule,
    hardware: Hardware,
    sharded: bool,
    auto: bool,
    config: Mapping[str, Any] | None = None,
    objective: torch.nn.Module | None = None,
) -> str:
    """The estimate, as a line for the run's summary. With `auto`, `data.batch_size` becomes the largest that fits."""
    with torch.device("meta"):
        decoder = Decoder(model)

    def need(batch_size: int, decoder: Decoder = decoder) -> int:
        micro_batches, sequences = split_step(data.global_batch_size, batch_size, hardware.ranks)
        tokens = sequences * data.seq_len
        return gpu_memory(
            decoder, tokens, hardware.dtype, optimizer, micro_batches, hardware.ranks, sharded, data.seq_len
        )

    def estimate() -> str:
        chosen = f" with data.batch_size={data.batch_size}" * auto
        return f"{'about' if model.compile else 'at least'} {need(data.batch_size) / GIB:.2f} GiB a device{chosen}"

    if hardware.device.type != "cuda":
        data.batch_size = _WITHOUT_A_GPU if auto else data.batch_size
        return estimate()

    total = torch.cuda.get_device_properties(hardware.device).total_memory
    room = _USABLE * total - _RESERVED
    sizes = {split_step(data.global_batch_size, n, hardware.ranks)[1] for n in range(1, data.global_batch_size + 1)}
    fitting = next((size for size in sorted(sizes, reverse=True) if need(size) <= room), None)
    if auto:
        data.batch_size = fitting or 1
    if need(data.batch_size) > room:
        with torch.device("meta"):
            recomputing = Decoder(replace(model, activation_checkpointing=True))
        if fitting:
            advice = f"data.batch_size={fitting} fits, and keeps the global batch."
        elif need(1, recomputing) <= room:
            advice = "Set data.batch_size=auto model.activation_checkpointing=true."
        else:
            advice = "Not even one sequence fits. Choose a smaller model, or shard it with trainer.strategy=fsdp2."
        problem = f"This run needs {estimate()}, and the GPU has {total / GIB:.1f} GiB.\n{advice}"
        if need(data.batch_size) > _SURELY_TOO_MUCH * total:
            raise Refusal(problem)
        say(f"Warning: memory may run out. {problem}")
    return f"{estimate()}, of {total / GIB:.1f} GiB"
