"""The steps of a run whose length is in epochs."""

from typing import Any

from omegaconf import DictConfig

from data import TextDataModule

LEAST_SHARE = 0.95  # of the epochs that are asked for


def steps_for_epochs(cfg: DictConfig, config: dict[str, Any], data: TextDataModule, resumed: bool) -> int:
    """A batch that `cfg` gives as `${at_most:N}` may first shrink, in `config` and in `data`.

    It becomes the largest that the data can fill, and whose whole steps come close to the epochs.
    """
    if "${at_most:" in str(cfg.data._get_node("global_batch_size")) and not resumed:
        largest = data.global_batch_size
        data.global_batch_size = 1  # so that steps are sequences
        in_all = data.steps_for(config["epochs"])
        sizes = range(1, min(largest, data.steps_for(1)) + 1)
        data.global_batch_size = max(size for size in sizes if in_all // size * size >= LEAST_SHARE * in_all)
        config["data"]["global_batch_size"] = data.global_batch_size
    return data.steps_for(config["epochs"])
