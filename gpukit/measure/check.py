"""Asking a check about a result, and finding out whether it would ever say no."""

import math
import numbers
import warnings
from typing import Any

import numpy as np

from gpukit.device import transfer
from gpukit.device.arrays import POISON
from gpukit.device.current import current
from gpukit.measure.buffers import Buffer, is_array, is_jax
from gpukit.measure.matching import Check, matches
from gpukit.measure.outputs import returned


def judge(check: Check, result: Any) -> float | None:
    """The error that the check measured, if it did. A wrong result raises AssertionError."""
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
    if not math.isfinite(error := float(value.item())):
        raise _NotFinite(f"the check measured an error of {error}")
    return error


class _NotFinite(AssertionError):
    """Wrong, but no sign that the check has a limit for the error."""


def agrees_with(result: Any) -> Check | None:
    """A check that holds others to one contender's result, if it gave one."""
    if result is None:
        return None
    for values in (buffer.read() for buffer in returned(result)):
        poisoned = values.reshape(-1, 1).view(np.uint8).min(axis=1) == POISON
        if values.dtype.kind not in "biu" and poisoned.any():
            return _unwritten
    return matches(result)


def _unwritten(result: Any) -> None:
    raise AssertionError("it is the reference, but leaves a part of its result unwritten")


def can_fail(check: Check, result: Any, outputs: list[Buffer]) -> bool:
    """Whether it refuses the result once ``outputs``, the arrays behind it, are spoilt.

    They become zeros and then other finite numbers, and are put back afterwards.
    """
    outputs = list({buffer.key: buffer for buffer in outputs}.values())
    saved = [buffer.save() for buffer in outputs]
    try:
        for number, byte in ((0, 0), (1, 0x47)):
            for buffer in outputs:
                if number and buffer.view.dtype.kind in "biu":  # it may be used as an index
                    buffer.write(np.ones(buffer.view.shape, buffer.view.dtype))
                else:
                    buffer.fill(byte)
            current().synchronize()
            try:
                with warnings.catch_warnings(action="ignore"):
                    judge(check, _with_constants(result, number))
            except _NotFinite:
                continue
            except Exception:
                return True
        return False
    finally:
        current().synchronize()
        for buffer, values in zip(outputs, saved, strict=True):
            buffer.write(values)


def _with_constants(result: Any, number: int) -> Any:
    """``number`` in place of whatever cannot be overwritten."""
    if isinstance(result, np.ndarray) and not result.flags.writeable:
        return np.full_like(result, number)
    if is_jax(result) or (isinstance(result, numbers.Number | np.generic) and not is_array(result)):
        return result * 0 + number
    if type(result) is dict:
        return {key: _with_constants(each, number) for key, each in result.items()}
    if type(result) in (list, tuple) or hasattr(result, "_make"):
        each = (_with_constants(part, number) for part in result)
        return getattr(result, "_make", type(result))(each)
    return result
