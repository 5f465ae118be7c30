"""The state that every call of a race starts from, whoever ran before it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from gpukit.device.arrays import POISON, View, view_of
from gpukit.device.current import current
from gpukit.errors import DeviceError, OutOfMemoryError
from gpukit.measure.check import settings
from gpukit.measure.check.against import Against
from gpukit.measure.check.alterations import Change
from gpukit.measure.check.buffers import Buffer, buffers_of, fingerprints
from gpukit.measure.check.finding import search
from gpukit.measure.check.trial import Trial

# Copies may take this share of the GPU's free memory, and beyond that this share of the host's.
SHARE_OF_MEMORY = 0.5
SHARE_OF_HOST_MEMORY = 0.5
_CONTAINER = Path("/sys/fs/cgroup")


class NoRoomForCopies(OutOfMemoryError):
    """The arrays that a race can reach fit neither on the GPU nor on the host a second time."""


class Start:
    """The start holds a copy of every array that a contender can reach.

    An array is shared if two contenders can reach it, or a contender and the check. Those are put
    back between calls. An array that one contender alone can reach may be its workspace, and is
    left as that contender leaves it until the race ends.
    """

    def __init__(self, trial: Trial) -> None:
        self.reset: Callable[[], Any] | None = trial.reset
        if self.reset:
            self.reset()
        current().synchronize()
        self.settings = settings.read()
        self.reaches = {name: search(work) for name, work in trial.contenders.items()}
        self.check_reach = search(trial.check).buffers
        function = trial.check.function if isinstance(trial.check, Against) else None
        self.reference_reach = search(function).buffers

        reaches = [reach.buffers for reach in self.reaches.values()]
        reachable = {buffer: buffer for reach in reaches for buffer in reach}
        self.inputs = _declared("inputs", trial.inputs, reachable)
        self.outputs = _declared("outputs", trial.outputs or (), reachable)
        self.outputs_are_declared = trial.outputs is not None
        self.shared = _shared([*reaches, self.check_reach, self.outputs], self.inputs)
        everything = [*self.inputs, *self.outputs, *reachable, *self.reference_reach, *self.shared]
        self.arrays = list(dict.fromkeys(everything))  # These get their values back at the end.

        self._copies: dict[Buffer, View] = {}
        self._fingerprints: dict[Buffer, int] = {}
        self._disturbed: set[Buffer] = set()  # The check itself has changed these.
        self._room = SHARE_OF_MEMORY * current().free_bytes()
        self.keep(self.arrays)

    @property
    def has_inputs_or_reset(self) -> bool:
        return bool(self.inputs or self.reset)

    def keep(self, buffers: Iterable[Buffer]) -> None:
        """Copy what these arrays hold now, unless they have a copy. Refuse if there is no room."""
        new = [buffer for buffer in dict.fromkeys(buffers) if buffer not in self._copies]
        for_the_host = []
        for buffer in new:
            if not buffer.view.on_host and buffer.view.nbytes <= self._room:
                with suppress(MemoryError):
                    self._copies[buffer] = buffer.save()
                    self._room -= buffer.view.nbytes
            if buffer not in self._copies:
                for_the_host.append(buffer)
        if for_the_host:
            _require_host_memory(sum(buffer.view.nbytes for buffer in for_the_host))
        self._copies |= {buffer: view_of(buffer.read(), buffer.name) for buffer in for_the_host}
        self._fingerprints.update(zip(new, fingerprints(new), strict=True))

    def restore(
        self,
        arrays: Iterable[Buffer] = (),
        poisoned: Iterable[Buffer] = (),
        change: Change | None = None,
    ) -> None:
        """Put back ``arrays``, fill ``poisoned`` with NaN, put back the inputs, reset, and wait.

        The ``change`` is made last. The next restoring undoes it, and the poison too.
        """
        device = current()
        device.synchronize()
        poisoned = [buffer for buffer in poisoned if not buffer.moved]
        self._put_back(self.differing({*arrays, *self._disturbed} - {*poisoned}))
        self._disturbed = {*poisoned, *(change.buffers if change else ())}
        for buffer in poisoned:
            buffer.fill(POISON)
        self._put_back(self.inputs)
        if self.reset:
            device.synchronize()  # The user's function may use another stream.
            self.reset()
        if change:
            device.synchronize()
            change.make()
        device.synchronize()

    def differing(self, buffers: Iterable[Buffer]) -> list[Buffer]:
        """Return those of the arrays that have a copy, and no longer equal it."""
        known = [buffer for buffer in buffers if buffer in self._copies and not buffer.moved]
        now = zip(known, fingerprints(known), strict=True)
        return [buffer for buffer, fingerprint in now if fingerprint != self._fingerprints[buffer]]

    def changed(self, buffers: Iterable[Buffer]) -> list[Buffer]:
        """Undo the changes that the user declared, and return those of the arrays that differ."""
        self._disturbed -= {buffer for buffer in self._disturbed if buffer.overlaps(self.shared)}
        self.restore()
        return self.differing(buffers)

    def put_back_all(self, but: Iterable[Buffer] = ()) -> None:
        """Give the user's arrays their values back, and the process its settings."""
        current().synchronize()
        spared = list(but)
        results = {buffer: buffer.save() for buffer in spared if self._is_part_of_another(buffer)}
        wanted = {*self.arrays, *self._disturbed} - {*spared}
        self._put_back(self.differing(wanted))
        for buffer, values in results.items():
            buffer.write(values)
        self._disturbed = set()
        settings.apply(self.settings)
        current().synchronize()

    @contextmanager
    def put_back_on_error(self) -> Iterator[None]:
        """Give the user's arrays their values back if the block is cut short, as by Ctrl-C."""
        try:
            yield
        except BaseException:
            with suppress(DeviceError):
                self.put_back_all()
            raise

    def _is_part_of_another(self, buffer: Buffer) -> bool:
        return buffer.overlaps(other for other in self.arrays if other != buffer)

    def _put_back(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            if not buffer.moved:
                buffer.write(self._copies[buffer])


def _declared(option: str, arrays: Iterable[Any], found: dict[Buffer, Buffer]) -> list[Buffer]:
    """Return the arrays' buffers, under the names of their variables where those were found."""
    named = ((f"{option}[{index}]", array) for index, array in enumerate(arrays))
    return [found.get(buffer, buffer) for buffer in buffers_of(named)]


def _shared(reaches: list[list[Buffer]], inputs: list[Buffer]) -> list[Buffer]:
    """Return the arrays that lie in two of the reaches, except those within a declared input."""
    # A tuning has thousands of contenders with the same reach, so equal reaches are taken once.
    occurrences = Counter(map(frozenset, reaches))
    found: dict[Buffer, None] = {}
    for reach, count in occurrences.items():
        others = {buffer for other in occurrences if other is not reach for buffer in other}
        for buffer in reach:
            is_shared = count > 1 or buffer in others or buffer.overlaps(others)
            if is_shared and not buffer.lies_within(inputs):
                found.setdefault(buffer)
    return list(found)


def _require_host_memory(nbytes: int) -> None:
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # A container may have less than its machine.
        most, used = (int((_CONTAINER / f"memory.{n}").read_text()) for n in ("max", "current"))
        statistics = dict(map(str.split, (_CONTAINER / "memory.stat").read_text().splitlines()))
        free = min(free, most - used + int(statistics["file"]))  # Cached files can be dropped.
    if nbytes > SHARE_OF_HOST_MEMORY * free:
        raise NoRoomForCopies(
            f"the check has no room to copy the arrays that the race can reach: {nbytes:,} bytes "
            f"do not fit on the GPU, and the host has {free:,} free"
        )
