"""Ways to give an input other values, when nothing says which values it may have.

Each keeps indices in range and leaves zeros, infinities and NaN what they are. The gentlest comes
first. The others are only for a result that it leaves unchanged, as it does an argmax.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from gpukit.device import transfer
from gpukit.device.arrays import C_TYPES
from gpukit.device.kernel import builtin, ceil_div, geometry_of
from gpukit.measure.check import on_device
from gpukit.measure.check.buffers import Buffer, is_integer

_SMALLEST_ADDRESS = 2**32  # A larger integer may be a pointer, and is left alone.


class Alteration(NamedTuple):
    done: str  # This completes "with `x` ...".
    of_floats: bool
    apply: Callable[[Buffer, int], None]  # It also gets the buffer's number among those altered.

    def of(self, buffers: Iterable[Buffer]) -> "Change":
        """Return this alteration of those buffers that it suits."""
        return Change(self, tuple(each for each in buffers if self._suits(each)))

    def _suits(self, buffer: Buffer) -> bool:
        right_kind = buffer.holds_floats if self.of_floats else is_integer(buffer.view.dtype)
        return right_kind and buffer.can_be_altered


class Change(NamedTuple):
    alteration: Alteration
    buffers: tuple[Buffer, ...]

    def make(self) -> None:
        """Alter each element once, although several of the buffers may be views of it."""
        done: list[Buffer] = []
        for number, buffer in enumerate(sorted(self.buffers, key=lambda b: -b.view.nbytes)):
            if not buffer.lies_within(done) and not buffer.moved:
                self.alteration.apply(buffer, number)
                has_gaps = buffer.view.nbytes < buffer.high - buffer.low
                done += [] if has_gaps else [buffer]


def _scale(buffer: Buffer, factor: float) -> None:
    view = buffer.view
    if not (on_device.suits(view) and view.dtype in C_TYPES):
        with np.errstate(all="ignore"):
            return buffer.write((buffer.read() * factor).astype(view.dtype))
    dense = transfer.dense(view)
    kernel = builtin("measure/scale.cu", "scale", T=C_TYPES[view.dtype])
    kernel.launch(geometry_of(ceil_div(view.size, 256), 256), dense.ptr, view.size, factor)
    if dense is not view:
        transfer.copy(dense, view)


def _reverse(buffer: Buffer, _: int) -> None:
    buffer.write(np.flip(buffer.read()))


def _divide(buffer: Buffer, divisor: int) -> None:
    """Ones are spared, so that a divisor does not become zero."""
    values = buffer.read()
    chosen = (values > 1) & (values.astype(float) < _SMALLEST_ADDRESS)
    buffer.write(np.where(chosen, np.maximum(values // divisor, 1), values).astype(values.dtype))


def _repeat_every_other(buffer: Buffer, _: int) -> None:
    values = buffer.read()
    buffer.write(np.repeat(values.reshape(-1)[::2], 2)[: values.size].reshape(values.shape))


# Halving rounds nothing, so a packed copy of an input stays true to it.
HALVED = Alteration("halved", True, lambda buffer, _: _scale(buffer, 0.5))
REVERSED = Alteration("reversed", True, _reverse)
ALTERATIONS = (
    HALVED,
    REVERSED,
    Alteration("halved", False, lambda buffer, _: _divide(buffer, 2)),
    Alteration("changed", False, _repeat_every_other),
)
# These two change each array by another amount, so that one which is computed from another no
# longer holds what would be written to it.
FLOATS_UNEVENLY = Alteration("scaled", True, lambda buffer, n: _scale(buffer, 0.83 - n % 7 * 0.09))
INTEGERS_UNEVENLY = Alteration("divided", False, lambda buffer, n: _divide(buffer, 2 + n % 7))
