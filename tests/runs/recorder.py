"""A callback that records what a rank does with the others, and callbacks that make the ranks differ."""

import json
import os
import pickle
import time
from functools import partial

import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from torch._C._distributed_c10d import _dump_fr_trace
from torch.distributed.tensor import DTensor

from callbacks import health
from capstan.config import fit
from capstan.run.parallel.ranks import Children

ENVIRONMENT = {"TORCH_FR_BUFFER_SIZE": "100000"}
SPLIT_UNEVENLY = ("gloo:all_to_all",)


def callback(name, **arguments):
    """The override that adds one of the callbacks below."""
    settings = "".join(f",{key}:{value}" for key, value in arguments.items())
    return f"+callbacks.{name}={{_target_:tests.runs.recorder.{name}{settings}}}"


def read(run, ranks=2):
    """Each rank's events, in order."""
    return [json.loads((run / f"events-{rank}.json").read_text()) for rank in range(ranks)]


def assert_left_together(run, ranks=2):
    """The same calls in the same order, and the groups destroyed before any rank waits for another to exit."""
    first, *others = read(run, ranks)
    assert all(events == first for events in others)
    assert first[-2:] == ["destroy", "wait"] and any(event.startswith("cpu gloo:all_reduce") for event in first)
    return first


class Record(Callback):
    """Every collective, from PyTorch's flight recorder, which sees those of DDP's and FSDP2's C++ too.

    Among them stand the end of each step, the destruction of the groups, and the wait for the other processes.
    """

    def __init__(self):
        self.events = []
        self.seen = 0
        self.path = None

    def setup(self, trainer, module, stage):
        self.path = trainer.folder.path / f"events-{trainer.global_rank}.json"
        dist.destroy_process_group = self.noting("destroy", dist.destroy_process_group)
        Children.wait = self.noting("wait", Children.wait)

    def noting(self, event, function):
        def noted(*arguments):
            self.note(event)
            return function(*arguments)

        return noted

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.note(f"step {trainer.global_step + 1}")

    def on_exception(self, trainer, module, exception):
        if self.path:
            self.note("exception")

    def note(self, event):
        entries = pickle.loads(_dump_fr_trace(includeStackTraces=False))["entries"]
        self.events += [describe(entry) for entry in entries[self.seen :]]
        self.events.append(event)
        self.seen = len(entries)
        self.path.with_suffix(".new").write_text(json.dumps(self.events))
        self.path.with_suffix(".new").replace(self.path)


def describe(entry):
    name = entry["profiling_name"]
    group = "world" if entry["process_group"][0] == "0" else "cpu"
    shapes = "" if name in SPLIT_UNEVENLY else f"{entry['input_sizes']} {entry['input_dtypes']}"
    return f"{group} {name} {shapes}"


class UnlikeCards(Callback):
    """Rank 1 has room for two sequences only, and another backend for the loss."""

    def __init__(self):
        if os.environ.get("LOCAL_RANK") == "1":
            fit._WITHOUT_A_GPU = 2

    def setup(self, trainer, module, stage):
        if trainer.global_rank == 1:
            prepare = module.loss.prepare
            module.loss.prepare = lambda *arguments, **named: prepare(*arguments, **named).replace("torch", "other")


class FastClock(Callback):
    """Rank 1's runs ten times as fast."""

    def on_train_start(self, trainer, module):
        for name in ("monotonic", "perf_counter") if trainer.global_rank == 1 else ():
            setattr(time, name, partial(lambda clock: 10 * clock(), getattr(time, name)))


class OneCopy(Callback):
    """Fails unless every micro-batch adds to the memory in which the step's gradients end up."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.addresses = []

    def on_after_backward(self, trainer, module):
        self.addresses.append([weight.grad.data_ptr() for weight in module.decoder.blocks[0].mlp.parameters()])

    def on_before_optimizer_step(self, trainer, module, optimizer):
        assert len(self.addresses) > 1 and self.addresses[0] == self.addresses[-1], "the gradients are held twice"


class NoRoom(Callback):
    """After step `step`, rank 1 runs out of memory as it gathers weights, or as it measures the update."""

    def __init__(self, step, at):
        self.step = step
        self.owner, self.name = {"gather": (DTensor, "full_tensor"), "update": (health, "local")}[at]

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if trainer.global_rank == 1 and trainer.global_step + 1 == self.step:
            setattr(self.owner, self.name, lambda *_: torch.empty(2**50))


class SpareWeight(Callback):
    def setup(self, trainer, module, stage):
        module.decoder.spare = torch.nn.Parameter(torch.ones(4))


class Stuck(Callback):
    """Rank `rank` never comes back from step `step`, as when it waits for a dead rank on the GPU."""

    def __init__(self, step, rank):
        self.step, self.rank = step, rank

    def on_before_backward(self, trainer, module, loss):
        if (trainer.global_step + 1, trainer.global_rank) == (self.step, self.rank):
            time.sleep(1000)


class SlowSave(Callback):
    def __init__(self, seconds):
        self.seconds = seconds

    def on_save_checkpoint(self, trainer, module, checkpoint):
        time.sleep(self.seconds)
