"""Fill in the keys that a config leaves open, around those that the user has set, and keep the reasons."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf

from capstan.config.scaled import Setting, as_override
from capstan.text import flatten
from model.settings import Count, Positive, require

OPEN = "<auto>"

# What the rules compute with. The parts that they configure check the rest.
_KINDS: dict[str, Any] = {
    **dict.fromkeys(("model.layers", "model.width", "model.heads", "model.mlp.width"), Count),
    **dict.fromkeys(("data.seq_len", "data.global_batch_size"), Count),
    **dict.fromkeys(("model.init_std", "optim.lr"), Positive),
    **dict.fromkeys(("minutes", "epochs", "total_tokens", "optim.embedding_lr"), Positive | None),
    "trainer.max_steps": Count | None,
}


class Choices:
    def __init__(self, cfg: DictConfig) -> None:
        self.cfg = copy.deepcopy(cfg)
        written: Any = OmegaConf.to_container(cfg)
        self.open_keys = [key for key, value in flatten(written).items() if value == OPEN]
        self._unexplained: list[str] = []
        self._lines: list[str] = []

    def __getitem__(self, key: str) -> Any:
        value = OmegaConf.select(self.cfg, key)
        require(key, value, _KINDS.get(key, Any))
        return value

    def get(self, key: str, if_open: Any) -> Any:
        return if_open if key in self.open_keys else self[key]

    def at_length(self, tokens: float) -> Setting:
        """The settings as `scaled` reads them, for a run of that many tokens."""
        length = {"total_tokens": tokens, "trainer.max_steps": None}
        return lambda key: length[key] if key in length else self[key]

    def set(self, key: str, value: Any) -> None:
        """Unless the user has."""
        if key in self.open_keys:
            self.open_keys.remove(key)
            OmegaConf.update(self.cfg, key, value, merge=False)
            if key not in self.cfg.derived:
                self.cfg.derived.append(key)
            self._unexplained.append(as_override(key, value))

    def trying(self, values: Mapping[str, Any]) -> "Choices":
        other = Choices(self.cfg)
        for key, value in values.items():
            other.set(key, value)
        return other

    def reopen(self, keys: Iterable[str]) -> None:
        for key in keys:
            if key in self.cfg.derived:
                OmegaConf.update(self.cfg, key, OPEN)
                self.open_keys.append(key)

    def explain(self, topic: str, reason: str) -> None:
        """The reason for what has been set since the last one."""
        self._lines.append(f"  {topic:<12}{reason}")
        if self._unexplained:
            self._lines.append(f"  {'':<12}  {' '.join(self._unexplained)}")
        self._unexplained = []

    def describe(self) -> str:
        return "\n".join(["experiment=auto chose as follows. Any key that you give wins.", *self._lines])
