"""Talk to a model. Each line of standard input is a message, and the answer streams to standard output.

A line that ends in a backslash goes on in the next. /clear starts a new conversation. Ctrl-C cuts an answer short, and
Ctrl-D ends the command.
"""

import io
import sys
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any

from capstan.commands import generate
from capstan.commands.keys import Key, parse, say, write
from capstan.refusal import Refusal

if TYPE_CHECKING:
    from data import Tokenizer

KEYS = {
    "system": Key("the system message; without one, the template may add its own", kind="text"),
    **{name: key for name, key in generate.KEYS.items() if name not in ("prompt", "prompts", "format", "batch_size")},
    "max_new_tokens": Key("of an answer, which stops earlier at the end of its turn", 512),
}


def main(arguments: list[str]) -> None:
    options = parse("chat", __doc__, KEYS, arguments)
    trained, generator, sampling = generate.set_up(options)

    from data import DataError
    from data.chat.template import Chat
    from model import SettingError

    chat, warned = Chat(trained.tokenizer), False
    if trained.tokenizer.chat_template is None:
        say("Warning: this model has no chat template, so it has not learned to answer. See docs/finetune.md.")
    messages = first = [{"role": "system", "content": text} for text in options["system"][-1:]]
    for text in _typed():
        if text.strip() == "/clear":
            messages = first
            continue
        asked = [*messages, {"role": "user", "content": text}]
        try:
            prompt = chat.prompt(asked)
            tokens = generator.stream([prompt], {*chat.stop_ids, *trained.stop_ids}, sampling)
        except (DataError, SettingError) as error:
            if not sys.stdin.isatty():
                raise
            say(f"Error: {error}")  # a conversation is not lost over one message
            continue
        if len(prompt) > trained.max_length and not warned:
            say(f"Warning: the conversation is past the {trained.max_length:,} tokens of training. /clear starts anew.")
            warned = True
        messages = [*asked, {"role": "assistant", "content": _answer(trained.tokenizer, prompt, tokens)}]


def _answer(tokenizer: "Tokenizer", prompt: list[int], tokens: Iterator[tuple[int, int]]) -> str:
    """Print it as it comes. A template that opens a turn without its space adds that space again at the next."""
    stream, answer = tokenizer.stream(prompt), ""
    with suppress(KeyboardInterrupt) if sys.stdin.isatty() else nullcontext():
        for _, token in tokens:
            piece = stream.add(token) if answer else stream.add(token).removeprefix(" ")
            write(piece)
            answer += piece
    write("\n")
    return answer


def _typed() -> Iterator[str]:
    """The messages. Blank lines between them are skipped."""
    text = ""
    for line in _lines():
        if len(text) + len(line) > generate.MAX_PROMPT_CHARACTERS:
            raise Refusal(f"A message is over the limit of {generate.MAX_PROMPT_CHARACTERS:,} characters. Shorten it.")
        if line.endswith("\\"):
            text += line[:-1] + "\n"
            continue
        if (text + line).strip():
            yield text + line
        text = ""
    if text.strip():
        yield text.removesuffix("\n")


def _lines() -> Iterator[str]:
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  # gives `input` its editing keys and its history
        with suppress(EOFError):
            while True:
                yield input("> " if sys.stdout.isatty() else "")
        return
    from data.read.streams import decoded

    piped: Any = sys.stdin.buffer  # a second buffer around a pipe's own would wait for more than a line
    lines = decoded(piped if isinstance(piped, io.BufferedReader) else io.BufferedReader(piped), None)
    try:
        while line := lines.readline(generate.MAX_PROMPT_CHARACTERS + 2):
            yield line.removesuffix("\n")
    except UnicodeError as error:
        raise Refusal("Standard input is neither UTF-8 nor whole UTF-16. Pipe in plain text.") from error
