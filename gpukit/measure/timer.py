"""One sample: device events round the work, which waits behind a gate until it is all queued."""

import ctypes
import functools
import itertools
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from gpukit.device.arrays import allocate
from gpukit.device.choice import current
from gpukit.device.graph import Graph
from gpukit.device.kernel import builtin, geometry_of
from gpukit.errors import UnavailableError
from gpukit.results.statistics import tick_of

Work = Callable[[], Any]
_ONE_THREAD = geometry_of(1, 1)


def empty_launch() -> None:
    builtin("measure/empty.cu", "nothing").launch(_ONE_THREAD)


def eager_times(work: Work, prepare: Callable[[], bool]) -> tuple[float, float]:
    """Microseconds until a repeated call returns, and until the GPU has finished a lone one.

    ``prepare`` runs before each call, and says whether it had anything to do.
    """
    device, times = current(), list[tuple[float, float]]()
    began = time.perf_counter()
    while len(times) < 50 and time.perf_counter() - began < (0.1 if len(times) < 5 else 0.005):
        prepare()
        device.synchronize()
        start = time.perf_counter()
        work()
        returned = time.perf_counter()
        device.synchronize()
        times.append((returned - start, time.perf_counter() - start))
    host, wall = 1e6 * np.median(times, axis=0)
    if host < 200 and wall < 10_000 and not prepare():  # a host that has waited is slow for a while
        stamps = []
        for _ in range(12):
            work()
            stamps.append(time.perf_counter())
        device.synchronize()
        host = 1e6 * np.median(np.diff(stamps))
    return float(host), float(wall)


class Timer:
    def __init__(self) -> None:
        from gpukit.device import monitor, streams

        self.graph, self.memcpy = Graph, current().copy
        self.conditions, self.unpin_cache = monitor.Monitor().conditions, streams.unpin_cache
        self.release_memory, self.memory_is_short = streams.release_memory, streams.memory_is_short
        self._start, self._end, self._done = (streams.Event(t) for t in (True, True, False))
        self._signals, self._tickets = streams.shared_flags(2), itertools.count(1)
        self._signals_at = ctypes.addressof(self._signals)
        self._zeros = allocate((current().limits.l2_bytes // 4, 16), np.dtype("uint8"))
        current().fill(self._zeros.ptr, 0, self._zeros.nbytes)
        self._lock = threading.Lock()
        self.sample(empty_launch, 0.001, cold=True)  # loads the kernels, which would stall a gate
        sizes = np.geomspace(1, self._zeros.shape[0], 64).astype(int).tolist()
        probes = (functools.partial(self._read, size) for size in sizes)
        self.tick = tick_of(self.sample(probe, 0, cold=False) or 0 for probe in probes)

    def sample(
        self, work: Work, patience: float, cold: bool, every_stream: bool = True
    ) -> float | None:
        """The microseconds that one call of ``work`` keeps the GPU, on any of its streams.

        ``patience`` is how many seconds the gate waits for the host, and 0 means no gate.
        The sample is None if the gate gave way, because it then includes the host's pace.
        Without ``every_stream``, the time ends with the work of the current stream.
        """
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


@functools.cache
def _timer() -> Timer:
    return Timer()


def timer() -> Timer:
    if current().emulated:
        raise UnavailableError("the emulator cannot be timed: its speed says nothing of a GPU's")
    return _timer()
