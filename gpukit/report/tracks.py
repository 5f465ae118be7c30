"""Where claims and measurements lie along one axis, which is called a track.

The page draws tracks in HTML and not as an image, so that they stay legible at any width.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpukit.results.claims import BAND, NO_DIFFERENCE, Verdict


class Scale(NamedTuple):
    """A track's scale is logarithmic for ratios, and runs from 0 to 1 for shares."""

    low: float = 0
    high: float = 1
    ticks: tuple[float, ...] = (0, 0.25, 0.5, 0.75, 1)

    def at(self, value: float) -> float:
        """Return the place of a value as a percentage of the track's length."""
        if math.isnan(value):
            return 0
        value = min(max(value, self.low), self.high)
        along = math.log(value / self.low, self.high / self.low) if self.low else value
        return round(100 * along, 2)

    def label(self, value: float) -> str:
        return f"{value:g}×" if self.low else f"{value:.0%}"


def ratios(values: Iterable[float]) -> Scale:
    """Return a scale that holds 1 and all the ratios, with a margin and about six ticks."""
    finite = [1, *(min(max(each, 1e-6), 1e6) for each in values if 0 < each < math.inf)]
    low = min(finite) / 1.25
    high = max(finite) * 1.25
    decades = math.log10(high / low)
    steps = (1, 2, 5) if decades < 2.2 else (1,)
    stride = math.ceil(decades / 6)
    ticks = (step * 10.0**power for power in range(-6, 7, stride) for step in steps)
    return Scale(low, high, tuple(each for each in ticks if low <= each <= high))


def by_scale(verdicts: Sequence[Verdict]) -> list[tuple[Scale, list[Verdict]]]:
    """Group the verdicts into ratios and shares. The group of the first claim comes first."""
    groups: dict[bool, list[Verdict]] = {}
    for verdict in verdicts:
        groups.setdefault(verdict.share, []).append(verdict)
    values: list[float] = []
    for verdict in groups.get(False, []):
        values.extend(verdict.bounds.values())
        if verdict.measured:
            values.append(verdict.measured[0])
    return [(Scale() if share else ratios(values), rows) for share, rows in groups.items()]


def region(verdict: Verdict) -> tuple[float, float]:
    """Return the range in which a measurement would reproduce the claim."""
    about = verdict.bounds.get("about")
    if about is None:
        return verdict.bounds.get("above", 0), verdict.bounds.get("below", math.inf)
    ratio = about / (1 - about) if verdict.share else about
    if ratio == 1:
        low, high = 1 - NO_DIFFERENCE, 1 + NO_DIFFERENCE
    else:
        low, high = sorted(ratio**power for power in BAND)
    if verdict.share:
        return low / (1 + low), high / (1 + high)
    return low, high
