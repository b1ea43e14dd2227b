"""How fast text becomes a token store, and how time and memory grow with the corpus.

    python benchmarks/prepare.py speed CORPUS.jsonl.xz TOKENIZER.json    against the bare tokenizer and datasets.map
    python benchmarks/prepare.py scale CORPUS.jsonl.xz TOKENIZER.json    the corpus once, ten times, and a second start

Each measurement is a process of its own, timed after its imports. Peak memory is the whole process's.
"""

import argparse
import json
import os
import resource
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from tokenizers import Tokenizer

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from data.corpus import Corpus
from data.files import decompressed


def capstan(corpus, tokenizer, scratch):
    def work():
        (store,) = Corpus(corpus, tokenizer=tokenizer, cache_dir=scratch).stores()
        return store.manifest.documents, store.manifest.tokens

    return work


def bare_batch_call(corpus, tokenizer, scratch):
    """The library's fastest call, on texts that are already in memory. It reads and writes nothing."""
    backend = Tokenizer.from_file(tokenizer)
    with Path(corpus).open("rb") as file:
        texts = [json.loads(line)["text"] for line in decompressed(file)]
    return lambda: (len(texts), sum(map(len, backend.encode_batch_fast(texts, add_special_tokens=False))))


def datasets_map(corpus, tokenizer, scratch, call="encode_batch"):
    """From the same file to ids on disk, through the call that Transformers' tokenizers make."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    import datasets

    datasets.disable_progress_bars()
    backend = Tokenizer.from_file(tokenizer)

    def encode(batch):
        ids = [each.ids for each in getattr(backend, call)(batch["text"], add_special_tokens=False)]
        return {"ids": ids, "length": [len(each) for each in ids]}

    def work():
        rows = datasets.load_dataset("json", data_files=corpus, split="train", cache_dir=scratch)
        rows = rows.map(encode, batched=True, remove_columns=rows.column_names)
        return len(rows), sum(rows["length"][:])

    return work


def tuned_map(corpus, tokenizer, scratch):
    """The same through the call that we make, which leaves out the tokens' offsets."""
    return datasets_map(corpus, tokenizer, scratch, "encode_batch_fast")


def timed(contender, *arguments):
    work = contender(*arguments)
    wall, cpu = time.perf_counter(), time.process_time()
    counts = work()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return counts, wall, cpu, peak / 1e6


def measure(label, *call):
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        (documents, tokens), wall, cpu, peak = process.submit(timed, *call).result()
    print(
        f"{label:16}{documents:9,} documents{tokens:13,} tokens{wall:8.2f} s{cpu:8.2f} CPU s{peak:7.0f} MB", flush=True
    )
    return wall, cpu, peak


def speed(corpus, tokenizer, scratch, rounds):
    results = {contender: [] for contender in (capstan, bare_batch_call, datasets_map, tuned_map)}
    for _ in range(rounds):
        for contender, runs in results.items():
            runs.append(measure(contender.__name__, contender, corpus, tokenizer, tempfile.mkdtemp(dir=scratch)))
    best = {contender: [min(column) for column in zip(*runs, strict=True)] for contender, runs in results.items()}
    for other in (bare_batch_call, datasets_map, tuned_map):
        wall, cpu, _ = (theirs / ours for theirs, ours in zip(best[other], best[capstan], strict=True))
        print(f"speed against {other.__name__}: {wall:.2f} x ({cpu:.2f} x by CPU time), best of {rounds}")


def scale(corpus, tokenizer, scratch):
    tenfold = Path(scratch, Path(corpus).name)
    with tenfold.open("wb") as copies:  # compressed streams can be joined, just as lines can
        for _ in range(10):
            with Path(corpus).open("rb") as original:
                shutil.copyfileobj(original, copies)
    once = measure("once", capstan, corpus, tokenizer, scratch)
    ten_times = measure("ten times", capstan, str(tenfold), tokenizer, scratch)
    measure("second start", capstan, str(tenfold), tokenizer, scratch)
    wall, cpu, peak = (large / small for large, small in zip(ten_times, once, strict=True))
    print(f"ten times the text: {wall:.2f} x the time ({cpu:.2f} x the CPU time), {peak:.2f} x the peak memory")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["speed", "scale"])
    parser.add_argument("corpus", help="JSON lines with a `text` field, plain or compressed")
    parser.add_argument("tokenizer", help="a tokenizer.json")
    parser.add_argument("--rounds", type=int, default=2, help="of `speed`")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.what == "speed":
            speed(options.corpus, options.tokenizer, scratch, options.rounds)
        else:
            scale(options.corpus, options.tokenizer, scratch)
