"""``gpukit.matches``, which holds a result against the expected one, element by element."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gpukit.device import transfer
from gpukit.measure.check.against import Against
from gpukit.measure.check.buffers import is_integer
from gpukit.measure.check.neighbours import TermSizes, Tile, term_sizes, tiles

# A check takes a contender's result. It refuses it by raising AssertionError or by returning
# False, and it may return the error that it measured.
Check = Callable[[Any], Any]

# 16-bit floats are added up in float32 and rounded a few times, so they get a few units in the last
# place. The wider types are added up in themselves, and get room for the order of a long sum.
RTOL = {"float64": 1e-10, "float32": 1e-4, "float16": 4e-3, "bfloat16": 1.6e-2}
# With as_well_as, an error may be this many times the other contender's.
TIMES_THE_RIVALS_ERROR = 2
# A contender that is off by more than this share of the answer's size sets no standard.
WORST_RIVALS_ERROR = 0.25


def matches(
    expected: Any,
    tolerance: float | None = None,
    *,
    rtol: float | None = None,
    atol: ArrayLike | None = None,
    as_well_as: str | None = None,
) -> Check:
    """Return a check that a result equals ``expected``: an array, or a tuple, list or dict of them.

    Each element may be off by ``rtol`` times its own size, plus ``atol``, which may be an array.
    The default ``rtol`` depends on the dtype, and is zero for integers. Without ``atol``, an
    element that may have cancelled is judged by the size of its neighbours. ``tolerance`` replaces
    both with one bound for all elements: that share of the largest expected magnitude.

    In a race, ``expected`` may be the name of the contender to agree with. ``as_well_as`` names a
    contender too: a result then also passes if its error is at most twice that contender's.
    """
    if tolerance is not None and (rtol is not None or atol is not None):
        raise ValueError("give either tolerance, or rtol and atol")
    for name, value in {"tolerance": tolerance, "rtol": rtol, "atol": atol}.items():
        if value is not None and not np.all(np.asarray(value) >= 0):
            raise ValueError(f"{name} must not be negative or NaN")
    if isinstance(expected, str):
        if as_well_as is not None:
            raise ValueError("as_well_as needs the exact answer, and not a contender's name")
        return Against(expected, lambda result: matches(result, tolerance, rtol=rtol, atol=atol))
    wanted = {name: _Expected(part, tolerance, rtol, atol) for name, part in parts(expected)}

    def check_beside(rivals_result: Any) -> Check:
        theirs = _parts_in_order(rivals_result, expected, list(wanted))
        standards = [
            want.standard_set_by(transfer.to_host(part))
            for want, part in zip(wanted.values(), theirs, strict=True)
        ]
        return lambda result: _largest_error(result, expected, wanted, standards)

    if as_well_as is not None:
        return Against(as_well_as, check_beside)
    return lambda result: _largest_error(result, expected, wanted, [None] * len(wanted))


def _largest_error(
    result: Any, expected: Any, wanted: dict[str, "_Expected"], standards: Sequence["_Miss | None"]
) -> float:
    """Judge each part of a result. One that meets its standard passes whatever the tolerance."""
    if result is None:
        raise AssertionError("it returned None: a contender must return its output")
    found = _parts_in_order(result, expected, list(wanted))
    errors = [0.0]
    for (name, want), got, standard in zip(wanted.items(), found, standards, strict=True):
        try:
            errors.append(want.error_of(transfer.to_host(got), standard))
        except AssertionError as error:
            raise AssertionError(f"output {name}: {error}" if name else error) from None
    return max(errors)


def rounding_of(terms: ArrayLike, dtype: DTypeLike) -> np.ndarray:
    """Return an ``atol`` for sums in ``dtype`` whose terms have these sizes."""
    rtol, underflow = _precision(np.dtype(dtype))
    return rtol * np.abs(terms) + underflow


def parts(result: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the arrays or numbers in a result, each named by its position or key, as in "0.dx"."""
    is_list_of_arrays = isinstance(result, list) and any(map(_has_axes, result))
    if isinstance(result, Mapping):
        named = list(result.items())
    elif isinstance(result, tuple) or is_list_of_arrays:
        keys = getattr(result, "_fields", range(len(result)))  # A named tuple has _fields.
        named = list(zip(keys, result, strict=True))
    else:
        yield name, result
        return
    for key, part in named:
        yield from parts(part, f"{name}.{key}".removeprefix("."))


def _has_axes(thing: Any) -> bool:
    return bool(getattr(thing, "shape", ()))


