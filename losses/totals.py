"""Add the layers' losses to the objective, and weight every figure by the micro-batch's share of its step."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from model.layer import Output, Report
from model.settings import SettingError


def objective_share(output: Output, share: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """What to minimise and what to log, from the objective's means. `share` is the micro-batch's, of the targets."""
    total = sum(output.losses.values(), output.value)
    figures = merged({"loss": output.value, **output.metrics}, output.losses)
    return total * share, _weighted(figures, share)


def layers_share(passes: Sequence[Sequence[Report]], share: Tensor) -> tuple[Tensor | float, dict[str, Tensor]]:
    """The same from the layers' reports in each forward pass. Here `share` is of the tokens that are not padding."""
    losses: dict[str, list[Tensor]] = defaultdict(list)
    metrics: dict[str, list[Tensor]] = defaultdict(list)
    for reports in passes:
        for report in reports:
            for name, loss in report.losses.items():
                losses[name].append(_scalar(name, loss, share))
            for name, metric in report.metrics.items():
                metrics[name].append(_scalar(name, metric, share))
    sums = {name: torch.stack(each).sum() / len(passes) for name, each in losses.items()}
    means = {name: torch.stack(each).mean() for name, each in metrics.items()}
    return sum(loss * share for loss in sums.values()), _weighted(merged(sums, means), share)


def merged(one: Mapping[str, Tensor], other: Mapping[str, Tensor]) -> dict[str, Tensor]:
    for name in one.keys() & other.keys():
        raise SettingError(f"Two figures would be logged as train/{name}. Give your loss or metric another name.")
    return {**one, **other}


def _weighted(figures: Mapping[str, Tensor], share: Tensor) -> dict[str, Tensor]:
    """A micro-batch of nothing but padding counts for nothing, though its means may be NaN."""
    scaled = {name: _scalar(name, figure, share).detach() * share for name, figure in figures.items()}
    return {name: torch.where(share > 0, figure, 0) for name, figure in scaled.items()}


def _scalar(name: str, figure: Tensor | float, like: Tensor) -> Tensor:
    if not isinstance(figure, Tensor):
        return torch.full_like(like, figure)
    if figure.numel() != 1:
        raise SettingError(f"{name} in an Output must be one number, but its shape is {list(figure.shape)}.")
    return figure.reshape(()).to(like.dtype)
