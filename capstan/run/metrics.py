"""Carry a step's figures from the device to the host without making the device wait."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from lightning.pytorch.loggers import Logger
from torch import Tensor

from capstan.run.storage.logs import Row as Row


class Smoothed:
    """A running mean of a loss. It follows the first, falling values closely, and later spans about 20 of them."""

    def __init__(self) -> None:
        self.value, self._count = math.nan, 0

    def add(self, loss: float) -> float:
        if math.isfinite(loss):
            self._count += 1
            share = max(0.05, 4 / (self._count + 3))
            self.value = loss if self._count == 1 else self.value + share * (loss - self.value)
        return self.value


class MetricQueue(Logger):
    """Gathers the values of the current step into one row, and hands rows out once their copy has arrived.

    It is the trainer's last logger, so what a callback sends to each logger joins the row, as does `self.log`.
    """

    name = "lightning_logs"  # ModelCheckpoint's default folder is named after the first logger
    version = 0

    def __init__(self) -> None:
        super().__init__()
        self.current: dict[str, Tensor | float] = {}
        self.sent_to_all: set[str] = set()  # keys that the other loggers get from the callback itself
        self._copies: deque[tuple[Row, list[str], Tensor, torch.cuda.Event | None]] = deque()

    def log_metrics(self, metrics: Mapping[str, Tensor | float], step: int | None = None) -> None:
        self.current.update(metrics)
        self.sent_to_all.update(metrics)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """The config is in config.yaml."""

    def close_row(self, step: int, metrics: Mapping[str, Tensor | float], device: torch.device) -> None:
        row: Row = {"step": step, **metrics, **self.current} | {"step": step}
        self.current = {}
        row |= {key: value.item() for key, value in row.items() if isinstance(value, Tensor) and value.is_cpu}
        keys = [key for key, value in row.items() if isinstance(value, Tensor)]
        values, done = torch.stack([row[key].detach().float() for key in keys]) if keys else torch.empty(0), None
        if device.type == "cuda":
            values = values.to("cpu", non_blocking=True)  # into pinned memory
            done = torch.cuda.Event()
            done.record()
        self._copies.append((row, keys, values, done))

    def arrived(self, wait: bool) -> Iterator[Row]:
        while self._copies:
            row, keys, values, done = self._copies[0]
            if done is not None and not done.query():
                if not wait:
                    return
                done.synchronize()
            self._copies.popleft()
            yield row | dict(zip(keys, values.tolist(), strict=True))
