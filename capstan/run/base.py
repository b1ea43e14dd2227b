"""The hooks that this recipe's trainer adds to Lightning's."""

from typing import TYPE_CHECKING

from lightning.pytorch import Callback

from capstan.run.metrics import Row

if TYPE_CHECKING:
    from capstan.run.trainer import RunTrainer


class RunCallback(Callback):
    """A Lightning callback with four more hooks. Plain Lightning callbacks work beside it."""

    def on_step_end(self, trainer: "RunTrainer") -> None:
        """On every rank, after an optimizer step and any validation that follows it."""

    def complete_row(self, trainer: "RunTrainer", row: Row) -> None:
        """On rank 0: add host-side values to a row that has arrived from the device."""

    def on_row(self, trainer: "RunTrainer", row: Row) -> None:
        """On rank 0: a finished row. On a GPU it may come a step or two after its own."""

    def on_close(self, trainer: "RunTrainer", exit_code: int) -> None:
        """On rank 0, however the run ends, if it came as far as `on_fit_start`."""
