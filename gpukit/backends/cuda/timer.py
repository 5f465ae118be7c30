"""One sample: device events round the work, which waits behind a gate until it is all queued."""

import ctypes
import functools
import itertools
import threading
import weakref
from typing import Any

import numpy as np
from cuda.bindings import driver

from gpukit.backends.cuda import context
from gpukit.backends.cuda.context import attach, ok
from gpukit.backends.cuda.monitor import Monitor
from gpukit.device.arrays import allocate
from gpukit.device.current import current
from gpukit.device.interface import Work
from gpukit.device.kernel import builtin, geometry_of
from gpukit.device.tracing import state
from gpukit.results.statistics import tick_of

_ONE_THREAD = geometry_of(1, 1)
_EVERY_STREAM = "timing every stream, which cannot be done while one is captured,"


class Event:
    def __init__(self, timed: bool = True) -> None:
        attach()
        untimed = driver.CUevent_flags.CU_EVENT_DISABLE_TIMING
        self._handle = ok(driver.cuEventCreate(0 if timed else untimed))
        weakref.finalize(self, driver.cuEventDestroy, self._handle).atexit = False

    def record(self) -> None:
        ok(driver.cuEventRecord(self._handle, state.stream))

    def hold_every_stream(self) -> None:
        """Whatever the context is given from now on waits for this event."""
        ok(driver.cuCtxWaitEvent(context.context.handle, self._handle), _EVERY_STREAM)

    def await_every_stream(self) -> None:
        """The current stream waits for whatever the context has been given."""
        ok(driver.cuCtxRecordEvent(context.context.handle, self._handle), _EVERY_STREAM)
        ok(driver.cuStreamWaitEvent(state.stream, self._handle, 0))

    def microseconds_since(self, start: "Event") -> float:
        ok(driver.cuEventSynchronize(self._handle))
        return 1000 * float(ok(driver.cuEventElapsedTime(start._handle, self._handle)))


def shared_flags(count: int) -> Any:
    """Integers that the host and running kernels both see, at the same address. Never freed."""
    attach()
    address = ok(driver.cuMemHostAlloc(8 * count, driver.CU_MEMHOSTALLOC_DEVICEMAP))
    ctypes.memset(address, 0, 8 * count)
    return (ctypes.c_int64 * count).from_address(address)


def unpin_cache() -> None:
    """Lines that were loaded with the evict_last policy, as torch.compile's kernels do, outlive
    any flush until this makes them ordinary. A GPU without that policy refuses, harmlessly."""
    driver.cuCtxResetPersistingL2Cache()


class EventTimer:
    def __init__(self) -> None:
        self.conditions, self.unpin_cache = Monitor().conditions, unpin_cache
        self._start, self._end, self._done = (Event(t) for t in (True, True, False))
        self._signals, self._tickets = shared_flags(2), itertools.count(1)
        self._signals_at = ctypes.addressof(self._signals)
        self._zeros = allocate((current().limits.l2_bytes // 4, 16), np.dtype("uint8"))
        current().fill(self._zeros.ptr, 0, self._zeros.nbytes)
        self._lock = threading.Lock()
        self.sample(lambda: None, 0.001, cold=True)  # loads the kernels, which would stall a gate
        sizes = np.geomspace(1, self._zeros.shape[0], 64).astype(int).tolist()
        probes = (functools.partial(self._read, size) for size in sizes)
        self.tick = tick_of(self.sample(probe, 0, cold=False) or 0 for probe in probes)

    def sample(
        self, work: Work, patience: float, cold: bool, every_stream: bool = True
    ) -> float | None:
        with self._lock:
            device, ticket = current(), next(self._tickets)
            device.synchronize()
            if cold:
                self.unpin_cache()
            try:
                if patience:
                    gate = builtin("measure/timer.cu", "gate")
                    gate.launch(_ONE_THREAD, self._signals_at, ticket, int(patience * 1e9))
                if cold:
                    self._read(self._zeros.shape[0])
                if not patience:
                    device.synchronize()
                self._start.record()
                self._start.hold_every_stream()
                work()
                if every_stream:
                    self._done.await_every_stream()
                self._end.record()
            finally:
                self._signals[0] = ticket
            elapsed = self._end.microseconds_since(self._start)
            return None if self._signals[1] == ticket else max(round(elapsed, 3), 0.001)

    def _read(self, count: int) -> None:
        evict = builtin("measure/timer.cu", "evict")
        evict.launch(geometry_of(-(-count // 512), 512), self._zeros.ptr, count)
