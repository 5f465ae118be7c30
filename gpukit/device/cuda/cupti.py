"""Collecting every kernel and copy on the GPU, whoever launched it, through CUPTI."""

import ctypes
import functools
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from gpukit.device import doctor
from gpukit.device.cuda import cupti_buffers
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
            stack.enter_context(cupti_buffers.lending(library()))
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
        _collect(cupti, cupti_buffers.records(library()), trace)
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
