"""Estimating the size of the terms that were added up to make each element of a result.

A sum that cancels is small, but it keeps the rounding error of its terms. So it is unfair to judge
it by its own size. The terms are unknown, but most of the element's neighbours in its row and its
column have not cancelled, and their geometric mean shows the scale.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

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
