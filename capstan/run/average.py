"""`trainer.average_weights`: a running average of the weights."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

import torch
from torch import Tensor

from capstan.refusal import say
from capstan.run.base import RunCallback, require
from model.backends.private import lerp_each
from model.backends.sharding import gather, local, own_rows
from model.settings import Rule

if TYPE_CHECKING:
    from capstan.run.trainer import RunTrainer

Span = Annotated[float, Rule("a share of the steps so far, above 0 and up to 1", gt=0, le=1)]


class WeightAverage(RunCallback):
    """After step s, `average += (weights - average) / max(1, span * s)`. That needs no knowledge of the run's length.

    For validation, samples and checkpoints, the average trades places with the weights until the next step. With
    `if_better` that happens only after the last step, and only if the average validates better.

    A checkpoint has the set in use as its `state_dict`, and the other as `average_weights` or `latest_weights`.
    """

    def __init__(self, mode: bool | Literal["if_better"], span: float) -> None:
        require("trainer.average_weights", mode, bool | Literal["if_better"])
        require("trainer.average_span", span, Span)
        self.always = mode is True
        self.span = span
        self._in_use = False  # whether the model holds the average
        self._weights: dict[str, Tensor] = {}
        self._others: list[Tensor] = []  # the set that the model does not hold: this rank's rows of it
        self._saved: dict[str, Tensor] = {}

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._saved = checkpoint.get("average_weights", {})

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._weights = {name: weight for name, weight in pl_module.named_parameters() if weight.requires_grad}
        self._others = [rows.detach().clone() for rows in self._rows()]
        for (name, weight), average in zip(self._weights.items(), self._others, strict=True):
            if name in self._saved:
                average.copy_(own_rows(self._saved[name], weight))
        self._saved = {}

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._in_use:
            self._swap()

    @torch.no_grad()
    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        lerp_each(self._others, self._rows(), 1 / max(1, self.span * trainer.global_step))

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self.put_in_use()

    def put_in_use(self) -> None:
        """Unless only the end of the run decides."""
        if self.always and self._others and not self._in_use:
            self._swap()

    def on_before_row(self, trainer: "RunTrainer") -> None:
        if self.always or not (trainer.at_last_step and trainer.validated):
            return
        latest = trainer.module.validation_metrics["val/loss"]
        self._swap()
        average = trainer.validate_again()
        if not average < latest:
            self._swap()
            trainer.validate_again()  # so that Lightning's metrics and its callbacks end with these weights too
        trainer.collect({"val/loss_of_latest": latest, "val/loss_of_average": average})
        if trainer.is_global_zero:
            kept = "the average" if self._in_use else "the latest"
            say(f"val/loss is {latest:.4f} for the latest weights and {average:.4f} for their average. Keeping {kept}.")

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        pairs = zip(self._weights.values(), self._others, strict=True)
        whole = {weight: gather(rows, weight) for weight, rows in pairs}
        named = pl_module.named_parameters(remove_duplicate=False)  # as in `state_dict`, a shared weight has each name
        key = "latest_weights" if self._in_use else "average_weights"
        checkpoint[key] = {name: whole[weight] for name, weight in named if weight in whole}

    def _rows(self) -> list[Tensor]:
        return [local(weight) for weight in self._weights.values()]

    @torch.no_grad()
    def _swap(self) -> None:
        """In place, since the optimizer and a CUDA graph hold on to the weights."""
        for rows, other in zip(self._rows(), self._others, strict=True):
            held = rows.clone()
            rows.copy_(other)
            other.copy_(held)
        self._in_use = not self._in_use


def restore_latest_weights(checkpoint: dict[str, Any]) -> None:
    """Prepare a checkpoint for a resume, which never trains on from the average."""
    latest = checkpoint.pop("latest_weights", None)
    if latest:
        checkpoint["average_weights"] = {name: checkpoint["state_dict"][name] for name in latest}
        checkpoint["state_dict"].update(latest)
