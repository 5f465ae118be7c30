"""Finding the arrays that a contender's result comes out of, whether or not it returns them.

``lambda: op(x, out=y)`` returns its output. But ``lambda: op(x, out=y).get()`` returns a copy, and
some contenders return nothing and let the check read ``y``. In all three, ``y`` must be found, so
that it can be poisoned before a checked call.
"""

import numbers
from typing import Any

import numpy as np

from gpukit.device.arrays import POISON, is_array
from gpukit.device.current import current
from gpukit.measure.check.buffers import Buffer, buffers_of, fingerprints
from gpukit.measure.check.matching import parts

# Two results have equal signatures if they have the same bits.
Signature = list[Any]


def all_returned(result: Any) -> list[Buffer]:
    """Return every array in the result, on the host or the device, however deeply it is nested."""
    return buffers_of((name or "its result", part) for name, part in parts(result))


def returned_on_device(result: Any) -> list[Buffer]:
    """Return the device arrays that are the result, or its immediate parts.

    Arrays that are nested deeper are left out, because they may be a state that includes inputs.
    """
    immediate = [(name, part) for name, part in parts(result) if "." not in name]
    return [buffer for buffer in buffers_of(immediate) if not buffer.view.on_host]


def possible_sources(result: Any, reach: list[Buffer], check_reach: list[Buffer]) -> list[Buffer]:
    """Return the other arrays of ``reach`` that the result may have been copied from.

    If the result holds no array, they are the arrays that the check may read in its place.
    """
    on_device = returned_on_device(result)
    returned = all_returned(result)
    others = [buffer for buffer in reach if not buffer.overlaps(on_device)]
    if not returned:
        return [buffer for buffer in others if buffer.overlaps(check_reach)]
    return [
        buffer
        for buffer in others
        if buffer.overlaps(returned) or (buffer.view.size > 1 and any(map(buffer.equals, returned)))
    ]


def poison_fresh(result: Any, reach: list[Buffer]) -> None:
    """Poison the arrays that a call allocated for its result.

    The next call may be given the same memory, and would find the answer there.
    """
    for buffer in returned_on_device(result):
        if not buffer.overlaps(reach):
            buffer.fill(POISON)
    current().synchronize()  # That call may be on another stream, and overtake the poison.


def signature(result: Any, also: list[Buffer]) -> Signature:
    """Return the signature of a result together with the arrays ``also``."""
    others = [part for _, part in parts(result) if not is_array(part)]
    arrays = [*all_returned(result), *also]
    layouts = [(each.view.shape, each.view.dtype) for each in arrays]
    return [*map(_signature_of_other, others), layouts, fingerprints(arrays)]


def _signature_of_other(part: Any) -> Any:
    """Numbers and lists of them stand for themselves. Anything else equals nothing but itself."""
    if isinstance(part, list):
        return [_signature_of_other(each) for each in part]
    return part if isinstance(part, numbers.Number | np.generic | str | None) else object()
