"""These functions give estimates with 99% intervals.

tests/results/test_intervals.py simulates every kind, to show that it misses no more often.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from pydantic import GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema
from scipy import special

CONFIDENCE = 0.99
_TAIL = (1 - CONFIDENCE) / 2
NARROW = 0.05  # An interval round 1 that reaches no further than this shows "no difference".
MIN_CASES = 20  # In simulations, fewer skewed cases gave intervals that missed too often.
# The sign test needs eight samples. Only a race at the power cap takes fewer. Each of its samples
# is itself an average, and so close enough to normal for Student's interval.
MIN_FOR_SIGNS = 8
MIN_AVERAGES = 5
_COARSE_TICKS = (2.048, 1.024, 1.0, 0.512, 0.5, 0.256)
PROMISED_TICK = 0.5  # CUDA promises only that its events resolve this many microseconds.


class _Interval(NamedTuple):
    value: float
    low: float
    high: float


class Estimate(_Interval):
    """This is a value with its interval, which runs from 0 to infinity if the data give none.

    It unpacks to those three. A speed-up on the GPU also has ``eager``, the ratio that a loop of
    plain calls would see, if the host holds either contender back.
    """

    eager: "Estimate | None" = None

    def __new__(
        cls, value: float, low: float, high: float, *, eager: "Estimate | None" = None
    ) -> Self:
        estimate = super().__new__(cls, value, low, high)
        estimate.eager = eager
        return estimate

    @classmethod
    def __get_pydantic_core_schema__(cls, _: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        """In JSON it is its three numbers, followed by those of ``eager`` if it has that."""
        numbers = handler.generate_schema(list[float])
        flat = core_schema.plain_serializer_function_ser_schema(_flat, return_schema=numbers)
        return core_schema.no_info_plain_validator_function(_from_flat, serialization=flat)

    def __str__(self) -> str:
        if not self.eager:
            return self.ratio()
        on_the_gpu = f"{self.ratio()} on the GPU"
        eager = self.eager.ratio() if self.eager.has_interval else f"{self.eager.value:.2f}×"
        if self.eager_differs:
            return f"{eager} in eager calls, and {on_the_gpu}"
        return f"{on_the_gpu}, and {eager} in eager calls"

    def ratio(self) -> str:
        """Write the value and its interval alone."""
        digits = 3 if abs(self.value - 1) < 0.1 or self.value < 0.1 else 2
        return self._shown(f".{digits}f", "×")

    def percent(self) -> str:
        return self._shown(".1%", "")

    def _shown(self, form: str, unit: str) -> str:
        interval = f"[{self.low:{form}}, {self.high:{form}}]"
        if not self.has_interval:
            interval = "(too few for an interval)"
        return f"{self.value:{form}}{unit} {interval}"

    @property
    def has_interval(self) -> bool:
        return (self.low, self.high) != (0, math.inf)

    @property
    def reach(self) -> float:
        """A ratio's interval reaches this far from 1."""
        return max(self.high - 1, 1 - self.low)

    @property
    def eager_differs(self) -> bool:
        """Eager calls tell another story if surely off by 5%, and by a quarter of the gain."""
        eager = self.eager
        if not eager or (eager.has_interval and eager.low <= self.value <= eager.high):
            return False
        off = abs(math.log(eager.value / self.value))
        return off > max(0.05, abs(math.log(self.value)) / 4)

    def in_words(self) -> str:
        """Write a speed-up, and say what follows if its interval holds 1."""
        if not self.low <= 1 <= self.high:
            return str(self)
        is_narrow = self.reach <= NARROW
        finding = f"no difference beyond {self.reach:.1%}" if is_narrow else "too wide to tell"
        return f"{self}: {finding}{' on the GPU' if self.eager else ''}"

    def over(self, other: "Estimate") -> "Estimate":
        """Return the ratio of two independent positive estimates, with a cautious interval."""
        high = self.high / other.low if other.low else math.inf
        return Estimate(self.value / other.value, self.low / other.high, high)


def _flat(estimate: Estimate) -> list[float]:
    return [*estimate, *(estimate.eager or ())]


def _from_flat(numbers: Sequence[float | str]) -> Estimate:
    if isinstance(numbers, Estimate):
        return numbers
    value, low, high, *eager = map(float, numbers)
    return Estimate(value, low, high, eager=_from_flat(eager) if eager else None)


class Time(Estimate):
    """This estimate is in microseconds."""

    def __str__(self) -> str:
        return self._shown(",.2f", " µs")

    def __repr__(self) -> str:
        return repr(Estimate(*self))


class Speedup(Estimate):
    """This estimate is one contender's speed-up over another in one race.

    ``kernels_alone`` is the same ratio by the kernels' own durations, where launches weigh in the
    times. A verdict gives it beside the speed-up.
    """

    kernels_alone: float | None = None

    def __repr__(self) -> str:
        return str(self) if self.eager else repr(Estimate(*self))


def tick_of(readings: Iterable[float]) -> float:
    """Return the step that a clock counts in, which is the smallest between two of its readings.

    Some GPUs' readings mostly fall on a much coarser grid. That grid's step is then the tick.
    """
    values = np.array(list(readings))
    steps = np.diff(np.unique(values))
    steps = steps[steps > 0.0025]  # A smaller step is only the rounding of the readings.
    if not steps.size:
        return PROMISED_TICK
    single_steps = steps[steps < 1.5 * steps.min()]
    finest = round(float(np.median(single_steps)), 3)
    for coarse in _COARSE_TICKS:
        multiples = np.round(values / coarse)
        on_grid = np.abs(values - multiples * coarse) < 0.003
        by_chance = finest / coarse
        if on_grid.mean() > (1 + by_chance) / 2 and len(set(multiples[on_grid])) >= 3:
            return coarse
    return finest


