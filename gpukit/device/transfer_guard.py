"""Refusing copies between host and device, inside ``no_transfers()`` and in a graph's capture."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from gpukit.device.ownership import this_thread
from gpukit.errors import TransferError


class _Guard(threading.local):
    allowed = True


_guard = _Guard()


@contextmanager
def no_transfers() -> Iterator[None]:
    """Raise ``TransferError`` where gpukit would copy between host and device in this thread."""
    outer = _guard.allowed
    _guard.allowed = False
    try:
        yield
    finally:
        _guard.allowed = outer


def permit_transfer(nbytes: int, direction: str) -> None:
    """Raise if this copy is forbidden. Every copy between host and device asks first."""
    if this_thread.capture or this_thread.scope.capture:
        raise TransferError(
            f"a graph cannot copy {nbytes:,} bytes {direction} when it is replayed: "
            "give it device arrays, also for lengths and tags, and read its results afterwards"
        )
    if not _guard.allowed:
        raise TransferError(f"this would copy {nbytes:,} bytes {direction}, inside no_transfers()")
