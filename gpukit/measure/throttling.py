"""A GPU that is hot or short of power lowers its clocks, and its times then mean little."""

import time
from typing import Any

from gpukit.measure import timer as timing
from gpukit.results.timing import Conditions

REPORTING_LAG = 0.1  # NVML may report throttling this many seconds late.
COOLING_SECONDS = 5.0  # One race may spend this long waiting for the clocks to come back.
THROTTLED = "the GPU kept throttling: cool it, or lock its clocks lower with nvidia-smi -lgc"


class ThrottleMonitor:
    """A monitor follows NVML's readings through one race."""

    def __init__(self) -> None:
        self._began = time.perf_counter()
        self._seconds_waited = 0.0
        self._readings: list[dict[str, Any]] = []

    @property
    def seconds_sampled(self) -> float:
        return time.perf_counter() - self._began - self._seconds_waited

    def is_throttled(self) -> bool:
        reading = timing.timer().conditions()
        if not reading:
            return False
        self._readings.append(reading)
        return bool(reading["throttled"])

    def wait_for_full_speed(self) -> bool:
        """Return False if the race has used up its time for waiting first."""
        while self._seconds_waited < COOLING_SECONDS:
            if not self.is_throttled():
                return True
            time.sleep(REPORTING_LAG / 2)
            self._seconds_waited += REPORTING_LAG / 2
        return False

    def conditions(self, dropped_rounds: int) -> Conditions | None:
        """Return the last clocks and temperature, with the worst of what else was seen."""
        if not self._readings:
            return None
        reasons = {reason for reading in self._readings for reason in reading["throttled"]}
        worst = {
            "throttled": sorted(reasons),
            "other_processes": max(reading["other_processes"] for reading in self._readings),
        }
        return Conditions(**self._readings[-1] | worst, dropped_rounds=dropped_rounds)
