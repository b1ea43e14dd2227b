"""Greedy generation with and without the key/value cache, in tokens per second.

    python benchmarks/generate.py experiment=small     # freshly initialised, on GPT-2's vocabulary
    python benchmarks/generate.py checkpoint=RUN

End-of-text does not stop it. On a GPU a timing ends after 7 seconds, and `new_tokens` says how far it came.
"""

import json
import math
import sys
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from capstan.config import compose, resolve
from capstan.keys import DEVICE, Key, parse
from capstan.refusal import refusals
from capstan.trained import choose_device, load
from model import Decoder, DecoderConfig
from model.generation import Sampling, generate, plain_decoder, stream_tokens

KEYS = {
    "checkpoint": Key("a run folder or a .ckpt file", kind="name"),
    "experiment": Key("without a checkpoint, whose model to initialise", "tiny"),
    "new_tokens": Key("for one prompt", 512),
    "batch_size": Key("prompts in the batched timing, which makes a quarter as many tokens for each", 32),
    "device": DEVICE,
}
NEVER = -1  # an end-of-text that no model emits


def fresh_decoder(experiment: str, device: torch.device) -> Decoder:
    run = resolve(compose([f"experiment={experiment}"]))
    vocab_size = 257 if run["data"]["tokenizer"] == "bytes" else 50257
    config = DecoderConfig.from_dict({**run["model"], "vocab_size": vocab_size})
    torch.manual_seed(0)
    with device:
        weights = Decoder(config).state_dict()
    return plain_decoder(config, weights)


def timed(decoder: Decoder, rows: int, count: int, cached: bool, gpu_seconds: float) -> tuple[list[int], float]:
    """The tokens made, and how many a second."""
    prompts = [[row, *range(1, 8)] for row in range(rows)]
    generate(decoder, prompts, NEVER, Sampling(2), rows, cached)
    limit = gpu_seconds if decoder.head_weight.is_cuda else math.inf
    tokens, began = [], time.perf_counter()
    for row, token in stream_tokens(decoder, prompts, NEVER, Sampling(count), rows, cached):
        tokens.append(token)  # it was read back, so a GPU needs no further synchronisation
        if row == rows - 1 and time.perf_counter() - began > limit:
            break
    return tokens, len(tokens) / (time.perf_counter() - began)


def main() -> None:
    options = parse("generate (benchmark)", __doc__, KEYS, sys.argv[1:])
    device, count, rows = choose_device(options["device"]), options["new_tokens"], options["batch_size"]
    if options["checkpoint"]:
        decoder = load(options["checkpoint"], options["device"]).decoder
    else:
        decoder = fresh_decoder(options["experiment"], device)
    with_cache, cached = timed(decoder, 1, count, cached=True, gpu_seconds=7)
    without_cache, uncached = timed(decoder, 1, count, cached=False, gpu_seconds=7)
    _, batched = timed(decoder, rows, count // 4, cached=True, gpu_seconds=1.5)
    result = {
        "device": torch.cuda.get_device_name() if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads",
        "parameters": sum(weight.numel() for weight in decoder.parameters()),
        "new_tokens": {"cached": len(with_cache), "uncached": len(without_cache)},
        "cached_tokens_per_s": round(cached, 1),
        "uncached_tokens_per_s": round(uncached, 1),
        "speed_up": round(cached / uncached, 2),
        "same_tokens": all(a == b for a, b in zip(with_cache, without_cache, strict=False)),
        f"batch_of_{rows}_tokens_per_s": round(batched, 1),
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    with refusals():
        main()
