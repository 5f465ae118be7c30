"""Finding how a result differs from the expected matrix, on the host.

``on_device.py`` does the same for large arrays, where they are.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpukit.check.tolerance import TermSizes, Tile, tiles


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
