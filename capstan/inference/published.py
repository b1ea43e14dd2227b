"""A published Llama or Qwen, on the Hugging Face Hub or in a folder, read as if it were a checkpoint of step 0.

Only JSON and safetensors are read, so opening one runs none of its code.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import tokenizers
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from capstan.inference.llama import code_is_llama, from_llama_config, from_llama_weights
from capstan.refusal import Refusal, say
from capstan.run.storage.checkpoint_io import list_checkpoints, read_checkpoint
from data import DataError, load_tokenizer
from data.errors import first_line, http_status
from data.tokenizer.files import download
from model import DecoderConfig, SettingError

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
TOKENIZER = ("chat_template.jinja", "tokenizer_config.json", "tokenizer.json")
GENERATION = "generation_config.json"


def is_published(source: object) -> bool:
    """A folder with a config.json, or `owner/name` unless that looks like a local path which is missing."""
    path = Path(str(source)).expanduser()
    if path.exists():
        return (path / "config.json").is_file() and not list_checkpoints(path)
    named = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(source))
    return bool(named) and not path.parent.exists() and path.suffix != ".ckpt"


def read_weights(source: str, allow_code_change: bool = False) -> dict[str, Any]:
    """A checkpoint, from a run or from a published model."""
    return Published(source).checkpoint(allow_code_change) if is_published(source) else read_checkpoint(source)


def inherited_architecture(config: DecoderConfig) -> dict[str, Any]:
    """The keys under `model` that a run takes from a published model."""
    of_the_run = ("vocab_size", "dropout", "lora")
    return {key: value for key, value in config.architecture().items() if not key.startswith(of_the_run)}


class Published:
    """Building it reads config.json alone, and refuses what Capstan cannot express. `commit` is one of the Hub."""

    def __init__(self, source: str, commit: str | None = None) -> None:
        path = Path(source).expanduser()
        self.source = source
        self.folder = path if path.is_dir() else None
        self.commit = commit
        with self._reading("config.json"):
            file = self._required("config.json")
            self.commit = file.parent.name  # the name of a snapshot's folder, so that all files are of one commit
            self.values = json.loads(file.read_bytes())
            self.config = from_llama_config(self.values)
            self.seq_len = int(self.values.get("max_position_embeddings", 2048))

    def settings(self) -> dict[str, Any]:
        """What a run takes from it, in the shape of a run's config."""
        data = {"tokenizer": self.source, "vocab_size": None, "end_of_text": None, "seq_len": self.seq_len}
        return {"model": inherited_architecture(self.config), "data": data}

    def checkpoint(self, allow_code_change: bool) -> dict[str, Any]:
        with self._reading("tokenizer"):
            file = self._required("tokenizer.json")
            if self.folder is None:
                download(self.source)  # the files beside it
            tokenizer = load_tokenizer(str(file))
            if tokenizer.vocab_size > self.config.vocab_size:
                raise SettingError(
                    f"its tokenizer has {tokenizer.vocab_size:,} tokens, and its weights {self.config.vocab_size:,}"
                )
        config = replace(self.config, vocab_size=tokenizer.vocab_size)
        if not code_is_llama(config):
            changed = f"The model's code has changed: it no longer computes a Llama, as {self.source} needs."
            if not allow_code_change:
                raise Refusal(f"{changed}\nUndo the edit, or add allow_code_change=true to go on regardless.")
            say(f"Warning: {changed}")
        record = {
            "model": config.to_dict(),
            "tokenizer": tokenizer.state(),
            "config": self.settings() | {"trainer": {"precision": "bf16-mixed"}},
            "published": True,
            "revision": None if self.folder else self.commit,
            "base": {
                **self._name(),
                "max_length": self.seq_len,
                "dtype": self.values.get("dtype") or self.values.get("torch_dtype"),
                "opening": _opening(file),
                "stop_ids": self._stop_ids(tokenizer.vocab_size),
            },
        }
        return {"state_dict": self.state_dict(tokenizer.vocab_size), "global_step": 0, "capstan": record}

    def state_dict(self, vocab_size: int) -> dict[str, Tensor]:
        """The weights as a checkpoint holds them, for a tokenizer of that size."""
        with self._reading("weights"):
            weights = from_llama_weights(replace(self.config, vocab_size=vocab_size), self._tensors())
        return {f"decoder.{name}": weight for name, weight in weights.items()}

    def _name(self) -> dict[str, Any]:
        if self.folder is None:
            return {"name": self.source, "on_hub": True}
        in_cache = re.search(r"models--([^/]+)--([^/]+)/snapshots/\w+$", str(self.folder))
        if in_cache:
            return {"name": "/".join(in_cache.groups()), "on_hub": True}
        return {"name": self.folder.resolve().name, "on_hub": False}

    def _stop_ids(self, vocab_size: int) -> list[int]:
        """Those at which Transformers ends the model's generation."""
        try:
            file = self._file(GENERATION)
        except Refusal:  # the rest may be in the cache
            say(f"Warning: the Hub did not give the {GENERATION} of {self.source}, which may name more stop tokens.")
            file = None
        with self._reading(GENERATION):
            settings = json.loads(file.read_bytes()) if file else self.values
            named = settings.get("eos_token_id")
            ids = [named] if isinstance(named, int) else named or []
            return [token for token in ids if 0 <= token < vocab_size]

    def _tensors(self) -> dict[str, Tensor]:
        whole = self._cached(WEIGHTS) if self._cached(INDEX) else self._file(WEIGHTS)
        if whole:
            return load_file(whole)
        index = self._file(INDEX)
        if index is None:
            raise SettingError(f"it has no {WEIGHTS}, and Capstan reads no other format, since those can run code")
        shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        if not all(re.fullmatch(r"[\w.-]+\.safetensors", shard) for shard in shards):
            raise SettingError(f"its {INDEX} names other files than safetensors beside it")
        return {name: tensor for shard in shards for name, tensor in load_file(self._required(shard)).items()}

    def _required(self, name: str) -> Path:
        file = self._file(name)
        if file is None:
            raise SettingError(f"it has no {name}")
        return file

    def _cached(self, name: str) -> Path | None:
        if self.folder:
            return self.folder / name if (self.folder / name).is_file() else None
        found = try_to_load_from_cache(self.source, name, revision=self.commit)
        return Path(found) if isinstance(found, str) else None

    def _file(self, name: str) -> Path | None:
        """None if the model has no such file. A file of the Hub is fetched once."""
        cached = self._cached(name)
        if cached or self.folder:
            return cached
        if try_to_load_from_cache(self.source, name, revision=self.commit):  # the cache knows that there is none
            return None
        try:
            return Path(hf_hub_download(self.source, name, revision=self.commit))
        except Exception as error:  # HTTP, validation and offline errors share no base class
            if self.commit and http_status(error) == 404:
                return None
            raise Refusal(
                f"{self.source} does not exist here, and the Hugging Face Hub did not give its {name}:\n"
                f"{first_line(error)}\nCheck the name and the network. A gated model needs `hf auth login`."
            ) from error

    @contextmanager
    def _reading(self, part: str) -> Iterator[None]:
        try:
            yield
        except (Refusal, DataError):
            raise
        except SettingError as error:
            raise Refusal(f"{self.source} cannot be used: {str(error).rstrip('.')}.") from error
        except (SafetensorError, OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
            raise Refusal(
                f"The {part} of {self.source} cannot be read ({type(error).__name__}: {first_line(error)})\n"
                "Copy or download the model again. In a git clone, run `git lfs pull`."
            ) from error


def _opening(file: Path) -> list[int]:
    """The ids that the model's own tokenizer puts before a text."""
    backend = tokenizers.Tokenizer.from_str(file.read_text("utf-8-sig"))
    backend.no_padding()
    encoding = backend.encode("a")
    return encoding.ids[: [*encoding.special_tokens_mask, 0].index(0)]
