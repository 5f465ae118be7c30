"""Making sure that nobody passes with an answer that a rival has left in memory.

Not all memory can be found and poisoned: a library may have a pool of its own, or a launcher a
static buffer. But a rival that runs on altered inputs leaves a wrong answer wherever it would have
left the right one. So each contender is checked once straight after its rivals have done that.
"""

from collections.abc import Sequence
from contextlib import suppress

from gpukit.measure.check.buffers import Buffer
from gpukit.measure.check.checker import AGAIN, Checker
from gpukit.measure.check.entry import Entry, remaining
from gpukit.measure.check.judging import WrongResult

MOST_RIVALS = 3  # So many run straight before each contender. The rest have done so earlier.


def check_after_rivals(checker: Checker, entries: Sequence[Entry]) -> None:
    followers = [entry for entry in remaining(entries) if entry.follows]
    the_rest = followers[MOST_RIVALS:]
    for rival in the_rest:
        _leave_a_wrong_answer(checker, rival)
    for entry in remaining(entries):
        if rivals := [each for each in followers if each is not entry][:MOST_RIVALS]:
            with entry.dropping_out_on_error():
                _check_after(checker, entry, rivals)
        if entry in the_rest:  # Its own check has just left the right answer again.
            _leave_a_wrong_answer(checker, entry)


def _leave_a_wrong_answer(checker: Checker, rival: Entry, as_left: Sequence[Buffer] = ()) -> None:
    with suppress(Exception):  # It may refuse the altered input.
        checker.call(rival, change=rival.follows, as_left=as_left)


def _check_after(checker: Checker, entry: Entry, rivals: list[Entry]) -> None:
    left: list[Buffer] = []
    for rival in rivals:
        _leave_a_wrong_answer(checker, rival, left)
        left += [*rival.outputs, *rival.held]
    if not (complaint := checker.complaint_in_full(entry, checker.call(entry, as_left=left))):
        return
    for rival in rivals:
        checker.call(rival)
    if checker.complaint_in_full(entry, checker.call(entry, as_left=left)):
        raise WrongResult(f"{AGAIN}, {complaint}")
    raise WrongResult(f"it relies on what a rival leaves in memory: without that, {complaint}")
