"""The arithmetic limit is the rate at which cuBLAS multiplies two large matrices on this GPU."""

import functools
from collections.abc import Iterable

import numpy as np

from gpukit.device.arrays import C_TYPES, allocate
from gpukit.device.current import current
from gpukit.device.interface import Gemm
from gpukit.measure import timer as timing
from gpukit.measure.inputs import random
from gpukit.results.timing import Peak

SIDE = 4096  # This is large enough for the full rate, and too brief for the GPU to throttle.


def peak_for(dtypes: Iterable[np.dtype]) -> Peak:
    """Return the peak for the narrowest float here, as sums are often wider than their terms."""
    floats = [dtype for dtype in dtypes if dtype in C_TYPES]
    dtype = min(floats, key=lambda dtype: dtype.itemsize, default=np.dtype("float32"))
    # Another process may slow the product, so a peak from beside one serves only this race.
    is_shared = (timing.timer().conditions() or {}).get("other_processes")
    return _measured(dtype) if is_shared else _kept(dtype)


def _measured(dtype: np.dtype) -> Peak:
    a = random((SIDE, SIDE), dtype, seed=0)
    b = random((SIDE, SIDE), dtype, seed=1)
    c = allocate((SIDE, SIDE), dtype)
    shape = Gemm(SIDE, SIDE, SIDE, False, True, False, dtype, dtype)
    product = functools.partial(current().gemm, shape, a.ptr, b.ptr, c.ptr)
    product()  # The first call loads cuBLAS's kernel.
    us = np.median([timing.timer().sample(product, 0.05, cold=False) or np.inf for _ in range(7)])
    return Peak(dtype=dtype.name, tflop_per_s=round(2 * SIDE**3 / float(us) / 1e6, 2))


_kept = functools.cache(_measured)
