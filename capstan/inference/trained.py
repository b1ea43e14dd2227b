"""A checkpoint, opened for use: its decoder on a device, its tokenizer, and what the run recorded."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from capstan.inference.published import read_weights
from capstan.refusal import Refusal, say
from capstan.run.code import check_code, foreign_targets
from capstan.run.storage.checkpoint_io import CheckpointError
from data import Tokenizer
from data.chat.template import BUILT_IN_TEMPLATE
from data.errors import first_line
from model import Decoder, DecoderConfig, SettingError
from model.attention.score_mods import LEARNED_ALIBI as LEARNED_ALIBI
from model.backends.hardware import DTYPES, has_capability
from model.decoder import plain_decoder
from model.settings import require


class ScoreModNotAllowed(Refusal):
    """The checkpoint names a score mod that the user has not."""


@dataclass(frozen=True)
class Trained:
    decoder: Decoder  # plain PyTorch in fp32, in eval mode
    trained_as: DecoderConfig  # with the backends of the run
    tokenizer: Tokenizer
    step: int
    seq_len: int
    record: dict[str, Any]  # the checkpoint's `capstan` entry

    @property
    def opening(self) -> list[int]:
        """The ids before a text: end-of-text, as in training, or what a published model's own tokenizer puts there.

        A run on nothing but conversations in a template of the tokenizer's own has had none.
        """
        own_template = self.tokenizer.chat_template not in (None, BUILT_IN_TEMPLATE)
        usual = [] if own_template and self.record.get("only_conversations") else [self.tokenizer.end_of_text]
        return self.record.get("opening", usual)

    def begin(self, text: str) -> list[int]:
        """The tokens of a document that begins with `text`. They are never none."""
        return [*self.opening, *self.tokenizer.encode(text)] or [self.tokenizer.end_of_text]

    def precision(self, asked: str = "auto") -> str:
        """A key of DTYPES. `auto` is bf16 on a GPU if the run and the card have it, and else fp32."""
        if asked == "auto":
            ran_in = str(self.record["config"].get("trainer", {}).get("precision"))
            has_bf16 = has_capability(self.decoder.head_weight.device, (8, 0))
            return "bf16-mixed" if has_bf16 and ran_in.startswith("bf16") else "32-true"
        if asked not in tuple(DTYPES):
            raise Refusal(f"precision={asked} is not known. Choose from auto, {', '.join(DTYPES)}.")
        return asked


def load(
    source: str,
    device: str = "cpu",
    score_mod: str | None = None,
    activation: str | None = None,
    allow_code_change: bool = False,
) -> Trained:
    """Open a run folder, a .ckpt file or a published Llama. A class of the user's own is imported only if named too."""
    require("allow_code_change", allow_code_change, bool)
    place = choose_device(device)
    checkpoint = read_weights(str(source), allow_code_change)
    record = checkpoint["capstan"]
    try:
        config = DecoderConfig.from_dict(record["model"])
        _check_targets(config, {"score_mod": score_mod, "activation": activation})
        if warning := check_code(record, allow_code_change):
            say(f"Warning: {warning}")
        named = checkpoint["state_dict"].items()
        decoder = plain_decoder(config, {k.removeprefix("decoder."): v for k, v in named if k.startswith("decoder.")})
        tokenizer = Tokenizer.from_state(record["tokenizer"])
        step, seq_len = int(checkpoint["global_step"]), int(record["config"]["data"]["seq_len"])
    except (Refusal, SettingError):
        raise
    except Exception as error:  # whatever a wrong entry raises; `tokenizers` has no narrower class
        if allow_code_change and "state_dict" in str(error):
            raise Refusal(f"The model's code now has other weights than {source}.\nGo back to that code.") from error
        raise CheckpointError(
            f"{source} is not a whole Capstan checkpoint ({type(error).__name__}: {first_line(error)})\n"
            "Name a run folder, or a file from its checkpoints/."
        ) from error
    if tokenizer.vocab_size != config.vocab_size:
        raise CheckpointError(f"{source} is not a whole Capstan checkpoint: its tokenizer does not fit its model.")
    return Trained(decoder.to(place), config, tokenizer, step, seq_len, record)


def _check_targets(config: DecoderConfig, allowed: dict[str, str | None]) -> None:
    for key, target in foreign_targets(config).items():
        if target != allowed[key]:
            shown = target if re.fullmatch(r"[\w.:]+", target) else "CLASS"  # the advice gets pasted into a shell
            raise (ScoreModNotAllowed if key == "score_mod" else Refusal)(
                f"This checkpoint was trained with the {key.replace('_', ' ')} {target!r}, and importing that would "
                f"run its code.\nIf you trust it, put its folder on PYTHONPATH and add {key}={shown}"
            )
    for key, settings in (("score_mod", config.attention.score_mod), ("activation", config.mlp.activation)):
        if allowed[key] not in (None, settings["_target_"] if isinstance(settings, Mapping) else settings):
            raise Refusal(f"{key}={allowed[key]} is not what this checkpoint was trained with. Leave the key out.")


def choose_device(name: str) -> torch.device:
    count = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    name = {"auto": "cuda:0" if count else "cpu", "cuda": "cuda:0"}.get(name, name)
    present = ["cpu", *(f"cuda:{index}" for index in range(count))]
    if name not in present:
        raise Refusal(f"There is no device {name} here. Set device to one of: auto, {', '.join(present)}.")
    if name != "cpu":
        torch.cuda.set_device(name)  # Triton launches on the current one
    return torch.device(name)
