"""The state that every call of a race starts from, whoever ran before it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from gpukit.device.arrays import POISON, View, view_of
from gpukit.device.current import current
from gpukit.device.interface import Work
from gpukit.errors import DeviceError
from gpukit.measure.check.buffers import Buffer, buffers_of
from gpukit.measure.check.finding import within_reach
from gpukit.measure.check.matching import Check

SHARE_OF_MEMORY = 0.2  # Copies may take this share of the GPU's memory. The rest go to the host.


@dataclass(eq=False)
class Start:
    """The start holds copies of the declared inputs and of the shared arrays.

    An array is shared if two contenders can reach it, or a contender and the check. An array that
    one contender alone can reach is its own business, and is left as that contender leaves it.
    """

    reset: Callable[[], Any] | None
    inputs: list[Buffer]  # The user declared that contenders change these.
    shared: list[Buffer]  # These do not include the declared inputs.
    contenders_reach: dict[str, list[Buffer]]  # Each contender could reach these at the start.
    check_reach: list[Buffer]  # The check can reach these.
    copies: dict[Buffer, View]
    fingerprints: dict[Buffer, int]  # Only the shared arrays have one.

    @property
    def has_inputs_or_reset(self) -> bool:
        return bool(self.inputs or self.reset)

    def restore(self, shared: Iterable[Buffer] = (), poisoned: Iterable[Buffer] = ()) -> None:
        """Put back ``shared``, fill ``poisoned`` with NaN, put back the inputs, reset, and wait."""
        device = current()
        device.synchronize()
        self._put_back(shared)
        for buffer in poisoned:
            if not buffer.moved:
                buffer.fill(POISON)
        self._put_back(self.inputs)
        if self.reset:
            device.synchronize()  # The user's function may use another stream.
            self.reset()
        device.synchronize()

    @contextmanager
    def put_back_on_error(self) -> Iterator[None]:
        """Give the user's arrays their values back if the block is cut short, as by Ctrl-C."""
        try:
            yield
        except BaseException:
            with suppress(DeviceError):
                self._put_back([*self.shared, *self.inputs])
            raise

    def changed(self) -> list[Buffer]:
        """Undo the changes that the user declared, and return the shared arrays that differ."""
        self.restore()
        return [
            buffer
            for buffer, at_start in self.fingerprints.items()
            if not buffer.moved and buffer.fingerprint() != at_start
        ]

    def _put_back(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            if not buffer.moved:
                buffer.write(self.copies[buffer])


def save_start(
    contenders: Mapping[str, Work],
    check: Check | str | None,
    declared_inputs: Sequence[Any],
    reset: Callable[[], Any] | None,
) -> Start:
    """Call ``reset``, find the arrays that must be restored, and copy what they hold."""
    if reset:
        reset()
    current().synchronize()
    inputs = buffers_of(("inputs", array) for array in declared_inputs)
    contenders_reach = {name: within_reach(work) for name, work in contenders.items()}
    check_reach = within_reach(check)
    shared = _shared([*contenders_reach.values(), check_reach], inputs)

    copies = {}
    room = SHARE_OF_MEMORY * current().memory_bytes
    for buffer in (*inputs, *shared):
        room -= buffer.view.nbytes
        copies[buffer] = _copy_of(buffer, on_device=room >= 0)
    fingerprints = {buffer: buffer.fingerprint() for buffer in shared}
    return Start(reset, inputs, shared, contenders_reach, check_reach, copies, fingerprints)


def _shared(reaches: list[list[Buffer]], inputs: list[Buffer]) -> list[Buffer]:
    """Return the arrays that lie in two of the reaches, except those within a declared input."""
    # A tuning has thousands of contenders with the same reach, so equal reaches are taken once.
    keys_of_reaches = [frozenset(buffer.key for buffer in reach) for reach in reaches]
    distinct = dict(zip(keys_of_reaches, reaches, strict=True))
    occurrences = Counter(keys_of_reaches)

    found: dict[Any, Buffer] = {}
    for keys, reach in distinct.items():
        others = [buffer for other in distinct.values() if other is not reach for buffer in other]
        for buffer in reach:
            is_shared = occurrences[keys] > 1 or buffer.overlaps(others)
            if is_shared and not buffer.lies_within(inputs):
                found.setdefault(buffer.key, buffer)
    return list(found.values())


def _copy_of(buffer: Buffer, on_device: bool) -> View:
    if on_device:
        with suppress(MemoryError):
            return buffer.save()
    return view_of(buffer.read(), buffer.name)
