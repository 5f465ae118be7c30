"""This gives the current device's timer, and takes times by the wall clock."""

import time
from collections.abc import Callable

import numpy as np

from gpukit.device import sanitizer
from gpukit.device.current import current
from gpukit.device.interface import Timer, Work
from gpukit.device.kernel import builtin, geometry_of
from gpukit.errors import UnavailableError

_ONE_THREAD = geometry_of(1, 1)
LOOP_CALLS = 20
MAX_LOOPED_US = 500  # A longer call is timed well enough alone.


def timer() -> Timer:
    if sanitizer.active():
        raise UnavailableError("nothing is timed under compute-sanitizer")
    return current().timer()


def on_gpu() -> bool:
    """Return False under the emulator, which checks results and has no speed."""
    return not current().emulated


def empty_launch() -> None:
    builtin("measure/empty.cu", "nothing").launch(_ONE_THREAD)


def eager_times(work: Work, prepare: Callable[[], bool]) -> tuple[float, float]:
    """Return the microseconds until a call returns, and until the GPU has finished it.

    ``prepare`` runs before each call, and says whether it had anything to do.
    """
    device = current()
    times: list[tuple[float, float]] = []
    began = time.perf_counter()
    while len(times) < 50:
        allowed_seconds = 0.1 if len(times) < 5 else 0.005
        if times and time.perf_counter() - began >= allowed_seconds:
            break
        prepare()
        device.synchronize()
        start = time.perf_counter()
        work()
        returned = time.perf_counter()
        device.synchronize()
        times.append((returned - start, time.perf_counter() - start))
    host, wall = 1e6 * np.median(times, axis=0)
    # A host that has just waited is slow for a while, so quick calls are timed again in a row.
    if host < 200 and wall < 10_000 and not prepare():
        stamps = []
        for _ in range(12):
            work()
            stamps.append(time.perf_counter())
        device.synchronize()
        host = 1e6 * np.median(np.diff(stamps))
    return float(host), float(wall)


def eager_sample(work: Work, prepare: Callable[[], bool], gpu_us: float) -> float:
    """Return the microseconds of a call in a plain loop.

    A call that is long, or that needs ``prepare``, is made once. In a loop the host would queue the
    next while the GPU runs this one, so the slower of the two sets the pace.
    """
    device = current()
    prepare()
    device.synchronize()
    start = time.perf_counter()
    work()
    us = max(1e6 * (time.perf_counter() - start), gpu_us)
    device.synchronize()
    if us > MAX_LOOPED_US or prepare():
        return us
    start = time.perf_counter()
    for _ in range(LOOP_CALLS):
        work()
    device.synchronize()
    return 1e6 * (time.perf_counter() - start) / LOOP_CALLS
