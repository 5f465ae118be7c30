"""The referee, which decides whether each contender is right, wrong, failed or unchecked.

Take three ways to double ``x``, where ``y`` still holds the answer from an earlier run::

    contenders = {
        "whole": lambda: double(x, out=y),
        "half": lambda: double(x, out=y, count=x.size // 2),
        "in place": lambda: double(x, out=x),
    }
    check = gpukit.matches(2 * x.get())

A plain comparison would pass the first call of each. The referee is used like this::

    referee = Referee(Trial(contenders, check))  # It copies x and y.
    referee.check()
    ...  # Each of referee.remaining is timed, between prepare and check_sample.
    referee.check_again({entry: entry.work for entry in referee.remaining})
    referee.restore(referee.remaining)
    timings = referee.timings()

- "whole" is right. It passes although ``y`` is first poisoned, which means filled with NaN, its
  result changes when ``x`` does, and the check refuses a spoilt copy of it. Had the check passed
  that too, it would be unchecked.
- "half" is wrong, because half of the poison is still there.
- "in place" is wrong, because it changes ``x``, which "whole" reads. If ``x`` were declared as an
  input, it would be restored before every call, and "in place" would be right.

A contender that raises an error has failed, and the race goes on without it.
"""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from typing import Any

from gpukit.device.arrays import POISON
from gpukit.device.current import current
from gpukit.device.interface import Work
from gpukit.measure.check.against import Against
from gpukit.measure.check.blame import blame_changes
from gpukit.measure.check.checker import Checker
from gpukit.measure.check.entry import Entry, remaining
from gpukit.measure.check.first_check import check_each
from gpukit.measure.check.following import check_on_other_inputs
from gpukit.measure.check.inheriting import check_after_rivals
from gpukit.measure.check.judging import WrongResult
from gpukit.measure.check.leaving import leave_results
from gpukit.measure.check.matching import matches
from gpukit.measure.check.preparing import Preparer
from gpukit.measure.check.remarks import note_cached_writes, note_precision, note_switches
from gpukit.measure.check.start import Start
from gpukit.measure.check.trial import Trial
from gpukit.results.timing import Timing

# After the timing, a contender is called until this many of its results have been compared. That
# finds one bad call in ten 999 times in 1,000. Slow work gets only what fits in MOST_SECONDS.
ENOUGH_COMPARED = 66
MOST_SECONDS = 0.05
MOST_DESCRIBED = 6
FEWEST_IN_A_ROW = 12  # Timing compares every other call of short work, which could miss a pattern.


class Referee:
    """A referee serves one race."""

    def __init__(self, trial: Trial) -> None:
        check = matches(trial.check) if isinstance(trial.check, str) else trial.check
        self.start = Start(dataclasses.replace(trial, check=check))
        self.entries = [
            Entry(name, work, *self.start.reaches[name]) for name, work in trial.contenders.items()
        ]
        self._against = check if isinstance(check, Against) else None
        self.checker = Checker(self.start, None if self._against else check)
        self._preparer = Preparer(self.start)
        self._disturbed = False  # A shared array has changed between samples, unrestored.
        self._any_switches = False

    @property
    def remaining(self) -> list[Entry]:
        """Return the contenders that are still in the race."""
        return remaining(self.entries)

    def check(self) -> None:
        """Check every contender before it is timed, which also warms it up."""
        with self.start.put_back_on_error():
            check_each(self.checker, self.entries, self._against)
            blame_changes(self.checker, self.entries)
            check_on_other_inputs(self.checker, self.entries, self._against)
            check_after_rivals(self.checker, self.entries)
            self.start.restore(self.start.shared)
        note_precision(self.remaining)
        note_switches(self.entries)
        note_cached_writes(self.remaining)
        self._any_switches = any(entry.switched for entry in self.entries)
        self._preparer.mark_all_dirty()

    def prepare(self, entry: Entry, after_itself: bool = False) -> bool:
        """Undo what earlier calls did, before a timed call. Return False if nothing needed it.

        ``after_itself`` says that the same contender has just run. The shared arrays are then left
        alone, because copying them would disturb a cache that is meant to stay warm.
        """
        if self._any_switches:
            self.checker.switch_for(entry)
        return self._preparer.prepare(entry, after_itself)

    def spoil_outputs(self, entry: Entry) -> None:
        """Poison the outputs before a timed call, so that one which writes nothing is wrong."""
        for buffer in entry.proven_outputs:
            if not (buffer.moved or buffer.overlaps(self.start.inputs) or self.start.reset):
                buffer.fill(POISON)
        current().synchronize()  # The call may be on another stream, and overtake the poison.

    def check_sample(self, entry: Entry, result: Any) -> None:
        """Raise WrongResult if a timed call's result is wrong, unless its input was changed."""
        if not entry.passed:
            return
        try:
            self.checker.confirm(entry, result)
        except WrongResult:
            if not self._preparer.find_new_changes(self.entries):
                raise
            self._disturbed = True

    def check_again(self, works: Mapping[Entry, Work]) -> bool:
        """Check the contenders after the timing, and return whether their samples can be kept.

        ``works`` has each in the form that was timed, which may be a graph. The samples cannot be
        kept if a shared array has changed that no earlier check saw change: it was not restored
        between them.
        """
        checker = self.checker
        disturbed = self._preparer.find_new_changes(self.entries) or self._disturbed
        self._disturbed = False
        for entry, work in works.items():
            if entry.in_race and (checker.check or disturbed):
                with checker.turn_of(entry):
                    self._compare_more_calls(entry, work)
                    checker.confirm(entry, checker.call_in_dirty_memory(entry, work, variation=2))
        if disturbed:
            blame_changes(checker, self.entries)
        self._preparer.mark_all_dirty()
        return not disturbed

    def _compare_more_calls(self, entry: Entry, work: Work) -> None:
        if not entry.passed:
            return
        wall_us = entry.measured.wall_us
        lacking = ENOUGH_COMPARED - entry.compared if wall_us else 0
        # A busy machine must not cut short the few calls that are quick by their own time.
        is_quick = wall_us and FEWEST_IN_A_ROW * wall_us < 1e6 * MOST_SECONDS
        deadline = time.monotonic() + MOST_SECONDS
        self.start.restore(self.start.shared)
        for done in range(1, max(lacking, FEWEST_IN_A_ROW) + 1):
            self.prepare(entry)
            self.spoil_outputs(entry)
            self.checker.confirm(entry, self.checker.run(entry, work))
            if time.monotonic() > deadline and (done >= FEWEST_IN_A_ROW or not is_quick):
                break

    def restore(self, writers: Sequence[Entry]) -> None:
        """Give the arrays their values back, but leave outputs as ``writers`` write them."""
        with self.start.put_back_on_error():
            leave_results(self.checker, writers)

    def described_inputs(self) -> str:
        """Give the shapes and dtypes of the first contender's inputs, as a reviewer would ask."""
        if not self.entries:
            return ""
        entry = self.entries[0]
        written = [*entry.written, *entry.outputs, *entry.kept]
        found = [b for b in entry.reach if b in self.start.inputs or not b.overlaps(written)]
        shown = [each for each in found if not each.view.on_host] or found
        texts = [f"{b.name} {'×'.join(map(str, b.view.shape)) or 1} {b.view.dtype}" for b in shown]
        more = f", and {len(texts) - MOST_DESCRIBED} more" if len(texts) > MOST_DESCRIBED else ""
        return ", ".join(texts[:MOST_DESCRIBED]) + more

    def timings(self) -> dict[str, Timing]:
        """Build the stored record of each contender."""
        return {entry.name: entry.to_timing() for entry in self.entries}
