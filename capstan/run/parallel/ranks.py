"""Make sure that the ranks are in the same run, and say which one has died."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch.distributed as dist

from capstan.refusal import Refusal
from data.errors import first_line

_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited")
_NO_MESH = ("connectFullMesh", "Unable to find address for")
_TIMED_OUT = ("Timed out waiting", "Timed out after", "timed out after", "wait timeout after")
_SAME_COMMAND = "Give every node the same command, and the same files under data.path and data.valid_path."
_GONE = "has died or cannot be reached. Its own output, or the launcher's, says why."
_SECONDS_TO_NOTICE = 10


def require_agreement(views: Sequence[Mapping[str, Any]], advice: str = _SAME_COMMAND) -> None:
    """`views` has, for each rank, what must be the same on all."""
    for rank, view in enumerate(views):
        if view["step"] != views[0]["step"]:
            raise Refusal(
                f"Rank {rank} would start at step {view['step']}, and rank 0 at {views[0]['step']}.\n"
                "Put run_dir on a file system that all nodes share."
            )
        keys = sorted(key for key in {*view, *views[0]} if view.get(key) != views[0].get(key))
        if keys:
            raise Refusal(f"Rank {rank} has other data or settings than rank 0: {', '.join(keys)}.\n{advice}")


def explain_network(error: Exception) -> str | None:
    """The message for ranks that cannot reach each other, or that have waited too long."""
    text = str(error) if isinstance(error, RuntimeError) else ""
    if any(part in text for part in _NO_MESH):
        return (
            f"The ranks cannot connect over gloo, which they need beside NCCL: {first_line(error)}\n"
            "Gloo listens where the host's name resolves to, which may be loopback. Set GLOO_SOCKET_IFNAME to the "
            "interface that joins the nodes, such as eth0."
        )
    if any(part in text for part in _TIMED_OUT):
        return (
            f"This rank has waited too long for another: {first_line(error)}\n"
            "If that one was still preparing its data or saving, raise rank_timeout_minutes."
        )
    return None


class Children:
    """The ranks that this process started. Under torchrun and SLURM there are none."""

    def __init__(self, processes: Sequence[subprocess.Popen[bytes]] = ()) -> None:
        self.processes = processes
        self._closing = threading.Event()

    def watch(self, last_words: Callable[[str], None], lost_rank: Callable[[], int | None] = lambda: None) -> None:
        """NCCL waits for a dead rank until its timeout. If this process has not noticed one soon, end it.

        `lost_rank` tells of one that is no child of this process.
        """

        def work() -> None:
            while self._death() is None and lost_rank() is None:
                if self._closing.wait(1):
                    return
            if self._closing.wait(_SECONDS_TO_NOTICE):
                return
            death = self._death() or f"Rank {lost_rank()} {_GONE}"
            self.close(kill=True)
            try:
                last_words(death)
            finally:
                os._exit(1)

        if self.processes or dist.is_initialized():
            threading.Thread(target=work, name="ranks", daemon=True).start()

    def explain(self, error: Exception) -> str | None:
        """Who died, if `error` is what a collective raises then."""
        if not (isinstance(error, RuntimeError) and any(text in str(error) for text in _LOST_PEER)):
            return None
        deadline = time.monotonic() + _SECONDS_TO_NOTICE
        while self.processes and not self._death() and time.monotonic() < deadline:
            time.sleep(0.05)
        return self._death() or f"Another rank {_GONE}"

    def close(self, kill: bool) -> None:
        self._closing.set()
        for process in self.processes if kill else ():
            process.kill()

    def wait(self) -> None:
        for process in self.processes:
            process.wait()

    def _death(self) -> str | None:
        """Ranks that lose another exit with 1, so one that a signal killed is the likelier cause."""
        codes = [process.poll() for process in self.processes]
        ended = [(code, rank) for rank, code in enumerate(codes, start=1) if code]
        if not ended:
            return None
        code, rank = min(ended)
        if code > 0:
            return f"Rank {rank} died with exit code {code}. Its error is above."
        cause = signal.Signals(-code).name
        if code == -signal.SIGKILL:
            cause += ", which is also how the system ends a process when memory runs out"
        return f"Rank {rank} died: it was killed by {cause}."
