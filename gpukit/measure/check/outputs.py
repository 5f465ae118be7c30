"""Finding the arrays that a contender's result comes out of, whether or not it returns them.

``lambda: op(x, out=y)`` returns its output. But ``lambda: op(x, out=y).get()`` returns a copy, and
some contenders return nothing and let the check read ``y``. In all three, ``y`` must be found, so
that it can be poisoned before a checked call.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpukit.device.arrays import POISON
from gpukit.measure.check.buffers import Buffer, buffers_of, is_array, is_integer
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


def written_by(call: Callable[[], Any], buffers: list[Buffer]) -> list[Buffer]:
    """Return the buffers that ``call`` writes, even if it writes what they hold already.

    To make such a write visible, each element is first changed in its last bit. That is harmless
    if the buffer turns out to be an input. The buffers are put back afterwards.
    """
    originals = [buffer.read() for buffer in buffers]
    try:
        for buffer, values in zip(buffers, originals, strict=True):
            buffer.write(_with_last_bit_changed(values))
        before = {buffer: buffer.fingerprint() for buffer in buffers}
        call()
        return [buffer for buffer in buffers if buffer.fingerprint() != before[buffer]]
    finally:
        for buffer, values in zip(buffers, originals, strict=True):
            buffer.write(values)


def _with_last_bit_changed(values: np.ndarray) -> np.ndarray:
    if is_integer(values.dtype):
        # Rounding down keeps an index in range, and sparing 1 keeps a divisor from becoming zero.
        return np.where(values > 1, values // 2 * 2, values).astype(values.dtype)
    as_bytes = values.copy(order="C").reshape(-1).view(np.uint8)
    as_bytes[:: values.itemsize] ^= np.isfinite(values).reshape(-1)  # Infinity would become NaN.
    return as_bytes.view(values.dtype).reshape(values.shape)


def poison_fresh(result: Any, reach: list[Buffer], foreign_only: bool = False) -> None:
    """Poison the arrays that a call allocated for its result.

    The next call may be given the same memory, and would find the answer there. ``foreign_only``
    spares gpukit's own arrays, which are poisoned as they are made in a watched call.
    """
    for buffer in returned_on_device(result):
        is_fresh = not buffer.overlaps(reach)
        is_ours = hasattr(buffer.view.owner, "usage")
        if is_fresh and not (is_ours and foreign_only):
            buffer.fill(POISON)


def signature(result: Any, also: list[Buffer]) -> Signature | None:
    """Return the signature of a result together with the arrays ``also``.

    A result has none if it holds anything but arrays, numbers and None.
    """
    scalars = [part for _, part in parts(result) if not is_array(part)]
    if not all(isinstance(part, int | float | np.generic | None) for part in scalars):
        return None
    arrays = [*all_returned(result), *also]
    return [scalars, *((each.view.shape, each.view.dtype, each.fingerprint()) for each in arrays)]
