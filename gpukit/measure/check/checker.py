"""Calling a contender from the saved start, and asking the check about its result.

Every step of the referee is made of these few moves.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from gpukit.device.current import current
from gpukit.device.interface import Work
from gpukit.measure.check import outputs
from gpukit.measure.check.buffers import Buffer
from gpukit.measure.check.entry import Entry
from gpukit.measure.check.judging import WrongResult, judge
from gpukit.measure.check.matching import Check
from gpukit.measure.check.outputs import Signature
from gpukit.measure.check.start import Start

# This ends each message about a contender that changes its input without saying so.
HOW_TO_DECLARE = "If that is meant, declare it with inputs= or reset="


@dataclass(eq=False)
class Checker:
    """A checker holds the start and the check of one race."""

    start: Start
    check: Check | None
    why_no_check: str = "there is no check"
    # The check has been seen to refuse a spoilt result of each of these forms.
    forms_that_can_fail: set[str] = field(default_factory=set)

    def call(self, work: Work, poisoned: Sequence[Buffer] = ()) -> Any:
        """Call ``work`` from the start, with ``poisoned`` full of NaN, and wait for its result."""
        self.start.restore(self.start.shared, poisoned)
        return _call_and_wait(work)

    def call_as_left(self, work: Work) -> Any:
        """Call ``work`` with the shared arrays as they are now. Declared inputs are restored."""
        self.start.restore()
        return _call_and_wait(work)

    @contextmanager
    def turn_of(self, entry: Entry) -> Iterator[None]:
        """Charge the contender with any error in the block, and with the arrays left changed."""
        with entry.dropping_out_on_error():
            yield
        entry.changed.update(self.start.changed())

    def signature(self, entry: Entry, result: Any) -> Signature | None:
        """Return the signature of the result and of the contender's arrays that the check sees."""
        seen = [buffer for buffer in self.start.check_reach if buffer.overlaps(entry.reach)]
        return outputs.signature(result, also=seen)

    def is_accepted(self, entry: Entry, result: Any) -> bool:
        """Return whether the result has the same bits as the one that was accepted at first."""
        return entry.accepted is not None and self.signature(entry, result) == entry.accepted

    def complaint(self, entry: Entry, result: Any) -> str:
        """Return what the check has against a later result, or "" if it has nothing."""
        if self.check and not self.is_accepted(entry, result):
            try:
                judge(self.check, result)
            except WrongResult as wrong:
                return str(wrong)
        return ""

    def confirm(
        self, entry: Entry, work: Work, when: str, also_poisoned: Sequence[Buffer] = ()
    ) -> None:
        """Check two more calls: one as it is timed, and one into poisoned memory.

        If either is wrong, raise WrongResult with a message that begins with ``when``. Without a
        check only the first call is made, which still shows what the contender changes.
        """
        result = self.call(work)
        if not self.check:
            return
        complaint = self.complaint(entry, result)
        outputs.poison_fresh(result, entry.reach)
        del result  # The next call can then be given the memory that was just poisoned.
        if not complaint:
            result = self.call(work, poisoned=[*entry.outputs, *also_poisoned])
            complaint = self.complaint(entry, result)
            del result  # The traceback of the error below would keep its memory.
        if complaint:
            raise WrongResult(f"{when}, {complaint}")


def _call_and_wait(work: Work) -> Any:
    result = work()
    current().synchronize()
    return result
