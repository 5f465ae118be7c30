"""Timing work that holds the GPU at its power cap, where it runs in real use too.

At the cap, the clock follows the power that the work has drawn of late. Rivals that take short
turns therefore share one clock, which hides the gain of the one that draws less. So each gets a
long turn: it runs until the clock is its own, and is then timed over many calls.
"""

import itertools
import math
import time
from collections.abc import Callable
from typing import NamedTuple

from gpukit.device.current import current
from gpukit.measure import timer as timing

SHORTEST_US = 200  # Python cannot keep the GPU busy with shorter calls, so they get no turns.
SETTLING_SECONDS = 0.38
TIMED_SECONDS = 0.12
_BATCH_SECONDS = 0.02  # So much work is queued between two looks at NVML.
_STALE_SECONDS = 0.1  # For this long, NVML may still describe whoever ran before.


class Busy(NamedTuple):
    """This is what NVML said while some work kept the GPU busy."""

    capped: bool
    watts: float | None


def calls_in(seconds: float, us: float) -> int:
    return math.ceil(1e6 * seconds / us)


def keep_busy(work: Callable[[], object], us: float, seconds: float) -> Busy:
    """Call ``work``, which takes about ``us``, without a pause for so many seconds."""
    timer = timing.timer()
    began = time.perf_counter()
    capped = False
    readings = []
    while (elapsed := time.perf_counter() - began) < seconds:
        for _ in range(calls_in(_BATCH_SECONDS, us)):
            work()
        capped = "power cap" in (timer.conditions() or {}).get("throttled", ())
        if elapsed > _STALE_SECONDS and (joules := timer.joules()) is not None:
            readings.append((time.perf_counter(), joules))
        current().synchronize()
    return Busy(capped, _watts(readings))


def _watts(readings: list[tuple[float, float]]) -> float | None:
    """The counter of energy moves in steps, so the power is taken from one step to another."""
    steps = [now for last, now in itertools.pairwise(readings) if now[1] != last[1]]
    if len(steps) < 2:
        return None
    (first_time, first_joules), *_, (last_time, last_joules) = steps
    return (last_joules - first_joules) / (last_time - first_time)
