"""A checkpoint, opened for use: its decoder on a device, its tokenizer, and what the run recorded."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import torch

from capstan.inference.base import with_base
from capstan.inference.published import read_weights
from capstan.refusal import Refusal, say
from capstan.run.code import check_code, foreign_targets, require_trusted, require_trusted_targets
from capstan.run.storage.checkpoint_io import CheckpointError, best_checkpoint
from data import Tokenizer
from data.chat.template import BUILT_IN_TEMPLATE
from data.errors import first_line
from model import Decoder, DecoderConfig, SettingError
from model.attention.score_mods import LEARNED_ALIBI as LEARNED_ALIBI
from model.backends.hardware import DTYPES, has_capability
from model.decoder import plain_decoder
from model.lora import without_adapters
from model.settings import Rule, require

Trust = Annotated[str | Sequence[str] | None, Rule("the name of a module, or a list of such names")]


class ScoreModNotAllowed(Refusal):
    """The checkpoint names a score mod that the user has not."""


@dataclass(frozen=True)
class Trained:
    decoder: Decoder  # plain PyTorch in fp32, in eval mode
    trained_as: DecoderConfig  # with the backends of the run, and any adapters merged
    tokenizer: Tokenizer
    step: int
    seq_len: int
    record: dict[str, Any]  # the checkpoint's `capstan` entry

    @property
    def opening(self) -> list[int]:
        """The ids before a text: what a published base's tokenizer puts there, or else end-of-text, as in training.

        A run on nothing but conversations in a template of the tokenizer's own has had none.
        """
        own_template = self.tokenizer.chat_template not in (None, BUILT_IN_TEMPLATE)
        usual = [] if own_template and self.record.get("only_conversations") else [self.tokenizer.end_of_text]
        return self.base.get("opening", usual)

    @property
    def base(self) -> dict[str, Any]:
        """What base.py says of the model that the run began from. It is empty for a run from scratch."""
        return self.record.get("base") or {}

    @property
    def max_length(self) -> int:
        """The context that the model has been trained for, in this run or before it."""
        return max(self.seq_len, self.base.get("max_length", 0))

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end a text: end-of-text, and those that a published base names."""
        return list(dict.fromkeys([self.tokenizer.end_of_text, *self.base.get("stop_ids", ())]))

    def begin(self, text: str) -> list[int]:
        """The tokens of a document that begins with `text`. They are never none."""
        return [*self.opening, *self.tokenizer.encode(text)] or [self.tokenizer.end_of_text]

    def precision(self, asked: str = "auto") -> str:
        """A key of DTYPES. `auto` is bf16 on a GPU if the run and the card have it, and else fp32."""
        device = self.decoder.head_weight.device
        has_bf16 = has_capability(device, (8, 0))
        if asked == "auto":
            ran_in = str(self.record["config"].get("trainer", {}).get("precision"))
            return "bf16-mixed" if has_bf16 and ran_in.startswith("bf16") else "32-true"
        if asked not in tuple(DTYPES):
            raise Refusal(f"precision={asked} is not known. Choose from auto, {', '.join(DTYPES)}.")
        if asked == "bf16-mixed" and device.type == "cuda" and not has_bf16:
            raise Refusal(f"{torch.cuda.get_device_name(device)} has no bf16. Set precision=16-mixed or 32-true.")
        return asked


def load(
    source: str,
    device: str = "cpu",
    score_mod: str | None = None,
    activation: str | None = None,
    allow_code_change: bool = False,
    trust: Trust = None,
    best: bool = False,
    base: str | None = None,
) -> Trained:
    """Open a run folder, a .ckpt file or a published model. With `best`, a run's best checkpoint and not its newest.

    A class of the user's own is imported only if `trust` names its module. Adapters are merged into their base,
    which `base` names if it has moved.
    """
    require("allow_code_change", allow_code_change, bool)
    require("best", best, bool)
    require("trust", trust or None, Trust)
    modules = trust.split(",") if isinstance(trust, str) else trust or []
    place = choose_device(device)
    source = str(best_checkpoint(source) if best else source)
    checkpoint = read_weights(source, allow_code_change)
    record = checkpoint["capstan"]
    try:
        config = DecoderConfig.from_dict(record["model"])
        _check_targets(config, modules, {"score_mod": score_mod, "activation": activation})
        if warning := check_code(record, allow_code_change):
            say(f"Warning: {warning}")
        if base is not None and config.lora.rank is None:
            raise Refusal("base= names the base of a run with adapters, and this run has none. Leave the key out.")
        named = with_base(checkpoint, base, "with base=COPY")["state_dict"].items()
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
    return Trained(decoder.to(place), without_adapters(config), tokenizer, step, seq_len, record)


def _check_targets(config: DecoderConfig, trust: Sequence[str], named: dict[str, str | None]) -> None:
    """`named` holds the keys `score_mod` and `activation`, each of which trusts one class."""
    used = {"score_mod": config.attention.score_mod, "activation": config.mlp.activation}
    targets = {key: value["_target_"] if isinstance(value, Mapping) else value for key, value in used.items()}
    trusted = [*trust, *(name for key, name in named.items() if name and name == targets[key])]
    for key, target in foreign_targets(config).items():
        if key in named:
            _require_trusted_class(key, target, trusted)
    require_trusted(config, trusted)
    for key, name in named.items():
        if name not in (None, targets[key]):
            raise Refusal(f"{key}={name} is not what this checkpoint was trained with. Leave the key out.")


def _require_trusted_class(key: str, target: str, trusted: Sequence[str]) -> None:
    try:
        require_trusted_targets([target], trusted)
    except Refusal as refusal:
        shown = target if re.fullmatch(r"[\w.:]+", target) else "CLASS"  # the advice gets pasted into a shell
        kind = ScoreModNotAllowed if key == "score_mod" else Refusal
        raise kind(f"{refusal}\n{key}={shown} trusts that class alone.") from None


def choose_device(name: str) -> torch.device:
    count = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    name = {"auto": "cuda:0" if count else "cpu", "cuda": "cuda:0"}.get(name, name)
    present = ["cpu", *(f"cuda:{index}" for index in range(count))]
    if name not in present:
        raise Refusal(f"There is no device {name} here. Set device to one of: auto, {', '.join(present)}.")
    if name != "cpu":
        torch.cuda.set_device(name)  # Triton launches on the current one
    return torch.device(name)
