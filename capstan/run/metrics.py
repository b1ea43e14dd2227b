"""Carry a step's figures from the device to the host without making the device wait."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch.loggers import Logger
from torch import Tensor

Row = dict[str, Any]  # "step", and a number for each metric


@dataclass
class _Copy:
    row: Row
    keys: list[str]
    values: Tensor
    done: torch.cuda.Event | None


class MetricQueue(Logger):
    """Gathers the values of the current step into one row, and hands rows out once their copy has arrived.

    It is the trainer's logger, so `self.log` and `trainer.logger.log_metrics` both add to the row. The second takes
    0-d tensors as they are, where the first waits for them.
    """

    name = "metrics"
    version = 0

    def __init__(self) -> None:
        super().__init__()
        self.current: dict[str, Tensor | float] = {}
        self._copies: deque[_Copy] = deque()

    def log_metrics(self, metrics: Mapping[str, Tensor | float], step: int | None = None) -> None:
        self.current.update((key, value) for key, value in metrics.items() if key != "epoch")

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """The config goes to config.yaml and to W&B directly."""

    def close_row(self, step: int, metrics: Mapping[str, Tensor | float], device: torch.device) -> None:
        row: Row = {"step": step, **metrics, **self.current}
        self.current = {}
        keys = [key for key, value in row.items() if isinstance(value, Tensor)]
        values, done = torch.stack([row[key].detach().to(device, torch.float32) for key in keys]), None
        if device.type == "cuda":
            values = values.to("cpu", non_blocking=True)  # into pinned memory
            done = torch.cuda.Event()
            done.record()
        self._copies.append(_Copy(row, keys, values, done))

    def arrived(self, wait: bool) -> Iterator[Row]:
        while self._copies:
            copy = self._copies[0]
            if copy.done is not None and not copy.done.query():
                if not wait:
                    return
                copy.done.synchronize()
            self._copies.popleft()
            yield copy.row | dict(zip(copy.keys, copy.values.tolist(), strict=True))
