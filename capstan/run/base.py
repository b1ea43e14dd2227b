"""What a callback of this recipe builds on: five more hooks than Lightning's, and a check of its settings."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from lightning.pytorch import Callback

from capstan.refusal import Refusal
from capstan.run.metrics import Row
from capstan.run.side_jobs import SideJob
from model import settings

Init = TypeVar("Init", bound=Callable[..., None])


class RunCallback(Callback):
    """`trainer` is a `RunTrainer`. Plain Lightning callbacks work beside it."""

    job: SideJob  # of a class marked `@side_job`

    def on_before_row(self, trainer: Any) -> None:
        """On every rank, after a step and any validation, while `trainer.collect` still adds to that step's row."""

    def on_step_end(self, trainer: Any) -> None:
        """On every rank, after an optimizer step and any validation that follows it."""

    def complete_row(self, trainer: Any, row: Row) -> None:
        """On rank 0: add host-side values to a row of metrics that has arrived from the device."""

    def on_row(self, trainer: Any, row: Row) -> None:
        """On rank 0: a finished row. On a GPU it may come a step or two after its own."""

    def on_close(self, trainer: Any, exit_code: int) -> None:
        """On rank 0, however the run ends, if it came as far as `on_fit_start`."""


def require(key: str, value: Any, kind: Any) -> None:
    try:
        settings.require(key, value, kind)
    except settings.SettingError as error:
        raise Refusal(str(error)) from None


def checked(group: str) -> Callable[[Init], Init]:
    """Hold the arguments of an `__init__` to their annotations. `group` is where they stand in the config."""

    def decorate(init: Any) -> Any:
        @functools.wraps(init)
        def checking(*arguments: Any, **named: Any) -> None:
            for name, value in inspect.signature(init).bind(*arguments, **named).arguments.items():
                require(f"{group}.{name}", value, init.__annotations__.get(name, Any))
            init(*arguments, **named)

        return checking

    return decorate
