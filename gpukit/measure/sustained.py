"""Timing work that holds the GPU at its power cap, where it runs in real use too.

At the cap, the clock follows the power that the work has drawn of late. Rivals that take short
turns therefore share one clock, which hides the gain of the one that draws less. So each gets a
long turn: it runs until the clock is its own, and is then timed over many calls.

An H100 holds its mean power over about a second. Within that second the time of a call swings by
a fifth, and after lighter work it starts 5% short. So only a whole second gives the true mean.
"""

import math
import statistics
import time
from collections.abc import Callable

from gpukit.device.current import current
from gpukit.measure import timer as timing

SHORTEST_US = 200  # Python cannot keep the GPU busy with shorter calls, so they get no turns.
SETTLING_SECONDS = 0.15
TRYING_SECONDS = 0.2  # Work that holds the power cap shows it within this time.
TIMED_SECONDS = 1.0
_SAMPLES_FOR_A_TURN = 5
_BATCH_SECONDS = 0.02  # So much work is queued between two waits for the GPU.


def calls_in(seconds: float, us: float) -> int:
    return math.ceil(1e6 * seconds / us)


def keep_busy(work: Callable[[], object], us: float, seconds: float) -> float:
    """Call ``work``, which takes about ``us``, for so many seconds. Return what it took at last."""
    deadline = time.perf_counter() + seconds
    calls = calls_in(_BATCH_SECONDS, us)
    while (began := time.perf_counter()) < deadline:
        for _ in range(calls):
            work()
        current().synchronize()
        us = 1e6 * (time.perf_counter() - began) / calls
    return us


def mean_of_single_calls(sample: Callable[[bool], float], cold: bool) -> float:
    deadline = time.perf_counter() + TIMED_SECONDS
    samples = [sample(cold)]
    while time.perf_counter() < deadline and not math.isnan(samples[-1]):
        samples.append(sample(cold))
    return statistics.fmean(samples)


def typical(sample: Callable[[bool], float], cold: bool) -> float:
    """Stand in for a turn. Rounds at the cap are few, so no one of them may rest on an outlier."""
    return statistics.median(sample(cold) for _ in range(_SAMPLES_FOR_A_TURN))


def is_capped() -> bool:
    return "power cap" in (timing.timer().conditions() or {}).get("throttled", ())


def with_watts(turn: Callable[[], float]) -> tuple[float, float | None]:
    """Return what ``turn`` does, and the GPU's mean power meanwhile if NVML counts energy."""
    before = timing.timer().joules()
    began = time.perf_counter()
    result = turn()
    after = timing.timer().joules()
    if before is None or after is None:
        return result, None
    return result, (after - before) / (time.perf_counter() - began)
