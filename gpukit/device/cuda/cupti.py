"""Collecting every kernel and copy on the GPU, whoever launched it, through CUPTI."""

import ctypes
import functools
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from ctypes import CFUNCTYPE, POINTER, c_size_t, c_uint32, c_void_p
from typing import Any

import numpy as np

from gpukit.device import doctor
from gpukit.device.current import current
from gpukit.device.interface import Raw, Trace
from gpukit.device.source import demangle
from gpukit.errors import UnavailableError

_COPIES = {1: "host to device", 2: "device to host"}
_TAKEN = "CUPTI is already in use, by another profile, PyTorch's profiler, Nsight or a sanitizer"
_in_use = threading.Lock()
_PLACE = "start end stream_id correlation_id"
_LAUNCH = """grid_x grid_y grid_z block_x block_y block_z registers_per_thread
    static_shared_memory dynamic_shared_memory local_memory_per_thread"""


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(doctor.load(library="cupti"))


def _reader(cupti: Any, struct: str, fields: str) -> Callable[[int], Any]:
    """Make a function that reads fields at a record's address. A struct's name has a version."""
    name = next(n for n in dir(cupti) if re.fullmatch(rf"activity_{struct}\d*_dtype", n))
    names = fields.split()
    layout = getattr(cupti, name).fields
    formats, offsets = zip(*(layout[field] for field in names), strict=True)
    part = np.dtype({"names": names, "formats": formats, "offsets": offsets})
    return lambda address: np.frombuffer(ctypes.string_at(address, part.itemsize), part).item()


def _collect(cupti: Any, records: Iterator[tuple[int, int]], trace: Trace) -> None:
    kinds = cupti.ActivityKind
    call = _reader(cupti, "api", "correlation_id start")
    kernel = _reader(cupti, "kernel", f"{_PLACE} name {_LAUNCH}")
    copy = _reader(cupti, "memcpy", f"{_PLACE} bytes copy_kind")
    memset = _reader(cupti, "memset", f"{_PLACE} bytes")
    for kind, address in records:
        nbytes = 0
        launch = tuple[int, ...]()
        if kind in (kinds.DRIVER, kinds.RUNTIME):
            caller, start = call(address)
            trace.called_at[caller] = start
            continue
        if kind == kinds.CONCURRENT_KERNEL:
            start, end, stream, caller, symbol, *sizes, static, dynamic, local = kernel(address)
            what = "kernel"
            name = demangle(ctypes.string_at(symbol).decode() if symbol else "")
            launch = (*sizes, static + dynamic, local)
        elif kind == kinds.MEMCPY:
            start, end, stream, caller, nbytes, direction = copy(address)
            what = _COPIES.get(direction, "device to device")
            name = f"[copy {what}]"
        elif kind == kinds.MEMSET:
            start, end, stream, caller, nbytes = memset(address)
            what = "memset"
            name = "[memset]"
        else:
            continue
        trace.activities.append(Raw(what, name, start, end, stream, nbytes, caller, launch))


@contextmanager
def tracing(calls: bool = True) -> Iterator[Trace]:
    cupti = doctor.load("cupti.cupti", "cupti")
    torch = sys.modules.get("torch")
    kinds = cupti.ActivityKind
    trace = Trace(cupti.get_timestamp)
    if (torch and torch.autograd._profiler_enabled()) or not _in_use.acquire(blocking=False):
        raise UnavailableError(_TAKEN)
    with ExitStack() as stack:
        stack.callback(_in_use.release)
        current().synchronize()
        try:
            _subscribe(cupti, stack, after_torch=bool(torch))
            stack.enter_context(lending(library()))
            stack.callback(cupti.activity_flush_all, 1)
            traced = ["CONCURRENT_KERNEL", "MEMCPY", "MEMSET"]
            if calls:
                traced += ["DRIVER", "RUNTIME"]
            for name in traced:
                cupti.activity_enable(kinds[name])
                stack.callback(cupti.activity_disable, kinds[name])
        except cupti.cuptiError as error:
            taken = "MULTIPLE_SUBSCRIBERS" in str(error)
            raise UnavailableError(_TAKEN if taken else f"CUPTI cannot start: {error}") from None
        yield trace
        current().synchronize()
        cupti.activity_flush_all(1)
        _collect(cupti, records(library()), trace)
        dropped = ctypes.c_size_t()
        cupti.activity_get_num_dropped_records(0, 0, ctypes.addressof(dropped))
        if lost := dropped.value + sum(not each.end for each in trace.activities):
            raise UnavailableError(f"CUPTI lost {lost:,} records: profile a shorter stretch")


def _subscribe(cupti: Any, stack: ExitStack, after_torch: bool) -> None:
    """CUPTI allows one subscriber, so subscribing is how to find out about another."""
    try:
        stack.callback(cupti.unsubscribe, cupti.subscribe(lambda *_: None, 0))
    except cupti.cuptiError:
        if not after_torch or any("INJECTION" in name for name in os.environ):
            raise
        # PyTorch's profiler stays subscribed when it has finished, and leaves its own clock set.
        now = ctypes.CDLL("libstdc++.so.6")["_ZNSt6chrono3_V212system_clock3nowEv"]
        library().cuptiActivityRegisterTimestampCallback(now)


# CUPTI's records stay unread until the traced work has ended. NVIDIA's Python package reads each
# buffer as soon as it is full, on a thread of CUPTI's. That holds the GIL, so the traced program
# stalls and its GPU looks idle. These callbacks only keep the buffer.

_BUFFER_BYTES = (
    2**20
)  # Buffers are small, since CUPTI clears each on the thread that is being traced.
_NO_MORE = (12, 21)  # These are CUPTI_ERROR_MAX_LIMIT_REACHED and CUPTI_ERROR_INVALID_KIND.
_lent: dict[int, np.ndarray] = {}
_filled: list[np.ndarray] = []


@CFUNCTYPE(None, POINTER(c_void_p), POINTER(c_size_t), POINTER(c_size_t))
def _lend(address: Any, size: Any, most_records: Any) -> None:
    buffer = np.empty(_BUFFER_BYTES // 8, np.uint64).view(np.uint8)  # CUPTI needs 8-byte alignment.
    _lent[buffer.ctypes.data] = buffer
    address[0] = buffer.ctypes.data
    size[0] = _BUFFER_BYTES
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
