"""How far a result may miss the expected array: by default, and as measured in the reference."""

import functools
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from gpukit.check import comparing
from gpukit.check.comparing import Bound, Differences, Survey, TermSizes, matrix_shape
from gpukit.device import transfer
from gpukit.device.arrays import View, to_device, view_of
from gpukit.device.buffers import is_integer, saved

# 16-bit floats are added up in float32 and rounded a few times, so they get a few units in the last
# place. The wider types are added up in themselves, and get room for the order of a long sum.
RTOL = {"float64": 1e-10, "float32": 1e-4, "float16": 4e-3, "bfloat16": 1.6e-2}
# A result that is off by more than this many times what is allowed needs no advice on tolerances.
_FAR_OFF = 100
NOISE = 1e-3  # Less than this may be all that was left when terms of 1 cancelled.


class Tolerances(NamedTuple):
    """These are the options of ``matches``."""

    tolerance: float | None = None
    rtol: float | None = None
    atol: Any = None

    @property
    def are_default(self) -> bool:
        return all(each is None for each in self)


def precision(dtype: np.dtype) -> tuple[float, float]:
    """Return the default rtol, and the size under which a GPU may round a number to zero."""
    if is_integer(dtype):
        return 0, 0
    info = ml_dtypes.finfo(dtype)
    rtol = RTOL.get(np.dtype(info.dtype).name, max(float(info.eps), 1e-10))
    underflow = info.smallest_normal if info.nexp >= 8 else info.smallest_subnormal
    return rtol, float(underflow)


def is_small(update: Differences) -> bool:
    """Say whether an update moves an array by under a tenth of its size, as an optimizer's does."""
    return update.squared_gaps <= update.squares / 100


