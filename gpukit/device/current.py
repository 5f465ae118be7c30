"""The device that is in use."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gpukit.device.interface import Device

_device: Device | None = None
# Set as gpukit is imported. The back ends build on this folder, so it cannot import them.
open_device: Any = None
_opening = threading.Lock()


def current() -> Device:
    global _device
    if _device is None:
        with _opening:
            _device = _device or open_device()
    return _device


@contextmanager
def using(device: Device) -> Iterator[Device]:
    global _device
    outer, _device = _device, device
    try:
        yield device
    finally:
        _device = outer
