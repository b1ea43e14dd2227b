"""Lightning's Trainer, set up for a run that is counted in optimizer steps and can stop at any of them."""

import atexit
import math
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningDataModule, LightningModule
from lightning.pytorch.callbacks import Checkpoint, ProgressBar, Timer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.strategies import Strategy

from capstan.refusal import Refusal, say
from capstan.run import exits_after_the_run
from capstan.run.average import WeightAverage
from capstan.run.base import RunCallback
from capstan.run.failures import explain, require_progress
from capstan.run.folder import RunFolder, passes
from capstan.run.internals import StepTrainer, timeout_of
from capstan.run.length import TimeBudget, validation_interval
from capstan.run.metrics import MetricQueue, Row
from capstan.run.overfitting import Best, closing_remark
from capstan.run.parallel.agreement import compare_backends
from capstan.run.parallel.ranks import Children
from capstan.run.parallel.strategy import choose_strategy
from capstan.run.side_jobs import SideJob
from capstan.run.stop import StepRequests, Stopped
from capstan.run.storage.saver import Saver
from model.backends.private import stop_compile_workers
from model.module import LanguageModel

# These leave the summary when a later row lacks them: a resume may switch the sampled softmax off, for one.
_OF_SOME_ROWS = (
    "train/sampled_softmax",
    "train/dropped_targets",
    "perf/estimated_steps",
    "val/loss_of_latest",
    "val/loss_of_average",
)


