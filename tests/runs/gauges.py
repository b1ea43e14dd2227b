"""Callbacks that measure what a rank holds and sends. Each writes `NAME-RANK.pt` into the run's folder."""

import atexit
import math
import time
from collections import Counter

import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from model.backends.sharding import gather, local
from model.optim import muon


def read(run, name, ranks):
    return [torch.load(run / f"{name}-{rank}.pt") for rank in range(ranks)]


class Gauge(Callback):
    """Looks at step `step`."""

    def __init__(self, step=2):
        self.step, self.found = step, {}

    def on_train_end(self, trainer, module):
        torch.save(self.found, trainer.folder.path / f"{type(self).__name__}-{trainer.global_rank}.pt")


class Holdings(Gauge):
    """The whole gradients, and the bytes of the storage behind weights, gradients and optimizer state."""

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if trainer.global_step + 1 != self.step:
            return
        weights = dict(module.decoder.named_parameters())
        state = [v for part in module.optimizer.parts for values in part.state.values() for v in values.values()]
        held = [*weights.values(), *(weight.grad for weight in weights.values()), *state]
        storages = (local(tensor).untyped_storage() for tensor in held)
        self.found["bytes"] = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
        gradients = {name: gather(local(weight.grad), weight) for name, weight in weights.items()}
        self.found["gradients"] = {name: grad.clone() for name, grad in gradients.items() if grad is not None}


class Traffic(Gauge):
    """The collectives of one step, the bytes that a ring sends for them, and the matrices that Muon orthogonalizes."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_step + 1 == self.step:
            self.found = {"calls": Counter(), "bytes": 0, "matrices": 0}
            self.orthogonalize, muon.orthogonalize = muon.orthogonalize, self.count_matrices
            self.mode = _Collectives(self.found).__enter__()

    def count_matrices(self, stack, *rest):
        self.found["matrices"] += len(stack)
        return self.orthogonalize(stack, *rest)

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if trainer.global_step == self.step:
            self.mode.__exit__(None, None, None)
            muon.orthogonalize, self.found["calls"] = self.orthogonalize, dict(self.found["calls"])


class _Collectives(TorchDispatchMode):
    def __init__(self, found):
        super().__init__()
        self.found = found

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "c10d":
            name, ranks = op.__name__.partition(".")[0].strip("_"), dist.get_world_size()
            self.found["calls"][name] += 1
            largest = max(sum(t.nbytes for t in tree_leaves(a) if torch.is_tensor(t)) for a in args)
            sent = args[1].nbytes if name == "alltoall_base" else largest * (2 if name == "allreduce" else 1)
            self.found["bytes"] += sent * (ranks - 1) / ranks
        return op(*args, **(kwargs or {}))


class SpoilOneShard(Gauge):
    """A NaN in the gradient on the last rank alone."""

    def on_after_backward(self, trainer, module):
        if trainer.global_step + 1 == self.step and trainer.global_rank == trainer.world_size - 1:
            local(module.decoder.embedding.weight.grad)[-1].fill_(math.nan)


class Linger(Callback):
    """Draws out the process's exit, which takes seconds with a GPU."""

    def on_train_start(self, trainer, module):
        atexit.register(time.sleep, 1)
        atexit.register((trainer.folder.path / "exiting").touch)


def gauge(name, **arguments):
    settings = "".join(f",{key}:{value}" for key, value in arguments.items())
    return f"+callbacks.{name}={{_target_:tests.runs.gauges.{name}{settings}}}"
