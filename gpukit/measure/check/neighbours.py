"""Estimating the size of the terms that were added up to make each element of a result.

A sum that cancels is small, but it keeps the rounding error of its terms. So it is unfair to judge
it by its own size. The terms are unknown, but most of the element's neighbours in its row and its
column have not cancelled, and their geometric mean shows the scale.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

# The terms are taken to be this many times the geometric mean of the neighbours. For normal data
# that is about two standard deviations.
TERMS_OVER_MEAN = 4
FEWEST_NEIGHBOURS = 16  # A shorter row or column says too little about its own scale.
_TILE_SIZE = 2**16  # This many elements are taken at once, so that temporaries stay in the cache.

Tile = tuple[slice, slice]


class TermSizes(NamedTuple):
    """The terms of element [i, j] have about the size ``row_factors[i] * column_factors[j]``."""

    row_factors: np.ndarray
    column_factors: np.ndarray
    cancels: bool  # The matrix has both signs, or zeros, and either is a mark of cancellation.


def tiles(matrix: np.ndarray) -> Iterator[Tile]:
    """Yield the slices that cut the matrix into runs of whole rows, or into parts of a long row."""
    rows, columns = matrix.shape
    rows_per_tile = max(_TILE_SIZE // columns, 1)
    for row in range(0, rows, rows_per_tile):
        for column in range(0, columns, _TILE_SIZE):
            yield slice(row, row + rows_per_tile), slice(column, column + _TILE_SIZE)


def term_sizes(matrix: np.ndarray) -> TermSizes:
    """Estimate the sizes from the geometric means of the rows, the columns and the whole matrix."""
    rows, columns = matrix.shape
    is_complex = matrix.dtype.kind == "c"
    by_row = _LogSums(rows, length=columns)
    by_column = _LogSums(columns, length=rows)
    log_total = 0.0
    usable_total = positive = negative = 0
    for tile in tiles(matrix):
        values = matrix[tile].astype(complex if is_complex else float)
        positive += int(np.count_nonzero(values.real > 0))
        negative += int(np.count_nonzero(values.real < 0))

        logs = np.log(np.abs(values))
        usable = np.isfinite(logs)  # Zeros, infinities and NaN say nothing about the scale.
        logs[~usable] = 0
        log_total += logs.sum()
        usable_total += int(np.count_nonzero(usable))
        by_row.add(tile[0], logs, usable, axis=1)
        by_column.add(tile[1], logs, usable, axis=0)

    mean_log = log_total / usable_total if usable_total else -np.inf
    return TermSizes(
        row_factors=TERMS_OVER_MEAN * np.exp(mean_log) * by_row.relative_means(mean_log),
        column_factors=by_column.relative_means(mean_log),
        cancels=is_complex or max(positive, negative) < matrix.size,
    )


class _LogSums:
    """This adds up the logarithms along each of ``count`` rows, or columns, of one ``length``."""

    def __init__(self, count: int, length: int) -> None:
        self._count = count
        self._long_enough = length >= FEWEST_NEIGHBOURS
        kept = count if self._long_enough else 0  # Sums for many short rows would waste memory.
        self._sums = np.zeros(kept)
        self._usable = np.zeros(kept)

    def add(self, which: slice, logs: np.ndarray, usable: np.ndarray, axis: int) -> None:
        if self._long_enough:
            self._sums[which] += logs.sum(axis)
            self._usable[which] += usable.sum(axis)

    def relative_means(self, mean_log: float) -> np.ndarray:
        """Return each geometric mean over the whole matrix's, or 1 if too few elements count."""
        if not self._long_enough:
            return np.broadcast_to(1.0, self._count)
        log_ratios = self._sums / self._usable - mean_log
        return np.exp(np.where(self._usable >= FEWEST_NEIGHBOURS, log_ratios, 0))
