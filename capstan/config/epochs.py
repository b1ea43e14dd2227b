"""The steps of a run whose length is in epochs."""

from typing import Any

from omegaconf import DictConfig

from data import TextDataModule

STEPS_AN_EPOCH = 10


def steps_for_epochs(cfg: DictConfig, config: dict[str, Any], data: TextDataModule, resumed: bool) -> int:
    """A batch that `cfg` gives as `${at_most:N}` first shrinks, in `config` and `data`, until an epoch has 10 steps.

    In full batches, a few conversations would end before the warmup does, and lose much of an epoch to rounding.
    """
    if "${at_most:" in str(cfg.data._get_node("global_batch_size")) and not resumed:
        largest = data.global_batch_size
        data.global_batch_size = 1
        sequences = data.steps_for(1)
        data.global_batch_size = min(largest, max(1, sequences // STEPS_AN_EPOCH))
        config["data"]["global_batch_size"] = data.global_batch_size
    return data.steps_for(config["epochs"])
