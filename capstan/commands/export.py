"""Write a checkpoint as a Hugging Face model folder or as a GGUF file, and print its path.

A model that a stock Llama can express becomes one. Any other takes its code along, and Transformers loads it with
trust_remote_code=True, where Capstan need not be installed.
"""

import importlib.util
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError

from capstan.commands.keys import CHECKPOINT, CODE, Key, parse, say
from capstan.refusal import Refusal, require_integer

if TYPE_CHECKING:
    from capstan.inference.trained import Trained

FORMATS = ("auto", "llama", "capstan", "gguf")
KEYS = {
    "checkpoint": CHECKPOINT,
    "out": Key("a new or empty folder, or a new .gguf file", kind="name", required=True),
    "format": Key("llama, capstan or gguf; auto is gguf for a .gguf file, else llama if the model is one", "auto"),
    "max_length": Key("the context length that the export states; the run's data.seq_len by default"),
    **CODE,
}


def main(arguments: list[str]) -> None:
    options = parse("export", __doc__, KEYS, arguments)
    out, format = Path(options["out"]).expanduser(), options["format"]
    if format not in FORMATS:
        raise Refusal(f"format={format} is not known. Choose from {', '.join(FORMATS)}.")
    if options["max_length"] is not None:
        require_integer("max_length", options["max_length"])
    is_file = out.suffix.lower() == ".gguf" and format in ("auto", "gguf")
    if (is_file or format == "gguf") and importlib.util.find_spec("gguf") is None:
        raise Refusal("format=gguf needs the gguf package. Install Capstan's `gguf` extra, or: pip install gguf")
    try:
        if out.exists() and (is_file or not out.is_dir() or any(out.iterdir())):
            free = "a new file" if is_file else "a new or empty folder"
            raise Refusal(f"{out} is in use, and export overwrites nothing. Set out to {free}.")
        trained = _load(options)
        if is_file or format == "gguf":
            _write_gguf(trained, out := out if is_file else out / "model.gguf")
        else:
            _write_folder(trained, out, format)
    except (OSError, SafetensorError) as error:
        raise Refusal(f"Cannot write {out}: {getattr(error, 'strerror', None) or error}.") from error
    print(out)


def _load(options: dict[str, Any]) -> "Trained":
    from capstan.inference.trained import ScoreModNotAllowed, load  # imports torch, which --help has no use for

    try:
        trained = load(options["checkpoint"], **{key: options[key] for key in CODE})
    except ScoreModNotAllowed:
        raise Refusal(
            "This run has a score mod of its own, and the exported model can only compute LearnedAlibi.\n"
            "`capstan eval` and `capstan generate` take it."
        ) from None
    return replace(trained, seq_len=options["max_length"] or trained.seq_len)


def _is_llama(trained: "Trained", format: str) -> bool:
    """Refuses a format that needs one, if it is none."""
    from capstan.inference.llama import code_is_llama, settings_in_the_way

    if settings := settings_in_the_way(trained.trained_as):
        reason = f"it cannot express {', '.join(settings)}"
    elif code_is_llama(trained.trained_as):
        return True
    else:
        reason = "the model's code has been edited to compute something else"
    if format != "auto":
        raise Refusal(
            f"format={format} needs a stock Llama, and {reason}.\n"
            "experiment=llama trains one. format=capstan exports any model, with its code."
        )
    say(f"The export takes the model's code along. It is no stock Llama: {reason.removeprefix('it cannot express ')}.")
    return False


def _write_folder(trained: "Trained", out: Path, format: str) -> None:
    from capstan.hub.check import check_export
    from capstan.hub.files import write_files
    from model.checks.soundness import cache_is_exact

    stock = format != "capstan" and _is_llama(trained, format)
    with _staged(out) as staging:
        write_files(trained, staging, stock)
        difference = check_export(trained.decoder, staging)
    say(f"The {'LlamaForCausalLM' if stock else 'export'}'s logits are within {difference:.1g} of the decoder's.")
    if not cache_is_exact(trained.decoder):
        say("This model gives other results through a cache, so the export has use_cache=false.")
    say(f"To publish it, add your data and licence to README.md, then: hf upload OWNER/NAME {shlex.quote(str(out))}")


def _write_gguf(trained: "Trained", out: Path) -> None:
    from capstan.hub.gguf_file import write_gguf

    _is_llama(trained, "gguf")
    with _staged(out.parent) as staging:
        write_gguf(trained, staging / out.name)


@contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    """A place whose files move into `folder` if all goes well. If not, nothing is left behind."""
    made = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as staging:
            yield Path(staging)
            for file in Path(staging).iterdir():
                file.rename(folder / file.name)
    except BaseException:
        for each in made:
            each.rmdir()
        raise
