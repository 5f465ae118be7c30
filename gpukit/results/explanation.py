"""``race.explain``: the sentences and the figure that say why two contenders differ."""

import math
from collections import defaultdict
from dataclasses import dataclass
from html import escape
from typing import Any, NamedTuple

from gpukit.results import causes
from gpukit.results.drawing import figure
from gpukit.results.kernels import KernelRun, combined
from gpukit.results.statistics import Estimate

LEVEL = 1.03  # a smaller difference is not worth a cause


class Side(NamedTuple):
    """What is known of one contender."""

    us: float
    kernels: list[KernelRun]


@dataclass(frozen=True, repr=False)
class Explanation:
    headline: str
    sentences: list[str]
    causes: list[str]  # of the slower one's time, the weightiest first; none if it cannot tell
    counters: dict[str, dict[str, float]]  # of both contenders
    sides: dict[str, Side]
    reason: str = ""  # the sentences that give the causes

    @property
    def figure(self) -> Any:
        if self.causes == ["launches"]:
            return figure("launches", self.sides, self.headline)
        return figure("utilisation", self.counters, self.headline) if self.counters else None

    def __str__(self) -> str:
        return " ".join([f"{self.headline}.", *self.sentences])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        drawn = self.figure
        image = figure("embedded", drawn) if drawn else ""
        return f"{image}<p>{escape(str(self))}</p>"


def counts(side: Side, rival: Side, nbytes: int | None) -> causes.Counts:
    longest = max(side.kernels, key=lambda each: each.us)
    others = {
        "us": side.us,
        "kernel_us": sum(each.us for each in side.kernels),
        "launches": sum(each.calls for each in side.kernels),
        "blocks": math.prod(longest.grid),
        "nbytes": nbytes or 0,
    }
    found = defaultdict(float, combined(side.kernels) | others)
    found["threads_pct"] = found["occupancy_pct"] * found["multiprocessors_pct"] / 100
    rivals_calls = {each.key: each.calls for each in rival.kernels}
    for each in side.kernels:
        more = each.calls - rivals_calls.get(each.key, each.calls)
        found["repeated_launches"] += more
        found["repeated_us"] += more * each.us / each.calls
    return found


def explain(
    name: str,
    over: str,
    speedup: Estimate,
    sides: dict[str, Side],
    nbytes: int | None,
    uncounted: str,
    where: str,
) -> Explanation:
    """``uncounted`` says why there are no counters, if there are none."""
    slower, faster = (over, name) if speedup.value > 1 else (name, over)
    differ = speedup.low > 1 if speedup.value > 1 else speedup.high < 1
    ratio = max(speedup.value, 1 / speedup.value)
    headline = f"{slower} takes {ratio:.2f}× as long as {faster}"
    if level := not differ or ratio < LEVEL:
        headline = f"{name} and {over} take about as long: {speedup}"

    both, found = {}, []
    if all(side.kernels for side in sides.values()):
        rivals = {name: over, over: name}
        both = {each: counts(sides[each], sides[rivals[each]], nbytes) for each in sides}
    if both and not level:
        found = causes.causes(both[slower], both[faster], counted=not uncounted)
    reasons = [f"{'It also' if n else slower} {c.sentence}." for n, c in enumerate(found)]

    counters = {} if uncounted else {each: dict(c) for each, c in both.items()}
    sentences = [f"{each} {causes.bound(both[each])}." for each in counters] + reasons
    if found:
        headline += f" ({found[0].name})"
    elif uncounted:
        sentences.append(f"Without counters there is no telling why: {uncounted.rstrip('.?')}.")
    elif not level:
        sentences.append("No counter differs enough to tell why one is slower.")
    names = [cause.name for cause in found]
    return Explanation(headline + where, sentences, names, counters, sides, " ".join(reasons))
