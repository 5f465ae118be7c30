"""One expected array, and by how much each of its elements may be missed."""

import functools
import math
from contextlib import suppress
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from gpukit.device import transfer
from gpukit.device.arrays import View, to_device, view_of
from gpukit.measure.check import comparing, neighbours, on_device
from gpukit.measure.check.buffers import copy_on_device, is_integer
from gpukit.measure.check.comparing import Bound, Differences, matrix_shape
from gpukit.measure.check.neighbours import Survey, TermSizes

# 16-bit floats are added up in float32 and rounded a few times, so they get a few units in the last
# place. The wider types are added up in themselves, and get room for the order of a long sum.
RTOL = {"float64": 1e-10, "float32": 1e-4, "float16": 4e-3, "bfloat16": 1.6e-2}
# With as_well_as, an error may be this many times the other contender's.
TIMES_THE_RIVALS_ERROR = 2
# A contender that is off by more than this share of the answer's size sets no standard.
WORST_RIVALS_ERROR = 0.25
# A result that is off by more than this many times what is allowed needs no advice on tolerances.
_FAR_OFF = 100
_NOISE = 1e-3


def precision(dtype: np.dtype) -> tuple[float, float]:
    """Return the default rtol, and the size under which a GPU may round a number to zero."""
    if is_integer(dtype):
        return 0, 0
    info = ml_dtypes.finfo(dtype)
    rtol = RTOL.get(np.dtype(info.dtype).name, max(float(info.eps), 1e-10))
    underflow = info.smallest_normal if info.nexp >= 8 else info.smallest_subnormal
    return rtol, float(underflow)


class Miss(NamedTuple):
    """These are the largest absolute error of a result, and the root of its mean squared error."""

    largest: float
    typical: float