class RunTrainer(StepTrainer):
    """After each step: validate if due, close the step's row of metrics, agree on stopping, then save."""

    callbacks: list[Callback]
    datamodule: Any

    def __init__(
        self,
        folder: RunFolder,
        callbacks: Sequence[Callback],
        environment: ClusterEnvironment,
        *,
        strategy: str | Strategy,
        loggers: Sequence[Logger] = (),
        budget: TimeBudget | None = None,
        average: WeightAverage | None = None,
        **arguments: Any,
    ) -> None:
        self.folder = folder
        self.budget = budget
        self.average = average
        self.metrics = MetricQueue()
        self.requests = StepRequests()
        self.children = Children()
        self.saver = Saver(self)
        self._summaries = SideJob("summary.json")
        self._validation_rule = arguments.pop("val_check_interval", None)  # steps, "auto", or None for only the last
        self.save_after = math.inf  # time.monotonic() at which a checkpoint is due on rank 0's clock
        self.validated = False  # at this step
        self.paused = False  # since the last step: validation or a checkpoint took time that is not training
        self.step_ended = 0.0  # time.perf_counter() when the loop went to fetch the next batch
        callbacks = [*(own for own in (budget, average) if own), *callbacks]
        self._hooks = [callback for callback in callbacks if isinstance(callback, RunCallback)]
        super().__init__(
            strategy=choose_strategy(strategy),
            callbacks=[_Setup(), *callbacks],
            logger=[*loggers, self.metrics],
            plugins=[self.saver, environment],
            use_distributed_sampler=False,
            enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in callbacks),
            enable_progress_bar=any(isinstance(callback, ProgressBar) for callback in callbacks),
            enable_model_summary=False,
            val_check_interval=1,  # until `set_length`
            **{"num_sanity_val_steps": 0, **arguments},
        )

    @property
    def module(self) -> LanguageModel:
        return self.lightning_module  # type: ignore[return-value]

    @property
    def length_is_known(self) -> bool:
        """False while the time budget has only an estimate of the last step."""
        return not self.budget or self.budget.fixed or self.budget.most_steps == self.max_steps

    def set_length(self, steps: int) -> None:
        """Set the last step, which the schedule follows, and the interval between validations."""
        self.fit_loop.epoch_loop.max_steps = steps
        self.val_check_interval = self._validation_rule or steps
        if self._validation_rule == "auto":
            data = self.datamodule
            held_out = sum(int(held.documents.lengths.sum()) for held in data.validation.values())
            self.val_check_interval = validation_interval(steps, data.global_batch_size * data.seq_len, held_out)

    def validate_again(self) -> float:
        """After a step's validation, with other weights in the model. Every rank must call this."""
        self.validating = True
        self.fit_loop.epoch_loop.val_loop.run()
        self.training = True
        return self.module.validation_metrics["val/loss"]

    def validated_decoder(self) -> Any:
        if self.average:
            self.average.put_in_use()
        return super().validated_decoder()

    def run(self, module: LanguageModel, data: LightningDataModule) -> float:
        """Fit, and return the last validation loss. A stop exits with 128 + the signal's number."""
        exit_code = 1
        try:
            self.fit(module, datamodule=data, ckpt_path=self.folder.resumed_from, weights_only=True)
            if exits_after_the_run.is_set():  # the exit would, but now the last checkpoint's copy is being written
                stop_compile_workers()
            self.saver.check(wait=True)
            exit_code = 0
        except Stopped:
            exit_code = 128 + self.requests.signal
        except Exception as error:
            SideJob("the last checkpoint").call(self.saver.check, wait=True)
            if message := explain(error, self):
                raise Refusal(message) from error
            raise
        finally:
            self._close(exit_code)
        if exit_code:
            raise SystemExit(exit_code)
        return self.folder.latest.get("val/loss", math.nan)

    def collect(self, metrics: Mapping[str, Any]) -> None:
        """Add values to this step's row. Tensors stay on their device, so nothing waits."""
        self.metrics.current.update(metrics)

    def end_step(self) -> None:
        step, module = self.global_step, self.module
        for callback in self._hooks:
            callback.on_before_row(self)
        if self.validated and module.validation_metrics["val/loss"] < self.folder.best.loss:
            self.folder.best = Best(step, module.validation_metrics["val/loss"])
        if not self.is_global_zero:
            self.metrics.current.clear()
        elif self.metrics.current or self.at_last_step:
            self.metrics.close_row(step, module.step_metrics, module.device)
        self.deliver_rows(wait=self.validated or self.at_last_step)
        if self.validated and self.is_global_zero:
            self._summaries.call(self.folder.write_summary, self)
        self.requests.agree(save=self.is_global_zero and time.monotonic() >= self.save_after)
        for callback in self._hooks:
            callback.on_step_end(self)
        self.saver.check(wait=False)
        if self.requests.signal and not self.at_last_step:
            self.deliver_rows(wait=True)
            self.saver.check(wait=True)
            raise Stopped
        self.validated = False
        self.step_ended = time.perf_counter()

    def deliver_rows(self, wait: bool) -> None:
        for row in self.metrics.arrived(wait):
            for callback in self._hooks:
                callback.complete_row(self, row)
            for key in _OF_SOME_ROWS:
                self.folder.latest.pop(key, None)
            self.folder.latest |= row
            self.progress_bar_metrics.update({"train/loss": row["train/loss"]} if row["step"] else {})
            for callback in self._hooks:
                callback.on_row(self, row)
            self.send_to_loggers(row)
            if row["step"]:
                require_progress(row, self)

    def send_to_loggers(self, row: Row) -> None:
        values = {key: value for key, value in row.items() if key != "step" and key not in self.metrics.sent_to_all}
        self.each_logger(lambda logger: logger.log_metrics(values, step=row["step"]))
        self.each_logger(lambda logger: logger.save())

    def each_logger(self, action: Callable[[Logger], None]) -> None:
        """One that fails is dropped, since Lightning would call it too."""
        for logger in self.loggers[:-1]:
            job = SideJob(type(logger).__name__)
            job.call(action, logger)
            if job.failed:
                self.loggers.remove(logger)

    def save_checkpoint(self, filepath: Any, weights_only: bool | None = False, storage_options: Any = None) -> None:
        self.paused = True
        self.deliver_rows(wait=True)  # so that metrics.jsonl is never behind a checkpoint
        if self.average:
            self.average.put_in_use()
        super().save_checkpoint(filepath, weights_only, storage_options)

    def save_in_background(self, path: Path, then: Callable[[], None]) -> None:
        """Rank 0 may call this in place of `save_checkpoint`. Another thread writes the file, and calls `then`."""
        self.saver.then = then
        try:
            self.save_checkpoint(path)
        finally:
            self.saver.then = None

    def abandon(self, reason: str) -> None:
        """From another thread, just before it ends this process."""
        say(f"Error: {reason}\n{self.folder.how_to_resume()}")
        if self.is_global_zero:
            self.folder.write_summary(self, "failed")

    def _close(self, exit_code: int) -> None:
        orderly = exit_code != 1
        self.children.close(kill=not orderly)
        if not orderly and self.world_size > 1:  # NCCL's own exit handler would wait for collectives that never finish
            atexit.register(os._exit, 1)
        if self.is_global_zero and self.folder.is_open:
            self._report(exit_code)
        if orderly:
            self.requests.leave(has_children=bool(self.children.processes))
        self.children.wait()
        self.requests.close()

    def _report(self, exit_code: int) -> None:
        folder, step = self.folder, self.global_step
        cause = signal.Signals(self.requests.signal).name if exit_code > 1 else None
        left = [timer.time_remaining() for timer in self.callbacks if isinstance(timer, Timer)]
        if exit_code == 0 and step < self.max_steps and any(time is not None and time <= 0 for time in left):
            cause = "its time limit"
        self._summaries.call(folder.write_summary, self, "stopped" if cause else "failed" if exit_code else "finished")
        for callback in self._hooks:
            SideJob(f"closing {type(callback).__name__}").call(callback.on_close, self, exit_code)
        if cause:
            say(f"Stopped by {cause} at step {step}. {folder.how_to_resume()}")
        elif exit_code == 0:
            best_is_kept = (folder.path / "checkpoints" / "best.ckpt").is_file()
            loss = folder.latest.get("val/loss", math.nan)
            is_auto = "derived" in folder.config and "depth" not in folder.config
            if remark := closing_remark(loss, folder.best, passes(self, step), best_is_kept, is_auto):
                say(remark)
            keys = [key for key in ("train/loss", "val/loss", "val/bits_per_byte") if key in folder.latest]
            figures = ", ".join(f"{key} {folder.latest[key]:.4f}" for key in keys)
            if "train/sampled_softmax" in folder.latest:
                figures = figures.replace("train/loss", "sampled train/loss")
            say(f"Finished at step {step} with {figures}: {folder.path}", sys.stdout)


