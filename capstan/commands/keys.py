"""The `key=value` arguments of the commands that work on a finished run, and their `--help`."""

import difflib
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from capstan.refusal import Refusal
from capstan.refusal import say as say


@dataclass(frozen=True)
class Key:
    """How an argument is read.

    value   in Hydra's grammar; `a,b` is the list `[a,b]`
    name    a path or the like: as typed, unless it is a Hydra string in quotes, a list or null
    text    exactly as typed; each use of the key adds one to a list
    """

    help: str
    default: Any = None
    kind: Literal["value", "name", "text"] = "value"
    required: bool = False
    takes_list: bool = False


CHECKPOINT = Key("a run folder, a .ckpt file, or the Hub name or folder of a Llama or Qwen", kind="name", required=True)
DEVICE = Key("cpu, cuda or cuda:N; auto takes a GPU if there is one", "auto", "name")
PRECISION = Key("32-true, bf16-mixed or 16-mixed; auto is bf16 on a GPU after a bf16 run, else 32-true", "auto")
SCORE_MOD = Key("the class of the run's own score mod, which allows importing it", kind="name")
CODE = {
    "trust": Key("the modules whose classes the checkpoint may name, and so import", kind="name", takes_list=True),
    "activation": Key("the class or function of the run's own activation, which allows importing it", kind="name"),
    "allow_code_change": Key("open a checkpoint although the model's code now computes something else", False),
}
LOADING = {  # `capstan.load` takes these under the same names
    "best": Key("open the run's checkpoint with the lowest validation loss, in place of its newest", False),
    "base": Key("the base model of a LoRA run, if it is no longer where the run found it", kind="name"),
    **CODE,
}


def write(text: str) -> None:
    """Print a model's text at once. A terminal gets none of the escape sequences that a model can emit."""
    if sys.stdout.isatty():
        text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)
    print(text, end="", flush=True)


def parse(command: str, purpose: str | None, keys: Mapping[str, Key], arguments: Sequence[str]) -> dict[str, Any]:
    """A value for each of `keys`. With `--help` among the arguments, print the help and exit."""
    if "--help" in arguments or "-h" in arguments:
        print(_help(command, purpose or "", keys))
        raise SystemExit(0)
    values: dict[str, Any] = {name: [] if key.kind == "text" else key.default for name, key in keys.items()}
    for argument in arguments:
        name, equals, typed = argument.lstrip("+").partition("=")
        if not equals:
            raise Refusal(f"{argument!r} is not key=value. Put a value with spaces in quotes: key='two words'.")
        if name not in keys:
            near = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, keys, 1))
            raise Refusal(f"{command} has no key {name}.{near}\nIts keys: {', '.join(keys)}.")
        values[name] = [*values[name], typed] if keys[name].kind == "text" else _read(name, keys[name], typed)
    for name, key in keys.items():
        if key.required and values[name] is None:
            raise Refusal(f"{command} needs {name}=...: {key.help}.")
    return values


def _read(name: str, key: Key, typed: str) -> Any:
    if not typed:
        raise Refusal(f"{name}= has no value. It takes: {key.help}.")
    brackets = ("''", '""', "[]") if key.takes_list else ("''", '""')
    if key.kind == "name" and typed != "null" and typed[0] + typed[-1] not in brackets:
        return typed
    try:
        override = OverridesParser.create().parse_overrides([f"{name}={typed}"])[0]
        value = list(override.sweep_iterator()) if override.is_choice_sweep() else override.value()
    except HydraException:
        raise Refusal(f'{name}={typed} cannot be read. In a list, put unusual text in quotes: ["a b",c].') from None
    if isinstance(value, list) and not (key.takes_list and value):
        raise Refusal(f"{name}={typed} cannot work. It takes: {key.help}.")
    return value


def _help(command: str, purpose: str, keys: Mapping[str, Key]) -> str:
    required = "".join(f" {name}=..." for name, key in keys.items() if key.required)
    shown = {name if key.default is None else f"{name}={key.default}": key.help for name, key in keys.items()}
    width = max(map(len, shown))
    lines = [f"  {name:<{width}}  {text}" for name, text in shown.items()]
    return "\n".join([f"usage: capstan {command}{required} [key=value ...]\n", purpose.strip() + "\n", *lines])
