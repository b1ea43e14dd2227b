"""Notice a dead rank even while this one waits for it on the GPU, where NCCL would raise nothing until its timeout."""

import threading
from datetime import timedelta

import torch
import torch.distributed as dist

_FOREVER = timedelta(days=3650)


class Lifelines:
    """Threads that each wait for another rank's farewell. When a process dies its sockets close, and the wait fails.

    Rank 0 waits for all the others, and they wait for rank 0. `group` is a gloo group of all ranks.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.peers = range(1, group.size()) if group.rank() == 0 else range(1)
        self.lost: list[int] = []  # ranks, in the order in which they went
        self._threads = [threading.Thread(target=self._hold, args=(peer,), daemon=True) for peer in self.peers]
        for thread in self._threads:
            thread.start()

    def release(self) -> None:
        """Every rank must call this."""
        for peer in self.peers:
            dist.send(torch.zeros(1), peer, self.group)
        for thread in self._threads:
            thread.join()

    def _hold(self, peer: int) -> None:
        try:
            self.group.recv([torch.zeros(1)], peer, 0).wait(_FOREVER)
        except RuntimeError:
            self.lost.append(peer)
