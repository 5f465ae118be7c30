"""The buffers that CUPTI writes its records to, kept unread until the traced work has ended.

NVIDIA's Python package reads each buffer as soon as it is full, on a thread of CUPTI's. That holds
the GIL, so the traced program stalls and its GPU looks idle. These callbacks only keep the buffer.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, c_size_t, c_uint32, c_void_p
from typing import Any

import numpy as np

from gpukit.errors import UnavailableError

_BYTES = 2**20  # Buffers are small, since CUPTI clears each on the thread that is being traced.
_NO_MORE = (12, 21)  # These are CUPTI_ERROR_MAX_LIMIT_REACHED and CUPTI_ERROR_INVALID_KIND.
_lent: dict[int, np.ndarray] = {}
_filled: list[np.ndarray] = []


@CFUNCTYPE(None, POINTER(c_void_p), POINTER(c_size_t), POINTER(c_size_t))
def _lend(address: Any, size: Any, most_records: Any) -> None:
    buffer = np.empty(_BYTES // 8, np.uint64).view(np.uint8)  # CUPTI needs 8-byte alignment.
    _lent[buffer.ctypes.data] = buffer
    address[0] = buffer.ctypes.data
    size[0] = _BYTES
    most_records[0] = 0


@CFUNCTYPE(None, c_void_p, c_uint32, c_void_p, c_size_t, c_size_t)
def _take_back(_context: int, _stream: int, address: int, _size: int, valid: int) -> None:
    if address in _lent:  # Any other buffer was left behind by an earlier profiler.
        _filled.append(_lent.pop(address)[:valid])


@contextmanager
def lending(library: ctypes.CDLL) -> Iterator[None]:
    """Lend CUPTI buffers during the block. Records that are unread at its end are dropped."""
    if status := library.cuptiActivityRegisterCallbacks(_lend, _take_back):
        raise UnavailableError(f"CUPTI cannot start: error {status}")
    try:
        yield
    finally:
        _filled.clear()


def records(library: ctypes.CDLL) -> Iterator[tuple[int, int]]:
    """Yield the kind and the address of each record that CUPTI has handed back."""
    for buffer in _filled:
        record = c_void_p()
        arguments = c_void_p(buffer.ctypes.data), c_size_t(buffer.size), ctypes.byref(record)
        while (
            buffer.size
            and (status := library.cuptiActivityGetNextRecord(*arguments)) not in _NO_MORE
        ):
            if status or not record.value:
                raise UnavailableError(f"CUPTI's records cannot be read: error {status}")
            yield c_uint32.from_address(record.value).value, record.value
