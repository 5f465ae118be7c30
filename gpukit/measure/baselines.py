"""What contenders are measured against: an empty launch, a copy, and a large product by cuBLAS."""

import functools
from collections.abc import Iterable

import numpy as np

from gpukit.check.entry import Entry
from gpukit.device import timer
from gpukit.device.arrays import C_TYPES, allocate, view_of
from gpukit.device.buffers import saved
from gpukit.device.current import current
from gpukit.device.interface import Gemm, Work
from gpukit.device.kernel import builtin, ceil_div, geometry_of
from gpukit.errors import OutOfMemoryError
from gpukit.measure.inputs import random
from gpukit.measure.rounds import Sampled
from gpukit.results.timing import COPIES, EMPTY, Peak, Timing

MAX_OF_LIMIT = 1.15  # Work that only reads reaches 1.1 times the copy limit.
SMALL_US = 50  # If a contender is quicker than this, an empty launch is timed too.
_SURELY_NOT_SMALL_US = 20_000  # A call that takes this long by the wall clock is not tried.
SIDE = 4096  # A product of this size reaches the full rate, and is too brief to be throttled.


def outruns_the_copies(timings: dict[str, Timing]) -> bool:
    times = {name: each.time.value for name, each in timings.items() if each.samples}
    copy_us = min((us for name, us in times.items() if name in COPIES), default=0)
    return any(MAX_OF_LIMIT * us < copy_us for name, us in times.items() if name != EMPTY)


def baselines_for(runners: list[Sampled], nbytes: int | None, cold: bool) -> dict[Entry, Work]:
    """Return what is timed beside the contenders: an empty launch, and copies of ``nbytes``."""
    if not any(runner.entry.in_race for runner in runners):
        return {}
    works: dict[Entry, Work] = {}
    if any(_is_small(runner, cold) for runner in runners):
        works[Entry(EMPTY, checked=True)] = timer.empty_launch
    if nbytes:
        try:
            works |= {Entry(name, checked=True): work for name, work in _copies(nbytes).items()}
        except OutOfMemoryError as error:
            for name in COPIES:
                works[Entry(name, dropout="skipped", note=str(error))] = timer.empty_launch
    return works


def _is_small(runner: Sampled, cold: bool) -> bool:
    return runner.wall_us < _SURELY_NOT_SMALL_US and runner.sample(cold) < SMALL_US


def _copies(nbytes: int) -> dict[str, Work]:
    """Return two ways to read half of ``nbytes`` and write the other half."""
    vectors = ceil_div(nbytes, 32)  # Each vector has 16 bytes, and is both read and written.
    source, target = (saved(view_of(random(4 * vectors, seed=n), "buffer")) for n in (0, 1))
    kernel = builtin("measure/copy.cu", "copy")
    geometry = geometry_of(ceil_div(vectors, 256), 256)
    return {
        "copy kernel": lambda: kernel.launch(geometry, source.ptr, target.ptr, vectors),
        "memcpy": lambda: current().copy(target.ptr, source.ptr, 16 * vectors),
    }


def peak_for(dtypes: Iterable[np.dtype]) -> Peak:
    """Return the peak for the narrowest float here, as sums are often wider than their terms."""
    floats = [dtype for dtype in dtypes if dtype in C_TYPES]
    dtype = min(floats, key=lambda dtype: dtype.itemsize, default=np.dtype("float32"))
    # Another process may slow the product, so a peak from beside one serves only this race.
    is_shared = (timer.timer().conditions() or {}).get("other_processes")
    return _measured(dtype) if is_shared else _kept(dtype)


def _measured(dtype: np.dtype) -> Peak:
    a = random((SIDE, SIDE), dtype, seed=0)
    b = random((SIDE, SIDE), dtype, seed=1)
    c = allocate((SIDE, SIDE), dtype)
    shape = Gemm(SIDE, SIDE, SIDE, False, True, False, dtype, dtype)
    product = functools.partial(current().gemm, shape, a.ptr, b.ptr, c.ptr)
    product()  # The first call loads cuBLAS's kernel.
    us = np.median([timer.timer().sample(product, 0.05, cold=False) or np.inf for _ in range(7)])
    return Peak(dtype=dtype.name, tflop_per_s=round(2 * SIDE**3 / float(us) / 1e6, 2))


_kept = functools.cache(_measured)
