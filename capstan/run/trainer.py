"""Lightning's Trainer, set up for a run that is counted in optimizer steps and can stop at any of them."""

import atexit
import math
import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.loops import _TrainingEpochLoop
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.nn.parallel import DistributedDataParallel

from capstan.refusal import Refusal
from capstan.run.base import RunCallback
from capstan.run.checkpoint_io import read_checkpoint, write_checkpoint
from capstan.run.failures import explain, require_progress
from capstan.run.folder import RunFolder
from capstan.run.metrics import MetricQueue
from capstan.run.stop import StepRequests, Stopped
from model.module import LanguageModel


class RunTrainer(Trainer):
    """After each step: validate if due, close the step's row of metrics, agree on stopping, then save."""

    log_every_n_steps: int
    _default_root_dir: str

    def __init__(
        self,
        folder: RunFolder,
        callbacks: Sequence[Callback],
        environment: ClusterEnvironment,
        *,
        strategy: str,
        **arguments: Any,
    ) -> None:
        self.folder, self.metrics, self.requests = folder, MetricQueue(), StepRequests()
        self.save_after = math.inf  # time.monotonic() at which a checkpoint is due on rank 0's clock
        self.validated = False  # at this step
        self.paused = False  # since the last step: validation or a checkpoint took time that is not training
        self.step_ended = 0.0  # time.perf_counter() when the loop went to fetch the next batch
        self._hooks = [callback for callback in callbacks if isinstance(callback, RunCallback)]
        ddp = _BlockwiseDDP(gradient_as_bucket_view=True, find_unused_parameters=strategy.endswith("true"))
        super().__init__(
            strategy="auto" if strategy == "auto" else ddp,
            callbacks=[_Setup(), *callbacks],
            logger=self.metrics,
            plugins=[_AtomicIO(folder), environment],
            max_epochs=-1,
            check_val_every_n_epoch=None,
            use_distributed_sampler=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **{"num_sanity_val_steps": 0, **arguments},
        )
        self.fit_loop.epoch_loop = _StepLoop(self, self.min_steps, self.max_steps)
        # Lightning's SIGTERM handler exits with 0, and starts a collective wherever the signal finds a rank.
        self._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]

    @property
    def module(self) -> LanguageModel:
        return self.lightning_module  # type: ignore[return-value]

    @property
    def at_last_step(self) -> bool:
        return self.global_step >= self.max_steps or self.should_stop

    def run(self, module: LanguageModel, data: LightningDataModule) -> float:
        """Fit, and return the last validation loss. A stop exits with 128 + the signal's number."""
        exit_code = 1
        try:
            self.fit(module, datamodule=data, ckpt_path=self.folder.resumed_from, weights_only=True)
            exit_code = 0
        except Stopped:
            exit_code = 128 + self.requests.signal
        except Exception as error:
            if message := explain(error, self):
                raise Refusal(message) from error
            raise
        finally:
            self._close(exit_code)
        if exit_code:
            raise SystemExit(exit_code)
        return self.folder.latest.get("val/loss", math.nan)

    def end_step(self) -> None:
        step, module = self.global_step, self.module
        if self.validated:
            self.metrics.log_metrics(module.validation_metrics)
            self.paused = True
        if not self.is_global_zero:
            self.metrics.current.clear()
        elif self.metrics.current or step % self.log_every_n_steps == 0 or self.at_last_step:
            self.metrics.close_row(step, module.step_metrics, module.device)
        self.deliver_rows(wait=self.validated or self.at_last_step)
        if self.validated and self.is_global_zero:
            self.folder.write_summary(self)
        self.requests.agree(save=self.is_global_zero and time.monotonic() >= self.save_after)
        for callback in self._hooks:
            callback.on_step_end(self)
        if self.requests.signal and not self.at_last_step:
            self.deliver_rows(wait=True)
            raise Stopped
        self.validated = False
        self.step_ended = time.perf_counter()

    def deliver_rows(self, wait: bool) -> None:
        for row in self.metrics.arrived(wait):
            for callback in self._hooks:
                callback.complete_row(self, row)
            self.folder.latest |= row
            for callback in self._hooks:
                callback.on_row(self, row)
            require_progress(row, self)

    def _close(self, exit_code: int) -> None:
        # Lightning's watcher kills rank 0 when a rank that it started exits non-zero, even while it closes its files.
        watched = getattr(self.strategy.launcher, "procs", [])
        children = list(watched)
        watched.clear()
        orderly = exit_code != 1
        if not orderly:
            for child in children:
                child.kill()
            if self.world_size > 1:  # NCCL's own exit handler would wait for collectives that never finish
                atexit.register(os._exit, 1)
        try:
            if self.is_global_zero and self.folder.is_open:
                with ExitStack() as stack:  # runs them all, last added first, even if one fails
                    stack.callback(self.folder.close, self, exit_code)
                    for callback in reversed(self._hooks):
                        stack.callback(callback.on_close, self, exit_code)
        except OSError as error:
            print(f"Warning: could not finish writing {self.folder.path}: {error}", file=sys.stderr)
        if self.is_global_zero and exit_code > 1:
            name = signal.Signals(self.requests.signal).name
            print(f"Stopped by {name} at step {self.global_step}. {self.folder.how_to_resume()}", file=sys.stderr)
        if orderly:
            self.requests.barrier()  # torchrun and srun end all ranks once one has exited non-zero
        for child in children:
            child.wait()
        self.requests.close()


class _Setup(Callback):
    """What a run cannot do without, ahead of the callbacks that the config names."""

    def setup(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        trainer.requests.listen()
        trainer.folder.settle(trainer)

    def on_fit_start(self, trainer: Any, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            trainer.folder.open(trainer)

    def on_validation_end(self, trainer: Any, pl_module: LightningModule) -> None:
        trainer.validated = not trainer.sanity_checking

    def on_save_checkpoint(self, trainer: Any, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["capstan"] = trainer.folder.record(trainer)

    def on_load_checkpoint(self, trainer: Any, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # The step is all the position there is. Lightning's loop state would replay a validation, and ties the file
        # to Lightning's release.
        checkpoint.pop("loops", None)
        trainer.fit_loop.epoch_loop.start_at(checkpoint["global_step"])


class _StepLoop(_TrainingEpochLoop):
    trainer: RunTrainer

    def start_at(self, step: int) -> None:
        progress = self.manual_optimization.optim_step_progress.total
        progress.ready = progress.completed = self._batches_that_stepped = step

    def on_advance_end(self, data_fetcher: Any) -> None:
        super().on_advance_end(data_fetcher)
        self.trainer.end_step()

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        trainer = self.trainer
        return trainer.enable_validation and (
            self.global_step % trainer.val_check_interval == 0 or trainer.at_last_step
        )  # type: ignore[operator]

    def _broadcast_sigterm_tensor(self) -> None:
        """Lightning reads a flag back from the GPU before each step. `StepRequests` does that job on the CPU."""


class _BlockwiseDDP(DDPStrategy):
    def _setup_model(self, model: torch.nn.Module) -> DistributedDataParallel:
        # Compiled block by block, gradients already go out between blocks; Dynamo need not split the graphs further.
        torch._dynamo.config.optimize_ddp = False
        # Lightning builds this on a side stream, where every gradient would then be accumulated.
        return DistributedDataParallel(model, device_ids=self.determine_ddp_device_ids(), **self._ddp_kwargs)


class _AtomicIO(CheckpointIO):
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        write_checkpoint(checkpoint, Path(path))

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        checkpoint, self._folder.resumed = self._folder.resumed, None  # read and checked before the trainer was built
        return checkpoint or read_checkpoint(path)

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)
