"""What NVML can tell of the conditions that a time was measured in."""

import functools
import math
import time
from contextlib import suppress
from typing import Any

from gpukit.backends import doctor
from gpukit.backends.cuda import context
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
def _nvml() -> tuple[Any, Any] | None:
    with suppress(UnavailableError):
        nvml = doctor.load("pynvml")
        with suppress(nvml.NVMLError):
            nvml.nvmlInit()
            return nvml, nvml.nvmlDeviceGetHandleByPciBusId(context.device.pci_bus_id())
    return None


def driver_version() -> str:
    found = _nvml()
    return str(found[0].nvmlSystemGetDriverVersion()) if found else "unknown"


class Monitor:
    def __init__(self) -> None:
        self._highest_mhz = 0
        self._asked = -math.inf
        self._latest = dict[str, Any]()

    def conditions(self) -> dict[str, Any] | None:
        """Return clocks, throttling and the GPU's other users, or None if NVML does not say."""
        if time.monotonic() - self._asked > _FRESH_SECONDS:
            self._asked = time.monotonic()
            self._latest = self._ask()
        return self._latest or None

    def _ask(self) -> dict[str, Any]:
        if not (found := _nvml()):
            return {}
        nvml, gpu = found
        try:
            reasons = nvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu)
            mhz = nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_SM)
            self._highest_mhz = max(self._highest_mhz, mhz)
            if mhz >= 0.99 * self._highest_mhz:  # Some GPUs report their cap at full speed too.
                reasons &= ~_POWER_CAP
            return {
                "sm_mhz": mhz,
                "memory_mhz": nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_MEM),
                "celsius": nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU),
                "throttled": [name for bit, name in _THROTTLES.items() if reasons & bit],
                "other_processes": max(len(nvml.nvmlDeviceGetComputeRunningProcesses(gpu)) - 1, 0),
            }
        except nvml.NVMLError:
            return {}
