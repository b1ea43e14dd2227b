"""Work on weights of one shape, shared out so that each weight is done by one rank, its owner."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from model.backends.sharding import is_sharded, shares

Work = Callable[[Tensor], Tensor]


class Owners:
    """`count` weights like the weight `like`, dealt out to the ranks of `group`. Without one, this rank owns all.

    A weight's rows are the entries of its first dimension, along which FSDP2 shards it.
    """

    def __init__(self, count: int, like: Tensor, group: dist.ProcessGroup | None = None) -> None:
        self.group = like.device_mesh.get_group() if is_sharded(like) else group  # type: ignore[attr-defined]
        self.rank: int = 0 if self.group is None else self.group.rank()
        ranks = 1 if self.group is None else self.group.size()
        self.counts = shares(count, ranks)  # how many weights each rank owns
        self.rows = shares(len(like), ranks) if is_sharded(like) else None  # how many rows of each it holds
        first = sum(self.counts[: self.rank])
        self.mine = slice(first, first + self.counts[self.rank])

    def map(self, work: Work, stack: Tensor, dtype: torch.dtype) -> Tensor:
        """`work(stack)`, of that shape and in `dtype`. If the weights are sharded, both hold only this rank's rows."""
        if len(self.counts) == 1:
            return work(stack)
        if self.rows is None:
            return self._map_replicated(work, stack, dtype)
        return self._map_sharded(work, stack, dtype, self.rows)

    def agree(self, stack: Tensor) -> None:
        """Give every rank the owners' values of a small tensor that has an entry for each weight."""
        if len(self.counts) > 1:
            stack[: self.mine.start] = 0
            stack[self.mine.stop :] = 0
            dist.all_reduce(stack, group=self.group)

    def _map_replicated(self, work: Work, stack: Tensor, dtype: torch.dtype) -> Tensor:
        """Each owner works on its weights, and broadcasts the result. An all-gather would have to send padding."""
        results = stack.new_empty(stack.shape, dtype=dtype)
        if self.counts[self.rank]:
            results[self.mine] = work(stack[self.mine])
        for owner, owned in enumerate(results.split(self.counts)):
            if len(owned):
                dist.broadcast(owned, group=self.group, group_src=owner)
        return results

    def _map_sharded(self, work: Work, stack: Tensor, dtype: torch.dtype, rows_held: list[int]) -> Tensor:
        """The rows travel to their weight's owner, and its results travel back."""
        owned = self.counts[self.rank]
        to_each_owner = [count * rows_held[self.rank] for count in self.counts]
        from_each_holder = [owned * rows for rows in rows_held]

        received = self._exchange(stack.flatten(0, 1), to_each_owner, from_each_holder)
        pieces = zip(received.split(from_each_holder), rows_held, strict=True)
        whole = torch.cat([piece.view(owned, rows, *stack.shape[2:]) for piece, rows in pieces], dim=1)

        results = work(whole) if owned else whole.to(dtype)
        by_holder = torch.cat([piece.flatten(0, 1) for piece in results.split(rows_held, dim=1)])
        return self._exchange(by_holder, from_each_holder, to_each_owner).view(stack.shape)

    def _exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send each rank its count of `rows`, and return what the ranks sent here."""
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, self.group)
        return result
