"""The device that is in use: the GPU, or the emulator when asked for. Never a silent fallback."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from gpukit.device import doctor
from gpukit.device.interface import Device
from gpukit.errors import UsageError

_device: Device | None = None
_opening = threading.Lock()


def emulator_requested() -> bool:
    chosen = os.environ.get("GPUKIT_DEVICE") or "cuda"
    if chosen not in ("cuda", "emulator"):
        raise UsageError(f"GPUKIT_DEVICE must be 'cuda' or 'emulator', not {chosen!r}")
    return chosen == "emulator"


def open_device() -> Device:
    """A back end is imported only when it is chosen, because PyCUDA may not be installed."""
    if emulator_requested():
        return import_module("gpukit.device.emulator").Emulator()
    doctor.require_gpu()
    return import_module("gpukit.device.cuda.device").Gpu()


def current() -> Device:
    global _device
    if _device is None:
        with _opening:
            _device = _device or open_device()
    return _device


def on_gpu() -> bool:
    """Return False under the emulator, which checks results and has no speed."""
    return not current().emulated


@contextmanager
def limited_to(**limits: Any) -> Iterator[None]:
    """Plan launches as if the device had these limits, such as ``cluster=1`` for no clusters."""
    device = current()
    real = device.limits
    device.limits = real._replace(**limits)
    try:
        yield
    finally:
        device.limits = real
