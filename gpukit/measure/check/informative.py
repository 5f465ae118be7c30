"""Recognising a result that a contender could have given without doing its work.

Passing the check with such a result proves nothing, so the contender stays unchecked.
"""

from typing import Any

import numpy as np

from gpukit.device import transfer
from gpukit.device.arrays import is_array
from gpukit.measure.check import on_device, outputs
from gpukit.measure.check.buffers import Buffer, fingerprints
from gpukit.measure.check.matching import parts
from gpukit.measure.check.start import Start

_GLANCE = 4096  # Nearly every result has a number among this many of its first elements.


def is_blank(result: Any) -> bool:
    """Say whether the result's arrays hold nothing but zeros, NaN and infinities."""
    arrays = outputs.all_returned(result)
    if not arrays or _has_scalars(result):
        return False
    return not any(_holds_a_number(buffer) for buffer in arrays)


def is_as_it_started(result: Any, start: Start) -> bool:
    """Say whether the result is only declared inputs, which the call has left unchanged.

    This puts the inputs back, so the result cannot be used afterwards.
    """
    arrays = outputs.all_returned(result)
    if not arrays or _has_scalars(result):
        return False
    if not all(buffer.lies_within(start.inputs) for buffer in arrays):
        return False
    after_the_call = fingerprints(arrays)
    start.restore()
    return after_the_call == fingerprints(arrays)


def _has_scalars(result: Any) -> bool:
    return any(part is not None and not is_array(part) for _, part in parts(result))


def _holds_a_number(buffer: Buffer) -> bool:
    view = buffer.view
    if not view.on_host and view.strides is None and view.size > _GLANCE:
        beginning = transfer.to_host(view._replace(shape=(_GLANCE,)))
        if _any_number(beginning):
            return True
    if on_device.suits(view):
        return on_device.survey(view, np.inf).largest > 0
    return _any_number(transfer.to_host(view))


def _any_number(values: np.ndarray) -> bool:
    if values.dtype.names:  # An array of structs is judged by its bytes.
        return any(values.tobytes())
    return bool(np.any(np.isfinite(values) & (values != 0)))
