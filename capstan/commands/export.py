"""Write a checkpoint as a Hugging Face model folder or as a GGUF file, and print its path.

A model that a stock Llama, Qwen2 or Qwen3 can express becomes one. Any other takes its code along, and Transformers
loads it with trust_remote_code=True, where Capstan need not be installed.
"""

import importlib.util
from contextlib import suppress
from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError

from capstan.commands.keys import CHECKPOINT, LOADING, Key, parse, say
from capstan.hub.staging import staged
from capstan.refusal import Refusal, require_integer

if TYPE_CHECKING:
    import torch

    from capstan.inference.trained import Trained

FORMATS = ("auto", "llama", "capstan", "gguf")
DTYPES = ("auto", "float32", "bfloat16", "float16")
KEYS = {
    "checkpoint": CHECKPOINT,
    "out": Key("a new or empty folder, or a new .gguf file", kind="name", required=True),
    "format": Key("llama, capstan or gguf; auto is gguf for a .gguf file, else llama for a Llama or Qwen", "auto"),
    "max_length": Key("the context length that the export states; by default the run's, or its base's if longer"),
    "dtype": Key("float32, bfloat16 or float16; auto is a published base's in a folder, else float32", "auto"),
    **LOADING,
}


def main(arguments: list[str]) -> None:
    options = parse("export", __doc__, KEYS, arguments)
    for key, known in (("format", FORMATS), ("dtype", DTYPES)):
        if options[key] not in known:
            raise Refusal(f"{key}={options[key]} is not known. Choose from {', '.join(known)}.")
    if options["max_length"] is not None:
        require_integer("max_length", options["max_length"])
    out = Path(options["out"]).expanduser()
    is_file = out.suffix.lower() == ".gguf" and options["format"] in ("auto", "gguf")
    is_gguf = is_file or options["format"] == "gguf"
    if is_gguf and importlib.util.find_spec("gguf") is None:
        raise Refusal("format=gguf needs the gguf package. Install Capstan's `gguf` extra, or: pip install gguf")
    result = out / "model.gguf" if is_gguf and not is_file else out
    try:
        with staged(out, is_file) as staging:
            if is_gguf:
                _write_gguf(_load(options), staging / result.name, options)
            else:
                _write_folder(_load(options), staging, options)
    except (OSError, SafetensorError) as error:
        raise Refusal(f"Cannot write {out}: {getattr(error, 'strerror', None) or error}.") from error
    if not is_gguf:
        say(f"To publish it, add your data and licence to README.md, then: hf upload OWNER/NAME {quote(str(out))}")
    print(result)


def _load(options: dict[str, Any]) -> "Trained":
    from capstan.inference.trained import ScoreModNotAllowed, load  # imports torch, which --help has no use for
    from capstan.run.code import foreign_targets

    with suppress(ScoreModNotAllowed):
        trained = load(options["checkpoint"], **{key: options[key] for key in LOADING})
        if "score_mod" not in foreign_targets(trained.trained_as):
            return trained
    raise Refusal(
        "This run has a score mod of its own, and the exported model can only compute LearnedAlibi.\n"
        "`capstan eval` and `capstan generate` take it."
    )


def _is_stock(trained: "Trained", format: str) -> bool:
    """Whether a class of Transformers computes the model. If none does, a format that needs one is refused."""
    from capstan.inference.llama import code_is_llama, settings_in_the_way

    settings = settings_in_the_way(trained.trained_as)
    if settings:
        reason = f"it cannot express {', '.join(settings)}"
    elif code_is_llama(trained.trained_as):
        return True
    else:
        reason = "the model's code has been edited to compute something else"
    if format != "auto":
        raise Refusal(
            f"format={format} needs a stock Llama or Qwen, and {reason}.\n"
            "experiment=llama trains one. format=capstan exports any model, with its code."
        )
    say(f"The export takes the model's code along. It is no stock Llama: {reason.removeprefix('it cannot express ')}.")
    return False


def _dtype(asked: str, usual: str | None) -> "torch.dtype":
    import torch

    if asked == "auto":
        asked = usual if usual in DTYPES[1:] else "float32"
    return getattr(torch, asked)


def _write_folder(trained: "Trained", folder: Path, options: dict[str, Any]) -> None:
    from capstan.hub.check import check_export, check_tokenizer, require_finite, round_weights
    from capstan.hub.files import write_files
    from capstan.inference.llama import CLASSES, model_type
    from model.checks.soundness import keys_and_values_suffice

    dtype = _dtype(options["dtype"], trained.base.get("dtype"))
    require_finite(trained.decoder, dtype)
    stock = options["format"] != "capstan" and _is_stock(trained, options["format"])
    round_weights(trained.decoder, dtype, stock)
    write_files(trained, folder, stock, dtype, options["max_length"])
    difference = check_export(trained.decoder, folder)
    kind = CLASSES[model_type(trained.trained_as)] if stock else "export"
    say(f"The {kind}'s logits are within {difference:.1g} of the decoder's.")
    if stock:
        check_tokenizer(trained, folder)
    if not keys_and_values_suffice(trained.decoder):
        say(
            "A cache of keys and values does not serve this model. With use_cache=false, each token reads all the text."
        )


def _write_gguf(trained: "Trained", file: Path, options: dict[str, Any]) -> None:
    from capstan.hub.check import require_finite, round_weights
    from capstan.hub.gguf_file import write_gguf

    dtype = _dtype(options["dtype"], "float32")  # llama.cpp rounds the activations to the weights' type
    require_finite(trained.decoder, dtype)
    _is_stock(trained, "gguf")
    round_weights(trained.decoder, dtype, stock=True)
    write_gguf(trained, file, dtype, options["max_length"])
