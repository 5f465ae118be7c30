"""What NVML can tell of the conditions that a time was measured in."""

import functools
import math
import time
from contextlib import suppress
from typing import Any

from gpukit.device import doctor
from gpukit.errors import UnavailableError

_FRESH_SECONDS = 0.02  # Asking NVML takes 0.3 ms, and its answer changes only every 0.1 s.
_POWER_CAP = 0x04
_THROTTLES = {
    _POWER_CAP: "power cap",
    0x08: "hardware slowdown",
    0x20: "software thermal limit",
    0x40: "hardware thermal limit",
    0x80: "power brake",
}


@functools.cache
def nvml_for(bus: str) -> tuple[Any, Any] | None:
    with suppress(UnavailableError):
        nvml = doctor.load("pynvml")
        with suppress(nvml.NVMLError):
            nvml.nvmlInit()
            return nvml, nvml.nvmlDeviceGetHandleByPciBusId(bus)
    return None


def driver_version(bus: str) -> str:
    found = nvml_for(bus)
    return str(found[0].nvmlSystemGetDriverVersion()) if found else "unknown"


class Monitor:
    """A monitor asks NVML about one GPU. Some GPUs lack some of its fields."""

    def __init__(self, found: tuple[Any, Any] | None) -> None:
        self._found = found
        self._highest_mhz = 0
        self._asked = -math.inf
        self._latest = dict[str, Any]()

    def conditions(self) -> dict[str, Any] | None:
        """Return clocks, throttling and the GPU's other users, or None if NVML does not say."""
        if time.monotonic() - self._asked > _FRESH_SECONDS:
            self._asked = time.monotonic()
            self._latest = self._ask()
        return self._latest or None

    def joules(self) -> float | None:
        """Return the energy that the GPU has used so far. The figure moves in steps."""
        millijoules = self._field("TotalEnergyConsumption")
        return None if millijoules is None else millijoules / 1000

    def processes(self) -> int:
        """Count the processes that hold a context, ours among them. Zero means no answer."""
        return len(self._field("ComputeRunningProcesses") or ())

    def _ask(self) -> dict[str, Any]:
        reasons = self._field("CurrentClocksEventReasons")
        mhz = self._field("ClockInfo", "NVML_CLOCK_SM")
        if reasons is None and mhz is None:
            return {}
        self._highest_mhz = max(self._highest_mhz, mhz or 0)
        reasons = reasons or 0
        if mhz and mhz >= 0.99 * self._highest_mhz:  # Some GPUs report their cap at full speed too.
            reasons &= ~_POWER_CAP
        return {
            "sm_mhz": mhz,
            "memory_mhz": self._field("ClockInfo", "NVML_CLOCK_MEM"),
            # Older drivers lack the second call, and NVML is to lose the first.
            "celsius": self._field("Temperature", "NVML_TEMPERATURE_GPU")
            or self._field("TemperatureV", "NVML_TEMPERATURE_GPU"),
            "throttled": [name for bit, name in _THROTTLES.items() if reasons & bit],
            "other_processes": max(self.processes() - 1, 0),
        }

    def _field(self, name: str, *constants: str) -> Any:
        if not self._found:
            return None
        nvml, gpu = self._found
        with suppress(nvml.NVMLError, AttributeError):
            return getattr(nvml, f"nvmlDeviceGet{name}")(
                gpu, *(getattr(nvml, c) for c in constants)
            )
        return None
