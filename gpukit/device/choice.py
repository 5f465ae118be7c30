"""Which device is in use: the GPU, or the emulator when asked for. Never a silent fallback."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from gpukit.device.seam import Device
from gpukit.errors import UsageError

_device: Device | None = None
_opening = threading.Lock()


def emulator_requested() -> bool:
    chosen = os.environ.get("GPUKIT_DEVICE") or "cuda"
    if chosen not in ("cuda", "emulator"):
        raise UsageError(f"GPUKIT_DEVICE must be 'cuda' or 'emulator', not {chosen!r}")
    return chosen == "emulator"


def current() -> Device:
    global _device
    if _device is None:
        with _opening:
            _device = _device or _open()
    return _device


def _open() -> Device:
    if emulator_requested():
        from gpukit.device.emulator import Emulator

        return Emulator()
    from gpukit.device.stack import require_gpu

    require_gpu()
    from gpukit.device.gpu import Gpu

    return Gpu()


@contextmanager
def using(device: Device) -> Iterator[Device]:
    global _device
    outer, _device = _device, device
    try:
        yield device
    finally:
        _device = outer
