"""Write a checkpoint as a Hugging Face model folder, and print the folder's path.

Transformers loads it with trust_remote_code=True, where Capstan need not be installed.
"""

import shlex
import tempfile
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from capstan.keys import CHECKPOINT, CODE, Key, parse, say
from capstan.refusal import Refusal

KEYS = {"checkpoint": CHECKPOINT, "out": Key("a new or empty folder", kind="name", required=True), **CODE}


def main(arguments: list[str]) -> None:
    options = parse("export", __doc__, KEYS, arguments)
    out = Path(options["out"]).expanduser()
    try:
        _export(options["checkpoint"], out, **{key: options[key] for key in CODE})
    except (OSError, SafetensorError) as error:
        raise Refusal(f"Cannot write {out}: {getattr(error, 'strerror', None) or error}.") from error
    say(f"To publish it, add your data and licence to README.md, then: hf upload OWNER/NAME {shlex.quote(str(out))}")
    print(out)


def _export(source: str, out: Path, **code: Any) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise Refusal(f"{out} is in use, and export overwrites nothing. Set out to a new or empty folder.")

    from capstan.hub.check import check_export  # imports torch, which --help has no use for
    from capstan.hub.files import write_files
    from capstan.trained import ScoreModNotAllowed, load
    from model.soundness import cache_is_exact

    try:
        trained = load(source, **code)
    except ScoreModNotAllowed:
        raise Refusal(
            "This run has a score mod of its own, and the exported model can only compute LearnedAlibi.\n"
            "`capstan eval` and `capstan generate` take it."
        ) from None
    made = [folder for folder in (out, *out.parents) if not folder.exists()]
    out.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=out) as staging:
            write_files(trained, Path(staging))
            say(f"The export's logits are within {check_export(trained.decoder, Path(staging)):.1g} of the decoder's.")
            if not cache_is_exact(trained.decoder):
                say("This model gives other results through a cache, so the export has use_cache=false.")
            for file in Path(staging).iterdir():
                file.rename(out / file.name)
    except BaseException:
        for folder in made:
            folder.rmdir()
        raise
