"""A checkpoint, opened for use: its decoder on a device, its tokenizer, and what the run recorded."""

import re
from dataclasses import dataclass
from typing import Any

import torch

from callbacks.checkpoint_io import CheckpointError, read_checkpoint
from capstan.refusal import Refusal
from data import Tokenizer
from data.errors import first_line
from model import Decoder, DecoderConfig, SettingError
from model.attention.score_mods import LearnedAlibi
from model.generation import plain_decoder

LEARNED_ALIBI = f"{LearnedAlibi.__module__}.{LearnedAlibi.__name__}"


class ScoreModNotAllowed(Refusal):
    """The checkpoint names a class that the user has not."""


@dataclass(frozen=True)
class Trained:
    decoder: Decoder  # plain PyTorch in fp32, in eval mode
    trained_as: DecoderConfig  # with the backends of the run
    tokenizer: Tokenizer
    step: int
    seq_len: int
    record: dict[str, Any]  # the checkpoint's `capstan` entry

    def begin(self, text: str) -> list[int]:
        """The tokens of a document that begins with `text`, as training saw them."""
        return [self.tokenizer.end_of_text, *self.tokenizer.encode(text)]


def load(source: str, device: str = "cpu", score_mod: str | None = None) -> Trained:
    """Open a run folder or a .ckpt file. Of the classes that it may name, only `score_mod` and our own are imported."""
    place = choose_device(device)
    checkpoint = read_checkpoint(source)
    record = checkpoint["capstan"]
    try:
        config = DecoderConfig.from_dict(record["model"])
        _check_score_mod(config, score_mod)
        named = checkpoint["state_dict"].items()
        decoder = plain_decoder(config, {k.removeprefix("decoder."): v for k, v in named if k.startswith("decoder.")})
        tokenizer = Tokenizer.from_state(record["tokenizer"])
        step, seq_len = int(checkpoint["global_step"]), int(record["config"]["data"]["seq_len"])
    except (Refusal, SettingError):
        raise
    except Exception as error:  # whatever a wrong entry raises; `tokenizers` has no narrower class
        raise CheckpointError(
            f"{source} is not a whole Capstan checkpoint ({type(error).__name__}: {first_line(error)})\n"
            "Name a run folder, or a file from its checkpoints/."
        ) from error
    if tokenizer.vocab_size != config.vocab_size:
        raise CheckpointError(f"{source} is not a whole Capstan checkpoint: its tokenizer does not fit its model.")
    return Trained(decoder.to(place), config, tokenizer, step, seq_len, record)


def _check_score_mod(config: DecoderConfig, allowed: str | None) -> None:
    target = str(config.attention.score_mod["_target_"]) if config.attention.score_mod else None
    if target not in (None, LEARNED_ALIBI, allowed):
        shown = target if re.fullmatch(r"[\w.:]+", str(target)) else "CLASS"  # the advice gets pasted into a shell
        raise ScoreModNotAllowed(
            f"This checkpoint was trained with the score mod {target!r}, and importing that would run its code.\n"
            f"If you trust it, put its folder on PYTHONPATH and add score_mod={shown}"
        )
    if allowed not in (None, target):
        raise Refusal(f"score_mod={allowed} is not what this checkpoint was trained with. Leave the key out.")


def choose_device(name: str) -> torch.device:
    count = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    name = {"auto": "cuda:0" if count else "cpu", "cuda": "cuda:0"}.get(name, name)
    present = ["cpu", *(f"cuda:{index}" for index in range(count))]
    if name not in present:
        raise Refusal(f"There is no device {name} here. Set device to one of: auto, {', '.join(present)}.")
    if name != "cpu":
        torch.cuda.set_device(name)  # Triton launches on the current one
    return torch.device(name)
