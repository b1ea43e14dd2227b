"""Failures in mid-run that the user can fix, each put in a few lines."""

import errno
import math
from typing import Any

from lightning.pytorch.utilities.exceptions import MisconfigurationException

from capstan.refusal import Refusal
from capstan.run.metrics import Row
from capstan.run.parallel.ranks import explain_network
from capstan.run.side_jobs import SharedJobFailed
from data.batches import split_step

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)


def require_progress(row: Row, trainer: Any) -> None:
    """End a run that only skips its steps."""
    limit, streak = trainer.module.optim.max_skips_in_a_row, int(row["train/skipped_in_a_row"])
    if limit is None or streak < min(limit, trainer.max_steps):
        return
    if math.isfinite(row["grad_norm"]):
        cause, fix = "their gradient norm spiked", "Lower optim.lr, or raise optim.spike_factor"
    else:
        cause, fix = "their gradients were not finite", "Lower optim.lr or lengthen optim.warmup"
    raise Refusal(
        f"The run stopped at step {row['step']}: its last {streak} steps were all skipped, because {cause}.\n"
        f"{fix}, and resume from a checkpoint before step {row['step'] - streak + 1} or start again."
    )


def explain(error: Exception, trainer: Any) -> str | None:
    """The message for a full disk, full memory, a lost rank or a wrong stock callback, or None for any other error."""
    if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
        where = error.filename or trainer.folder.path
        advice = f"\nEarlier checkpoints are whole. {trainer.folder.how_to_resume()}" if trainer.folder.is_open else ""
        return f"Could not write to {where} at step {trainer.global_step}: {error.strerror}.{advice}"
    if trainer.world_size > 1:
        cause = explain_network(error) or trainer.children.explain(error) or _explain_side_job(error, trainer)
        if cause:
            return f"{cause}\n{trainer.folder.how_to_resume()}"
    if isinstance(error, RuntimeError) and any(text in str(error) for text in ("out of memory", "allocate memory")):
        return _out_of_memory(trainer)
    if isinstance(error, MisconfigurationException) or str(error).startswith("Early stopping conditioned on"):
        return f"A callback or a logger is set up wrongly: {error}"
    return None


def _explain_side_job(error: Exception, trainer: Any) -> str | None:
    if not isinstance(error, SharedJobFailed):
        return None
    return (
        f"On rank {trainer.global_rank}, {error}. The other ranks were waiting for its shards, so the run ends.\n"
        "If that happens again, switch the job off: set callbacks.health, callbacks.samples or callbacks.benchmarks "
        "to null."
    )


def _out_of_memory(trainer: Any) -> str:
    data = trainer.datamodule
    _, sequences = split_step(data.global_batch_size, data.batch_size, trainer.world_size)
    options = []
    if sequences > 1:
        options.append(f"data.batch_size={sequences // 2} (more micro-batches)")
    if not trainer.module.decoder.config.activation_checkpointing:
        options.append("model.activation_checkpointing=true (recompute the blocks)")
    if "step" in trainer.module.paths:
        options.append("model.cuda_graph=false (its memory serves nothing else)")
    advice = "One sequence does not fit. Lower data.seq_len, or choose a smaller model."
    if options:
        advice = f"To keep the same global batch of {data.global_batch_size} rows, add {' or '.join(options)}."
    resume = f"\n{trainer.folder.how_to_resume()}" if trainer.folder.saved_step else ""
    return (
        f"Out of memory on {trainer.strategy.root_device} at step {trainer.global_step + 1}, with micro-batches of "
        f"{sequences} x {data.seq_len} tokens.\n{advice}{resume}"
    )
