"""Failures in mid-run that the user can fix, each put in a few lines."""

import errno
import math
from typing import TYPE_CHECKING

from capstan.refusal import Refusal
from capstan.run.metrics import Row

if TYPE_CHECKING:
    from capstan.run.trainer import RunTrainer

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)


def require_progress(row: Row, trainer: "RunTrainer") -> None:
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


def explain(error: Exception, trainer: "RunTrainer") -> str | None:
    """The message for a full disk or full memory, or None for any other error."""
    if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
        where = error.filename or trainer.folder.path
        advice = f"\nEarlier checkpoints are whole. {trainer.folder.how_to_resume()}" if trainer.folder.is_open else ""
        return f"Could not write to {where} at step {trainer.global_step}: {error.strerror}.{advice}"
    if isinstance(error, RuntimeError) and any(text in str(error) for text in ("out of memory", "allocate memory")):
        return _out_of_memory(trainer)
    return None


def _out_of_memory(trainer: "RunTrainer") -> str:
    data = trainer.folder.config["data"]
    total = data["global_batch_size"]
    per_rank = math.ceil(total / trainer.world_size)
    rows = math.ceil(per_rank / math.ceil(per_rank / data["batch_size"]))
    options = []
    if rows > 1:
        options.append(f"data.batch_size={rows // 2} (more micro-batches)")
    if not trainer.folder.config["model"]["activation_checkpointing"]:
        options.append("model.activation_checkpointing=true (recompute the blocks)")
    if "step" in trainer.module.paths:
        options.append("model.cuda_graph=false (its memory serves nothing else)")
    advice = "One row does not fit. Lower data.seq_len, or choose a smaller model."
    if options:
        advice = f"To keep the same global batch of {total} rows, add {' or '.join(options)}."
    resume = f"\n{trainer.folder.how_to_resume()}" if trainer.folder.saved_step else ""
    return (
        f"Out of memory on {trainer.strategy.root_device} at step {trainer.global_step + 1}, with micro-batches of "
        f"{rows} x {data['seq_len']} tokens.\n{advice}{resume}"
    )
