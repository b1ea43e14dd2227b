"""Student's t on the differences between runs that share a seed."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

Verdict = Literal["better", "worse", "unclear"]

FALSE_ALARMS = 0.05  # the share of reports that may have a wrong `better` or `worse`, over all their variants
NEGLIGIBLE = 0.0005  # bits per byte or nats. In docs/results.md, half a percent more tokens gains this much
POWER = 0.8  # the chance that the advised number of seeds settles it
FIRST_SEEDS = 3  # the advice where one seed gives nothing to go by
MOST_SEEDS = 100


@dataclass(frozen=True)
class Estimate:
    difference: float
    low: float | None  # one pair gives no interval
    high: float | None
    verdict: Verdict
    negligible: bool = False  # unclear, because the difference is too small to matter
    seeds_needed: int | None = None  # in all, to settle an unclear one. None if that takes more than MOST_SEEDS


def estimate(differences: np.ndarray, variants: int) -> Estimate:
    """`differences` [seeds] are a variant's losses minus the baseline's. The report has `variants` intervals."""
    mean = float(differences.mean())
    if len(differences) == 1:
        return Estimate(mean, None, None, "unclear", seeds_needed=FIRST_SEEDS)
    reach = float(margin(differences, variants))
    low = mean - reach
    high = mean + reach
    is_real = low > 0 or high < 0
    if is_real and abs(mean) >= NEGLIGIBLE:
        return Estimate(mean, low, high, "better" if mean < 0 else "worse")
    if is_real or abs(mean) + reach < NEGLIGIBLE:
        return Estimate(mean, low, high, "unclear", negligible=True)
    return Estimate(mean, low, high, "unclear", seeds_needed=_seeds_needed(differences, variants))


def margin(differences: np.ndarray, variants: int) -> np.ndarray:
    """Half the width of the interval around the mean of `differences` [seeds, ...]."""
    seeds = len(differences)
    return _critical_t(seeds, variants) * differences.std(axis=0, ddof=1) / np.sqrt(seeds)


def _critical_t(seeds: int | np.ndarray, variants: int) -> np.ndarray:
    """With Bonferroni's correction, which holds although all variants share the baseline's runs."""
    return _t_quantile(seeds, 1 - FALSE_ALARMS / variants / 2)


def _t_quantile(seeds: int | np.ndarray, probability: float) -> np.ndarray:
    from scipy.special import stdtrit  # `scipy.stats.t.ppf`, without the second that its import takes

    return stdtrit(seeds - 1, probability)


def _seeds_needed(differences: np.ndarray, variants: int) -> int | None:
    """If the difference and its spread are as they seem so far."""
    seeds = np.arange(len(differences) + 1, MOST_SEEDS + 1)
    standard_errors = differences.std(ddof=1) / np.sqrt(seeds)
    detectable = (_critical_t(seeds, variants) + _t_quantile(seeds, POWER)) * standard_errors
    enough = seeds[detectable <= max(abs(differences.mean()), NEGLIGIBLE)]
    return int(enough[0]) if len(enough) else None
