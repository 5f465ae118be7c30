"""Finding the arrays that a contender's result comes out of, whether or not it returns them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpukit.measure.buffers import Buffer, buffers_of, is_array
from gpukit.measure.matching import parts


def returned(result: Any) -> list[Buffer]:
    return buffers_of((name or "its result", part) for name, part in parts(result))


def handed_back(result: Any) -> list[Buffer]:
    """The device arrays that are the result. Those nested deeper may be a state with inputs."""
    named = [(name, part) for name, part in parts(result) if "." not in name]
    return [buffer for buffer in buffers_of(named) if not buffer.view.on_host]


def suspects(result: Any, reach: list[Buffer], of_check: list[Buffer]) -> list[Buffer]:
    """What else of ``reach`` the result may have been copied from, or the check may look at."""
    plain, given = handed_back(result), returned(result)
    others = [each for each in reach if not each.overlaps(plain)]
    if not given:
        return [each for each in others if each.overlaps(of_check)]
    return [
        each
        for each in others
        if each.overlaps(given) or (each.view.size > 1 and any(map(each.equals, given)))
    ]


def written(buffers: list[Buffer], call: Callable[[], Any]) -> list[Buffer]:
    """Those that ``call`` writes, even if it writes what they hold already.

    For that they are first changed in their last bit, which an input can bear.
    """
    before = [buffer.read() for buffer in buffers]
    try:
        for buffer, values in zip(buffers, before, strict=True):
            buffer.write(_nudged(values))
        nudged = [buffer.fingerprint() for buffer in buffers]
        call()
        return [b for b, then in zip(buffers, nudged, strict=True) if b.fingerprint() != then]
    finally:
        for buffer, values in zip(buffers, before, strict=True):
            buffer.write(values)


def _nudged(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind in "biu":  # an index stays in range, and a divisor does not become zero
        return np.where(values > 1, values // 2 * 2, values).astype(values.dtype)
    bits = values.copy(order="C").reshape(-1).view(np.uint8)
    bits[:: values.itemsize] ^= np.isfinite(values).reshape(-1)
    return bits.view(values.dtype).reshape(values.shape)


def summary(result: Any, beside: list[Buffer]) -> list[Any] | None:
    """Equal for two results that have the same bits. None if that cannot be told."""
    plain = [part for _, part in parts(result) if not is_array(part)]
    if not all(isinstance(part, int | float | np.generic | None) for part in plain):
        return None
    arrays = [*returned(result), *beside]
    return [plain, *((b.view.shape, b.view.dtype, b.fingerprint()) for b in arrays)]
