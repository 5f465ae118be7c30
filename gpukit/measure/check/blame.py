"""Naming the contenders that change an array which a rival reads.

Each rival was checked from the restored start, so its verdict stands. Here it is called straight
after the suspect, with nothing restored. If that makes it wrong, the suspect is the one at fault.
"""

from collections.abc import Sequence

from gpukit.device.current import current
from gpukit.measure.check.buffers import Buffer, names_of
from gpukit.measure.check.checker import HOW_TO_DECLARE, Checker
from gpukit.measure.check.entry import Entry, remaining

MOST_RIVALS = 4  # At most this many rivals are called after one suspect.


def blame_changes(checker: Checker, entries: Sequence[Entry]) -> None:
    """Mark as wrong each contender whose changes harm a rival, and note the harmless changes."""
    rivals = remaining(entries)
    for entry in entries:
        # One that is wrong already is tried too, because its change may be the better explanation.
        runs = entry.in_race or entry.dropout == "wrong"
        if runs and entry.clobbered:
            _try_rivals(checker, entry, rivals)


def _try_rivals(checker: Checker, suspect: Entry, rivals: Sequence[Entry]) -> None:
    tried = 0
    for rival in rivals:
        exposed = _exposed(suspect, rival)
        if rival is suspect or not exposed:
            continue
        if _harms(checker, suspect, rival):
            cause = f"it changes {names_of(exposed)}, which {rival.name} reads"
            suspect.drop_out("wrong", f"{cause}. {HOW_TO_DECLARE}")
            return

        only_by_suspect = [buffer for buffer in exposed if buffer not in rival.changed]
        already_noted = "restored" in suspect.note
        if only_by_suspect and suspect.in_race and not already_noted:
            names = names_of(only_by_suspect)
            suspect.add_note(f"it changes {names}, which is restored for rivals")

        tried += 1
        if tried == MOST_RIVALS:
            return


def _exposed(suspect: Entry, rival: Entry) -> list[Buffer]:
    """Return the arrays that the suspect clobbers and the rival may read."""
    return [
        buffer
        for buffer in suspect.clobbered
        if buffer.overlaps(rival.reach) and not buffer.overlaps(rival.proven_outputs)
    ]


def _harms(checker: Checker, suspect: Entry, rival: Entry) -> bool:
    """Return whether the rival goes wrong when it is called straight after the suspect."""
    with suspect.dropping_out_on_error():
        checker.call(suspect)
    try:
        result = checker.call(rival, as_left=checker.start.shared)
        if rival.passed:
            return bool(checker.complaint(rival, result))
        # An unchecked rival is harmed if its result, which otherwise repeats, is now different.
        return rival.accepted is not None and not checker.is_accepted(rival, result)
    except Exception:
        current().synchronize()  # After a device fault nobody can run, and this raises it.
        return True
