"""The referee, which decides whether each contender is right, wrong, failed or unchecked.

Take three ways to double ``x``, where ``y`` still holds the answer from an earlier run::

    contenders = {
        "whole": lambda: double(x, out=y),
        "half": lambda: double(x, out=y, count=x.size // 2),
        "in place": lambda: double(x, out=x),
    }
    check = gpukit.matches(2 * x.get())

A plain comparison would pass the first call of each. The referee is used like this::

    start = save_start(contenders, check, [], None)  # It copies x and y, which are shared.
    referee = Referee(start, contenders, check)
    referee.check()
    ...  # Each of referee.remaining is timed, with referee.prepare(entry) before each call.
    referee.check_again({entry: entry.work for entry in referee.remaining})
    referee.restore(referee.remaining)
    timings = referee.timings()

- "whole" is right. It passes although ``y`` is first poisoned, which means filled with NaN, and the
  check refuses a spoilt copy of its result. Had the check passed that too, it would be unchecked.
- "half" is wrong, because half of the poison is still there.
- "in place" is wrong, because it changes ``x``, which "whole" reads. If ``x`` were declared as an
  input, it would be restored before every call, and "in place" would be right.

A contender that raises an error has failed, and the race goes on without it.
"""

from collections.abc import Mapping, Sequence

from gpukit.device.interface import Work
from gpukit.measure.check.against import Against
from gpukit.measure.check.blame import blame_changes
from gpukit.measure.check.checker import Checker
from gpukit.measure.check.entry import Entry, remaining
from gpukit.measure.check.first_check import check_each, note_lower_precision
from gpukit.measure.check.matching import Check, matches
from gpukit.measure.check.preparing import Preparer
from gpukit.measure.check.stale import check_without_stale_answers
from gpukit.measure.check.start import Start
from gpukit.results.timing import Timing


class Referee:
    """A referee serves one race. ``check`` may be the name of the contender to agree with."""

    def __init__(
        self, start: Start, contenders: Mapping[str, Work], check: Check | str | None
    ) -> None:
        self.start = start
        self.entries = [
            Entry(name, work, start.contenders_reach[name]) for name, work in contenders.items()
        ]
        check = matches(check) if isinstance(check, str) else check
        self._against = check if isinstance(check, Against) else None
        self._checker = Checker(start, None if self._against else check)
        self._preparer = Preparer(start)

    @property
    def remaining(self) -> list[Entry]:
        """Return the contenders that are still in the race."""
        return remaining(self.entries)

    def check(self) -> None:
        """Check every contender before it is timed, which also warms it up."""
        with self.start.put_back_on_error():
            check_each(self._checker, self.entries, self._against)
            check_without_stale_answers(self._checker, self.entries)
            blame_changes(self._checker, self.entries)
        note_lower_precision(self.remaining)
        self._preparer.mark_all_dirty()

    def prepare(self, entry: Entry, after_itself: bool = False) -> bool:
        """Undo what earlier calls did, before a timed call. Return False if nothing needed it.

        ``after_itself`` says that the same contender has just run. The shared arrays are then left
        alone, because copying them would disturb a cache that is meant to stay warm.
        """
        return self._preparer.prepare(entry, after_itself)

    def check_again(self, works: Mapping[Entry, Work]) -> bool:
        """Check the contenders after the timing, and return whether their samples can be kept.

        ``works`` has each in the form that was timed, which may be a graph. The samples cannot be
        kept if a shared array has changed that no earlier check saw change: it was not restored
        between them.
        """
        new_changes = self._preparer.find_new_changes(self.entries)
        for entry, work in works.items():
            if entry.in_race and (self._checker.check or new_changes):
                with self._checker.turn_of(entry):
                    self._checker.confirm(entry, work, "when called again")
        if new_changes:
            blame_changes(self._checker, self.entries)
        self._preparer.mark_all_dirty()
        return not new_changes

    def restore(self, writers: Sequence[Entry]) -> None:
        """Leave the inputs as they were at the start, and the outputs as ``writers`` write them."""
        self.start.restore(self.start.shared)
        for entry in writers:
            if entry.in_race and entry.changed:
                with entry.dropping_out_on_error():
                    entry.work()
                self.start.restore()

    def timings(self) -> dict[str, Timing]:
        """Build the stored record of each contender."""
        return {entry.name: entry.to_timing() for entry in self.entries}
