"""The endless training loader, whose workers outlive the signals that ask a run to save and stop."""

import atexit
import itertools
import multiprocessing
import signal
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

STOP_SIGNALS = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}


class StepSampler:
    """Step numbers without end, from whatever `first_step` returns when iteration starts."""

    def __init__(self, first_step: Callable[[], int]) -> None:
        self.first_step = first_step

    def __iter__(self) -> Iterator[int]:
        yield from itertools.count(self.first_step())


class StepLoader(DataLoader[Any]):
    def __iter__(self) -> Any:
        if not self.num_workers:
            return super().__iter__()
        context = self.multiprocessing_context or multiprocessing
        if context.get_start_method() != "fork":
            with _stop_signals_blocked():
                resource_tracker.ensure_running()  # starting it unblocks signals, so it must not start below
        # Workers inherit the mask. Unlike a `worker_init_fn`, it covers the seconds that a spawned one takes to start.
        with _stop_signals_blocked():
            iterator = super().__iter__()
        # At exit Python sends its children SIGTERM and waits for them, which would be for ever.
        atexit.register(_stop_workers, weakref.ref(iterator), getattr(iterator, "_workers", []))
        return iterator


def step_loader(steps: Dataset[Any], first_step: Callable[[], int], num_workers: int, pin_memory: bool) -> StepLoader:
    return StepLoader(
        steps,
        batch_size=None,
        sampler=StepSampler(first_step),
        num_workers=num_workers,
        pin_memory=pin_memory,
        generator=torch.Generator(),  # or starting the loader would draw from the global random state
    )


@contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _stop_workers(reference: weakref.ref[Any], workers: list[Any]) -> None:
    if (iterator := reference()) is not None:
        iterator._shutdown_workers()
    for worker in workers:  # an iterator that was collected with an error's traceback could no longer reach them
        worker.kill()
