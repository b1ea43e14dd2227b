"""Generation in tokens per second, and the time to the first token, beside Transformers' compiled Llama.

    python benchmarks/generate.py experiment=small     # freshly initialised, on GPT-2's vocabulary
    python benchmarks/generate.py checkpoint=RUN transformers=true

End-of-text does not stop it. A rate covers a whole call, its prompt of 8 tokens included, after one call to warm up.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from capstan.commands.keys import DEVICE, Key, parse
from capstan.config import compose, resolve
from capstan.inference.trained import choose_device, load
from capstan.refusal import refusals
from model import Decoder, DecoderConfig
from model.backends.hardware import has_capability
from model.generation.generator import Generator, Sampling, plain_decoder

KEYS = {
    "checkpoint": Key("a run folder or a .ckpt file", kind="name"),
    "experiment": Key("without a checkpoint, whose model to initialise", "tiny"),
    "new_tokens": Key("for one prompt", 512),
    "batch_size": Key("prompts in the batched timing, which makes a quarter as many tokens for each", 32),
    "transformers": Key("also time a Llama of the same size there, with a static cache and torch.compile", False),
    "device": DEVICE,
}


def fresh_decoder(experiment: str, device: torch.device) -> Decoder:
    run = resolve(compose([f"experiment={experiment}"]))
    vocab_size = 257 if run["data"]["tokenizer"] == "bytes" else 50257
    config = DecoderConfig.from_dict({**run["model"], "vocab_size": vocab_size})
    torch.manual_seed(0)
    with device:
        weights = Decoder(config).state_dict()
    return plain_decoder(config, weights)


def prompts(count: int) -> list[list[int]]:
    return [[number, *range(1, 8)] for number in range(count)]


def seconds(work: Callable[[], object]) -> float:
    """`work` reads its tokens back, so a GPU needs no further synchronisation."""
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def rates(run: Callable[[int, int], object], count: int, batch_size: int) -> dict[str, float]:
    """`run` takes a number of prompts and of new tokens."""
    result = {}
    for name, size, new in (
        ("tokens_per_s", 1, count),
        (f"batch_of_{batch_size}_tokens_per_s", batch_size, count // 4),
    ):
        run(size, new)
        result[name] = round(size * new / min(seconds(lambda: run(size, new)) for _ in range(2)), 1)  # noqa: B023
    return result


def time_capstan(decoder: Decoder, dtype: torch.dtype, count: int, batch_size: int) -> dict[str, object]:
    began = time.perf_counter()
    generator = Generator(decoder, dtype)

    def run(size: int, new: int, temperature: float = 0.0) -> None:
        generator.generate(prompts(size), (), Sampling(new, temperature), size)

    run(1, 1)
    first_call = time.perf_counter() - began
    first_token = {"first_call": round(1000 * first_call, 1), "later": round(1000 * seconds(lambda: run(1, 1)), 1)}
    greedy = rates(run, count, batch_size)
    sampled = rates(lambda size, new: run(size, new, 0.8), count, batch_size)
    return {"paths": generator.describe(), "first_token_ms": first_token, **greedy, "at_temperature_0.8": sampled}


def same_tokens(decoder: Decoder, count: int) -> bool:
    """Whether greedy decoding in fp32 gives the tokens that computing the whole text again at every step does."""
    generator, unequal = Generator(decoder, torch.float32), [[5], [*range(30)]]
    cached, uncached = (generator.generate(unequal, (), Sampling(count), cached=way) for way in (True, False))
    return cached == uncached


def stock_llama(config: DecoderConfig, device: torch.device, dtype: torch.dtype) -> Callable[[int, int], object]:
    """With a static cache, `generate` compiles its step on a GPU, and replays it as a CUDA graph."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": config.width, "intermediate_size": config.mlp.width, "num_hidden_layers": config.layers}
    sizes |= {"num_attention_heads": config.heads, "num_key_value_heads": config.key_heads}
    with device:
        settings = LlamaConfig(
            vocab_size=config.padded_vocab_size, tie_word_embeddings=True, eos_token_id=None, **sizes
        )
        model = LlamaForCausalLM(settings).to(dtype).eval()

    def run(size: int, new: int) -> object:
        tokens = torch.tensor(prompts(size), device=device)
        options = {"max_new_tokens": new, "do_sample": False, "cache_implementation": "static", "pad_token_id": 0}
        return model.generate(tokens, attention_mask=torch.ones_like(tokens), **options).tolist()

    return run


def main() -> None:
    options = parse("generate (benchmark)", __doc__, KEYS, sys.argv[1:])
    device, count, batch_size = choose_device(options["device"]), options["new_tokens"], options["batch_size"]
    if options["checkpoint"]:
        decoder = load(options["checkpoint"], options["device"]).decoder
    else:
        decoder = fresh_decoder(options["experiment"], device)
    dtype = torch.bfloat16 if has_capability(device, (8, 0)) else torch.float32
    result = {
        "device": torch.cuda.get_device_name() if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads",
        "parameters": sum(weight.numel() for weight in decoder.parameters()),
        **time_capstan(decoder, dtype, count, batch_size),
        "same_tokens": same_tokens(decoder, min(count, 64)),
    }
    if options["transformers"]:
        run = stock_llama(decoder.config, device, dtype)
        first_call = round(seconds(lambda: run(1, count)), 1)
        result["transformers"] = {"first_call_s": first_call, **rates(run, count, batch_size)}
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    with refusals():
        main()
