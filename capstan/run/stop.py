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
from capstan.run.parallel.lifelines import Lifelines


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
        self._lifelines: Lifelines | None = None

    def listen(self, timeout: timedelta | None = None) -> None:
        if dist.is_available() and dist.is_initialized():
            # On the CPU, so that agreeing never waits for a GPU.
            self._group = dist.new_group(backend="gloo", timeout=timeout)
            self._lifelines = Lifelines(self._group)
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

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        """Rank `src`'s `obj`, on every rank. Unlike Lightning's, it does not wait for the GPU."""
        shared = [obj]
        if self._group is not None:
            dist.broadcast_object_list(shared, src, self._group)
        return shared[0]

    def barrier(self) -> None:
        if self._group is not None:
            dist.barrier(self._group)

    def lost_rank(self) -> int | None:
        """The first rank that this one has seen die."""
        if self._lifelines is None or not self._lifelines.lost:
            return None
        return self._lifelines.lost[0]

    def leave(self, has_children: bool) -> None:
        """Wait until all ranks are done, and destroy their groups, unless a program goes on using them.

        torchrun and srun end all ranks once one has exited non-zero. NCCL's groups can only be destroyed by all ranks
        at once, so that must come before a rank waits for its children to exit.
        """
        if self._lifelines is None:
            return
        ending = self.gather(has_children or exits_after_the_run.is_set())
        self._lifelines.release()
        if any(ending):
            dist.destroy_process_group()

    def close(self) -> None:
        """Once one rank has exited, srun sends the others SIGTERM. That must not replace a stopped run's exit code."""
        leaving = self.signal and exits_after_the_run.is_set()
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_IGN if leaving and number != signal.SIGINT else handler)
        self._previous = {}
        self._group = self._lifelines = None

    def _on_signal(self, number: int, _frame: object) -> None:
        if number == signal.SIGINT:
            if self._first_interrupt is None:
                self._first_interrupt = time.monotonic()
                with suppress(OSError):  # Ctrl-C ends a `| tee` too. Not `print`: this may have interrupted one.
                    os.write(2, b"\nStopping after this step. Ctrl-C again quits without saving.\n")
            elif time.monotonic() - self._first_interrupt > 1:  # one Ctrl-C comes twice: direct, and from a parent
                raise KeyboardInterrupt
        self.received = self.received or number
