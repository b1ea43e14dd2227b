"""Loss against compute, as a power law over a floor, with the doubt that the runs leave about it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

POWERS = (0.01, 1.0)  # published fits lie near 0.15
LEAST_NOISE = 0.002  # of a loss, as its share. Seeds differ by about this much, however well a few points fit
REFITS = 400
COVERED = 0.9  # by an interval


@dataclass(frozen=True)
class Law:
    """loss = floor + excess * (flops / unit)^-power"""

    floor: float
    excess: float
    unit: float
    power: float

    def loss(self, flops: float) -> float:
        return self.floor + self.excess * (flops / self.unit) ** -self.power

    def flops(self, loss: float) -> float:
        """Infinite at or under the floor."""
        with np.errstate(divide="ignore", over="ignore"):
            return float(self.unit * (np.float64(self.excess) / max(loss - self.floor, 0.0)) ** (1 / self.power))


@dataclass(frozen=True)
class Fit:
    law: Law
    refits: list[Law]  # to the law's own losses, with noise added
    misses: list[float]  # for each refit, what noise adds to one more run
    slope: float  # of log loss against log flops, between the two largest sizes

    def interval(self, flops: float) -> list[float]:
        """For one run with this compute. Small runs can feign a floor, so it also allows for that slope to go on."""
        low, high = bounds([law.loss(flops) + miss for law, miss in zip(self.refits, self.misses, strict=True)])
        straight = self.law.loss(self.law.unit) * (flops / self.law.unit) ** self.slope
        return [min(low, straight) if flops > self.law.unit else low, high]


def fit(flops: Sequence[float], losses: Sequence[float], seed: int = 0) -> Fit:
    law, random = _best_law(flops, losses), np.random.default_rng(seed)
    fitted, spare = np.array([law.loss(each) for each in flops]), len(flops) - 3
    scatter = math.sqrt(np.square(fitted - losses).sum() / spare) if spare else 0.0
    noise = random.normal(0, max(scatter, LEAST_NOISE * min(losses)), (REFITS, len(flops) + 1))
    before, last = sorted(set(flops))[-2:]
    slope = math.log(law.loss(last) / law.loss(before)) / math.log(last / before)
    return Fit(law, [_best_law(flops, fitted + row[1:]) for row in noise], noise[:, 0].tolist(), slope)


def _best_law(flops: Sequence[float], losses: Sequence[float]) -> Law:
    """For a given power the rest is linear, so only the power is searched for, and no first guess is needed."""
    from scipy.optimize import minimize_scalar, nnls  # takes half a second to import

    unit = max(flops)
    shares = np.array(flops, float) / unit

    def solve(power: float) -> tuple[np.ndarray, float]:
        return nnls(np.stack([np.ones_like(shares), shares**-power], 1), losses)

    power = float(minimize_scalar(lambda power: solve(power)[1], bounds=POWERS, method="bounded").x)
    floor, excess = solve(power)[0].tolist()
    return Law(floor, excess, unit, power)


def bounds(values: Sequence[float]) -> list[float]:
    return np.quantile(values, [(1 - COVERED) / 2, (1 + COVERED) / 2], method="nearest").tolist()
