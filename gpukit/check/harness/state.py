"""What the calls of one race share: the copy of the arguments, and the start to go back to."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from gpukit.check.harness import pytorch
from gpukit.check.harness.arguments import Arguments, names_for
from gpukit.check.harness.snapshot import Snapshot
from gpukit.check.trial import Trial
from gpukit.device.arrays import POISON
from gpukit.device.buffers import Buffer, buffers_of
from gpukit.device.current import current
from gpukit.device.find_arrays import search
from gpukit.errors import DeviceError


class RaceState:
    """On leaving its ``with`` block, however that happens, the user's program is as it was."""

    def __init__(self, trial: Trial) -> None:
        self.reset = trial.reset
        if self.reset:
            self.reset()
        current().synchronize()
        names = names_for(trial.args, next(iter(trial.contenders.values()), print))
        self.arguments = Arguments(trial.args, names)
        self.originals = buffers_of(search(dict(zip(names, trial.args, strict=True))).arrays)
        found = search(dict(zip(names, self.arguments.values, strict=True)))
        found.variables = list(self.arguments.values)
        self.private = [b for b in buffers_of(found.arrays) if not b.overlaps(self.originals)]

        self.settings = pytorch.read_settings()
        self.snapshot = Snapshot()
        self.snapshot.add(found, is_private=True)
        self.snapshot.save(buffers_of(found.arrays))
        self.arguments.buffers = buffers_of(found.arrays)
        self.inputs, self.outputs = (self._declared(trial, name) for name in ("inputs", "outputs"))
        self.read_by_the_check = buffers_of(search(trial.check).arrays)

        self.dirty: set[Buffer] | None = set()  # These differ from the start. None is not known.
        self.written: set[Buffer] = set()  # Some contender has been seen to write these.
        self.unexplained: set[Buffer] = set()  # These changed during timing, by an unknown hand.
        self.disturbed = False  # One of those has been found since the samples were begun.
        self.last: Any = None  # If the last call was a timed one, this contender made it.
        self.any_switches = False
        self.results: list[str] = []  # These arguments stand for a result of None.
        self.filled: set[Buffer] = set()  # These outputs keep their results when the race ends.

    def _declared(self, trial: Trial, option: str) -> list[Buffer]:
        found = search({option: list(getattr(trial, option) or ())})
        buffers = buffers_of((name, self.arguments.copy_of(each)) for name, each in found.arrays)
        self.snapshot.add(found)
        self.snapshot.save(buffers)
        return buffers

    def __enter__(self) -> "RaceState":
        self.snapshot.set_cupys_generator_aside()
        return self

    def __exit__(self, *_: Any) -> None:
        with suppress(DeviceError):  # After a device fault there is nothing to put back.
            self.snapshot.put_back(self.filled)
        pytorch.apply_settings(self.settings)
        self.snapshot.values.clear()  # A traceback may keep this object for long.
        self.last = None

    def restore(self, poisoned: Iterable[Buffer] = (), generators: bool = True) -> None:
        """Go back to the start, and fill ``poisoned`` with NaN."""
        device = current()
        device.synchronize()
        dirty = self.snapshot.changed() if self.dirty is None else self.dirty
        self.snapshot.restore_all(dirty - self.filled, generators)
        self.dirty = self.last = None
        for buffer in filter(None, (each.now() for each in poisoned)):
            buffer.fill(POISON)
        if self.reset:
            device.synchronize()  # The user's function may use another stream.
            self.reset()
        device.synchronize()

    def find_new_changes(self) -> bool:
        """Say whether an array has changed that nobody was known to change. It is now restored."""
        known = self.written | self.unexplained
        new = {buffer for buffer in self.snapshot.changed() if not buffer.overlaps(known)}
        self.unexplained |= new
        self.disturbed |= bool(new)
        return bool(new)
