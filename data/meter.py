"""Progress with the time left, on standard error."""

import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from data.errors import say

LOG_EVERY_SECONDS = 30


class Meter(Progress):
    """A bar on a terminal, and a line now and then in a log."""

    def __init__(self) -> None:
        console = Console(stderr=True)
        columns = BarColumn(), TextColumn("{task.description}")
        super().__init__(*columns, console=console, transient=True, disable=not console.is_terminal)
        self.bar = self.add_task("", total=1)
        self.first: tuple[float, float] | None = None
        self.logged = time.monotonic()

    def __enter__(self) -> "Meter":
        super().__enter__()
        return self

    def show(self, share: float, text: str) -> None:
        now = time.monotonic()
        began, began_share = self.first = self.first or (now, share)
        if began_share < share <= 1:
            text += f", {timedelta(seconds=round((now - began) * (1 - share) / (share - began_share)))} left"
        self.update(self.bar, completed=share, description=text)
        if self.disable and now - self.logged >= LOG_EVERY_SECONDS:
            say(text)
            self.logged = now
