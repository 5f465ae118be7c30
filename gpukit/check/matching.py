"""``gpukit.matches``, which holds a result against the expected one, element by element."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gpukit.check.comparing import Differences
from gpukit.check.harness.parts import Parts, parts_of
from gpukit.check.tolerance import (
    NOISE,
    Expected,
    Standard,
    Tolerances,
    bias_of,
    looks_like_rounding,
    precision,
    relative_error,
)
from gpukit.device import transfer
from gpukit.device.arrays import View, is_tensor, view_of
from gpukit.device.buffers import is_integer, is_jax
from gpukit.errors import UsageError

# A check takes a contender's result. It refuses it by raising AssertionError or by returning
# False, and it may return the error that it measured.
Check = Callable[[Any], Any]
Views = dict[str, View]
Misses = dict[str, Differences]
GIVE_RTOL = "give an rtol in check=gpukit.matches(...)"
NARROWER = f"It is wrong unless it rounds to a narrower type. If it does, {GIVE_RTOL}"
NARROWER_OR_ARGS = f"{NARROWER}, or give args="


class Inconclusive(AssertionError):
    """A result does not match, and that need not be a fault. The message says what to give."""


class Unwritten(AssertionError):
    """A result has NaN where it should not, which may be poison."""


@dataclass(frozen=True)
class Against:
    """A check in waiting: a race makes it from a contender's result or from a function's."""

    expected: Any  # This is a contender's name, a function, or a Matcher.
    given: Tolerances = field(default_factory=Tolerances)
    as_well_as: str | None = None

    @property
    def contender(self) -> str | None:
        return self.expected if isinstance(self.expected, str) else self.as_well_as

    def __call__(self, result: Any) -> Any:
        if self.contender is not None:
            raise UsageError(
                f"This check needs the result of {self.contender!r}: give it to a race as it is."
            )
        return Matcher(self.expected(), self.given)(result)


def matches(
    expected: Any,
    tolerance: float | None = None,
    *,
    rtol: float | None = None,
    atol: ArrayLike | None = None,
    as_well_as: str | None = None,
) -> Check:
    """Return a check that a result equals ``expected``: an array, or anything that holds arrays.

    Each element may be off by ``rtol`` times its own size, plus ``atol``, which may be an array.
    The default ``rtol`` depends on the dtype, and is zero for integers. Without ``atol``, an
    element that may have cancelled is judged by the size of its neighbours. ``tolerance`` replaces
    both with one bound for all elements: that share of the largest expected magnitude.

    ``expected`` may be a function that returns the answer, and that gets a race's ``args`` if it
    has parameters. In a race it may be the name of the contender to agree with. ``as_well_as``
    names a contender too: a result then also passes if its error is at most twice that one's, both
    at its largest and as a root mean square. One that is off by a quarter of the answer's size sets
    no such standard. Floats that are held to integers must also lie within a half of them.
    """
    given = Tolerances(tolerance, rtol, atol)
    if tolerance is not None and (rtol is not None or atol is not None):
        raise ValueError("give either tolerance, or rtol and atol")
    for name, value in given._asdict().items():
        if value is not None and not np.all(np.asarray(value) >= 0):
            raise ValueError(f"{name} must not be negative or NaN")
    if isinstance(expected, str) and as_well_as is not None:
        raise ValueError("as_well_as needs the exact answer, and not a contender's name")
    if isinstance(expected, str) or callable(expected):
        return Against(expected, given, as_well_as)
    matcher = Matcher(expected, given)
    if not matcher.wanted:
        raise TypeError(f"expected must hold numbers, not {expected!r:.60}")
    return matcher if as_well_as is None else Against(matcher, given, as_well_as)


class Matcher:
    """This is a check against a copy of one answer."""

    def __init__(self, answer: Any, given: Tolerances) -> None:
        self.given = given
        self.wanted = {name: Expected(part, given) for name, part in parts_of(answer).items()}
        # A part also passes if it meets either standard: the reference's own, or a named rival's.
        self.standards: dict[str, Standard | None] = {}
        self.rivals: dict[str, Standard | None] = {}
        self._kind = type(answer)
        self._names = list(self.wanted)

    def __call__(self, result: Any) -> float:
        parts = self.paired(result)
        found = {name: view_of(part, "result") for name, part in parts.items()}
        error, misses = self.compare(found)
        if misses:
            raise self.refusal(found, misses, NARROWER_OR_ARGS * may_be_narrower(parts))
        return error

    def paired(self, result: Any) -> Parts:
        """Return the part of the result that goes with each of the expected parts."""
        found, names = parts_of(result), self._names
        if result is None and names:
            raise AssertionError("it returned None: a contender must return its output")
        # A list of arrays, on either side, may stand for the rows of one array on the other.
        if len(found) > 1 and isinstance(result, list) and len(names) == 1:
            if len({view_of(row, "result").shape for row in found.values()}) == 1:
                return {names[0]: np.array([transfer.to_host(row) for row in found.values()])}
        elif len(names) > 1 and self._kind is list and list(found) == [""]:
            found = parts_of(list(np.atleast_1d(transfer.to_host(found[""]))))
        if len(found) != len(names) and names:
            raise AssertionError(f"it returned {len(found)} arrays, not {len(names)}")
        if found.keys() == set(names):
            return found
        if issubclass(self._kind, Mapping) and isinstance(result, Mapping):
            raise AssertionError(f"it returned {list(found)}, not {names}")
        return dict(zip(names, found.values(), strict=False))

    def compare(self, found: Views) -> tuple[float, Misses]:
        """Return the largest error, relative to its element's size, and the parts that miss."""
        errors = [0.0]
        misses = {}
        for name, view in found.items():
            try:
                differences = self.wanted[name].compare(view)
            except AssertionError as error:
                raise AssertionError(f"{self.label(name)}{error}") from None
            if not differences.off:
                errors.append(differences.worst * self.wanted[name].precision_for(view.dtype)[0])
            elif any(
                s and s.is_met_by(view) for s in (self.standards.get(name), self.rivals.get(name))
            ):
                errors.append(min(relative_error(differences), 1))
            else:
                misses[name] = differences
        return max(errors), misses

    def label(self, name: str) -> str:
        return name and (
            f"output {name}: " if name in self._names else f"in what it leaves in {name}, "
        )

    def refusal(self, found: Views, misses: Misses, doubt: str) -> AssertionError:
        """Complain of the first part that no rounding explains, or else say the ``doubt``.

        Without a doubt to say, rounding explains nothing.
        """
        for name, differences in misses.items():
            is_excused = doubt and self.given.are_default
            if not (is_excused and self._could_be_rounding(name, found[name], differences)):
                complaint = self.wanted[name].complaint(found[name], differences)
                kind = Unwritten if differences.not_finite else AssertionError
                return kind(f"{self.label(name)}{complaint}")
        name, differences = max(misses.items(), key=lambda each: each[1].off)
        worst = self.wanted[name].worst_element(found[name], differences)
        return Inconclusive(f"{self.label(name)}{worst}. {doubt}")

    def _could_be_rounding(self, name: str, found: View, differences: Differences) -> bool:
        want = self.wanted[name]
        if looks_like_rounding(want, found, differences):
            return True
        # Nothing but rounding is left of a gradient that should be zero, as a bias's before a norm.
        if differences.not_finite or is_integer(want.dtype):
            return False
        floats = [each for each in self.wanted.values() if each.size and not is_integer(each.dtype)]
        size = max(want.survey().largest, differences.largest_gap / 2)
        error = relative_error(differences)
        if size < NOISE and error > 0.7:
            return True
        is_a_scale = bias_of(differences) > 0.9 * error
        return size < max(each.largest for each in floats) / 100 and not is_a_scale


def may_be_narrower(parts: Parts) -> bool:
    """PyTorch and JAX may compute in a narrower type than they return, without being told to."""
    dtypes = [view_of(part, "result").dtype for part in parts.values()]
    has_halves = any(dtype.itemsize < 4 and not is_integer(dtype) for dtype in dtypes)
    return has_halves or any(is_tensor(part) or is_jax(part) for part in parts.values())


def on_part(check: Check, part_of: Callable[[Any], Any]) -> Check:
    """Return a check of some slices of a result, whose complaint says that it is about those."""

    def check_part(result: Any) -> Any:
        part = part_of(result)
        try:
            return check(part)
        except AssertionError as error:
            raise type(error)(f"among the slices that were checked, {error}") from None

    return check_part


def rounding_of(terms: ArrayLike, dtype: DTypeLike) -> np.ndarray:
    """Return an ``atol`` for sums in ``dtype`` whose terms have these sizes."""
    rtol, underflow = precision(np.dtype(dtype))
    return rtol * np.abs(terms) + underflow