class Expected:
    """This keeps a copy of the expected array. A large one stays on the device, or goes there."""

    def __init__(self, array: Any, tolerance: float | None, rtol: float | None, atol: Any) -> None:
        view = view_of(array, "expected")
        if view.dtype.kind in "OSU":
            raise TypeError(f"expected must hold numbers, not {array!r:.60}")
        self._shape = view.shape
        self._dtype = view.dtype
        self._on_device: View | None = None
        if on_device.suits(view):
            with suppress(MemoryError):
                self._on_device = copy_on_device(view)
        if not self._on_device:
            self._matrix = self._as_matrix(np.array(transfer.to_host(view)))
        self._tolerance = tolerance
        self._rtol = rtol
        self._by_default = tolerance is None and rtol is None and atol is None
        self._atol = None if atol is None else np.asarray(atol, float)
        if self._atol is not None:
            np.broadcast_to(self._atol, self._shape)  # This refuses a shape that does not fit.

    @functools.cached_property
    def _matrix(self) -> np.ndarray:
        return self._as_matrix(transfer.to_host(self._on_device))

    def _as_matrix(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(matrix_shape(self._shape))

    def standard_set_by(self, result: Any) -> Miss | None:
        """Return the errors allowed beside a rival's result, unless that is plainly wrong."""
        rivals = view_of(result, "result")
        if rivals.shape != self._shape or is_integer(rivals.dtype) or not rivals.size:
            return None
        theirs = self._miss(self._compare(rivals, Bound(rtol=1)))
        finite = self._matrix[np.isfinite(self._matrix)]
        size = np.linalg.norm(np.abs(finite).astype(float)) / math.sqrt(rivals.size)
        if not theirs.typical <= WORST_RIVALS_ERROR * size:
            return None
        return Miss(*(TIMES_THE_RIVALS_ERROR * each for each in theirs))

    def _miss(self, differences: Differences) -> Miss:
        mean_square = differences.squared_gaps / math.prod(self._shape)
        return Miss(differences.largest_gap, math.sqrt(mean_square))

    def _meets(self, standard: Miss, differences: Differences) -> bool:
        miss = self._miss(differences)
        return miss.largest <= standard.largest and miss.typical <= standard.typical

    @np.errstate(all="ignore")
    def error_of(self, result: Any, standard: Miss | None) -> float:
        """Return the largest error, relative to the size that its element is judged by.

        Raise AssertionError if any element is off by more than is allowed.
        """
        found = view_of(result, "result")
        if found.shape != self._shape or found.dtype.kind in "OSU":
            given = f"{found.dtype} of shape {found.shape}"
            raise AssertionError(f"its result is {given}, and shape {self._shape} is expected")
        if not found.size:
            return 0.0
        self._follow_to_device(found)
        rtol, underflow = self._precision_for(found.dtype)
        differences = self._compare(found, self._bound(found.dtype, rtol, underflow))
        if differences.off and not (standard and self._meets(standard, differences)):
            raise AssertionError(self._complaint(found, differences, rtol))
        return differences.worst * rtol

    def _follow_to_device(self, found: View) -> None:
        if on_device.suits(found) and not self._on_device and on_device.c_type(self._dtype):
            with suppress(MemoryError):
                self._on_device = view_of(to_device(self._matrix.reshape(self._shape)), "expected")

    def _precision_for(self, dtype: np.dtype) -> tuple[float, float]:
        """Return the rtol and the allowance for underflow that a result of this dtype gets."""
        rtol, underflow = precision(dtype)
        if rtol:  # The expected array may be the coarser of the two.
            own_rtol, own_underflow = precision(self._dtype)
            rtol = max(rtol, own_rtol)
            underflow = max(underflow, own_underflow)
        if self._tolerance is not None:
            rtol = self._tolerance
        elif self._rtol is not None:
            rtol = self._rtol
        if not rtol:  # An exact match is wanted.
            underflow = 0
        return rtol, underflow

    def _bound(self, dtype: np.dtype, rtol: float, underflow: float) -> Bound:
        if self._tolerance is not None:
            return Bound(rtol=0, floor=self._tolerance * self._largest + underflow)
        if self._atol is not None and self._atol.size == 1:
            return Bound(rtol, floor=self._atol.item())
        if self._atol is not None:
            return Bound(rtol, atol=self._as_matrix(np.broadcast_to(self._atol, self._shape)))
        if not rtol:
            return Bound(rtol=0)
        terms = self._term_sizes
        # Even results of one sign may have cancelled, but in float32 or better, before rounding.
        share = rtol if terms.cancels else min(rtol, RTOL["float32"])
        bound = Bound(rtol, underflow, share, terms)
        if self._by_default and is_integer(self._dtype):
            # A float that stands for an index must not reach the next one. Where its dtype is
            # too coarse to hold every integer, it is allowed its own rounding.
            return bound._replace(whole_within=float(ml_dtypes.finfo(dtype).eps) / 2)
        return bound

    def _compare(self, found: View, bound: Bound) -> Differences:
        if self._on_device and on_device.suits(found) and bound.whole_within is None:
            return on_device.compare(self._on_device, found, bound)
        return comparing.compare(self._matrix, self._as_matrix(transfer.to_host(found)), bound)

    def _survey(self, limit: float) -> Survey:
        if self._on_device:
            return on_device.survey(self._on_device, limit)
        return neighbours.survey(self._matrix, limit)

    @functools.cached_property
    def _largest(self) -> float:
        """Return the largest finite magnitude, or 1 if there is none above zero."""
        return self._survey(math.inf).largest or 1.0

    @functools.cached_property
    def _term_sizes(self) -> TermSizes:
        return neighbours.term_sizes(self._survey, math.prod(self._shape))

    def _is_noise(self, differences: Differences) -> bool:
        """Say whether all is so small that it may be what was left when terms of 1 cancelled."""
        return max(self._largest, differences.largest_gap) < _NOISE

    def _complaint(self, found: View, differences: Differences, rtol: float) -> str:
        index = tuple(map(int, np.unravel_index(differences.worst_at, self._shape)))
        expected = self._on_device or view_of(self._matrix.reshape(self._shape), "expected")
        text = (
            f"{differences.off:,} of {found.size:,} elements are off. "
            f"The worst is [{', '.join(map(str, index))}]: "
            f"got {_element(found, index)!s}, expected {_element(expected, index)!s}"
        )
        if differences.not_finite:
            return f"{text}. {differences.not_finite:,} are unwritten, or wrongly NaN or infinite"
        error = differences.worst * rtol
        if np.isfinite(error):
            text += f", which is {differences.worst:.3g}× the difference allowed at rtol {rtol:.2g}"
        is_near = differences.off < found.size / 2 and differences.worst < _FAR_OFF
        if (
            rtol
            and self._tolerance is None
            and self._atol is None
            and (is_near or self._is_noise(differences))
        ):
            text += ". If these are sums that cancel, give matches an atol"
        return text


def _element(view: View, index: tuple[int, ...]) -> Any:
    if view.on_host:
        return view.owner[index]
    offset = sum(at * step for at, step in zip(index, view.steps, strict=True))
    return transfer.to_host(view._replace(ptr=view.ptr + offset, shape=(), strides=None))[()]