class Expected:
    """This keeps a copy of the expected array. A large one stays on the device, or goes there."""

    def __init__(self, array: Any, given: Tolerances) -> None:
        view = view_of(array, "expected")
        self.shape, self.dtype, self.size = view.shape, view.dtype, view.size
        # If it is state that a call updates, this is how it differs from what it was before.
        self.update: Differences | None = None
        self._on_device: View | None = None
        if comparing.suits_the_device(view):
            with suppress(MemoryError):
                self._on_device = saved(view)
        if not self._on_device:
            self._matrix = self._as_matrix(np.array(transfer.to_host(view)))
        self._given = given
        self._atol = None if given.atol is None else np.asarray(given.atol, float)
        if self._atol is not None:
            np.broadcast_to(self._atol, self.shape)  # This refuses a shape that does not fit.

    @functools.cached_property
    def _matrix(self) -> np.ndarray:
        return self._as_matrix(transfer.to_host(self._on_device))

    @property
    def view(self) -> View:
        return self._on_device or view_of(self._matrix.reshape(self.shape), "expected")

    def _as_matrix(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(matrix_shape(self.shape))

    @np.errstate(all="ignore")
    def compare(self, found: View, bound: Bound | None = None) -> Differences:
        if found.shape != self.shape:
            given = f"{found.dtype} of shape {found.shape}"
            raise AssertionError(f"its result is {given}, and shape {self.shape} is expected")
        if not found.size:
            return Differences()
        if (
            comparing.suits_the_device(found)
            and not self._on_device
            and comparing.c_type(self.dtype)
        ):
            with suppress(MemoryError):
                self._on_device = view_of(to_device(self.view), "expected")
        bound = bound or self.bound(found.dtype)
        if self._on_device and comparing.suits_the_device(found) and bound.whole_within is None:
            return comparing.compare_on_device(self._on_device, found, bound)
        return comparing.compare(self._matrix, self._as_matrix(transfer.to_host(found)), bound)

    def precision_for(self, dtype: np.dtype) -> tuple[float, float]:
        """Return the rtol and the allowance for underflow that a result of this dtype gets."""
        rtol, underflow = precision(dtype)
        if rtol:  # The expected array may be the coarser of the two.
            rtol, underflow = map(max, (rtol, underflow), precision(self.dtype))
        rtol = next(
            each for each in (self._given.tolerance, self._given.rtol, rtol) if each is not None
        )
        return rtol, underflow if rtol else 0  # Without an rtol, an exact match is wanted.

    @np.errstate(all="ignore")
    def bound(self, dtype: np.dtype) -> Bound:
        rtol, underflow = self.precision_for(dtype)
        if self._given.tolerance is not None:
            return Bound(rtol=0, floor=rtol * self.largest + underflow)
        if self._atol is not None and self._atol.size == 1:
            return Bound(rtol, floor=self._atol.item())
        if self._atol is not None:
            return Bound(rtol, atol=self._as_matrix(np.broadcast_to(self._atol, self.shape)))
        if not rtol:
            return Bound(rtol=0)
        if self.update and is_small(self.update) and self._given.are_default:
            # A step moves a weight by far less than rtol of its size, so the step is what counts.
            last_place = 2 * float(ml_dtypes.finfo(dtype).eps)
            return Bound(last_place, floor=rtol * self.update.largest_gap + underflow)
        # Even results of one sign may have cancelled, but in float32 or better, before rounding.
        share = rtol if self.terms.cancels else min(rtol, RTOL["float32"])
        bound = Bound(rtol, underflow, share, self.terms)
        if self._given.are_default and is_integer(self.dtype):
            # A float that stands for an index must not reach the next one. Where its dtype is
            # too coarse to hold every integer, it is allowed its own rounding.
            return bound._replace(whole_within=float(ml_dtypes.finfo(dtype).eps) / 2)
        return bound

    def survey(self, limit: float = math.inf) -> Survey:
        if self._on_device:
            return comparing.survey_on_device(self._on_device, limit)
        return comparing.survey(self._matrix, limit)

    @functools.cached_property
    def largest(self) -> float:
        """Return the largest finite magnitude, or 1 if there is none above zero."""
        return self.survey().largest or 1.0

    @functools.cached_property
    def terms(self) -> TermSizes:
        return comparing.term_sizes(self.survey, self.size)

    def worst_element(self, found: View, differences: Differences) -> str:
        index = tuple(map(int, np.unravel_index(differences.worst_at, self.shape)))
        return (
            f"{differences.off:,} of {found.size:,} elements are off. "
            f"The worst is [{', '.join(map(str, index))}]: "
            f"got {_element(found, index)!s}, expected {_element(self.view, index)!s}"
        )

    def complaint(self, found: View, differences: Differences) -> str:
        text = self.worst_element(found, differences)
        if differences.not_finite:
            return f"{text}. {differences.not_finite:,} are unwritten, or wrongly NaN or infinite"
        rtol, _ = self.precision_for(found.dtype)
        if np.isfinite(differences.worst):
            text += f", which is {differences.worst:.3g}× the difference allowed at rtol {rtol:.2g}"
        is_near = differences.off < found.size / 2 and differences.worst < _FAR_OFF
        is_noise = max(self.largest, differences.largest_gap) < NOISE
        is_relative = rtol and self._given.tolerance is None and self._atol is None
        if is_relative and (is_near or is_noise):
            text += ". If these are sums that cancel, give matches an atol"
        return text


def _element(view: View, index: tuple[int, ...]) -> Any:
    if view.on_host:
        return view.owner[index]
    offset = sum(at * step for at, step in zip(index, view.steps, strict=True))
    return transfer.to_host(view._replace(ptr=view.ptr + offset, shape=(), strides=None))[()]


# Outside the default tolerance, rounding must be told from a fault. A ``Standard`` is measured: it
# is the error that the reference itself makes, and a result that meets it is right.
# ``looks_like_rounding`` only has the result to go by, and can only spare it "wrong".

MAX_ERROR = 0.25  # Rounding does not make a larger error than this share of an array's size.
MAX_FLIPPED = 0.02  # Near ties can change this share of a result's indices.
FEW = 16  # The error of fewer elements than this varies much by chance.


class Error(NamedTuple):
    """No one norm shows every fault: a dropped row of small values hardly moves the first two."""

    typical: float  # This is the root of the mean square. Of integers, it is the share that differ.
    largest: float = 0
    local: float = 0  # This is the largest against what the element's neighbours would allow.


class Standard(NamedTuple):
    exact: Expected
    allowed: Error
    floor: float = 0  # An error this small counts for nothing, whatever its neighbours are.

    def is_met_by(self, found: View) -> bool:
        error = error_of(found, self.exact, self.floor)
        return all(made <= allowed for made, allowed in zip(error, self.allowed, strict=True))


def error_of(found: View, exact: Expected, floor: float = 0) -> Error:
    if not found.size or is_integer(exact.dtype) or is_integer(found.dtype):
        return Error(exact.compare(found).off / max(found.size, 1))
    bound = exact.bound(found.dtype)
    off = exact.compare(found, bound._replace(floor=bound.floor + floor))
    return Error(math.sqrt(off.squared_gaps / found.size), off.largest_gap, off.worst)


def relative_error(differences: Differences) -> float:
    return math.sqrt(differences.squared_gaps / (differences.squares or math.ulp(0)))


def bias_of(differences: Differences) -> float:
    """Return how much of the relative error a common factor accounts for."""
    return abs(differences.products) / (differences.squares or math.ulp(0))


def measured_standard(exact: Expected, samples: Sequence[View]) -> Standard | None:
    """Allow a few times the largest error among the reference's own results."""
    typical = max(error_of(sample, exact).typical for sample in samples)
    if not math.isfinite(typical) or (is_integer(exact.dtype) and typical > MAX_FLIPPED):
        return None
    _, largest, local = map(
        max, zip(*(error_of(each, exact, typical) for each in samples), strict=True)
    )
    times = 3 if exact.size >= FEW else 8
    return Standard(
        exact, Error(times * typical, (times + 1) * largest, (times + 1) * max(local, 1)), typical
    )


def rivals_standard(exact: Expected, theirs: View) -> Standard | None:
    """Allow twice the error of the contender that ``as_well_as`` names, unless it is nonsense."""
    if theirs.shape != exact.shape or is_integer(theirs.dtype):
        return None
    if not relative_error(exact.compare(theirs)) <= MAX_ERROR:
        return None
    typical, largest, _ = error_of(theirs, exact)
    return Standard(exact, Error(2 * typical, 2 * largest, math.inf))


def looks_like_rounding(want: Expected, found: View, differences: Differences) -> bool:
    """Rounding is small, has no bias, and makes few large errors among many small ones."""
    if differences.not_finite or is_integer(want.dtype) or is_integer(found.dtype):
        return False
    if want.update:  # Adam's step flips its sign wherever a gradient is near zero.
        return differences.squared_gaps <= want.update.squared_gaps / 4
    error = relative_error(differences)
    bias = bias_of(differences)
    if error > MAX_ERROR or bias > max(0.005 if want.size >= FEW else 0.02, error / 2):
        return False
    large = min(max(8 * error, 0.08), MAX_ERROR)  # The least of these is ten places in bfloat16.
    coarse = Bound(large, want.terms.mean / 100, large, want.terms)
    return want.compare(found, coarse).off <= differences.off / 10


def picks_equal_values(want: Expected, found: View, inputs: Iterable[View]) -> bool:
    """Say whether two arrays of indices differ only among equal elements of some input."""
    both = transfer.to_host(want.view), transfer.to_host(found)
    for values in (transfer.to_host(each) for each in inputs if each.size >= want.size):
        for axis in range(values.ndim) if np.ptp(values.astype(float)) else ():
            with suppress(IndexError, ValueError):
                is_dropped = len(want.shape) < values.ndim
                shaped = [np.expand_dims(each, axis) if is_dropped else each for each in both]
                theirs, mine = (np.take_along_axis(values, each, axis) for each in shaped)
                distinct = {
                    np.count_nonzero(np.diff(np.sort(each, axis), axis=axis)) for each in shaped
                }
                if np.array_equal(theirs, mine) and len(distinct) == 1:
                    return True
    return False
