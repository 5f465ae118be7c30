"""A GPU that is hot or short of power lowers its clocks, and its times then mean little.

A steady power cap is the exception, since that is how heavy work runs in real use too.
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
from typing import Any

from gpukit.device import timer
from gpukit.device.current import current
from gpukit.results.timing import Conditions

SHORTEST_US = 200  # Python cannot keep the GPU busy with shorter calls, so they get no turns.
SETTLING_SECONDS = 0.15
TRYING_SECONDS = 0.2  # Work that holds the power cap shows it within this time.
TIMED_SECONDS = 1.0
_SAMPLES_FOR_A_TURN = 5
_BATCH_SECONDS = 0.02  # So much work is queued between two waits for the GPU.

REPORTING_LAG = 0.1  # NVML may report throttling this many seconds late.
COOLING_SECONDS = 5.0  # One race may spend this long waiting for the clocks to come back.
STEADY_AFTER = 3  # A race that meets the power cap this often is held there by its own work.
STEADY_SECONDS = 1.0  # A cap that a rest of this length does not lift is steady too.
THROTTLED = "the GPU kept throttling: cool it, or lock its clocks lower with nvidia-smi -lgc"


class ThrottleMonitor:
    """A monitor follows NVML's readings through one race."""

    def __init__(self) -> None:
        self._began = time.perf_counter()
        self._seconds_waited = 0.0
        self._readings: list[dict[str, Any]] = []
        self._times_capped = 0
        self.sustained = False  # The power cap is steady, and counts as no throttling.

    def begin(self) -> None:
        """Leave the time so far out of what was sampled."""
        self._began = time.perf_counter() - self._seconds_waited

    @property
    def seconds_sampled(self) -> float:
        return time.perf_counter() - self._began - self._seconds_waited

    def is_throttled(self) -> bool:
        reading = timer.timer().conditions()
        if not reading:
            return False
        self._readings.append(reading)
        return any(reason != "power cap" or not self.sustained for reason in reading["throttled"])

    def wait_for_full_speed(self) -> bool:
        """Return False if the race has used up its time for waiting first."""
        if self._only_capped():
            self._times_capped += 1
            self.sustained |= self._times_capped >= STEADY_AFTER
        patience = self._seconds_waited + STEADY_SECONDS
        while self._seconds_waited < COOLING_SECONDS:
            if not self.is_throttled():
                return True
            time.sleep(REPORTING_LAG / 2)
            self._seconds_waited += REPORTING_LAG / 2
            self.sustained |= self._only_capped() and self._seconds_waited > patience
        return False

    def _only_capped(self) -> bool:
        return bool(self._readings) and self._readings[-1]["throttled"] == ["power cap"]

    def conditions(self, dropped_rounds: int) -> Conditions | None:
        """Return the last clocks and temperature, with the worst of what else was seen."""
        if not self._readings:
            return None
        reasons = {reason for reading in self._readings for reason in reading["throttled"]}
        worst = {
            "throttled": sorted(reasons),
            "other_processes": max(reading["other_processes"] for reading in self._readings),
        }
        last = self._readings[-1] | worst
        return Conditions(**last, dropped_rounds=dropped_rounds, sustained=self.sustained)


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
    return "power cap" in (timer.timer().conditions() or {}).get("throttled", ())


def with_watts(turn: Callable[[], float]) -> tuple[float, float | None]:
    """Return what ``turn`` does, and the GPU's mean power meanwhile if NVML counts energy."""
    before = timer.timer().joules()
    began = time.perf_counter()
    result = turn()
    after = timer.timer().joules()
    if before is None or after is None:
        return result, None
    return result, (after - before) / (time.perf_counter() - began)
