"""Callbacks that do to a run, at an exact step, what the world does at any step."""

import math
import os
import resource
import threading
import time
from contextlib import suppress

import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger

from callbacks.samples import Samples


class AtStep(Callback):
    """Acts in the middle of steps `step` to `last`: after their first backward, on one rank."""

    def __init__(self, step, last=None, rank=0, **settings):
        self.steps, self.rank, self.done = range(step, (last or step) + 1), rank, None
        vars(self).update(settings)

    def on_after_backward(self, trainer, module):
        step = trainer.global_step + 1
        if step in self.steps and step != self.done and trainer.global_rank == self.rank:
            self.done = step
            self.act(trainer, module)


class SendSignal(AtStep):
    group = False

    def act(self, trainer, module):
        os.killpg(0, self.number) if self.group else os.kill(os.getpid(), self.number)


class WaitForSignal(AtStep):
    def act(self, trainer, module):
        (trainer.folder.path / "waiting").touch()
        while not trainer.requests.received:
            time.sleep(0.01)


class ScaleGradient(AtStep):
    def act(self, trainer, module):
        module.decoder.embedding.weight.grad.mul_(self.factor)


class Crash(AtStep):
    def act(self, trainer, module):
        raise RuntimeError("a planted bug")


class ExhaustMemory(AtStep):
    def act(self, trainer, module):
        torch.empty(2**50, dtype=torch.uint8, device=module.device)


class FillDisk(AtStep):
    """The system refuses to write past 100 kB of any file, which is less than a checkpoint."""

    def act(self, trainer, module):
        self.before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, self.before[1]))

    def on_exception(self, trainer, module, exception):
        resource.setrlimit(resource.RLIMIT_FSIZE, self.before)


class Wreck(AtStep):
    def act(self, trainer, module):
        module.decoder.norm.weight.data.add_(30)


class Dawdle(Callback):
    """A slow first step, as when compiling; slow validations and saves; and `each` seconds in every step."""

    def __init__(self, each, pause):
        self.each, self.pause = each, pause

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        time.sleep(self.each if trainer.global_step else self.pause)

    def on_validation_start(self, trainer, module):
        time.sleep(self.pause)

    def on_save_checkpoint(self, trainer, module, checkpoint):
        time.sleep(self.pause)


class Observe(Callback):
    """Logs through `self.log`, as a user's callback would."""

    def on_after_backward(self, trainer, module):
        self.autocast = torch.is_autocast_enabled(module.device.type)

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        module.log("seen/autocast", float(self.autocast))
        module.log("seen/micro_batches", float(len(batch["inputs"])))
        module.log("seen/padding", (batch["document_ids"] == 0).float().mean())
        module.log("seen/random", torch.rand(()))
        for number, group in enumerate(g for part in module.optimizer.parts for g in part.param_groups):
            module.log(f"seen/log_lr_{number}", math.log(group["lr"]))


class ObserveBuckets(Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        module.log("seen/bucket_mib", trainer.model.bucket_bytes_cap / 2**20)


class Strict(Callback):
    """After step `after`, any compile raises; and so does any wait for the GPU outside validation and the last step."""

    def __init__(self, after):
        self.after, self.watched = after, 0

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_step >= self.after:
            torch.compiler.set_stance("fail_on_recompile")
            self.forbid_syncs(trainer.global_step + 1 < trainer.max_steps)
            self.watched += 1
            for logger in trainer.loggers:
                logger.log_metrics({"seen/strict_steps": self.watched})

    def forbid_syncs(self, forbid):
        if torch.cuda.is_available():
            torch.cuda.set_sync_debug_mode("error" if forbid else "default")

    def on_validation_start(self, trainer, module):
        self.forbid_syncs(False)

    def on_train_end(self, trainer, module):
        torch.compiler.set_stance("default")
        self.forbid_syncs(False)

    def on_exception(self, trainer, module, exception):
        self.on_train_end(trainer, module)


class KillWandb(Callback):
    """Ends W&B's helper process after the last step."""

    def on_train_end(self, trainer, module):
        import psutil  # here, so that the GPU tests run without it

        for child in psutil.Process().children():
            if "wandb" in child.name():
                child.kill()


class CloseStderr(AtStep):
    """As when the program that reads a run's output ends; with `full`, as when it stops reading."""

    full = False

    def act(self, trainer, module):
        self.reader, writer = os.pipe()
        if self.full:
            os.set_blocking(writer, False)
            with suppress(BlockingIOError):
                while os.write(writer, b"x" * 4096):
                    pass
            os.set_blocking(writer, True)
        else:
            os.close(self.reader)
        for stream in (1, 2):
            os.dup2(writer, stream)


class BrokenLogger(CSVLogger):
    def log_metrics(self, metrics, step=None):
        if step > 2:
            raise ConnectionError("the server has gone")
        super().log_metrics(metrics, step)


class HoldSamples(Callback):
    """Sampling cannot end before the last step, so a loop that waited for it would fail."""

    def on_fit_start(self, trainer, module):
        def sample(*arguments, real=Samples._sample):
            assert self.last_step.wait(30)
            real(*arguments)

        self.last_step, Samples._sample = threading.Event(), sample

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if trainer.at_last_step:
            self.last_step.set()


class FillDiskBriefly(AtStep):
    """From `step` on, the system cuts writes to the log short. After `last` it has room again."""

    def act(self, trainer, module):
        if self.done == self.steps[0]:
            self.before = resource.getrlimit(resource.RLIMIT_FSIZE)
            size = (trainer.folder.path / "metrics.jsonl").stat().st_size
            resource.setrlimit(resource.RLIMIT_FSIZE, (size + 50, self.before[1]))
        if self.done == self.steps[-1]:
            resource.setrlimit(resource.RLIMIT_FSIZE, self.before)


class KeepWeights(Callback):
    """Saves the embedding after each step, for a test to average."""

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        torch.save(module.decoder.embedding.weight.detach(), trainer.folder.path / f"{trainer.global_step}.pt")
