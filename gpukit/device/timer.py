"""Taking one sample of some work, on the GPU or by the wall clock, and who else is on the GPU."""

import math
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from gpukit import processes
from gpukit.device.current import current
from gpukit.device.interface import Work
from gpukit.device.kernel import builtin, geometry_of
from gpukit.errors import UnavailableError
from gpukit.results.timing import Conditions

ONE_THREAD = geometry_of(1, 1)
LOOP_US = 3000  # A loop of eager calls lasts about this long. A longer call is timed alone.


class Timer:
    """A back end gives the GPU's times. Those of the host come from the wall clock."""

    tick: float  # The clock counts in steps of this many microseconds.
    can_trace = True  # A trace of the kernels would show the same times.

    def sample(
        self, work: Work, gate_seconds: float, cold: bool, every_stream: bool = True
    ) -> float | None:
        """Return the microseconds that one call of ``work`` keeps the GPU, on any of its streams.

        ``gate_seconds`` is how many seconds the gate waits for the host, and 0 means no gate.
        The sample is None if the gate gave way, because it then includes the host's pace.
        Without ``every_stream``, the time ends with the work of the current stream.
        """

    def flush(self) -> None:
        """Empty the L2 cache, as before a cold sample."""

    def unpin_cache(self) -> None:
        """Make ordinary the cache lines that a kernel asked to be evicted last."""

    def joules(self) -> float | None:
        """Return the energy that the GPU has used so far, where that can be known."""

    def conditions(self) -> dict[str, Any] | None:
        """Return clocks, throttling and other users of the GPU, where these can be known."""

    def eager_times(self, work: Work, prepare: Callable[[], bool]) -> tuple[float, float]:
        """Return the microseconds until a call returns, and until the GPU has finished it.

        ``prepare`` runs before each call, and says whether it had anything to do.
        """
        times: list[tuple[float, float]] = []
        began = time.perf_counter()
        while len(times) < 50:
            allowed_seconds = 0.1 if len(times) < 5 else 0.005
            if times and time.perf_counter() - began >= allowed_seconds:
                break
            prepare()
            current().synchronize()
            start = time.perf_counter()
            work()
            returned = time.perf_counter()
            current().synchronize()
            times.append((returned - start, time.perf_counter() - start))
        host, wall = 1e6 * np.median(times, axis=0)
        # A host that has just waited is slow for a while, so quick calls are timed again in a row.
        if host < 200 and wall < 10_000 and not prepare():
            stamps = []
            for _ in range(12):
                work()
                stamps.append(time.perf_counter())
            current().synchronize()
            host = 1e6 * np.median(np.diff(stamps))
        return float(host), float(wall)

    def eager_sample(self, work: Work, prepare: Callable[[], bool], gpu_us: float) -> float:
        """Return the microseconds of a call in a plain loop.

        There the host queues the next call while the GPU runs this one, so the slower of the two
        sets the pace. A call that is long, or that needs ``prepare``, is made once.
        """
        prepare()
        current().synchronize()
        start = time.perf_counter()
        work()
        us = max(1e6 * (time.perf_counter() - start), gpu_us)
        current().synchronize()
        if us > LOOP_US or prepare():
            return us
        calls = min(math.ceil(LOOP_US / us), 50)
        work()  # A host that has just waited is slow at first.
        start = time.perf_counter()
        for _ in range(calls):
            work()
        host_us = 1e6 * (time.perf_counter() - start) / calls
        current().synchronize()
        # With a warm cache, the GPU may be quicker than it was in the race.
        return max(host_us, min(1e6 * (time.perf_counter() - start) / calls, gpu_us))


def timer() -> Timer:
    """Return the current device's timer. Every time is taken through this call."""
    if processes.under_sanitizer():
        raise UnavailableError("nothing is timed under compute-sanitizer")
    return current().timer()


def can_time() -> bool:
    with suppress(UnavailableError):
        return bool(timer())
    return False


def empty_launch() -> None:
    builtin("measure/empty.cu", "nothing").launch(ONE_THREAD)


# These are gpukit's own other processes, each of which uses the GPU only in its turn.
workers: weakref.WeakSet[Any] = weakref.WeakSet()


def other_processes() -> int:
    """Count the others that NVML lists on the GPU now. It may miss one in another container."""
    with suppress(UnavailableError):
        return int((timer().conditions() or {}).get("other_processes", 0))
    return 0


def without_workers(processes: int) -> int:
    return max(processes - len(workers), 0)


def conditions_if_shared() -> Conditions | None:
    """Return conditions that say so if somebody else's process is on the GPU now."""
    others = without_workers(other_processes())
    return Conditions(throttled=[], other_processes=others) if others else None
