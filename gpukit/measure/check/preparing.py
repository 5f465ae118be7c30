"""Undoing what earlier calls did, before each timed call.

Restoring every shared array before every sample would make a race slow. So only those are restored
that the previous contender is known to clobber, and those that changed for no known reason.
"""

from collections.abc import Iterable

from gpukit.measure.check.buffers import Buffer
from gpukit.measure.check.entry import Entry
from gpukit.measure.check.start import Start


class Preparer:
    """A preparer keeps track of the shared arrays that may differ from the start."""

    def __init__(self, start: Start) -> None:
        self._start = start
        self._dirty: set[Buffer] = set()  # These may have changed since they were last restored.
        self._unexplained: set[Buffer] = set()  # These changed during timing, by an unknown hand.

    def prepare(self, entry: Entry, after_itself: bool) -> bool:
        """Restore the start for a call of ``entry``. Return False if there was nothing to do."""
        to_restore = set() if after_itself else self._dirty | self._unexplained
        self._dirty = entry.clobbered
        if not to_restore and not self._start.has_inputs_or_reset:
            return False
        self._start.restore(to_restore)
        return True

    def mark_all_dirty(self) -> None:
        self._dirty = set(self._start.shared)

    def find_new_changes(self, entries: Iterable[Entry]) -> bool:
        """Return whether a shared array has changed that nobody was known to change.

        From now on, such an array is restored before every timed call.
        """
        known = self._unexplained.union(*(entry.changed for entry in entries))
        known.update(buffer for entry in entries for buffer in entry.proven_outputs)
        new = set(self._start.changed(self._start.shared)) - known
        self._unexplained |= new
        return bool(new)
