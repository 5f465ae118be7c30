"""One sample: device events round the work, which waits behind a gate until it is all queued.

To cover every stream, the whole context waits for the first event, and the second waits for the
whole context. A cold sample first reads a buffer of four times the L2's size.
"""

import ctypes
import functools
import itertools
import threading
from typing import Any

import numpy as np
from cuda.bindings import driver

from gpukit.device.arrays import allocate
from gpukit.device.cuda import context
from gpukit.device.cuda.context import attach, ok
from gpukit.device.cuda.monitor import Monitor, nvml_for
from gpukit.device.current import current
from gpukit.device.interface import Work
from gpukit.device.kernel import builtin, ceil_div, geometry_of
from gpukit.device.ownership import this_thread
from gpukit.device.timer import ONE_THREAD, Timer
from gpukit.errors import UsageError
from gpukit.results.statistics import tick_of

_EVERY_STREAM = "timing every stream, which cannot be done while one is captured,"


class EventTimer(Timer):
    """The timer. A process has one for all its life, so nothing that it holds is ever freed."""

    def __init__(self) -> None:
        attach()
        self._monitor = Monitor(nvml_for(context.device.pci_bus_id()))
        flags = (0, 0, driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        self._start, self._end, self._done = (ok(driver.cuEventCreate(each)) for each in flags)
        # Two integers that the host and the gate both see, at the same address.
        self._signals_at = int(ok(driver.cuMemHostAlloc(16, driver.CU_MEMHOSTALLOC_DEVICEMAP)))
        self._signals = (ctypes.c_int64 * 2).from_address(self._signals_at)
        self._signals[:] = [0, 0]
        self._tickets = itertools.count(1)
        self._zeros = allocate((current().limits.l2_bytes // 4, 16), np.dtype("uint8"))
        current().fill(self._zeros.ptr, 0, self._zeros.nbytes)
        self._lock = threading.Lock()
        # This loads the timer's own kernels. Loading one later would stall a gate.
        self.sample(lambda: None, 0.001, cold=True)
        sizes = np.geomspace(1, self._zeros.shape[0], 64).astype(int).tolist()
        probes = (functools.partial(self._read, size) for size in sizes)
        self.tick = tick_of(self.sample(probe, 0.02, cold=False) or 0 for probe in probes)

    def conditions(self) -> dict[str, Any] | None:
        return self._monitor.conditions()

    def joules(self) -> float | None:
        return self._monitor.joules()

    def unpin_cache(self) -> None:
        """Make cache lines that were loaded with the evict_last policy ordinary again.

        torch.compile's kernels load such lines, and they would outlive any flush. A GPU without
        that policy refuses the call, which does no harm.
        """
        driver.cuCtxResetPersistingL2Cache()

    def flush(self) -> None:
        current().synchronize()
        self.unpin_cache()
        self._read(self._zeros.shape[0])

    def sample(
        self, work: Work, gate_seconds: float, cold: bool, every_stream: bool = True
    ) -> float | None:
        """Return microseconds, or None if the gate gave way. With 0 seconds there is no gate."""
        with self._lock:
            device = current()
            ticket = next(self._tickets)
            if context.adopted and context.primary_is_active():
                raise UsageError(f"{context.TWO_CONTEXTS}, or their work would not be timed")
            device.synchronize()
            if cold:
                self.unpin_cache()
            try:
                if gate_seconds:
                    gate = builtin("measure/timer.cu", "gate")
                    gate.launch(ONE_THREAD, self._signals_at, ticket, int(gate_seconds * 1e9))
                if cold:
                    self._read(self._zeros.shape[0])
                if not gate_seconds:
                    device.synchronize()
                ok(driver.cuEventRecord(self._start, this_thread.stream))
                ok(driver.cuCtxWaitEvent(context.context.handle, self._start), _EVERY_STREAM)
                work()
                if not gate_seconds:  # Work that waits for the GPU itself must not lose by that.
                    device.synchronize()
                if every_stream:
                    ok(driver.cuCtxRecordEvent(context.context.handle, self._done), _EVERY_STREAM)
                    ok(driver.cuStreamWaitEvent(this_thread.stream, self._done, 0))
                ok(driver.cuEventRecord(self._end, this_thread.stream))
            finally:
                self._signals[0] = ticket
            ok(driver.cuEventSynchronize(self._end))
            elapsed = 1000 * float(ok(driver.cuEventElapsedTime(self._start, self._end)))
            return None if self._signals[1] == ticket else max(round(elapsed, 3), 0.001)

    def _read(self, count: int) -> None:
        evict = builtin("measure/timer.cu", "evict")
        evict.launch(geometry_of(ceil_div(count, 512), 512), self._zeros.ptr, count)