@functools.cache
def _outside(count: int, confidence: float) -> int:
    """Count the sorted samples outside each end of the interval. Too few samples give -1."""
    chances_of_a_miss = 2 * special.bdtr(np.arange(count), count, 0.5)
    return int(np.sum(chances_of_a_miss <= 1 - confidence)) - 1


def median(
    samples: Sequence[float] | np.ndarray, confidence: float = CONFIDENCE, tick: float = 0
) -> Estimate:
    """Return the median of positive samples. The sign test's interval is widened by ``tick``."""
    ordered = np.sort(samples)
    middle = float(np.median(ordered))
    outside = _outside(len(ordered), confidence)
    if outside >= 0:
        low = float(ordered[outside])
        high = float(ordered[-1 - outside])
    elif MIN_AVERAGES <= len(ordered) < MIN_FOR_SIGNS and np.isfinite(ordered).all():
        low, high = _students(ordered, confidence)
    else:
        return Estimate(middle, 0.0, math.inf)
    if tick:
        return Estimate(middle, max(low - tick, 0.0), high + tick)
    return Estimate(middle, low, high)


def _students(samples: np.ndarray, confidence: float) -> tuple[float, float]:
    """At 99%, the interval is always wide enough to hold the samples' median too."""
    count = len(samples)
    reach = special.stdtrit(count - 1, (1 + confidence) / 2) * samples.std(ddof=1) / count**0.5
    return max(float(samples.mean() - reach), 0.0), float(samples.mean() + reach)


def paired_ratio(above: Sequence[float], below: Sequence[float], tick: float = 0) -> Estimate:
    """Return the median ratio of samples that were taken in the same rounds, so that drift cancels.

    The interval allows for the clock having put either sample of a pair a tick away from the other.
    """
    top, bottom = np.asarray(above), np.asarray(below)
    with np.errstate(divide="ignore"):
        least = np.minimum(np.maximum(top - tick, 0) / bottom, top / (bottom + tick))
        most = np.maximum((top + tick) / bottom, top / np.maximum(bottom - tick, 0))
    return Estimate(median(top / bottom).value, median(least).low, median(most).high)


def geometric_mean(estimates: Iterable[Estimate]) -> Estimate:
    """Return the geometric mean of the values, and of each end of their intervals.

    Averaging the ends treats the errors as fully correlated, which is cautious.
    """
    with np.errstate(divide="ignore"):
        return _combined(lambda parts: np.exp(np.log(parts).mean(axis=0)), list(estimates))


def across_cases(ratios: Sequence[float] | np.ndarray) -> Estimate:
    """Return the geometric mean of a ratio over cases that were drawn at random.

    Each end is the further of Student's and the studentised bootstrap's, which allows for skew.
    Both are taken at 99.6%, because at their own 99% they miss more often than that.
    """
    tail = 0.002
    logs = np.log(np.asarray(ratios, float))
    count = len(logs)
    mean = logs.mean()
    if count < MIN_CASES:
        return Estimate(float(np.exp(mean)), 0.0, math.inf)
    resamples = np.random.default_rng(0).choice(logs, (4000, count))
    student = special.stdtrit(count - 1, 1 - tail)
    with np.errstate(all="ignore"):
        pivots = np.nan_to_num((resamples.mean(1) - mean) / resamples.std(1, ddof=1)) * count**0.5
        least, most = np.quantile(pivots, [tail, 1 - tail], method="nearest")
        standard_error = logs.std(ddof=1) / count**0.5
        offsets = np.zeros(3)  # These lead from the mean to the value, the low end and the high.
        if standard_error:
            offsets = np.array([0, -max(most, student), max(-least, student)]) * standard_error
        return Estimate(*map(float, np.exp(mean + offsets)))


def smallest(estimates: Iterable[Estimate]) -> Estimate:
    """Return the smallest of the estimates, with an interval that allows for their number."""
    return _extreme(np.min, list(estimates))


def largest(estimates: Iterable[Estimate]) -> Estimate:
    """Return the largest of the estimates, with an interval that allows for their number."""
    return _extreme(np.max, list(estimates))


def _extreme(pick: Callable[..., np.ndarray], estimates: list[Estimate]) -> Estimate:
    return _combined(lambda parts: pick(simultaneous(parts), axis=0), estimates)


def simultaneous(estimates: Sequence[Estimate]) -> np.ndarray:
    """Widen the intervals until all hold at once, or the luckiest of many would stand out.

    This is Bonferroni's correction, for tails as long as Student's with four degrees of freedom.
    """
    values, lows, highs = np.array(estimates, float).T
    growth = special.stdtrit(4, _TAIL / len(values)) / special.stdtrit(4, _TAIL)
    with np.errstate(all="ignore"):
        widening = (highs / lows) ** ((growth - 1) / 2)
        return np.transpose([values, lows / widening, highs * widening])


def _combined(combine: Callable[[list[Estimate]], np.ndarray], parts: list[Estimate]) -> Estimate:
    """Sum up the estimates, and their eager ratios likewise. One speed-up stays what it is."""
    if len(parts) == 1 and isinstance(parts[0], Speedup):
        return parts[0]
    estimate = Estimate(*combine(parts).tolist())
    if any(getattr(each, "eager", None) for each in parts):
        eager = [each.eager or each for each in parts]
        value, low, high = combine(eager).tolist()
        is_known = all(each.has_interval for each in eager)
        estimate.eager = Estimate(value, low, high) if is_known else Estimate(value, 0, math.inf)
    return estimate


def readable(number: float) -> str:
    """Write a number to four significant digits, or a large one in full."""
    return f"{number:,.0f}" if abs(number) >= 1000 else f"{number:.4g}"
