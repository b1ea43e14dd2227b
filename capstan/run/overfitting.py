"""Warn of overfitting: before a run, from its passes over the data, and after it, from its validation losses."""

from dataclasses import dataclass

CLEARLY_WORSE = 1.02  # times the best validation loss
MOST_PASSES_WITH_TABLES = 2


@dataclass(frozen=True)
class Best:
    """A run's lowest validation loss. Step 0 means that it has none yet."""

    step: int = 0
    loss: float = float("inf")


def clearly_worse(loss: float, best_loss: float) -> bool:
    return loss > CLEARLY_WORSE * best_loss


def table_warning(passes: float) -> str | None:
    """For a model with value embeddings."""
    if round(passes, 1) <= MOST_PASSES_WITH_TABLES:
        return None
    return (
        f"Warning: in {passes:.1f} passes, the lookup tables (model.attention.value_embeddings) will learn the text by "
        "heart.\nUse experiment=auto, which sizes and regularises a run for its data, or set epochs=2."
    )


def closing_remark(loss: float, best: Best, passes: float, best_is_kept: bool, is_auto: bool = False) -> str | None:
    """For a run that has ended at this validation loss."""
    if not clearly_worse(loss, best.loss):
        return None
    rise = f"val/loss rose from {best.loss:.4f} at step {best.step} to {loss:.4f}"
    if passes > 1:
        last_resort = "use experiment=auto, which sizes and regularises a run for its data"
        if is_auto:
            last_resort = "raise model.dropout"
        lines = [
            f"Warning: the run overfitted. In {passes:.1f} passes over the data, {rise}.",
            f"Add text, set fewer epochs, or {last_resort}.",
        ]
    else:
        lines = [f"Warning: {rise}.", "Lower optim.lr, or check that the validation text is like the training text."]
    if best_is_kept:
        lines.append(f"Add best=true to any command to use the weights of step {best.step}, in checkpoints/best.ckpt.")
    return "\n".join(lines)
