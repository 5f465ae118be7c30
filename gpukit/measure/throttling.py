"""A GPU that is hot or short of power lowers its clocks, and its times then mean little.

A steady power cap is the exception, since that is how heavy work runs: see ``sustained.py``.
"""

import time
from typing import Any

from gpukit.measure import timer as timing
from gpukit.results.timing import Conditions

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
        reading = timing.timer().conditions()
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
