"""FSDP2: each rank keeps a run of the rows of every weight, of its gradient and of its optimizer state.

A sharded weight is a DTensor. The functions below `shard` take plain tensors too, so callers need no branch.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from model.settings import SettingError

_OTHERS_WAIT = "The other ranks were waiting for this one's shards."


def shard(decoder: Any, mesh: Any) -> None:
    """Move the decoder to the mesh's device in shards. A block's weights are whole only while it runs.

    They are gathered in fp32, so the model computes just what it does on one device: norm gains and a score mod's
    weights are not rounded, and the head's gradient is summed in fp32.
    """
    from torch.distributed.fsdp import fully_shard  # takes a second

    owners = Counter(weight for block in decoder.blocks for weight in block.parameters())
    for name, weight in decoder.named_parameters():
        if weight.ndim == 0 or owners[weight] > 1:
            why, fix = ("has no rows", "Give it the shape (1,)")
            if weight.ndim:
                why, fix = "is in several blocks", "Keep it in the Decoder"
            raise SettingError(f"trainer.strategy=fsdp2 cannot shard {name}, which {why}.\n{fix}, or use ddp.")
    for part in (*decoder.blocks, decoder):
        # What is outside the blocks stays whole until the backward pass ends, since the loss reads the head.
        sharded = fully_shard(part, mesh=mesh, reshard_after_forward=part is not decoder)
        sharded.set_force_sum_reduction_for_comms(True)  # asked for a mean, gloo has been seen to return the sum


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """This rank's rows, as a view."""
    with torch.no_grad():
        return tensor.to_local() if is_sharded(tensor) else tensor


def shares(count: int, ranks: int) -> list[int]:
    """How many of `count` things each rank gets. FSDP2 deals out rows like this, so the last ranks may get none."""
    most = -(-count // ranks)
    return [max(0, min(most, count - rank * most)) for rank in range(ranks)]


@contextmanager
def together(like: Any) -> Iterator[None]:
    """Around code with collectives in it or after it. If the weight `like` is sharded, no rank can leave it alone."""
    try:
        yield
    except Exception as error:
        if is_sharded(like) and like.device_mesh.size() > 1 and not others_wait(error):
            error.add_note(_OTHERS_WAIT)
        raise


def others_wait(error: Exception) -> bool:
    """Whether `error` came from code that the ranks run `together`. The run cannot go on after it."""
    return _OTHERS_WAIT in getattr(error, "__notes__", ())


def own_rows(whole: Tensor, like: Any) -> Tensor:
    """The rows of `whole` that this rank holds of `like`."""
    if not is_sharded(like):
        return whole
    return whole.split(shares(len(whole), like.device_mesh.size()))[like.device_mesh.get_local_rank()]


def gather(rows: Tensor, like: Any) -> Any:
    """The inverse of `own_rows`. Every rank must call it: rank 0 gets the tensor in main memory, the others None."""
    if not is_sharded(like):
        return rows
    from torch.distributed.tensor import DTensor

    with together(like):
        shard = DTensor.from_local(rows, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())
        whole = shard.full_tensor()
        return whole.cpu() if like.device_mesh.get_local_rank() == 0 else None


def norms(tensors: Sequence[Any], like: Any) -> Tensor:
    """The norm of each tensor. If `like` is sharded, they are this rank's rows, and every rank must call it."""
    with together(like):
        each = torch.stack(torch._foreach_norm([local(tensor) for tensor in tensors]))
        if is_sharded(like):
            dist.all_reduce(each.square_(), group=like.device_mesh.get_group())
            each.sqrt_()
    return each
