"""Catch stop signals, and let all ranks act on them at the same step."""

import os
import signal
import threading
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from capstan.run import STOP_SIGNALS, exits_after_the_run


class Stopped(BaseException):
    """Raised on every rank at the step boundary after a stop signal, once any checkpoint is written."""


class StepRequests:
    """What some rank wants done at the next step boundary: stop (the signal's number), or save."""

    def __init__(self) -> None:
        self.signal = 0
        self.save = False
        self.received = 0  # by this rank
        self._first_interrupt: float | None = None
        self._previous: dict[int, Any] = {}
        self._group: Any = None

    def listen(self, timeout: timedelta | None = None) -> None:
        if dist.is_available() and dist.is_initialized():
            # On the CPU, so that agreeing never waits for a GPU.
            self._group = dist.new_group(backend="gloo", timeout=timeout)
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._on_signal) for number in STOP_SIGNALS}

    def agree(self, save: bool) -> None:
        """Set `signal` and `save` to the same values on every rank."""
        flags = [self.received, int(save)]
        if self._group is not None:
            shared = torch.tensor(flags)
            dist.all_reduce(shared, dist.ReduceOp.MAX, self._group)
            flags = shared.tolist()
        self.signal, self.save = flags[0], bool(flags[1])

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, on every rank."""
        if self._group is None:
            return [value]
        values = [None] * dist.get_world_size()
        dist.all_gather_object(values, value, self._group)
        return values

    def barrier(self) -> None:
        if self._group is not None:
            dist.barrier(self._group)

    def close(self) -> None:
        """Once one rank has exited, srun sends the others SIGTERM. That must not replace a stopped run's exit code."""
        leaving = self.signal and exits_after_the_run.is_set()
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_IGN if leaving and number != signal.SIGINT else handler)
        self._previous, self._group = {}, None

    def _on_signal(self, number: int, _frame: object) -> None:
        if number == signal.SIGINT:
            if self._first_interrupt is None:
                self._first_interrupt = time.monotonic()
                with suppress(OSError):  # Ctrl-C ends a `| tee` too. Not `print`: this may have interrupted one.
                    os.write(2, b"\nStopping after this step. Ctrl-C again quits without saving.\n")
            elif time.monotonic() - self._first_interrupt > 1:  # one Ctrl-C comes twice: direct, and from a parent
                raise KeyboardInterrupt
        self.received = self.received or number
