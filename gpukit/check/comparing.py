"""Finding how a result differs from the expected matrix, on the host or on the device.

A sum that cancels is small, but it keeps the rounding error of its terms. So it is unfair to judge
it by its own size. The terms are unknown, but most of the element's neighbours in its row and its
column have not cancelled, and their geometric mean shows the scale.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpukit.device import transfer
from gpukit.device.arrays import C_TYPES, View, address, allocate, to_device, view_of
from gpukit.device.current import current
from gpukit.device.kernel import WARP, builtin, geometry_of

# The terms are taken to be this many times the geometric mean of the neighbours. For normal data
# that is about two standard deviations.
TERMS_OVER_MEAN = 4
MIN_NEIGHBOURS = 16  # A shorter row or column says too little about its own scale.
# The largest elements are a mask, such as -1e9, if all others are this many times smaller.
MASK_OVER_VALUES = 256
_TILE_SIZE = 2**16  # This many elements are taken at once, so that temporaries stay in the cache.

Tile = tuple[slice, slice]


class Survey(NamedTuple):
    """A survey sums up a matrix. Its usable elements are under some limit in size, and not zero."""

    largest: float  # This is the largest usable magnitude.
    positive: float  # These three count all elements, usable or not.
    negative: float
    nan: float
    log_sum: float  # This adds up the logarithms of the usable magnitudes.
    usable: float
    # These have the last two numbers for each row and each column, unless those are too short.
    by_row: np.ndarray | None
    by_column: np.ndarray | None


class TermSizes(NamedTuple):
    """Element [i, j] has terms of about ``mean * row_factors[i] * column_factors[j]``."""

    mean: float
    row_factors: np.ndarray | None = None  # None stands for ones.
    column_factors: np.ndarray | None = None
    cancels: bool = False  # The matrix has both signs, or zeros, which are marks of cancellation.


def term_sizes(survey_under: Callable[[float], Survey], size: int) -> TermSizes:
    """Estimate the sizes from the geometric means of the rows, the columns and the whole matrix."""
    survey = survey_under(math.inf)
    rest = survey_under(survey.largest / 4)
    if 0 < rest.largest < survey.largest / MASK_OVER_VALUES:
        survey = rest  # No sum was made of the mask, so it says nothing about the scale.
    mean_log = survey.log_sum / survey.usable if survey.usable else -math.inf
    return TermSizes(
        mean=TERMS_OVER_MEAN * math.exp(mean_log),
        row_factors=_relative_means(survey.by_row, mean_log),
        column_factors=_relative_means(survey.by_column, mean_log),
        cancels=max(survey.positive, survey.negative) < size,
    )


def _relative_means(sums: np.ndarray | None, mean_log: float) -> np.ndarray | None:
    """Return each geometric mean over the whole matrix's, or 1 if too few elements count."""
    if sums is None:
        return None
    logs, usable = sums.T
    return np.exp(np.where(usable >= MIN_NEIGHBOURS, logs / usable - mean_log, 0))


def empty_sums(count: int, length: int) -> np.ndarray | None:
    """Make a survey's sums for ``count`` rows, or columns, of this length."""
    return np.zeros((count, 2)) if length >= MIN_NEIGHBOURS else None


