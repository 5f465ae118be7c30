"""Notes on contenders that passed, but may owe their speed to lower precision or to the cache."""

from collections.abc import Sequence

import ml_dtypes

from gpukit.check.entry import Entry
from gpukit.check.harness.contender import Contender
from gpukit.device.current import current

LARGER_ERROR = 8  # An error is remarked on if it is this many times a rival's.


def add_notes(local: Sequence[Contender], entries: Sequence[Entry]) -> None:
    with_floats = [entry for entry in entries if entry.in_race and entry.dtype is not None]
    _note_narrower_floats(with_floats)
    _note_larger_errors(with_floats)
    for entry in entries:  # One that is wrong gets this note too, since the switch may be why.
        for name, value in list(entry.switched.items())[:1]:
            switch = f"PyTorch's {name} to {value}"
            entry.add_note(
                f"it switches {switch} for the whole process, which is undone for rivals"
            )
    for contender in local:
        if contender.entry.in_race:
            _note_cached_writes(contender)


def _note_cached_writes(contender: Contender) -> None:
    """A call ends when its writes are in L2. That flatters one which does little but write."""
    l2_bytes = current().limits.l2_bytes
    changed, read = (
        sum(each.view.nbytes for each in buffers if not each.view.on_host)
        for buffers in (contender.writes, contender.reads)
    )
    written = max(contender.entry.result_bytes, changed)
    if max(2 * read, l2_bytes / 16) < written <= 2 * l2_bytes and not (
        contender.stateful or contender.rebinds
    ):
        most = f"{min(written, l2_bytes) / 1e6:.0f} MB"
        contender.entry.add_note(
            f"up to {most} of its writes can stay in L2, and reach DRAM untimed"
        )


def _note_narrower_floats(entries: list[Entry]) -> None:
    """A check allows for the dtype that it is given, so a narrower one would win unremarked."""
    widest = max((entry.dtype for entry in entries), key=lambda each: each.itemsize, default=None)
    for entry in entries:
        if widest is not None and entry.dtype.itemsize < widest.itemsize:
            entry.add_note(f"it returns {entry.dtype}, and a rival {widest}")


def _note_larger_errors(entries: list[Entry]) -> None:
    """A contender that the others are held to has an error of zero, and is no measure for them."""
    errors = {entry: entry.error for entry in entries if entry.error}
    for dtype in {entry.dtype for entry in errors}:
        alike = {entry: error for entry, error in errors.items() if entry.dtype == dtype}
        best = min(alike, key=alike.__getitem__)
        # Errors of a few units in the last place differ by chance.
        smallest = max(alike[best], 2 * float(ml_dtypes.finfo(dtype).eps))
        for entry, error in alike.items():
            if error >= LARGER_ERROR * smallest:
                entry.add_note(f"its error is {error / alike[best]:.0f}× that of {best.name}")
