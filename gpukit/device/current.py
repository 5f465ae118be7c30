"""The device that is in use."""

import threading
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
