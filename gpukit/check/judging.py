"""Asking a check about a result, finding out whether it would ever say no, and adding notes."""

import math
import numbers
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from gpukit.check import comparing
from gpukit.check.entry import Entry
from gpukit.check.harness.contender import Contender
from gpukit.check.harness.parts import Parts, buffers_in, parts_of
from gpukit.check.matching import Check, Matcher
from gpukit.device import transfer
from gpukit.device.arrays import POISON, View, is_array, view_of
from gpukit.device.buffers import Buffer, is_integer, is_jax
from gpukit.device.copies import private_copy
from gpukit.device.current import current
from gpukit.errors import GpukitError, OutOfMemoryError, UnavailableError, UsageError

_FINITE_BYTE = 0x47  # In every byte, this makes a finite number other than zero in any float type.
_GLANCE = 4096  # Nearly every result has a number among this many of its first elements.

LARGER_ERROR = 8  # An error is remarked on if it is this many times a rival's.


class _NotFinite(AssertionError):
    """The check measured NaN or infinity, which does not show that it has a limit for the error."""


def ask(check: Check, result: Any) -> float | None:
    """Return the error that the check measured, if any. Each way to say no is an AssertionError."""
    try:
        answer = check(result)
    except (AssertionError, OutOfMemoryError, UnavailableError, UsageError):
        raise
    except Exception as error:
        if isinstance(check, Matcher):  # That is a fault of our own.
            raise
        raise GpukitError(f"its check raised {type(error).__name__}: {error}") from None
    if answer is None:
        return None
    value = transfer.to_host(answer)
    if value.dtype == bool:
        if not value.all():
            raise AssertionError("the check returned False")
        return None
    if value.size != 1 or value.dtype.kind in "OSU":
        raise GpukitError(f"a check returns True, False, an error or nothing, not {answer!r:.60}")
    if not math.isfinite(measured := float(value.item())):
        raise _NotFinite(f"the check measured an error of {measured}")
    return measured


def can_fail(check: Check, result: Any, outputs: Iterable[Buffer]) -> bool:
    """Say whether the check refuses a copy of the result that is zeros, or other finite numbers.

    It may read ``outputs`` in place of the result, so those are spoilt too.
    """
    spoilt = private_copy(result).value
    originals = buffers_in(parts_of(result))
    copies = [each for each in buffers_in(parts_of(spoilt)) if not each.overlaps(originals)]
    for number in (0, 1):
        for buffer in (*copies, *outputs):
            if number and is_integer(buffer.view.dtype):  # They may be indices.
                buffer.write(np.ones(buffer.view.shape, buffer.view.dtype))
            else:
                buffer.fill(number * _FINITE_BYTE)
        current().synchronize()
        try:
            with warnings.catch_warnings(action="ignore"):
                ask(check, _with_immutables_replaced(spoilt, number))
        except _NotFinite:
            continue
        except (AssertionError, GpukitError):
            return True
    return False


def _with_immutables_replaced(result: Any, number: int) -> Any:
    if isinstance(result, numbers.Number | np.generic) or is_jax(result):
        return result * 0 + number
    if type(result) is dict:
        return {key: _with_immutables_replaced(part, number) for key, part in result.items()}
    if type(result) in (list, tuple) or (hasattr(result, "_make") and not is_array(result)):
        rebuild = getattr(result, "_make", type(result))  # A named tuple has _make.
        return rebuild(_with_immutables_replaced(part, number) for part in result)
    return result


def is_blank(parts: Parts) -> bool:
    """Say whether there are arrays, and they hold nothing but zeros, NaN and infinities."""
    views = [view_of(part, "result") for part in parts.values()]
    return bool(views) and not any(not view.shape or _holds_a_number(view) for view in views)


def _holds_a_number(view: View) -> bool:
    is_long = not view.on_host and view.strides is None and view.size > _GLANCE
    if is_long and _holds_a_number(view._replace(shape=(_GLANCE,))):
        return True
    if comparing.suits_the_device(view):
        return comparing.survey_on_device(view, np.inf).largest > 0
    values = transfer.to_host(view)
    if values.dtype.names:  # An array of structs is judged by its bytes.
        return any(values.tobytes())
    return bool(np.any(np.isfinite(values) & (values != 0)))


def holds_poison(buffer: Buffer) -> bool:
    if not buffer.holds_floats or buffer.view.on_host:  # Among integers, poison is only -1.
        return False
    if (
        comparing.suits_the_device(buffer.view)
        and not comparing.survey_on_device(buffer.view, math.inf).nan
    ):
        return False
    bytes_of_each = np.ascontiguousarray(buffer.read()).reshape(-1, 1).view(np.uint8)
    return bool((bytes_of_each.min(axis=1) == POISON).any())


def add_notes(local: Sequence[Contender], entries: Sequence[Entry]) -> None:
    with_floats = [entry for entry in entries if entry.in_race and entry.dtype is not None]
    _note_narrower_floats(with_floats)
    _note_larger_errors(with_floats)
    for entry in entries:  # One that is wrong gets this note too, since the switch may be why.
        for name, value in list(entry.switched.items())[:1]:
            switch = f"PyTorch's {name} to {value}"
            entry.add_note(
                f"it switches {switch} for the whole process, which is undone for rivals"
            )
    for contender in local:
        if contender.entry.in_race:
            _note_cached_writes(contender)


def _note_cached_writes(contender: Contender) -> None:
    """A call ends when its writes are in L2. That flatters one which does little but write."""
    l2_bytes = current().limits.l2_bytes
    changed, read = (
        sum(each.view.nbytes for each in buffers if not each.view.on_host)
        for buffers in (contender.writes, contender.reads)
    )
    written = max(contender.entry.result_bytes, changed)
    if max(2 * read, l2_bytes / 16) < written <= 2 * l2_bytes and not (
        contender.stateful or contender.rebinds
    ):
        most = f"{min(written, l2_bytes) / 1e6:.0f} MB"
        contender.entry.add_note(
            f"up to {most} of its writes can stay in L2, and reach DRAM untimed"
        )


def _note_narrower_floats(entries: list[Entry]) -> None:
    """A check allows for the dtype that it is given, so a narrower one would win unremarked."""
    widest = max((entry.dtype for entry in entries), key=lambda each: each.itemsize, default=None)
    for entry in entries:
        if widest is not None and entry.dtype.itemsize < widest.itemsize:
            entry.add_note(f"it returns {entry.dtype}, and a rival {widest}")


def _note_larger_errors(entries: list[Entry]) -> None:
    """A contender that the others are held to has an error of zero, and is no measure for them."""
    errors = {entry: entry.error for entry in entries if entry.error}
    for dtype in {entry.dtype for entry in errors}:
        alike = {entry: error for entry, error in errors.items() if entry.dtype == dtype}
        best = min(alike, key=alike.__getitem__)
        # Errors of a few units in the last place differ by chance.
        smallest = max(alike[best], 2 * float(ml_dtypes.finfo(dtype).eps))
        for entry, error in alike.items():
            if error >= LARGER_ERROR * smallest:
                entry.add_note(f"its error is {error / alike[best]:.0f}× that of {best.name}")
