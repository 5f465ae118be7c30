"""``race.explain`` gives these sentences and this figure, which say why two contenders differ."""

import math
from collections import defaultdict
from dataclasses import dataclass
from html import escape
from typing import Any, NamedTuple

from gpukit.results import causes
from gpukit.results.kernels import KernelRun, combined
from gpukit.results.statistics import Estimate

LEAST_RATIO = 1.03  # A smaller difference than this is not worth a cause.
WIDEST_LEVEL = 1.2  # An interval whose ends are further apart does not show that two are level.

# The figure of counters may show these, each under its label.
_DRAWN = causes.UNITS | {"threads_pct": "the GPU's room for threads"}
_LEAST_DRAWN_PCT = 3


class Side(NamedTuple):
    """This is what is known of one of the two contenders."""

    us: float
    kernels: list[KernelRun]
    uncounted: str  # This says why its counters cannot speak for it. It is empty if they can.


@dataclass(frozen=True, repr=False)
class Explanation:
    headline: str
    sentences: list[str]
    causes: list[str]  # These name what slows the slower one, the weightiest first.
    counters: dict[str, dict[str, float]]  # Each contender has its counters here, or neither has.
    sides: dict[str, Side]
    reason: str = ""  # These are the sentences that give the causes.

    @property
    def figure(self) -> Any:
        """The figure shows launches if they are the cause, or else counters if there are any."""
        from gpukit.plots import launches, limits

        if self.causes == ["launches"]:
            kernels = [
                (kernel.name, name, kernel.calls, kernel.us)
                for name, side in self.sides.items()
                for kernel in side.kernels
            ]
            idle_us = {
                name: max(side.us - sum(kernel.us for kernel in side.kernels), 0)
                for name, side in self.sides.items()
            }
            return launches.launches(kernels, idle_us, self.headline)
        if self.counters:
            return limits.utilisation(self._units_in_use(), self.headline)
        return None

    def _units_in_use(self) -> list[tuple[str, str, float]]:
        """List how busy each contender keeps DRAM, and each other unit that either one uses."""
        rows = []
        for unit, label in _DRAWN.items():
            busy = {name: counters.get(unit, 0) for name, counters in self.counters.items()}
            if unit == "dram_pct" or max(busy.values()) >= _LEAST_DRAWN_PCT:
                rows += [(label.removeprefix("the "), name, pct) for name, pct in busy.items()]
        return rows

    def __str__(self) -> str:
        return " ".join([f"{self.headline}.", *self.sentences])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        from gpukit.plots import style

        figure = self.figure
        image = style.as_html_image(figure) if figure else ""
        return f"{image}<p>{escape(str(self))}</p>"


def _counts(side: Side, rival: Side, nbytes: int | None) -> causes.Counts:
    """Gather what the rules ask about one contender: its counters, times and launches."""
    longest = max(side.kernels, key=lambda kernel: kernel.us)
    counts = defaultdict(float, combined(side.kernels))
    counts["us"] = side.us
    counts["kernel_us"] = sum(kernel.us for kernel in side.kernels)
    counts["launches"] = sum(kernel.calls for kernel in side.kernels)
    counts["blocks"] = math.prod(longest.grid)
    counts["registers"] = longest.registers
    counts["shared_bytes"] = longest.shared_bytes
    counts["resident_blocks"] = longest.resident_blocks or 0
    counts["room_pct"] = longest.room_pct or 0
    counts[f"limited by {longest.limited_by}"] = 1
    counts["nbytes"] = nbytes or 0
    counts["threads_pct"] = counts["occupancy_pct"] * counts["multiprocessors_pct"] / 100

    # A launch is repeated if the rival runs the very same kernel, but fewer times.
    rivals_calls = {kernel.key: kernel.calls for kernel in rival.kernels}
    for kernel in side.kernels:
        extra_calls = kernel.calls - rivals_calls.get(kernel.key, kernel.calls)
        counts["repeated_launches"] += extra_calls
        counts["repeated_us"] += extra_calls * kernel.us / kernel.calls
    return counts


def explain(
    name: str,
    over: str,
    speedup: Estimate,
    sides: dict[str, Side],
    nbytes: int | None,
    label: str,
) -> Explanation:
    """Explain the ``speedup`` of ``name``. ``label`` names the case, if the race is in a sweep."""
    if speedup.value > 1:
        slower, faster = over, name
        beyond_noise = speedup.low > 1
    else:
        slower, faster = name, over
        beyond_noise = speedup.high < 1
    ratio = max(speedup.value, 1 / speedup.value)
    differ = beyond_noise and ratio >= LEAST_RATIO
    uncounted = sides[name].uncounted or sides[over].uncounted

    counts = {}
    if sides[name].kernels and sides[over].kernels:
        counts[name] = _counts(sides[name], sides[over], nbytes)
        counts[over] = _counts(sides[over], sides[name], nbytes)
    found = []
    if counts and differ:
        found = causes.causes(counts[slower], counts[faster], counted=not uncounted)
    counters = {} if uncounted else {each: dict(counts[each]) for each in counts}

    reasons: list[str] = []
    for cause in found:
        subject = "It also" if reasons else slower
        reasons.append(f"{subject} {cause.sentence}; try {cause.remedy}.")
    sentences = [f"{each} {causes.bound(counts[each])}." for each in counters]
    if found:
        sentences += reasons
    elif uncounted:
        sentences.append(f"Without counters there is no telling why: {uncounted.rstrip('.?')}.")
    elif differ and counts:
        read = combined(sides[slower].kernels)
        if largest := causes.largest_differences(counts[slower], counts[faster], read):
            listed = "; ".join(largest)
            sentences.append(f"No rule names a cause. {slower} differs most in these: {listed}.")
        else:
            sentences.append(
                "No counter differs by a tenth, so they do not tell why one is slower."
            )

    if differ:
        headline = f"{slower} takes {ratio:.2f}× as long as {faster}"
    elif speedup.high > WIDEST_LEVEL * speedup.low:
        headline = f"The noise hides any difference between {name} and {over}: {speedup}"
    else:
        headline = f"{name} and {over} take about as long: {speedup}"
    if found:
        headline += f" ({found[0].name})"
    if label:
        headline += f", at {label}"
    names = [cause.name for cause in found]
    return Explanation(headline, sentences, names, counters, sides, " ".join(reasons))
