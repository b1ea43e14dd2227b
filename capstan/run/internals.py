"""Everything that touches Lightning's private names. Read this file when Lightning is upgraded."""

import subprocess
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.loops import _TrainingEpochLoop
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, Strategy
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection, _ResultMetric
from torch.nn.parallel import DistributedDataParallel


class StepTrainer(Trainer):
    """A Trainer whose position is its step, which ends each step with `end_step` and leaves signals alone."""

    log_every_n_steps: int

    def __init__(self, **arguments: Any) -> None:
        super().__init__(min_epochs=0, max_epochs=-1, check_val_every_n_epoch=None, **arguments)
        self.fit_loop.epoch_loop = _StepLoop(self, self.min_steps, self.max_steps)
        # Lightning's SIGTERM handler exits with 0, and starts a collective wherever the signal finds a rank.
        self._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
        # Lightning would read each value back from the GPU before it hands them to the loggers.
        self._logger_connector.log_metrics = lambda metrics, step=None: self.collect(metrics)  # type: ignore[method-assign]

    def collect(self, metrics: Mapping[str, Any]) -> None:
        """What `self.log` has for the loggers, still on its device."""

    def end_step(self) -> None:
        """After an optimizer step and any validation that follows it."""

    @property
    def at_last_step(self) -> bool:
        return self.global_step >= self.max_steps or (self.should_stop and self.fit_loop._can_stop_early)

    def start_at(self, step: int) -> None:
        loop = self.fit_loop.epoch_loop
        progress = loop.manual_optimization.optim_step_progress.total
        progress.ready = progress.completed = loop._batches_that_stepped = step

    def validated_decoder(self) -> Any:
        """The whole decoder as checkpoints have it, which may be an average. Every rank must call this."""
        for callback in self.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, WeightAveraging) and callback._average_model is not None:
                return callback._average_model.module.decoder
        return self.lightning_module.whole_decoder()  # type: ignore[operator]

    def set_root_dir(self, path: str) -> None:
        self._default_root_dir = path

    def take_children(self) -> list[subprocess.Popen[bytes]]:
        """The ranks that this process started. Lightning's watcher would kill it as soon as one exits non-zero."""
        watched = getattr(self.strategy.launcher, "procs", [])
        children = list(watched)
        watched.clear()
        return children


class _StepMetric(_ResultMetric):
    """At each `self.log`, Lightning searches the metric for tensors to move. That takes a sixth of the host's step."""

    moved_to: object = None

    def to(self, device: Any, *args: Any, **kwargs: Any) -> _ResultMetric:
        if device != self.moved_to or not self.is_tensor or self.meta.on_epoch:
            super().to(device, *args, **kwargs)
            self.moved_to = device
        return self


class _StepResults(_ResultCollection):
    def __setitem__(self, key: str, metric: _ResultMetric) -> None:
        metric.__class__ = _StepMetric
        super().__setitem__(key, metric)


class _StepLoop(_TrainingEpochLoop):
    trainer: StepTrainer

    def __init__(self, trainer: StepTrainer, min_steps: int | None, max_steps: int) -> None:
        super().__init__(trainer, min_steps, max_steps)
        self._results = _StepResults(training=True)

    def on_advance_end(self, data_fetcher: Any) -> None:
        super().on_advance_end(data_fetcher)
        self.trainer.end_step()

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        trainer: Any = self.trainer
        due = self.global_step % trainer.val_check_interval == 0
        return trainer.enable_validation and (due or trainer.at_last_step)

    def _broadcast_sigterm_tensor(self) -> None:
        """Lightning reads a flag back from the GPU before each step. `StepRequests` does that job on the CPU."""


class MainStreamDDP(DDPStrategy):
    """Lightning builds DDP on a side stream, where every gradient would then be accumulated."""

    def _setup_model(self, model: torch.nn.Module) -> DistributedDataParallel:
        return DistributedDataParallel(model, device_ids=self.determine_ddp_device_ids(), **self._ddp_kwargs)


class DataParallelMesh(ModelParallelStrategy):
    """By default Lightning makes the devices of a node tensor-parallel."""

    def setup_environment(self) -> None:
        self._data_parallel_size, self._tensor_parallel_size = self.num_nodes * self.num_processes, 1
        super().setup_environment()


def has_unsent_gradients(model: DistributedDataParallel) -> bool:
    """Whether the backward pass that has just ended left one of DDP's buckets unfilled."""
    try:
        model._check_reducer_finalized()
    except RuntimeError:
        return True
    return False


def timeout_of(strategy: Strategy) -> timedelta | None:
    """How long its ranks wait for each other."""
    return getattr(strategy, "_timeout", None)


def forks_ranks(strategy: DDPStrategy) -> bool:
    """Whether it starts ranks with `multiprocessing` and not from the command line."""
    return strategy._start_method != "popen"