def _parts_in_order(result: Any, expected: Any, names: list[str]) -> list[Any]:
    """Return the part of the result that goes with each of the expected parts' ``names``."""
    found = dict(parts(result))
    if len(found) != len(names):
        # A list of arrays, on either side, may stand for the rows of one array on the other.
        if isinstance(result, list) and len(names) == 1:
            return [np.array([transfer.to_host(row) for row in result])]
        if isinstance(expected, list) and _has_axes(result) and result.shape[0] == len(names):
            return list(transfer.to_host(result))
        raise AssertionError(f"it returned {len(found)} arrays, not {len(names)}")
    if isinstance(expected, Mapping) and isinstance(result, Mapping):
        if found.keys() != set(names):
            raise AssertionError(f"it returned {list(found)}, not {names}")
        return [found[name] for name in names]
    return list(found.values())


def _precision(dtype: np.dtype) -> tuple[float, float]:
    """Return the default rtol, and the size under which a GPU may round a number to zero."""
    if is_integer(dtype):
        return 0, 0
    info = ml_dtypes.finfo(dtype)
    rtol = RTOL.get(np.dtype(info.dtype).name, max(float(info.eps), 1e-10))
    underflow = info.smallest_normal if info.nexp >= 8 else info.smallest_subnormal
    return rtol, float(underflow)


def _type_to_compare_in(*dtypes: np.dtype) -> Any:
    if any(dtype.kind == "c" for dtype in dtypes):
        return complex
    if any(dtype.kind in "iu" and dtype.itemsize == 8 for dtype in dtypes):
        return np.longdouble  # Unlike float64, it holds every 64-bit integer.
    return float


def _as_matrix(array: np.ndarray) -> np.ndarray:
    """Reshape the array so that its rows run along the last axis with more than one element."""
    columns = next((size for size in reversed(array.shape) if size > 1), 1)
    return array.reshape(-1, columns)


@dataclass
class _Differences:
    """This sums up how a result differs from the expected array."""

    off: int = 0  # This many elements differ by more than is allowed.
    not_finite: int = 0  # This many differ by NaN or infinity.
    worst: float = 0.0  # This is the largest difference, as a multiple of what is allowed.
    worst_at: int = 0  # This is the flat index of that difference.


class _Miss(NamedTuple):
    """These are the largest absolute error of a result, and the root of its mean squared error."""

    largest: float
    typical: float


