"""`capstan COMMAND key=value ...`, or `python -m capstan`."""

import io
import os
import signal
import sys
from importlib import import_module

import capstan.run  # noqa: F401  (refuses Windows)
from capstan.recipe import RECIPE, offer_recipe

COMMANDS = {
    "train": "train a model; the same as `python train.py`",
    "prepare": "tokenize a run's data ahead of time",
    "eval": "score a checkpoint on text or on benchmarks",
    "generate": "continue prompts",
    "chat": "talk to a model",
    "export": "write a Hugging Face model folder or a GGUF file",
    "report": "compare runs in a table and a plot",
}
USAGE = "\n".join(
    [
        "usage: capstan COMMAND [key=value ...]\n",
        *(f"  {name:<10}{purpose}" for name, purpose in COMMANDS.items()),
        "\n`capstan COMMAND --help` lists a command's keys.",
    ]
)


def main(arguments: list[str] | None = None) -> None:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command == "train":  # Lightning starts further ranks from sys.argv, which must therefore name the script
        os.execv(sys.executable, [sys.executable, str(RECIPE / "train.py"), *rest])
    offer_recipe()
    from capstan.refusal import Refusal, refusals  # only now: it imports `model`, which the working folder may hide

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may lack a character of the result
    try:
        with refusals():
            if command in ("-h", "--help"):
                print(USAGE)
            elif command in COMMANDS:
                import_module(f"capstan.commands.{command}").main(rest)
            else:
                raise Refusal(f"{command} is not a command. There are: {', '.join(COMMANDS)}.")
            sys.stdout.flush()
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None
    except BrokenPipeError:  # as under `| head`; Python would meet it again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(128 + signal.SIGPIPE) from None


if __name__ == "__main__":
    main()
