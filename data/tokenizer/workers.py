"""Tokenizing on every core, in processes that take a batch of texts at a time.

They are started from a command line of their own: `multiprocessing` would fork a process that has threads, or else
run the user's script again.
"""

import hashlib
import os
import pickle
import queue
import subprocess
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from data.errors import DataError
from data.tokenizer.encoding import Tokenizer

CORES = min(32, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)
START = f"import importlib, sys; sys.path[:] = sys.argv[1:]; importlib.import_module({__name__!r}).serve()"

Encoded = tuple[list[np.ndarray], list[int], list[int]]  # each document's tokens, its bytes and its hash


def hashes_of(contents: Iterable[Any]) -> list[int]:
    return [int.from_bytes(hashlib.sha256(content).digest()[:8], "little") for content in contents]


def encode_texts(tokenizer: Tokenizer, texts: Sequence[str]) -> Encoded:
    contents = [text.encode() for text in texts]
    return tokenizer.encode_batch(texts), [len(content) for content in contents], hashes_of(contents)


class Workers:
    """A process starts when a batch finds none free, and ends when its standard input does, as after a kill."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.threads = ThreadPoolExecutor(CORES)
        self.free: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.processes: list[Any] = []
        self.state = b""

    def submit(self, texts: Sequence[str]) -> Future[Encoded]:
        self.state = self.state or pickle.dumps(self.tokenizer.state())
        return self.threads.submit(self._encode, texts)

    def _encode(self, texts: Sequence[str]) -> Encoded:
        try:
            process, first = self.free.get_nowait(), b""
        except queue.Empty:
            process, first = self._start(), self.state
        try:
            process.stdin.write(first + pickle.dumps(texts))
            process.stdin.flush()
            result = pickle.load(process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise DataError(
                f"A tokenizing process ended with status {process.wait()}. If memory ran out, use fewer cores, as with "
                "`taskset -c 0-3`. Run again to go on from where it stopped."
            ) from None
        self.free.put(process)
        if isinstance(result, DataError):
            raise result
        tokens, ends, sizes, hashes = result
        return [tokens[start:end] for start, end in zip([0, *ends], ends, strict=False)], sizes, hashes

    def _start(self) -> Any:
        one_thread = {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        process = subprocess.Popen(
            [sys.executable, "-c", START, str(Path(__file__).parents[__name__.count(".")]), *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | one_thread,
            start_new_session=True,  # Ctrl-C is for the parent
        )
        self.processes.append(process)
        return process

    def close(self) -> None:
        self.threads.shutdown(cancel_futures=True)
        for process in self.processes:
            process.kill()  # freeing its memory piece by piece would take a second
            with suppress(BrokenPipeError), process:
                pass


def serve() -> None:
    requests, results = sys.stdin.buffer, sys.stdout.buffer
    try:
        tokenizer = Tokenizer.from_state(pickle.load(requests))
        dtype = np.uint16 if tokenizer.vocab_size <= 1 << 16 else np.uint32
        while True:
            result: Any
            try:
                tokens, sizes, hashes = encode_texts(tokenizer, pickle.load(requests))
                ends = np.cumsum([len(each) for each in tokens]).tolist()
                result = np.concatenate([np.empty(0, dtype), *tokens], dtype=dtype), ends, sizes, hashes
            except DataError as error:
                result = error
            results.write(pickle.dumps(result))
            results.flush()
    except (EOFError, BrokenPipeError, pickle.UnpicklingError):  # the parent is gone
        os._exit(0)
