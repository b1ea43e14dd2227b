"""Greedy generation with and without the key/value cache, in tokens per second.

    python benchmarks/generate.py experiment=small     # freshly initialised, on GPT-2's vocabulary
    python benchmarks/generate.py checkpoint=RUN

End-of-text does not stop it, so every timing is of the same number of tokens.
"""

import json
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
from model.generation import Sampling, generate, plain_decoder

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


def timed(decoder: Decoder, rows: int, count: int, cached: bool) -> tuple[list[list[int]], float]:
    prompts = [[row, *range(1, 8)] for row in range(rows)]
    generate(decoder, prompts, NEVER, Sampling(4), rows, cached)
    began = time.perf_counter()  # each step reads its token back, so a GPU needs no further synchronisation
    tokens = generate(decoder, prompts, NEVER, Sampling(count), rows, cached)
    return tokens, rows * count / (time.perf_counter() - began)


def main() -> None:
    options = parse("generate (benchmark)", __doc__, KEYS, sys.argv[1:])
    device, count, rows = choose_device(options["device"]), options["new_tokens"], options["batch_size"]
    if options["checkpoint"]:
        decoder = load(options["checkpoint"], options["device"]).decoder
    else:
        decoder = fresh_decoder(options["experiment"], device)
    with_cache, cached = timed(decoder, 1, count, cached=True)
    without_cache, uncached = timed(decoder, 1, count, cached=False)
    _, batched = timed(decoder, rows, count // 4, cached=True)
    result = {
        "device": torch.cuda.get_device_name() if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads",
        "parameters": sum(weight.numel() for weight in decoder.parameters()),
        "new_tokens": count,
        "cached_tokens_per_s": round(cached, 1),
        "uncached_tokens_per_s": round(uncached, 1),
        "speed_up": round(cached / uncached, 2),
        "same_tokens": with_cache == without_cache,
        f"batch_of_{rows}_tokens_per_s": round(batched, 1),
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    with refusals():
        main()
