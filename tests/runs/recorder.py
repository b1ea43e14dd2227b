"""A callback that records what a rank does with the others, and callbacks that make the ranks differ."""

import json
import pickle

import torch.distributed as dist
from lightning.pytorch import Callback
from torch._C._distributed_c10d import _dump_fr_trace

from capstan.run.parallel.ranks import Children

ENVIRONMENT = {"TORCH_FR_BUFFER_SIZE": "100000"}
SPLIT_UNEVENLY = ("gloo:all_to_all",)


def read(run, ranks=2):
    """Each rank's events, in order."""
    return [json.loads((run / f"events-{rank}.json").read_text()) for rank in range(ranks)]


class Record(Callback):
    """Every collective, from PyTorch's flight recorder, which sees those of DDP's and FSDP2's C++ too.

    Among them stand the end of each step, the destruction of the groups, and the wait for the other processes.
    """

    def __init__(self):
        self.events = []
        self.seen = 0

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
