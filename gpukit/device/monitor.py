"""What NVML can tell of the conditions that a time was measured in."""

import functools
from typing import Any

from gpukit.device import context

_THROTTLES = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x20: "software thermal limit",
    0x40: "hardware thermal limit",
    0x80: "power brake",
}


@functools.cache
def _nvml() -> tuple[Any, Any] | None:
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
        return pynvml, pynvml.nvmlDeviceGetHandleByPciBusId(context.device.pci_bus_id())
    except pynvml.NVMLError:
        return None


def driver_version() -> str:
    found = _nvml()
    return str(found[0].nvmlSystemGetDriverVersion()) if found else "unknown"


def conditions() -> dict[str, Any] | None:
    """Clocks, throttling and other users of the GPU, or None where NVML does not say."""
    if not (found := _nvml()):
        return None
    nvml, gpu = found
    try:
        reasons = nvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu)
        return {
            "sm_mhz": nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_SM),
            "memory_mhz": nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_MEM),
            "celsius": nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU),
            "throttled": [name for bit, name in _THROTTLES.items() if reasons & bit],
            "other_processes": max(len(nvml.nvmlDeviceGetComputeRunningProcesses(gpu)) - 1, 0),
        }
    except nvml.NVMLError:
        return None
