"""``race.explain``: the sentences and the figure that say why two contenders differ."""

import math
from collections import defaultdict
from dataclasses import dataclass
from html import escape
from typing import Any

from gpukit.results import causes
from gpukit.results.drawing import figure
from gpukit.results.kernels import KernelRun, combined
from gpukit.results.statistics import Estimate

LEVEL = 1.03  # a smaller difference is not worth a cause


@dataclass(frozen=True, repr=False)
class Explanation:
    headline: str
    sentences: list[str]
    causes: list[str]  # of the slower one's time, the weightiest first; none if it cannot tell
    counters: dict[str, dict[str, float]]  # of both contenders

    @property
    def figure(self) -> Any:
        return figure("utilisation", self.counters, self.headline) if self.counters else None

    def __str__(self) -> str:
        return " ".join([f"{self.headline}.", *self.sentences])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        image = figure("embedded", self.figure) if self.counters else ""
        return f"{image}<p>{escape(str(self))}</p>"


def counts(kernels: list[KernelRun], us: float, nbytes: int | None) -> causes.Counts:
    longest = max(kernels, key=lambda each: each.us)
    others = {
        "us": us,
        "kernel_us": sum(each.us for each in kernels),
        "launches": sum(each.calls for each in kernels),
        "blocks": math.prod(longest.grid),
        "nbytes": nbytes or 0,
    }
    found = defaultdict(float, combined(kernels) | others)
    found["threads_pct"] = found["occupancy_pct"] * found["multiprocessors_pct"] / 100
    return found


def explain(
    name: str,
    over: str,
    speedup: Estimate,
    both: dict[str, causes.Counts],
    why_not: str,
    where: str,
) -> Explanation:
    """``both`` is empty if there are no counters, and ``why_not`` then gives the reason."""
    slower, faster = (over, name) if speedup.value > 1 else (name, over)
    differ = speedup.low > 1 if speedup.value > 1 else speedup.high < 1
    ratio = max(speedup.value, 1 / speedup.value)
    headline = f"{slower} takes {ratio:.2f}× as long as {faster}"
    if level := not differ or ratio < LEVEL:
        headline = f"{name} and {over} take about as long: {speedup}"
    if not both:
        return Explanation(
            headline + where,
            [f"Without counters there is no telling why: {why_not.rstrip('.?')}."],
            [],
            {},
        )
    sentences = [f"{each} {causes.bound(c)}." for each, c in both.items()]
    found = [] if level else causes.causes(both[slower], both[faster])
    sentences += [f"{'It also' if n else slower} {c.sentence}." for n, c in enumerate(found)]
    if found:
        headline += f" ({found[0].name})"
    elif not level:
        sentences.append("No counter differs enough to tell why one is slower.")
    shown = {each: dict(c) for each, c in both.items()}
    return Explanation(headline + where, sentences, [cause.name for cause in found], shown)
