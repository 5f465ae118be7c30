"""Making sure that nobody passed with an answer that was in memory before the race began.

In a notebook, ``y`` often holds the answer from the last run of the cell. A contender that writes
half of ``y`` and returns ``y.get().astype(float)`` then passes the first check, which cannot tell
that this result comes out of ``y``. But a rival that writes all of ``y`` shows that it is no input.
So the contender is checked again with ``y`` poisoned.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from gpukit.device.arrays import POISON
from gpukit.measure.check.buffers import Buffer, names_of
from gpukit.measure.check.checker import Checker
from gpukit.measure.check.entry import Entry, remaining


def check_without_stale_answers(checker: Checker, entries: Sequence[Entry]) -> None:
    """Check again each contender that can reach a stale answer which was not poisoned for it."""
    answers = _stale_answers(checker, entries)
    for entry in remaining(entries):
        reachable = [buffer for buffer in answers if buffer.overlaps(entry.reach)]
        unpoisoned = [buffer for buffer in reachable if not buffer.overlaps(entry.outputs)]
        if unpoisoned:
            when = f"without the answer that {names_of(unpoisoned)} held"
            with entry.dropping_out_on_error():
                checker.confirm(entry, entry.work, when, also_poisoned=unpoisoned)


def _stale_answers(checker: Checker, entries: Sequence[Entry]) -> list[Buffer]:
    """Return the arrays that a right contender writes without changing them.

    Such an array must have held the answer already.
    """
    answers: dict[Any, Buffer] = {}
    for entry in entries:
        for buffer in entry.proven_outputs:
            if not buffer.overlaps([*entry.changed, *checker.start.inputs]):
                answers[buffer.key] = buffer
    for buffer in _rewritten(checker, entries):
        if _is_scratch(checker, entries, buffer):
            answers[buffer.key] = buffer
    return list(answers.values())


def _rewritten(checker: Checker, entries: Sequence[Entry]) -> list[Buffer]:
    """Return the shared float arrays that look like inputs, but get the same values written again.

    The last digits of each are altered, every contender is called, and the writes then show.
    """
    start = checker.start
    known_written = [buffer for entry in entries for buffer in (*entry.changed, *entry.outputs)]
    floats = [buffer for buffer in start.shared if buffer.is_device_float]
    apparent_inputs = [buffer for buffer in floats if not buffer.overlaps(known_written)]
    if not apparent_inputs or not checker.check:
        return []

    start.restore(start.shared)
    altered = {}
    for index, buffer in enumerate(apparent_inputs):
        # Each gets a different byte, so that a copy from one to another shows too.
        buffer.fill_lowest_bytes(index % 127 + 1)
        altered[buffer] = buffer.fingerprint()
    for entry in remaining(entries):
        with suppress(Exception):  # A contender may refuse the altered input.
            checker.call_as_left(entry.work)
    return [buffer for buffer in apparent_inputs if buffer.fingerprint() != altered[buffer]]


def _is_scratch(checker: Checker, entries: Sequence[Entry], buffer: Buffer) -> bool:
    """Return whether some contender writes the buffer, and is right without what it held."""
    buffer.fill(POISON)
    when_poisoned = buffer.fingerprint()
    for entry in remaining(entries):
        with suppress(Exception):  # A contender may refuse an input of NaN.
            result = checker.call(entry.work, poisoned=[buffer])
            wrote_it = buffer.fingerprint() != when_poisoned
            if wrote_it and not checker.complaint(entry, result):
                return entry.checked
    return False
