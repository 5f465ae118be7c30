"""Estimates and their 99% intervals. tests/results/test_intervals.py simulates every kind."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

CONFIDENCE = 0.99
_TAIL = (1 - CONFIDENCE) / 2
FEWEST_CASES = 20  # in simulations, fewer skewed cases gave intervals that missed too often
PROMISED_TICK = 0.5  # microseconds: all that CUDA promises of its events


class Estimate(NamedTuple):
    """A value and its interval, which runs from 0 to infinity if the data give none."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        digits = 3 if abs(self.value - 1) < 0.1 or self.value < 0.1 else 2
        return self._shown(f".{digits}f", "×")

    def percent(self) -> str:
        return self._shown(".1%", "")

    def _shown(self, form: str, unit: str) -> str:
        interval = f"[{self.low:{form}}, {self.high:{form}}]"
        if (self.low, self.high) == (0, math.inf):
            interval = "(too few for an interval)"
        return f"{self.value:{form}}{unit} {interval}"

    def over(self, other: "Estimate") -> "Estimate":
        """The ratio of two independent positive estimates, with a cautious interval."""
        high = self.high / other.low if other.low else math.inf
        return Estimate(self.value / other.value, self.low / other.high, high)


def tick_of(readings: Iterable[float]) -> float:
    """The step that a clock counts in: the smallest between two of its readings."""
    steps = np.diff(np.unique(list(readings)))
    steps = steps[steps > 0.0025]  # less is the rounding of the readings themselves
    if not steps.size:
        return PROMISED_TICK
    return round(float(np.median(steps[steps < 1.5 * steps.min()])), 3)


@functools.cache
def _outside(count: int, confidence: float) -> int:
    """How many sorted samples lie outside each end of the interval, or -1 if there are too few."""
    return int(np.sum(2 * special.bdtr(np.arange(count), count, 0.5) <= 1 - confidence)) - 1


def median(
    samples: Sequence[float] | np.ndarray, confidence: float = CONFIDENCE, tick: float = 0
) -> Estimate:
    """The median of positive samples, with the sign test's interval, widened by a ``tick``."""
    ordered = np.sort(samples)
    middle, outside = float(np.median(ordered)), _outside(len(ordered), confidence)
    if outside < 0:
        return Estimate(middle, 0.0, math.inf)
    low, high = float(ordered[outside]), float(ordered[-1 - outside])
    return Estimate(middle, max(low - tick, 0.0) if tick else low, high + tick)


def paired_ratio(above: Sequence[float], below: Sequence[float], tick: float = 0) -> Estimate:
    """The median ratio of samples that were taken in the same rounds, so that drift cancels.

    The clock may have put either sample of a pair a tick away from the other.
    """
    top, bottom = np.asarray(above), np.asarray(below)
    with np.errstate(divide="ignore"):
        least = np.minimum(np.maximum(top - tick, 0) / bottom, top / (bottom + tick))
        most = np.maximum((top + tick) / bottom, top / np.maximum(bottom - tick, 0))
    return Estimate(median(top / bottom).value, median(least).low, median(most).high)


def geometric_mean(estimates: Iterable[Estimate]) -> Estimate:
    """Averaging the ends too treats the errors as fully correlated, which is cautious."""
    with np.errstate(divide="ignore"):
        return Estimate(*map(float, np.exp(np.log(list(estimates)).mean(axis=0))))


def across_cases(ratios: Sequence[float] | np.ndarray) -> Estimate:
    """The geometric mean of a ratio over cases drawn at random.

    Each end is the further of Student's and the studentised bootstrap's, which allows for skew.
    Both are taken at 99.6%, because at their own 99% they miss more often than that.
    """
    logs, tail = np.log(np.asarray(ratios, float)), 0.002
    count, mean = len(logs), logs.mean()
    if count < FEWEST_CASES:
        return Estimate(float(np.exp(mean)), 0.0, math.inf)
    again = np.random.default_rng(0).choice(logs, (4000, count))
    student = special.stdtrit(count - 1, 1 - tail)
    with np.errstate(all="ignore"):
        pivots = np.nan_to_num((again.mean(1) - mean) / again.std(1, ddof=1)) * count**0.5
        least, most = np.quantile(pivots, [tail, 1 - tail], method="nearest")
        reach = np.array([0, -max(most, student), max(-least, student)])
        spread = logs.std(ddof=1) / count**0.5
        return Estimate(*map(float, np.exp(mean + (reach * spread if spread else np.zeros(3)))))


def smallest(estimates: Iterable[Estimate]) -> Estimate:
    values, lows, highs = _widened(estimates)
    return Estimate(float(values.min()), float(lows.min()), float(highs.min()))


def largest(estimates: Iterable[Estimate]) -> Estimate:
    values, lows, highs = _widened(estimates)
    return Estimate(float(values.max()), float(lows.max()), float(highs.max()))


def _widened(estimates: Iterable[Estimate]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Intervals that hold all at once, or the extreme of many would be the luckiest.

    This is Bonferroni's correction, for tails as long as Student's with four degrees of freedom.
    """
    values, lows, highs = np.array(list(estimates), float).T
    growth = special.stdtrit(4, _TAIL / len(values)) / special.stdtrit(4, _TAIL)
    with np.errstate(all="ignore"):
        wider = (highs / lows) ** ((growth - 1) / 2)
        return values, lows / wider, highs * wider


def readable(number: float) -> str:
    """Four significant digits, or a large number in full."""
    return f"{number:,.0f}" if abs(number) >= 1000 else f"{number:.4g}"
