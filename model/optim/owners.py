"""Work on a stack of matrices, shared out so that each matrix is done by one rank, its owner."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from model.backends.sharding import is_sharded, shares


class Owners:
    """`count` matrices like the weight `like`, dealt out to the ranks of `group`. Without one, this rank owns all."""

    def __init__(self, count: int, like: Any, group: Any = None) -> None:
        self.group = like.device_mesh.get_group() if is_sharded(like) else group
        self.rank: int = 0 if self.group is None else self.group.rank()
        ranks = 1 if self.group is None else self.group.size()
        self.counts = shares(count, ranks)
        self.rows = shares(len(like), ranks) if is_sharded(like) else None
        first = sum(self.counts[: self.rank])
        self.mine = slice(first, first + self.counts[self.rank])

    def map(self, work: Callable[[Tensor], Tensor], stack: Tensor, dtype: torch.dtype) -> Tensor:
        """`work(stack)`, of that shape and in `dtype`. If the weights are sharded, both hold only this rank's rows."""
        if len(self.counts) == 1:
            return work(stack)
        if self.rows is None:
            return self._map_replicated(work, stack, dtype)
        count, columns = self.counts[self.rank], stack.shape[2]
        by_owner = [each * self.rows[self.rank] for each in self.counts]
        by_holder = [count * rows for rows in self.rows]
        pieces = self._exchange(stack.flatten(0, 1), by_owner, by_holder).split(by_holder)
        whole = torch.cat([piece.view(count, rows, columns) for piece, rows in zip(pieces, self.rows, strict=True)], 1)
        done = work(whole) if count else whole.to(dtype)
        sent = torch.cat([piece.flatten(0, 1) for piece in done.split(self.rows, 1)])
        return self._exchange(sent, by_holder, by_owner).view(stack.shape)

    def agree(self, stack: Tensor) -> None:
        """Give every rank the owners' values of a small tensor that has an entry for each matrix."""
        if len(self.counts) > 1:
            stack[: self.mine.start], stack[self.mine.stop :] = 0, 0
            dist.all_reduce(stack, group=self.group)

    def _map_replicated(self, work: Callable[[Tensor], Tensor], stack: Tensor, dtype: torch.dtype) -> Tensor:
        done = torch.empty_like(stack, dtype=dtype)
        if self.counts[self.rank]:
            done[self.mine] = work(stack[self.mine])
        for owner, part in enumerate(done.split(self.counts)):  # an all-gather would have to send padding
            if len(part):
                dist.broadcast(part, group=self.group, group_src=owner)
        return done

    def _exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        result = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(result, rows, received, sent, self.group)
        return result
