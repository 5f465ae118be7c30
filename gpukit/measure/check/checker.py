"""Calling a contender from the saved start, and asking the check about its result.

Every step of the referee is made of these few moves.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from gpukit.device.current import current
from gpukit.device.interface import Work
from gpukit.device.spans import for_nsight
from gpukit.measure.check import guards, outputs, settings
from gpukit.measure.check.alterations import Change
from gpukit.measure.check.buffers import Buffer
from gpukit.measure.check.entry import Entry
from gpukit.measure.check.judging import WrongResult, judge
from gpukit.measure.check.matching import Check
from gpukit.measure.check.outputs import Signature
from gpukit.measure.check.start import Start
from gpukit.revisions.folders import guarding

# This ends each message about a contender that changes its input without saying so.
HOW_TO_DECLARE = "If that is meant, declare it with inputs= or reset="
AGAIN = "when called again"


@dataclass(eq=False)
class Checker:
    """A checker holds the start and the check of one race."""

    start: Start
    check: Check | None
    why_no_check: str = "there is no check"
    # The check has been seen to refuse a spoilt result of each of these forms.
    forms_that_can_fail: set[str] = field(default_factory=set)

    def call(
        self,
        entry: Entry,
        poisoned: Sequence[Buffer] = (),
        change: Change | None = None,
        as_left: Iterable[Buffer] = (),
    ) -> Any:
        """Call the contender from the start, and wait for its result.

        First ``poisoned`` is filled with NaN, and the ``change`` is made to the inputs. The shared
        arrays that overlap ``as_left`` are not put back.
        """
        spared = list(as_left)
        restored = [buffer for buffer in self.start.shared if not buffer.overlaps(spared)]
        self.start.restore(restored, poisoned, change)
        return self.run(entry, entry.work)

    def run(self, entry: Entry, work: Work) -> Any:
        """Call ``work`` with the arrays as they are, under the contender's settings, and wait."""
        self.switch_for(entry)
        result = work()
        current().synchronize()
        return result

    def switch_for(self, entry: Entry) -> None:
        settings.apply(self.start.settings | entry.switched)

    def call_in_dirty_memory(self, entry: Entry, work: Work, variation: int) -> Any:
        """Call ``work`` with all poisoned that it should not read. A stray write is WrongResult."""
        self.start.restore(self.start.shared, entry.outputs)
        self.switch_for(entry)
        with for_nsight(entry.name), guarding():
            result, watch, stray = guards.call_guarded(work, entry.reach, entry.outputs, variation)
        if variation == 1:
            entry.watch = watch
        if stray:
            del result  # The traceback would keep its memory.
            raise WrongResult(stray)
        return result

    @contextmanager
    def turn_of(self, entry: Entry) -> Iterator[None]:
        """Charge the contender with any error in the block, and with the arrays left changed."""
        with entry.dropping_out_on_error():
            yield
        entry.changed.update(self.start.changed(self.start.shared))

    def signature(self, entry: Entry, result: Any) -> Signature:
        """Return the signature of the result, with the arrays that the check may read for it."""
        written = [*entry.written, *entry.outputs]
        seen = [buffer for buffer in self.start.check_reach if buffer.overlaps(written)]
        return outputs.signature(result, also=seen)

    def is_accepted(self, entry: Entry, result: Any) -> bool:
        """Return whether the result has the same bits as the one that was accepted at first."""
        return entry.accepted is not None and self.signature(entry, result) == entry.accepted

    def judge(self, entry: Entry, result: Any) -> float | None:
        """Ask the check, unless these same bits have passed it already. It may be slow."""
        assert self.check
        signature = self.signature(entry, result)
        # If the result holds no array, the check may read something that the signature misses.
        if signature != entry.judged[0] or not outputs.all_returned(result):
            entry.judged = signature, judge(self.check, result)
        return entry.judged[1]

    def complaint_in_full(self, entry: Entry, result: Any) -> str:
        """Return what ``judge`` has against the result. Unlike ``complaint``, it needs a check."""
        try:
            self.judge(entry, result)
        except WrongResult as wrong:
            return str(wrong)
        return ""

    def complaint(self, entry: Entry, result: Any) -> str:
        """Return what the check has against a later result, or "" if it has nothing."""
        if not self.check or self.is_accepted(entry, result):
            return ""
        return complaint_of(self.check, result)

    def confirm(self, entry: Entry, result: Any) -> None:
        """Raise WrongResult if a later result is wrong. It cannot be used afterwards."""
        complaint = self.complaint(entry, result)
        entry.compared += 1
        if self.check:
            outputs.poison_fresh(result, entry.reach)
        del result
        if complaint:
            raise WrongResult(f"{AGAIN}, {complaint}")


def complaint_of(check: Check, result: Any) -> str:
    try:
        judge(check, result)
    except WrongResult as wrong:
        return str(wrong)
    return ""
