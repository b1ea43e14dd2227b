"""Build a corpus for the benchmarks: the start of English Wikipedia from the Hugging Face Hub, and GPT-2's tokenizer.

    python -m benchmarks.corpus FOLDER [--tokens N] [--source NAME]

Wikipedia's text is by its contributors, under CC BY-SA 3.0. One article in a hundred is kept for validation.
"""

import argparse
import itertools
import json
import lzma
import tempfile
import zlib
from pathlib import Path

from capstan.refusal import Refusal, refusals
from data import DataError, load_tokenizer
from data.read.hub import open_source
from data.read.records import ReadSettings

LEAST_CHARACTERS = 1000


def articles(source):
    for record in open_source(source, ReadSettings()).read():
        if isinstance(record, DataError):
            raise record
        if isinstance(record, str) and len(record) >= LEAST_CHARACTERS:
            yield record


def write_texts(folder, texts, tokenizer, wanted):
    """Returns the tokens in each file. A text's hash decides its file, so copies of it share one."""
    counts = {"train": 0, "valid": 0}
    with (
        lzma.open(folder / "train.jsonl.xz", "wt", preset=1) as train,
        lzma.open(folder / "valid.jsonl.xz", "wt", preset=1) as valid,
    ):
        while batch := list(itertools.islice(texts, 256)):
            for text, tokens in zip(batch, tokenizer.encode_batch(batch), strict=True):
                name, file = ("train", train) if zlib.crc32(text.encode()) % 100 else ("valid", valid)
                file.write(json.dumps({"text": text}) + "\n")
                counts[name] += len(tokens)
                if counts["train"] >= wanted and counts["valid"]:
                    return counts
    raise Refusal(
        f"The source has only {counts['train']:,} tokens for training and {counts['valid']:,} for validation, in texts "
        f"of {LEAST_CHARACTERS:,} characters or more.\nLower --tokens, or name a larger --source."
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new one")
    parser.add_argument("--tokens", type=float, default=1e8, help="for training (default: 1e8)")
    parser.add_argument("--source", default="wikimedia/wikipedia:20231101.en", help="whatever data.path takes")
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="GPT-2's, as a Hub name or a file")
    options = parser.parse_args(arguments)
    if options.folder.exists() or not options.folder.parent.is_dir():
        parser.error(f"{options.folder} must be a new folder, in one that exists")
    with refusals(), tempfile.TemporaryDirectory(dir=options.folder.parent) as scratch:
        tokenizer, folder = load_tokenizer(options.tokenizer), Path(scratch, "corpus")
        folder.mkdir()
        tokenizer.backend.save(str(folder / "gpt2-tokenizer.json"))
        counts = write_texts(folder, articles(options.source), tokenizer, options.tokens)
        folder.rename(options.folder)
    print(f"{options.folder}: {counts['train']:,} tokens for training and {counts['valid']:,} for validation")


if __name__ == "__main__":
    main()
