"""Asking a check about a result, and finding out whether it would ever say no."""

import math
import numbers
import warnings
from typing import Any

import numpy as np

from gpukit.device import transfer
from gpukit.device.arrays import POISON, is_array
from gpukit.device.current import current
from gpukit.errors import GpukitError, OutOfMemoryError, UnavailableError, UsageError
from gpukit.measure.check import on_device
from gpukit.measure.check.against import Against
from gpukit.measure.check.buffers import Buffer, is_integer, is_jax
from gpukit.measure.check.matching import Check
from gpukit.measure.check.outputs import all_returned

_FINITE_BYTE = 0x47  # In every byte, this makes a finite number other than zero in any float type.


class WrongResult(Exception):
    """The check refused a result.

    This is no AssertionError, because a contender that raises one has failed, and is not wrong.
    """


class _NotFinite(AssertionError):
    """The check measured an error of NaN or infinity.

    The result is wrong, but this does not show that the check has a limit for the error.
    """


def judge(check: Check, result: Any) -> float | None:
    """Return the error that the check measured, if any. Raise WrongResult if it refuses."""
    try:
        return _ask(check, result)
    except AssertionError as error:
        raise WrongResult(one_line(error) or "the check failed") from None
    except (OutOfMemoryError, UnavailableError, UsageError):
        raise
    except Exception as error:
        raise GpukitError(f"its check raised {type(error).__name__}: {error}") from None


def _ask(check: Check, result: Any) -> float | None:
    """Call the check, and turn each of its ways to say no into an AssertionError."""
    answer = check(result)
    if answer is None:
        return None
    value = transfer.to_host(answer.detach() if hasattr(answer, "detach") else answer)
    if value.dtype == bool:
        if not value.all():
            raise AssertionError("the check returned False")
        return None
    if value.size != 1 or value.dtype.kind in "OSU":
        raise TypeError(f"a check returns True, False, an error or nothing, not {answer!r:.60}")
    error = float(value.item())
    if not math.isfinite(error):
        raise _NotFinite(f"the check measured an error of {error}")
    return error


def one_line(error: Exception) -> str:
    """Return the message on one line. A long one keeps both ends: compilers put the reason last."""
    text = " ".join(str(error).split())
    return text if len(text) <= 400 else f"{text[:200]} ... {text[-195:]}"


def check_against(against: Against, answer: Any, theirs: Any) -> Check | None:
    """Make the check from the function's answer and the named contender's result, if any."""
    if against.contender is not None and theirs is None:
        return None
    if any(map(_holds_poison, all_returned(theirs))):
        return _refuse_unwritten_reference
    return against.check_from(answer, theirs)


def _holds_poison(buffer: Buffer) -> bool:
    if is_integer(buffer.view.dtype):  # There, poison is only -1.
        return False
    if on_device.suits(buffer.view) and not on_device.survey(buffer.view, math.inf).nan:
        return False
    bytes_of_each = np.ascontiguousarray(buffer.read()).reshape(-1, 1).view(np.uint8)
    return bool((bytes_of_each.min(axis=1) == POISON).any())


def _refuse_unwritten_reference(result: Any) -> None:
    raise AssertionError("it is the reference, but leaves a part of its result unwritten")


def can_fail(check: Check, result: Any, outputs: list[Buffer]) -> bool:
    """Return whether the check refuses the result once ``outputs``, its arrays, are spoilt.

    They are filled with zeros and then with other finite numbers, and are put back afterwards.
    """
    outputs = list(dict.fromkeys(outputs))
    copies = [buffer.save() for buffer in outputs]
    try:
        for number in (0, 1):
            for buffer in outputs:
                _spoil(buffer, number)
            current().synchronize()
            if _refuses(check, result, number):
                return True
        return False
    finally:
        current().synchronize()
        for buffer, copy in zip(outputs, copies, strict=True):
            buffer.write(copy)


def _spoil(buffer: Buffer, number: int) -> None:
    if number == 0:
        buffer.fill(0)
    elif is_integer(buffer.view.dtype):
        buffer.spoil()
    else:
        buffer.fill(_FINITE_BYTE)


def _refuses(check: Check, result: Any, number: int) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            _ask(check, _with_immutables_replaced(result, number))
    except _NotFinite:
        return False
    except Exception:
        return True
    return False


def _with_immutables_replaced(result: Any, number: int) -> Any:
    """Return the result with ``number`` in place of each part that cannot be overwritten."""
    if isinstance(result, np.ndarray) and not result.flags.writeable:
        return np.full_like(result, number)
    is_scalar = isinstance(result, numbers.Number | np.generic) and not is_array(result)
    if is_scalar or is_jax(result):
        return result * 0 + number
    if type(result) is dict:
        return {key: _with_immutables_replaced(part, number) for key, part in result.items()}
    if type(result) in (list, tuple) or hasattr(result, "_make"):
        rebuild = getattr(result, "_make", type(result))  # A named tuple has _make.
        return rebuild(_with_immutables_replaced(part, number) for part in result)
    return result
