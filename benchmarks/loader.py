"""Padding, the loader's speed alone, and the wait for the first batch of a very large store.

    python benchmarks/loader.py CORPUS TOKENIZER

The large store has the corpus's document lengths, drawn at random, over a sparse file of tokens.
"""

import argparse
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from data import TextDataModule
from data.store.tokens import INDEX, StoreWriter

SHAPE = {"seq_len": 2048, "global_batch_size": 16, "batch_size": 16}
STEPS = 2000


def throughput(settings, workers):
    module = TextDataModule(**settings, num_workers=workers)
    module.prepare()
    batches = iter(module.train_dataloader())
    next(batches)
    began = time.perf_counter()
    tokens = sum(next(batches)["target_count"] for _ in range(STEPS))
    rate = tokens / (time.perf_counter() - began)
    print(f"{module.describe(STEPS)['packing']}; {workers} workers: {rate / 1e6:.1f}M tokens/s", flush=True)


def inflate(store, count):
    """Replace a store in the scratch cache by one of `count` documents."""
    rng = np.random.default_rng(0)
    index = rng.choice(np.array(store.index, INDEX), count)
    index["hash"] = rng.integers(1 << 64, size=count, dtype=np.uint64)
    manifest = replace(store.manifest, documents=count, tokens=int(index["tokens"].sum()))
    index.tofile(store.folder / "index.bin")
    os.truncate(store.folder / "tokens.bin", manifest.file_sizes()["tokens.bin"])
    StoreWriter(store.folder, manifest).commit()


def first_batch(settings):
    """What a run does before its first step."""
    wall, cpu = time.perf_counter(), time.process_time()
    module = TextDataModule(**settings)
    module.prepare()
    lines = module.describe(STEPS)
    next(iter(module.train_dataloader()))
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{lines['data']}; {lines['packing']}")
    print(f"  first batch after {wall:.1f} s ({cpu:.1f} CPU s), peak {peak / 1e9:.2f} GB, imports included", flush=True)


def in_fresh_process(*call):
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        process.submit(*call).result()


def prepare_large(settings, count):
    inflate(TextDataModule(**settings).corpus.stores()[0], count)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("tokenizer")
    parser.add_argument("--documents", type=int, default=10_000_000, help="in the large store")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        shared = SHAPE | {"path": options.corpus, "tokenizer": options.tokenizer, "cache_dir": scratch}
        packings = [shared | {"packing": packing} for packing in ("concat", "best_fit")]
        for settings in packings:
            for workers in (0, 1):
                throughput(settings, workers)
        in_fresh_process(prepare_large, shared, options.documents)
        for settings in packings:
            in_fresh_process(first_batch, settings)
