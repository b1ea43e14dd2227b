"""Print each prompt and its continuation.

A prompt is taken exactly as typed: all that follows `prompt=`. Without one, standard input is the prompt.
"""

import io
import json
import re
import sys
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from capstan.commands.keys import CHECKPOINT, DEVICE, LOADING, PRECISION, SCORE_MOD, Key, parse, say
from capstan.commands.keys import write as _write
from capstan.refusal import Refusal, require_integer

if TYPE_CHECKING:
    from capstan.inference.trained import Trained
    from model.generation.generator import Generator, Sampling

KEYS = {
    "checkpoint": CHECKPOINT,
    "prompt": Key("the text to continue; repeat the key for several; - reads standard input", kind="text"),
    "prompts": Key("a file of prompts: a line each, or the `text` field of JSONL, CSV or Parquet", kind="name"),
    "max_new_tokens": Key("it stops earlier at the end of a text", 128),
    "temperature": Key("0 is greedy", 0.8),
    "top_k": Key("draw from this many of the likeliest tokens"),
    "top_p": Key("draw from the likeliest tokens that make up this share of the probability"),
    "seed": Key("the same seed and prompt give the same text", 0),
    "format": Key("text, or jsonl: an object a prompt, with `prompt` and `continuation`", "text"),
    "batch_size": Key("prompts at once", 16),
    "precision": PRECISION,
    "device": DEVICE,
    "score_mod": SCORE_MOD,
    **LOADING,
}
MAX_PROMPT_CHARACTERS = 1 << 20
SEPARATOR = "\n---\n"


def main(arguments: list[str]) -> None:
    options = parse("generate", __doc__, KEYS, arguments)
    if options["format"] not in ("text", "jsonl"):
        raise Refusal(f"format={options['format']} is not known. Choose text or jsonl.")
    require_integer("batch_size", options["batch_size"])

    trained, generator, sampling = set_up(options)
    texts, paths = _prompts(options), generator.describe()
    prompts = [trained.begin(text) for text in texts]

    began = time.perf_counter()
    tokens = generator.stream(prompts, trained.stop_ids, sampling, options["batch_size"])
    if len(texts) == 1 and options["format"] == "text":
        count = _print_as_it_comes(trained, texts[0], prompts[0], (token for _, token in tokens))
    else:
        count = _print_all(trained, texts, prompts, tokens, options["format"])
    say(f"{count:,} new tokens, {count / (time.perf_counter() - began):,.0f} a second")
    if generator.describe() != paths:
        say(f"The step was {generator.paths['step']}.")


def set_up(options: dict[str, Any]) -> tuple["Trained", "Generator", "Sampling"]:
    """Open the model, and say what decodes it."""
    from capstan.inference.trained import load  # imports torch, which --help has no use for
    from model.backends.hardware import DTYPES
    from model.generation.generator import Generator, Sampling

    sampling = Sampling(*(options[key] for key in ("max_new_tokens", "temperature", "top_k", "top_p", "seed")))
    loading = {key: options[key] for key in LOADING}
    trained = load(options["checkpoint"], options["device"], options["score_mod"], **loading)
    generator = Generator(trained.decoder, DTYPES[trained.precision(options["precision"])])
    say(f"Step {trained.step:,}: {generator.describe()}")
    return trained, generator, sampling


def _print_as_it_comes(trained: "Trained", text: str, prompt: list[int], tokens: Iterable[int]) -> int:
    _write(text)
    stream, count = trained.tokenizer.stream(prompt[len(trained.opening) :]), 0
    for token in tokens:
        _write(stream.add(token))
        count += 1
    _write("\n")
    return count


def _print_all(
    trained: "Trained", texts: list[str], prompts: list[list[int]], tokens: Iterable[tuple[int, int]], format: str
) -> int:
    from model.generation.generator import continuation_text

    new: list[list[int]] = [[] for _ in prompts]
    for number, token in tokens:
        new[number].append(token)
    results = []
    for text, prompt, ids in zip(texts, prompts, new, strict=True):
        more = continuation_text(trained.tokenizer.decode, prompt[len(trained.opening) :], ids)
        results.append(text + more if format == "text" else json.dumps({"prompt": text, "continuation": more}))
    _write((SEPARATOR if format == "text" else "\n").join(results) + "\n")
    return sum(map(len, new))


def _prompts(options: dict[str, Any]) -> list[str]:
    typed = options["prompt"]
    if not typed and options["prompts"] is None:
        typed = [""] if sys.stdin.isatty() else ["-"]
    piped = _read_standard_input() if "-" in typed else ""
    texts = [piped if text == "-" else text for text in typed]
    if options["prompts"] is not None:
        texts += _read_file(options["prompts"])
    for text in texts:
        if len(text) > MAX_PROMPT_CHARACTERS:
            raise Refusal(f"A prompt is over the limit of {MAX_PROMPT_CHARACTERS:,} characters. Shorten it.")
        if re.search("[\ud800-\udfff]", text):
            raise Refusal("The prompt is not UTF-8. Convert it, for example with `iconv -f cp1252 -t utf-8`.")
    return texts


def _read_standard_input() -> str:
    """Decoded as a training file is, without the line end that `echo` and editors add."""
    from data.read.streams import decoded

    say("Reading the prompt from standard input")
    content = sys.stdin.buffer.read(4 * MAX_PROMPT_CHARACTERS + 16)
    try:
        return decoded(io.BufferedReader(io.BytesIO(content)), None).read().removesuffix("\n")
    except UnicodeError as error:
        raise Refusal("Standard input is neither UTF-8 nor whole UTF-16. Pipe in plain text.") from error


def _read_file(path: str) -> list[str]:
    from data.read.records import ReadSettings
    from data.read.sources import LocalSource

    texts = []
    for record in LocalSource(path, ReadSettings(text_unit="line")).read():
        if isinstance(record, Exception):
            raise record
        if isinstance(record, str):
            texts.append(record)
    if not texts:
        raise Refusal(f"{path} holds no prompt. Write one on each line.")
    return texts
