"""Logs, plots, samples, the terminal and W&B can neither end a run nor make its ranks wait."""

import functools
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from capstan.refusal import Refusal, say
from data.errors import first_line
from model.backends.sharding import others_wait

Kind = TypeVar("Kind", bound=type)


class SharedJobFailed(RuntimeError):
    """A side job failed on this rank while the others needed its shards."""


class SideJob:
    """Calls functions, at once or on its own thread. A failure is a warning, and only the first one is printed.

    The exception is a failure in code that the ranks of a sharded run go through `together`, which ends the run.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.failed = False
        self._calls: queue.SimpleQueue[Callable[[], Any] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def call(self, function: Callable[..., Any], *arguments: Any, **named: Any) -> None:
        try:
            function(*arguments, **named)
        except Refusal:
            raise
        except Exception as error:
            failure = f"{self.name} failed ({type(error).__name__}: {first_line(error)})"
            if others_wait(error):
                raise SharedJobFailed(failure) from error
            if not self.failed:
                say(f"Warning: {failure}. The run goes on.")
            self.failed = True

    def submit(self, function: Callable[..., Any], *arguments: Any, **named: Any) -> None:
        """Call it in the background, after what was submitted before."""
        self._calls.put(functools.partial(self.call, function, *arguments, **named))
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, name=self.name, daemon=True)
            self._thread.start()

    @property
    def backlog(self) -> int:
        return self._calls.qsize()

    def finish(self, seconds: float | None = None) -> bool:
        """Wait for what was submitted. False if the time ran out."""
        thread, self._thread = self._thread, None
        if thread:
            self._calls.put(None)
            thread.join(seconds)
        return not (thread and thread.is_alive())

    def _work(self) -> None:
        for call in iter(self._calls.get, None):
            call()


def side_job(name: str) -> Callable[[Kind], Kind]:
    """Make each `on_...` hook of a callback go through the callback's own SideJob, which is its `job`."""

    def guard(hook: Callable[..., None]) -> Callable[..., None]:
        return functools.wraps(hook)(lambda self, *arguments, **named: self.job.call(hook, self, *arguments, **named))

    def decorate(kind: Any) -> Any:
        for key, hook in list(vars(kind).items()):
            if key.startswith("on_"):
                setattr(kind, key, guard(hook))
        kind.job = functools.cached_property(lambda self: SideJob(name))
        kind.job.__set_name__(kind, "job")
        return kind

    return decorate
