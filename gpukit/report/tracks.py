"""Where claims and measurements lie along one axis. The page draws them in HTML, so that they
stay legible at any width."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpukit.results.claims import BAND, LEVEL, Verdict


class Scale(NamedTuple):
    """Logarithmic for ratios, and from 0 to 1 for shares."""

    low: float = 0
    high: float = 1
    ticks: tuple[float, ...] = (0, 0.25, 0.5, 0.75, 1)

    def at(self, value: float) -> float:
        """As a percentage of the track."""
        value = min(max(value, self.low), self.high) if value == value else self.low
        along = math.log(value / self.low, self.high / self.low) if self.low else value
        return round(100 * along, 2)

    def label(self, value: float) -> str:
        return f"{value:g}×" if self.low else f"{value:.0%}"


def ratios(values: Iterable[float]) -> Scale:
    finite = [1, *(min(max(each, 1e-6), 1e6) for each in values if 0 < each < math.inf)]
    low, high = min(finite) / 1.25, max(finite) * 1.25
    decades = math.log10(high / low)
    steps, stride = (1, 2, 5) if decades < 2.2 else (1,), math.ceil(decades / 6)
    ticks = (step * 10.0**power for power in range(-6, 7, stride) for step in steps)
    return Scale(low, high, tuple(each for each in ticks if low <= each <= high))


def by_scale(verdicts: Sequence[Verdict]) -> list[tuple[Scale, list[Verdict]]]:
    """The ratios and the shares, whichever has the first claim first."""
    groups = [
        [v for v in verdicts if v.share == kind]
        for kind in dict.fromkeys(v.share for v in verdicts)
    ]
    values = [
        x for v in verdicts if not v.share for x in (*v.bounds.values(), *(v.measured or ())[:1])
    ]
    return [(Scale() if rows[0].share else ratios(values), rows) for rows in groups]


def region(verdict: Verdict) -> tuple[float, float]:
    """Where a measurement would reproduce the claim."""
    if (about := verdict.bounds.get("about")) is None:
        return verdict.bounds.get("above", 0), verdict.bounds.get("below", math.inf)
    ratio = about / (1 - about) if verdict.share else about
    low, high = sorted(ratio**power for power in BAND) if ratio != 1 else (1 - LEVEL, 1 + LEVEL)
    return (low / (1 + low), high / (1 + high)) if verdict.share else (low, high)
