"""Ending a race: outputs are left with their results, and every other array gets its values back.

An output is an array that a contender fills whatever it held. So nothing is lost if it keeps the
result, and a user who has called the contender would expect to find it there.
"""

from collections.abc import Sequence

from gpukit.device.current import current
from gpukit.measure.check.buffers import Buffer, fingerprints
from gpukit.measure.check.checker import Checker
from gpukit.measure.check.entry import Entry, remaining


def leave_results(checker: Checker, writers: Sequence[Entry]) -> None:
    start = checker.start
    filled: dict[Entry, list[Buffer]] = {}
    for entry in remaining(writers):
        with entry.dropping_out_on_error():
            filled[entry] = [*entry.proven_outputs, *_filled_by(checker, entry)]

    results: list[Buffer] = []
    for entry, outputs in filled.items():
        if outputs or entry.kept:
            start.put_back_all(but=results)
            start.restore()
            with entry.dropping_out_on_error():
                checker.run(entry, entry.work)
                results += [buffer for buffer in outputs if not buffer.overlaps(start.inputs)]
    start.put_back_all(but=results)


def _filled_by(checker: Checker, entry: Entry) -> list[Buffer]:
    """Return the other arrays that it changes, and leaves the same if they are spoilt first."""
    start = checker.start
    known = [*entry.proven_outputs, *start.inputs, *entry.kept]
    others = [b for b in entry.written if b.can_be_altered and not b.overlaps(known)]
    if not others:
        return []
    found = []
    for spoilt in (False, True):
        start.put_back_all()
        start.restore()
        for buffer in others if spoilt else ():
            buffer.spoil()
        current().synchronize()
        try:
            checker.run(entry, entry.work)
        except Exception:  # It refuses a spoilt input.
            current().synchronize()
            return []
        found.append(fingerprints(others))
    return [buffer for buffer, one, two in zip(others, *found, strict=True) if one == two]
