"""The state that every call of a race starts from, whoever ran before it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from gpukit.device.arrays import POISON, View, view_of
from gpukit.device.current import current
from gpukit.errors import DeviceError
from gpukit.measure.buffers import Buffer, buffers_of, within_reach
from gpukit.measure.trial import Trial

SHARE_OF_MEMORY = 0.2  # of the device's, that saved copies may take; the rest go to the host


class Start:
    """Copies of the declared inputs, and of every array that two parties to the race can reach.

    What one contender alone can reach is its own business, and is left as it leaves it.
    """

    def __init__(self, trial: Trial) -> None:
        self._reset = trial.reset
        if self._reset:
            self._reset()
        current().synchronize()
        self.inputs = buffers_of(("inputs", array) for array in trial.inputs)
        self.reach = {name: within_reach(work) for name, work in trial.contenders.items()}
        self.of_check = within_reach(trial.check)
        self.shared = self._shared([*self.reach.values(), self.of_check])
        self._saved: dict[Buffer, View] = {}
        room = SHARE_OF_MEMORY * current().memory_bytes
        for buffer in (*self.inputs, *self.shared):
            room -= buffer.view.nbytes
            self._saved[buffer] = _copy_of(buffer, on_device=room >= 0)
        self._fingerprints = {buffer: buffer.fingerprint() for buffer in self.shared}

    def _shared(self, parties: list[list[Buffer]]) -> list[Buffer]:
        distinct = {frozenset(each.key for each in party): party for party in parties}
        alike = Counter(frozenset(each.key for each in party) for party in parties)
        found: dict[Any, Buffer] = {}
        for keys, party in distinct.items():
            others = [each for other in distinct.values() if other is not party for each in other]
            for each in party:
                declared = any(i.low <= each.low and each.high <= i.high for i in self.inputs)
                if not declared and (alike[keys] > 1 or each.overlaps(others)):
                    found.setdefault(each.key, each)
        return list(found.values())

    @property
    def declared(self) -> bool:
        return bool(self.inputs or self._reset)

    def restore(self, shared: Iterable[Buffer] = (), poisoned: Iterable[Buffer] = ()) -> None:
        """Put back ``shared``, fill ``poisoned`` with NaN, put back the inputs, reset, and wait."""
        device = current()
        device.synchronize()
        self._put_back(shared)
        for buffer in poisoned:
            if not buffer.moved:
                buffer.fill(POISON)
        self._put_back(self.inputs)
        if self._reset:
            device.synchronize()  # it may use another stream
            self._reset()
        device.synchronize()

    def _put_back(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            if not buffer.moved:
                buffer.write(self._saved[buffer])

    @contextmanager
    def kept(self) -> Iterator[None]:
        """If the race is cut short, as by Ctrl-C, the user's arrays get their values back."""
        try:
            yield
        except BaseException:
            with suppress(DeviceError):
                self._put_back([*self.shared, *self.inputs])
            raise

    def changed(self) -> list[Buffer]:
        """The shared arrays that differ from the start, beyond what was declared."""
        self.restore()
        return [
            b for b, then in self._fingerprints.items() if not b.moved and b.fingerprint() != then
        ]


def _copy_of(buffer: Buffer, on_device: bool) -> View:
    try:
        if on_device:
            return buffer.save()
    except MemoryError:
        pass
    return view_of(buffer.read(), buffer.name)
