"""Medians and their intervals, from order statistics: no distribution is assumed."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

CONFIDENCE = 0.99


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def __str__(self) -> str:
        digits = 3 if abs(self.value - 1) < 0.1 or self.value < 0.1 else 2
        return f"{self.value:.{digits}f}× [{self.low:.{digits}f}, {self.high:.{digits}f}]"

    def over(self, other: "Estimate") -> "Estimate":
        """The ratio of two independent positive estimates, with a cautious interval."""
        high = self.high / other.low if other.low else math.inf
        return Estimate(self.value / other.value, self.low / other.high, high)


@functools.cache
def _outside(count: int, confidence: float) -> int:
    """How many sorted samples lie outside each end of the interval, or -1 if there are too few."""
    tail = 0.0
    for below in range(count):
        ways = math.lgamma(count + 1) - math.lgamma(below + 1) - math.lgamma(count - below + 1)
        tail += math.exp(ways - count * math.log(2))
        if 2 * tail > 1 - confidence:
            return below - 1
    return -1


def median(samples: Sequence[float] | np.ndarray, confidence: float = CONFIDENCE) -> Estimate:
    """The median of positive samples, with the sign test's interval."""
    ordered = np.sort(samples)
    middle, outside = float(np.median(ordered)), _outside(len(ordered), confidence)
    if outside < 0:
        return Estimate(middle, 0.0, math.inf)
    return Estimate(middle, float(ordered[outside]), float(ordered[-1 - outside]))


def paired_ratio(above: Sequence[float], below: Sequence[float]) -> Estimate:
    """The median ratio of samples that were taken in the same rounds, so that drift cancels."""
    return median(np.divide(above, below))


def geometric_mean(estimates: Iterable[Estimate]) -> Estimate:
    """Averaging the ends too treats the errors as fully correlated, which is cautious."""
    with np.errstate(divide="ignore"):
        return Estimate(*map(float, np.exp(np.log(list(estimates)).mean(axis=0))))


def across_cases(ratios: Sequence[float] | np.ndarray) -> Estimate:
    """The geometric mean of a ratio over cases drawn at random, with a bootstrap interval."""
    logs = np.log(ratios)
    means = np.random.default_rng(0).choice(logs, (4000, len(logs))).mean(axis=1)
    ends = np.quantile(means, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return Estimate(*map(float, np.exp([logs.mean(), *ends])))


def smallest(estimates: Iterable[Estimate]) -> Estimate:
    return Estimate(*map(float, np.min(list(estimates), axis=0)))


def largest(estimates: Iterable[Estimate]) -> Estimate:
    return Estimate(*map(float, np.max(list(estimates), axis=0)))


def readable(number: float) -> str:
    """Four significant digits, or a large number in full."""
    return f"{number:,.0f}" if abs(number) >= 1000 else f"{number:.4g}"