class _Expected:
    """This holds one expected array, and knows by how much each element may be missed."""

    def __init__(self, array: Any, tolerance: float | None, rtol: float | None, atol: Any) -> None:
        self._array = np.array(transfer.to_host(array))
        if self._array.dtype.kind in "OSU":
            raise TypeError(f"expected must hold numbers, not {array!r:.60}")
        self._matrix = _as_matrix(self._array)
        self._tolerance = tolerance
        self._rtol = rtol
        by_default = tolerance is None and rtol is None and atol is None
        self._wants_whole_numbers = by_default and is_integer(self._array.dtype)
        self._atol = None
        if atol is not None:
            self._atol = _as_matrix(np.broadcast_to(np.asarray(atol, float), self._array.shape))

    def standard_set_by(self, rivals: np.ndarray) -> _Miss | None:
        """Return the errors allowed beside a rival's result, unless that is plainly wrong."""
        if rivals.shape != self._array.shape or is_integer(rivals.dtype) or not rivals.size:
            return None
        theirs = self._miss_of(rivals)
        size = self._miss_of(np.where(np.isfinite(self._array), 0, self._array)).typical
        if not theirs.typical <= WORST_RIVALS_ERROR * size:
            return None
        return _Miss(*(TIMES_THE_RIVALS_ERROR * each for each in theirs))

    @np.errstate(all="ignore")
    def _miss_of(self, found: np.ndarray) -> _Miss:
        wide = _type_to_compare_in(found.dtype, self._array.dtype)
        got = found.reshape(self._array.shape).astype(wide)
        want = self._array.astype(wide)
        same = (got == want) | (np.isnan(got) & np.isnan(want))
        gap = np.where(same, 0, np.abs(got - want))
        return _Miss(float(gap.max()), float(np.sqrt(np.mean(gap**2))))

    def _meets(self, standard: _Miss, found: np.ndarray) -> bool:
        miss = self._miss_of(found)
        return miss.largest <= standard.largest and miss.typical <= standard.typical

    @np.errstate(all="ignore")
    def error_of(self, found: np.ndarray, standard: _Miss | None) -> float:
        """Return the largest error, relative to the size that its element is judged by.

        Raise AssertionError if any element is off by more than is allowed.
        """
        if found.shape != self._array.shape or found.dtype.kind in "OSU":
            given = f"{found.dtype} of shape {found.shape}"
            raise AssertionError(
                f"its result is {given}, and shape {self._array.shape} is expected"
            )
        rtol, underflow = self._precision_for(found.dtype)
        found = _as_matrix(found)
        differences = self._compare(found, rtol, underflow)
        if differences.off and not (standard and self._meets(standard, found)):
            raise AssertionError(self._complaint(found, differences, rtol))
        return differences.worst * rtol

    def _precision_for(self, dtype: np.dtype) -> tuple[float, float]:
        """Return the rtol and the allowance for underflow that a result of this dtype gets."""
        rtol, underflow = _precision(dtype)
        if rtol:  # The expected array may be the coarser of the two.
            own_rtol, own_underflow = _precision(self._array.dtype)
            rtol = max(rtol, own_rtol)
            underflow = max(underflow, own_underflow)
        if self._tolerance is not None:
            rtol = self._tolerance
        elif self._rtol is not None:
            rtol = self._rtol
        if not rtol:  # An exact match is wanted.
            underflow = 0
        return rtol, underflow

    def _compare(self, found: np.ndarray, rtol: float, underflow: float) -> _Differences:
        wide = _type_to_compare_in(found.dtype, self._array.dtype)
        differences = _Differences()
        for tile in tiles(self._matrix):
            got = found[tile].astype(wide)
            want = self._matrix[tile].astype(wide, copy=False)
            gap = np.abs(got - want)
            allowed = self._allowed(np.abs(want), tile, rtol, underflow)
            if self._wants_whole_numbers and not is_integer(found.dtype):
                # A float that stands for an index must not reach the next one. Where its dtype is
                # too coarse to hold every integer, it is allowed its own rounding.
                rounding = float(ml_dtypes.finfo(found.dtype).eps) / 2 * np.abs(want)
                allowed = np.minimum(allowed, np.maximum(rounding, 0.5))
            excess = gap / allowed
            if not np.isfinite(excess.max()):
                # Equal infinities and two NaNs match. Any other NaN is as far off as can be.
                same = (got == want) | (np.isnan(got) & np.isnan(want))
                excess = np.where(np.isnan(excess), np.inf, excess)
                excess = np.where(same, 0, excess)
                differences.not_finite += int(np.count_nonzero(~same & ~np.isfinite(gap)))
            differences.off += int(np.count_nonzero(excess > 1))

            row, column = np.unravel_index(excess.argmax(), excess.shape)
            if excess[row, column] > differences.worst:
                rows, columns = tile
                differences.worst = float(excess[row, column])
                differences.worst_at = (rows.start + row) * found.shape[1] + columns.start + column
        return differences

    def _allowed(self, size: np.ndarray, tile: Tile, rtol: float, underflow: float) -> np.ndarray:
        """Return the difference allowed for each element of a tile, whose magnitude is ``size``."""
        if self._tolerance is not None:
            return np.full(size.shape, self._tolerance * self._largest + underflow)
        if self._atol is not None:
            return rtol * size + self._atol[tile]
        terms = self._term_sizes
        # Even results of one sign may have cancelled, but in float32 or better, before rounding.
        share = rtol if terms.cancels else min(rtol, RTOL["float32"])
        rows, columns = tile
        rounding_of_terms = share * terms.row_factors[rows, None] * terms.column_factors[columns]
        return np.maximum(rtol * size, rounding_of_terms) + underflow

    @functools.cached_property
    def _largest(self) -> float:
        """Return the largest finite magnitude, or 1 if there is none above zero."""
        is_complex = self._matrix.dtype.kind == "c"
        sizes = np.abs(self._matrix if is_complex else self._matrix.astype(float))
        return float(sizes.max(initial=0, where=np.isfinite(sizes))) or 1.0

    @functools.cached_property
    def _term_sizes(self) -> TermSizes:
        return term_sizes(self._matrix)

    def _complaint(self, found: np.ndarray, differences: _Differences, rtol: float) -> str:
        at = differences.worst_at
        index = ", ".join(map(str, np.unravel_index(at, self._array.shape)))
        text = (
            f"{differences.off:,} of {found.size:,} elements are off. The worst is [{index}]: "
            f"got {found.flat[at]!s}, expected {self._matrix.flat[at]!s}"
        )
        if differences.not_finite:
            return f"{text}. {differences.not_finite:,} are unwritten, or wrongly NaN or infinite"
        error = differences.worst * rtol
        if np.isfinite(error):
            text += f", a relative error of {error:.2g} where {rtol:.2g} is allowed"
        if rtol and self._tolerance is None and self._atol is None:
            text += ". If these are sums that cancel, give matches an atol"
        return text
