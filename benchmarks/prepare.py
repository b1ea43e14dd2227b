"""How fast text becomes a token store, and how time and memory grow with the corpus.

    python benchmarks/prepare.py cores CORPUS TOKENIZER.json             tokens/s, and the share that one core must do
    python benchmarks/prepare.py speed CORPUS.jsonl.xz TOKENIZER.json    against the bare tokenizer and datasets.map
    python benchmarks/prepare.py scale CORPUS.jsonl.xz TOKENIZER.json    the corpus once, ten times, and a second start
    python benchmarks/prepare.py files                                   10,000 small files against 100,000

Each measurement is a process of its own, timed after its imports. CPU time includes its workers, and peak memory is
that of the largest process.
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
from data.read.streams import decompressed
from data.tokenizer.workers import CORES


def capstan(corpus, tokenizer, scratch):
    def work():
        manifests = [store.manifest for store in Corpus(corpus, tokenizer=tokenizer, cache_dir=scratch).stores()]
        return sum(each.documents for each in manifests), sum(each.tokens for each in manifests)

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
    wall, cpu = time.perf_counter(), sum(os.times()[:4])
    counts = work()
    wall, cpu = time.perf_counter() - wall, sum(os.times()[:4]) - cpu
    peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    peak *= 1 if sys.platform == "darwin" else 1024
    return counts, wall, cpu, peak / 1e6


def measure(label, *call):
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        (documents, tokens), wall, cpu, peak = process.submit(timed, *call).result()
    print(
        f"{label:16}{documents:9,} documents{tokens:13,} tokens{wall:8.2f} s{cpu:8.2f} CPU s{peak:7.0f} MB", flush=True
    )
    return wall, cpu, peak


def cores(corpus, tokenizer, scratch):
    serial, before = time.thread_time(), os.times()
    (_, tokens), wall, cpu, _ = timed(capstan, corpus, tokenizer, scratch)
    serial, workers = time.thread_time() - serial, sum(os.times()[2:4]) - sum(before[2:4])
    print(f"{tokens:,} tokens in {wall:.1f} s on {CORES} cores: {tokens / wall / 1e6:.2f}M tokens/s")
    print(
        f"CPU s: {workers:.1f} in workers, {cpu - workers - serial:.1f} in other threads, {serial:.1f} in the main one"
    )


def files(scratch):
    times = {}
    for count in (10_000, 100_000):
        for number in range(count):
            file = Path(scratch, str(count), str(number // 1000), f"{number}.txt")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"Note {number}. " * 80)
        for start in ("first", "second"):
            times[start, count] = measure(f"{start} start", capstan, f"{scratch}/{count}", "bytes", scratch)
    for start in ("first", "second"):
        wall, cpu, _ = (large / small for large, small in zip(times[start, 100_000], times[start, 10_000], strict=True))
        print(f"ten times the files, {start} start: {wall:.1f} x the time ({cpu:.1f} x the CPU time)")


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
    parser.add_argument("what", choices=["cores", "speed", "scale", "files"])
    parser.add_argument("corpus", nargs="?", help="JSON lines with a `text` field, plain or compressed")
    parser.add_argument("tokenizer", nargs="?", help="a tokenizer.json")
    parser.add_argument("--rounds", type=int, default=2, help="of `speed`")
    options = parser.parse_args()
    if options.what != "files" and not options.tokenizer:
        parser.error(f"{options.what} needs a corpus and a tokenizer")
    with tempfile.TemporaryDirectory() as scratch:
        if options.what == "files":
            files(scratch)
        elif options.what == "cores":
            cores(options.corpus, options.tokenizer, scratch)
        elif options.what == "speed":
            speed(options.corpus, options.tokenizer, scratch, options.rounds)
        else:
            scale(options.corpus, options.tokenizer, scratch)
