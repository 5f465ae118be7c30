"""The two devices: the GPU, or the emulator when asked for. Never a silent fallback."""

import os

from gpukit.backends import doctor
from gpukit.device.interface import Device
from gpukit.errors import UsageError


def emulator_requested() -> bool:
    chosen = os.environ.get("GPUKIT_DEVICE") or "cuda"
    if chosen not in ("cuda", "emulator"):
        raise UsageError(f"GPUKIT_DEVICE must be 'cuda' or 'emulator', not {chosen!r}")
    return chosen == "emulator"


def open_device() -> Device:
    """A back end is imported only when it is chosen, because PyCUDA may not be installed."""
    if emulator_requested():
        from gpukit.backends.emulator import Emulator

        return Emulator()
    doctor.require_gpu()
    from gpukit.backends.cuda.device import Gpu

    return Gpu()