def tiles(matrix: np.ndarray) -> Iterator[Tile]:
    """Yield the slices that cut the matrix into runs of whole rows, or into parts of a long row."""
    rows, columns = matrix.shape
    rows_per_tile = max(_TILE_SIZE // columns, 1)
    for row in range(0, rows, rows_per_tile):
        for column in range(0, columns, _TILE_SIZE):
            yield slice(row, row + rows_per_tile), slice(column, column + _TILE_SIZE)


@np.errstate(all="ignore")
def survey(matrix: np.ndarray, limit: float) -> Survey:
    """Survey a matrix on the host. Complex numbers count as neither positive nor negative."""
    rows, columns = matrix.shape
    by_row = empty_sums(rows, length=columns)
    by_column = empty_sums(columns, length=rows)
    largest = log_sum = 0.0
    positive = negative = nan = usable_count = 0
    for tile in tiles(matrix):
        values = matrix[tile].astype(complex if matrix.dtype.kind == "c" else float)
        if matrix.dtype.kind != "c":
            positive += int(np.count_nonzero(values > 0))
            negative += int(np.count_nonzero(values < 0))
        nan += int(np.count_nonzero(np.isnan(values)))

        sizes = np.abs(values)
        usable = (sizes > 0) & (sizes < limit)
        logs = np.log(np.where(usable, sizes, 1))
        largest = max(largest, sizes.max(initial=0, where=usable))
        log_sum += logs.sum()
        usable_count += int(np.count_nonzero(usable))
        for sums, which, axis in ((by_row, tile[0], 1), (by_column, tile[1], 0)):
            if sums is not None:
                sums[which, 0] += logs.sum(axis)
                sums[which, 1] += usable.sum(axis)
    return Survey(largest, positive, negative, nan, log_sum, usable_count, by_row, by_column)


class Bound(NamedTuple):
    """An element may be off by ``max(rtol * its size, share * its terms) + floor + atol``."""

    rtol: float
    floor: float = 0
    share: float = 0
    terms: TermSizes = TermSizes(0)
    atol: np.ndarray | None = None  # This has the matrix's shape.
    # Floats that stand for integers must also be within a half, or within this share of their size.
    whole_within: float | None = None


@dataclass
class Differences:
    """This sums up how a result differs from the expected array."""

    off: int = 0  # This many elements differ by more than is allowed.
    not_finite: int = 0  # This many differ by NaN or infinity.
    worst: float = 0.0  # This is the largest difference, as a multiple of what is allowed.
    worst_at: int = 0  # This is the flat index of that difference.
    largest_gap: float = 0.0
    squared_gaps: float = 0.0
    squares: float = 0.0  # This adds up the expected values' squares,
    products: float = 0.0  # and this their products with the differences, which shows a bias.


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """Return the shape whose rows run along the last axis with more than one element."""
    columns = next((size for size in reversed(shape) if size > 1), 1)
    return int(np.prod(shape)) // columns, columns


@np.errstate(all="ignore")
def compare(expected: np.ndarray, found: np.ndarray, bound: Bound) -> Differences:
    wide = _type_to_compare_in(found.dtype, expected.dtype)
    differences = Differences()
    for tile in tiles(expected):
        got = found[tile].astype(wide)
        want = expected[tile].astype(wide, copy=False)
        gap = np.abs(got - want)
        finite = np.isfinite(gap)
        differences.squares += float(np.sum(np.abs(want) ** 2, where=finite))
        differences.products += float(np.sum((np.conj(want) * (got - want)).real, where=finite))
        excess = gap / _allowed(np.abs(want), tile, bound)
        if not np.isfinite(excess.max()):
            # Equal infinities and two NaNs match. Any other NaN is as far off as can be.
            same = (got == want) | (np.isnan(got) & np.isnan(want))
            gap = np.where(same, 0, np.where(np.isnan(gap), np.inf, gap))
            excess = np.where(same, 0, np.where(np.isnan(excess), np.inf, excess))
            differences.not_finite += int(np.count_nonzero(np.isinf(gap)))
        differences.off += int(np.count_nonzero(excess > 1))
        differences.largest_gap = max(differences.largest_gap, float(gap.max()))
        differences.squared_gaps += float(np.sum(gap**2))

        row, column = np.unravel_index(excess.argmax(), excess.shape)
        if excess[row, column] > differences.worst:
            rows, columns = tile
            differences.worst = float(excess[row, column])
            differences.worst_at = (rows.start + row) * found.shape[1] + columns.start + column
    return differences


def _allowed(size: np.ndarray, tile: Tile, bound: Bound) -> np.ndarray:
    """Return the difference allowed for each element of a tile, whose magnitude is ``size``."""
    rows, columns = tile
    of_terms: Any = bound.share * bound.terms.mean
    if bound.terms.row_factors is not None:
        of_terms = of_terms * bound.terms.row_factors[rows, None]
    if bound.terms.column_factors is not None:
        of_terms = of_terms * bound.terms.column_factors[columns]
    allowed = np.fmax(bound.rtol * size, of_terms) + bound.floor
    if bound.atol is not None:
        allowed = allowed + bound.atol[tile]
    if bound.whole_within is not None:
        allowed = np.minimum(allowed, np.maximum(bound.whole_within * size, 0.5))
    return allowed


def _type_to_compare_in(*dtypes: np.dtype) -> Any:
    if any(dtype.kind == "c" for dtype in dtypes):
        return complex
    if any(dtype.kind in "iu" and dtype.itemsize == 8 for dtype in dtypes):
        return np.longdouble  # Unlike float64, it holds every 64-bit integer.
    return float


# A large array is surveyed and compared where it is, by kernels/measure/compare.cu.

LARGE = 2**19  # An array with fewer elements is dealt with sooner on the host.
_THREADS = 256
_INTEGERS = {"b": "unsigned ", "u": "unsigned ", "i": "signed "}


def c_type(dtype: np.dtype) -> str | None:
    if dtype.kind in _INTEGERS:
        return _INTEGERS[dtype.kind] + transfer.WORDS[dtype.itemsize]
    return C_TYPES.get(dtype)


def suits_the_device(view: View) -> bool:
    """Say whether the array is on the device, large, and of a type that the kernels know."""
    return not view.on_host and view.size >= LARGE and c_type(view.dtype) is not None


def survey_on_device(view: View, limit: float) -> Survey:
    view = transfer.dense(view)
    rows, columns = matrix_shape(view.shape)
    sums = [_uploaded(empty_sums(*sizes)) for sizes in ((rows, columns), (columns, rows))]
    of_warps = _launch("survey", 6, view, view, view.ptr, rows, columns, limit, *map(address, sums))
    largest = of_warps[:, 0].max()
    by_row, by_column = (each and transfer.to_host(each) for each in sums)
    positive, negative, nan, log_sum, usable = of_warps[:, 1:].sum(0).tolist()
    return Survey(float(largest), positive, negative, nan, log_sum, usable, by_row, by_column)


def compare_on_device(expected: View, found: View, bound: Bound) -> Differences:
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
