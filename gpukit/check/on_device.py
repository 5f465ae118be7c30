"""Surveying and comparing large arrays where they are, with kernels/measure/compare.cu."""

import numpy as np

from gpukit.check.comparing import Bound, Differences, Survey, empty_sums, matrix_shape
from gpukit.device import transfer
from gpukit.device.arrays import C_TYPES, View, address, allocate, to_device, view_of
from gpukit.device.current import current
from gpukit.device.kernel import WARP, builtin, geometry_of

LARGE = 2**19  # An array with fewer elements is dealt with sooner on the host.
_THREADS = 256
_INTEGERS = {"b": "unsigned ", "u": "unsigned ", "i": "signed "}


def c_type(dtype: np.dtype) -> str | None:
    if dtype.kind in _INTEGERS:
        return _INTEGERS[dtype.kind] + transfer.WORDS[dtype.itemsize]
    return C_TYPES.get(dtype)


def suits(view: View) -> bool:
    """Say whether the array is on the device, large, and of a type that the kernels know."""
    return not view.on_host and view.size >= LARGE and c_type(view.dtype) is not None


def survey(view: View, limit: float) -> Survey:
    view = transfer.dense(view)
    rows, columns = matrix_shape(view.shape)
    sums = [_uploaded(empty_sums(*sizes)) for sizes in ((rows, columns), (columns, rows))]
    of_warps = _launch("survey", 6, view, view, view.ptr, rows, columns, limit, *map(address, sums))
    largest = of_warps[:, 0].max()
    by_row, by_column = (each and transfer.to_host(each) for each in sums)
    positive, negative, nan, log_sum, usable = of_warps[:, 1:].sum(0).tolist()
    return Survey(float(largest), positive, negative, nan, log_sum, usable, by_row, by_column)


def compare(expected: View, found: View, bound: Bound) -> Differences:
    found = transfer.dense(found)
    terms = bound.terms
    arrays = [_uploaded(each) for each in (terms.row_factors, terms.column_factors, bound.atol)]
    sizes = expected.size, matrix_shape(expected.shape)[1]
    numbers = bound.rtol, bound.share * terms.mean, bound.floor
    arguments = expected.ptr, found.ptr, *sizes, *numbers, *map(address, arrays)
    of_warps = _launch("compare", 8, expected, found, *arguments)
    off, not_finite, worst, worst_at, largest_gap, squared_gaps, squares, products = of_warps.T
    return Differences(
        off=int(off.sum()),
        not_finite=int(not_finite.sum()),
        worst=float(worst.max()),
        worst_at=int(worst_at[worst == worst.max()].min()),
        largest_gap=float(largest_gap.max()),
        squared_gaps=float(squared_gaps.sum()),
        squares=float(squares.sum()),
        products=float(products.sum()),
    )


def _launch(name: str, numbers: int, expected: View, found: View, *arguments: float) -> np.ndarray:
    """Run one of the two kernels, and return the numbers that each of its warps leaves."""
    blocks = 4 * current().limits.multiprocessors
    results = allocate((blocks * _THREADS // WARP, numbers), np.dtype(float))
    whole = expected.dtype.kind in _INTEGERS and found.dtype.kind in _INTEGERS
    types = {"EXPECTED": c_type(expected.dtype), "FOUND": c_type(found.dtype), "WHOLE": whole}
    kernel = builtin("measure/compare.cu", name, **types)
    kernel.launch(geometry_of(blocks, _THREADS), *arguments, results.ptr)
    return transfer.to_host(results)


def _uploaded(host: np.ndarray | None) -> View | None:
    return None if host is None else view_of(to_device(host), "array")