class _Setup(Callback):
    """What a run cannot do without, ahead of the callbacks that the config names."""

    def setup(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        trainer.requests.listen(timeout_of(trainer.strategy))
        trainer.strategy.broadcast = trainer.requests.broadcast  # Lightning's Timer calls it at every step
        trainer.children = Children(trainer.take_children())
        trainer.children.watch(trainer.abandon, trainer.requests.lost_rank)
        trainer.folder.settle(trainer)
        trainer.set_length(trainer.max_steps)
        trainer.set_root_dir(str(trainer.folder.path))

    def on_fit_start(self, trainer: Any, pl_module: LightningModule) -> None:
        compare_backends(trainer)
        if trainer.is_global_zero:
            trainer.folder.open(trainer)
            trainer.each_logger(lambda logger: logger.log_hyperparams(trainer.folder.config))

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            trainer.validated = trainer.paused = True
            trainer.folder.latest |= pl_module.validation_metrics  # ModelCheckpoint saves before the row is closed
        elif trainer.num_sanity_val_steps == math.inf and trainer.is_global_zero and not trainer.global_step:
            trainer.metrics.close_row(0, pl_module.validation_metrics, pl_module.device)  # trainer.validate_at_start
            trainer.deliver_rows(wait=True)

    def on_fit_end(self, trainer: Any, pl_module: LightningModule) -> None:
        if late := trainer.metrics.current:  # logged with `on_epoch=True`, or after the last row
            trainer.send_to_loggers({key: float(value) for key, value in late.items()} | {"step": trainer.global_step})

    def on_load_checkpoint(self, trainer: Any, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # The step is all the position there is. Lightning's loop state would replay a validation, and ties the file
        # to Lightning's release.
        checkpoint.pop("loops", None)
        for timer in (callback for callback in trainer.callbacks if isinstance(callback, Timer)):
            checkpoint.get("callbacks", {}).pop(timer.state_key, None)  # each process has the whole time again
        trainer.start_at(checkpoint["global_step"])
