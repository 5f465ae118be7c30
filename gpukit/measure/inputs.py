"""This makes random device arrays, and picks slices of them that the host can check quickly."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpukit.device import transfer
from gpukit.device.arrays import C_TYPES, empty, view_of
from gpukit.device.interface import DeviceArray
from gpukit.device.kernel import builtin, ceil_div, geometry_of

_WHOLE = 2**18  # An array of up to this many elements is checked in full.


def random(
    shape: int | Sequence[int], dtype: DTypeLike = "float32", seed: int | None = None
) -> DeviceArray:
    """Return standard normal numbers, made on the device."""
    if np.dtype(dtype) not in C_TYPES:
        raise TypeError(f"dtype must be float32, float64, float16 or bfloat16, not {dtype}")
    array = empty(shape, dtype)
    if seed is None:  # NumPy's global generator is seeded for an isolated function.
        seed = int(np.random.randint(2**62))
    if array.size:
        key = int(np.random.default_rng(seed).integers(2**63))
        kernel = builtin("measure/normal.cu", "normal", T=C_TYPES[array.dtype])
        kernel.launch(geometry_of(ceil_div(array.size, 256), 256), array.ptr, array.size, key)
    return array


def shifted(shape: Sequence[int], dtype: DTypeLike, seed: int, offset: int) -> DeviceArray:
    """Return random numbers that start ``offset`` elements after an aligned address."""
    if not offset:
        return random(shape, dtype, seed)
    return random(math.prod(shape) + offset, dtype, seed)[offset:].reshape(*shape)


class Sample:
    """A sample reads the same slices of any array with these sizes, as the rows of a host array.

    ``slices`` is (outer, length, inner), for slices that run along the middle axis.
    A sample takes four runs of adjacent slices: the first, the last, and two at random.
    Of very long slices, the first and the last are enough.
    """

    def __init__(self, slices: tuple[int, int, int], seed: int) -> None:
        self._outer, length, self._inner = slices
        self._runs = [(0, self._outer, 0, self._inner)]
        if math.prod(slices) > _WHOLE:
            wanted = max(_WHOLE // 4 // length, 1)
            columns = min(wanted, self._inner)
            rows = min(wanted // columns, self._outer)
            last = (self._outer - rows, self._inner - columns)
            starts = {(0, 0), last}
            if length <= _WHOLE:
                drawn = np.random.default_rng(seed).integers(0, last, (2, 2), endpoint=True)
                starts |= {(row, column) for row, column in drawn.tolist()}
            self._runs = [(row, rows, column, columns) for row, column in sorted(starts)]

    def __call__(self, array: Any) -> np.ndarray:
        view = transfer.dense(view_of(array, "result"))
        length = view.size // (self._outer * self._inner)
        size = view.dtype.itemsize
        strides = (length * self._inner * size, size, self._inner * size)
        runs = [
            view._replace(
                ptr=view.ptr + row * strides[0] + column * size,
                shape=(rows, columns, length),
                strides=strides,
            )
            for row, rows, column, columns in self._runs
        ]
        return np.concatenate([transfer.to_host(run).reshape(-1, length) for run in runs])
