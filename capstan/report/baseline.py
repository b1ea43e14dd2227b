"""Find the runs that `baseline=` names, by a folder or by settings."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from capstan.refusal import Refusal
from capstan.report.runs import Run, differing_settings, label, plain, show
from capstan.text import flatten, quote_if_needed

Group = list[Run]  # the seeds of one variant

# Runs that differ only in these are one recipe at several lengths.
LENGTH_KEYS = ("total_tokens", "epochs", "minutes", "tokens_per_parameter", "trainer.max_steps")
CADENCE_KEYS = ("trainer.val_check_interval", "trainer.log_every_n_steps")
_KEY = r"\+*[\w.]+="


def find_baseline(groups: Sequence[Group], wanted: str, root: Path) -> Group:
    """If `wanted` fits one recipe at several lengths, this takes the length that most other variants have."""
    matches = _matches(groups, wanted, root)
    if not all(same_recipe(matches[0], group) for group in matches):
        raise Refusal(
            f"baseline={show(wanted)} fits runs that differ in {_differences(matches)}.\n"
            f"Give more settings, separated by commas, or one run's folder, such as {root / matches[0][0].name}."
        )
    other_lengths = [_length(group) for group in groups if not same_recipe(matches[0], group)]

    def preference(group: Group) -> tuple[int, int, int]:
        finished = sum(run.finished for run in group)
        return other_lengths.count(_length(group)), finished, -group[0].summary["step"]

    return max(matches, key=preference)


def same_recipe(one: Group, other: Group) -> bool:
    """Whether they differ in nothing but their length."""
    differing = set(differing_settings([one[0], other[0]]))
    return one[0].code == other[0].code and differing <= {*LENGTH_KEYS, *CADENCE_KEYS}


def _length(group: Group) -> str:
    return label(group[0], LENGTH_KEYS, with_code=False)


def _differences(groups: Sequence[Group]) -> str:
    return ", ".join(differing_settings([group[0] for group in groups])) or "their code"


def _matches(groups: Sequence[Group], wanted: str, root: Path) -> list[Group]:
    # Unlike Path's methods, these take any text without an error.
    places = (os.path.expanduser(wanted), root / wanted)  # noqa: PTH111
    folders = [Path(place) for place in places if os.path.isdir(place)]  # noqa: PTH112
    for folder in folders:
        inside = [group for group in groups if any(_lies_in(root, run, folder) for run in group)]
        if inside:
            return inside
    if folders:
        raise Refusal(f"baseline={show(wanted)} is none of the runs under {root}. Set runs to a folder that has both.")
    if not re.match(_KEY, wanted):
        raise Refusal(f"baseline={show(wanted)} is neither a folder nor a setting such as optim.lr=3e-3.")
    settings = _read_settings(wanted)
    matches = [group for group in groups if settings.items() <= group[0].settings.items()]
    if not matches:
        keys = differing_settings([group[0] for group in groups])
        known = list(dict.fromkeys(label(group[0], keys, with_code=False) for group in groups))
        choices = f"They have: {'; '.join(known)[:400]}." if keys else "They all have the same settings."
        raise Refusal(
            f"No run under {root} has {show(wanted)} among its settings. {choices}\n"
            f"You can also give one run's folder, such as {root / groups[0][0].name}."
        )
    return matches


def _lies_in(root: Path, run: Run, folder: Path) -> bool:
    return folder.resolve() == root.resolve() or (root / run.name).resolve().is_relative_to(folder.resolve())


def _read_settings(text: str) -> dict[str, Any]:
    """`a=1,b=[2,3]` or `a=1 b=[2,3]`, with each value in Hydra's grammar."""
    settings = {}
    for part in re.split(rf"[,\s]+(?={_KEY})", text):
        try:
            override = OverridesParser.create().parse_overrides([quote_if_needed(part)])[0]
        except HydraException:
            raise Refusal(f"In baseline, {show(part)} cannot be read. Write it as you would for train.py.") from None
        if override.is_sweep_override():
            raise Refusal(f"In baseline, {show(part)} has several values. Give one.")
        settings[override.key_or_group] = override.value()
    return {key: plain(value) for key, value in flatten(settings).items()}
