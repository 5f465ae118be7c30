"""Telling rounding from a fault, for a result that is outside the default tolerance.

A ``Standard`` is measured: it is the error that the reference itself makes, and a result that meets
it is right. ``looks_like_rounding`` only has the result to go by, and can only spare it "wrong".
"""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from gpukit.check.comparing import Bound, Differences
from gpukit.check.expected import Expected
from gpukit.device import transfer
from gpukit.device.arrays import View
from gpukit.device.buffers import is_integer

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
