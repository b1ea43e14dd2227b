"""Whether a micro-batch fits in the GPU's memory, worked out before anything is compiled."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from capstan.refusal import Refusal, say
from capstan.run.parallel.strategy import Hardware
from data import TextDataModule
from data.batches import split_step
from model import Decoder, DecoderConfig
from model.checks.footprint import Extras, gpu_memory
from model.decoder import outline

GIB = 2**30
_USABLE = 0.92  # of the card's memory; the allocator's gaps take the rest
_RESERVED = GIB // 2  # for CUDA itself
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
    objective: nn.Module | None = None,
) -> str:
    """The estimate, as a line for the run's summary. With `auto`, `data.batch_size` becomes the largest that fits.

    `config` is the run's, for the settings of its loss and its trainer.
    """

    def need_of(decoder: Decoder, batch_size: int) -> int:
        micro_batches, sequences = split_step(data.global_batch_size, batch_size, hardware.ranks)
        tokens = sequences * data.seq_len
        extras = _extras(config, objective, hardware.device, micro_batches)
        split = micro_batches, hardware.ranks, sharded
        return gpu_memory(decoder, tokens, hardware.dtype, optimizer, *split, data.seq_len, extras)

    need = partial(need_of, outline(model))

    def estimate() -> str:
        line = f"{'about' if model.compile else 'at least'} {need(data.batch_size) / GIB:.2f} GiB a device"
        return f"{line} with data.batch_size={data.batch_size}" if auto else line

    if hardware.device.type != "cuda":
        if auto:
            data.batch_size = _WITHOUT_A_GPU
        return estimate()

    total = torch.cuda.get_device_properties(hardware.device).total_memory
    room = _USABLE * total - _RESERVED
    fitting = _largest_fitting(need, room, data.global_batch_size, hardware.ranks)
    if auto:
        data.batch_size = fitting or 1
    if need(data.batch_size) > room:
        if fitting:
            advice = f"data.batch_size={fitting} fits, and keeps the global batch."
        elif need_of(outline(replace(model, activation_checkpointing=True)), 1) <= room:
            advice = "Set data.batch_size=auto model.activation_checkpointing=true."
        else:
            advice = "Not even one sequence fits. Choose a smaller model, or shard it with trainer.strategy=fsdp2."
        problem = f"This run needs {estimate()}, and the GPU has {total / GIB:.1f} GiB.\n{advice}"
        if need(data.batch_size) > _SURELY_TOO_MUCH * total:
            raise Refusal(problem)
        say(f"Warning: memory may run out. {problem}")
    return f"{estimate()}, of {total / GIB:.1f} GiB"


def _largest_fitting(need: Callable[[int], int], room: float, global_batch_size: int, ranks: int) -> int | None:
    sizes = {split_step(global_batch_size, size, ranks)[1] for size in range(1, global_batch_size + 1)}
    return next((size for size in sorted(sizes, reverse=True) if need(size) <= room), None)


def _extras(
    config: Mapping[str, Any] | None, objective: nn.Module | None, device: torch.device, micro_batches: int
) -> Extras:
    teacher = 0 if objective is None else sum(weight.nbytes for weight in objective.parameters())
    if config is None:
        return Extras(teacher=teacher, device=device)
    loss = config["loss"]
    trainer = config["trainer"]
    copies = int(bool(trainer.get("average_weights"))) + int(_holds_gradients_twice(trainer["strategy"], micro_batches))
    sparse_step = None
    if config["optim"].get("sparse_tables"):
        sparse_step = config["data"]["global_batch_size"] * config["data"]["seq_len"]
    return Extras(loss["chunk_rows"], loss.get("sampled_softmax"), teacher, copies, device, sparse_step)


def _holds_gradients_twice(strategy: str | Mapping[str, Any], micro_batches: int) -> bool:
    """Beside DDP's buckets, which the default strategy avoids."""
    if isinstance(strategy, Mapping):
        is_ddp = "DDP" in str(strategy.get("_target_"))
        return is_ddp and (micro_batches > 1 or not strategy.get("gradient_as_bucket_view"))
    return strategy == "ddp_find_unused_parameters_true" and micro_batches > 1
