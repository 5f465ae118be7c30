"""The device that is in use."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gpukit.device.interface import Device

_device: Device | None = None
# Importing gpukit sets this. The back ends build on this folder, so it cannot import them.
open_device: Any = None
_opening = threading.Lock()


def current() -> Device:
    global _device
    if _device is None:
        with _opening:
            _device = _device or open_device()
    return _device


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
