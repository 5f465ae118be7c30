"""The first check of each contender, which also warms it up.

A first call shows which arrays the contender writes. Those are then poisoned, which means filled
with NaN, and the result of another call is judged. If it passes, the check is shown a spoilt copy
of it: a contender is "right" only if the check refuses that, and otherwise stays "unchecked". It
stays so too if its result is one that doing nothing could have given.
"""

import math
from collections.abc import Sequence
from typing import Any

from gpukit.device.spans import for_nsight
from gpukit.device.watch import Watch, watching
from gpukit.measure.check import informative, outputs
from gpukit.measure.check.against import Against
from gpukit.measure.check.buffers import is_integer, names_of
from gpukit.measure.check.checker import HOW_TO_DECLARE, Checker
from gpukit.measure.check.entry import Entry
from gpukit.measure.check.finding import within_reach
from gpukit.measure.check.judging import WrongResult, can_fail, check_against, judge
from gpukit.measure.check.matching import Check, parts
from gpukit.measure.check.outputs import Signature
from gpukit.results.timing import Launch
from gpukit.revisions.folders import guarding


def check_each(checker: Checker, entries: Sequence[Entry], against: Against | None) -> None:
    """Check every contender. The one that ``against`` names goes first, and supplies the check."""
    reference = against and against.contender
    for entry in sorted(entries, key=lambda entry: entry.name != reference):
        is_reference = entry.name == reference
        with checker.turn_of(entry):
            _check_one(checker, entry, against if is_reference else None)
        if is_reference and not entry.checked and not entry.result_is_trivial:
            checker.check = None
            checker.why_no_check = f"{entry.name} gave nothing to compare with"


def _check_one(checker: Checker, entry: Entry, against: Against | None) -> None:
    """Check one contender. Only the reference is given ``against``."""
    first_signature = _first_call(checker, entry, against)

    result = checker.call(lambda: _watched_call(entry), poisoned=entry.outputs)
    signature = checker.signature(entry, result)
    repeats_itself = signature == first_signature
    _record_call(entry, result)

    if not checker.check:
        entry.note = checker.why_no_check
        entry.accepted = signature if repeats_itself else None
        return

    try:
        entry.error = judge(checker.check, result)
    except WrongResult as wrong:
        if entry.outputs and not repeats_itself:  # The poison made the difference.
            cause = f"It reads {names_of(entry.outputs)} or leaves a part unwritten"
            raise WrongResult(f"{wrong}. {cause}. {HOW_TO_DECLARE}") from None
        raise

    entry.accepted = signature
    if not _check_can_fail(checker, checker.check, entry, result):
        entry.accepted = signature if repeats_itself else None
        entry.note = "the check also passes a spoilt result"
        if entry.error is not None:
            entry.add_note(f"it measured an error of {entry.error:g}")
    elif why := _why_trivial(checker, result):
        entry.result_is_trivial = True
        entry.note = f"{why}, which a kernel that does nothing could give too"
    else:
        entry.checked = True
        if against:
            entry.note = "the others are held to its result"
    outputs.poison_fresh(result, entry.reach, foreign_only=True)


def _why_trivial(checker: Checker, result: Any) -> str:
    if informative.is_blank(result):
        return "its result is all zeros, NaN or infinities"
    if informative.is_as_it_started(result, checker.start):
        return "its result is its input, unchanged"
    return ""


def _first_call(checker: Checker, entry: Entry, against: Against | None) -> Signature | None:
    """Call the contender with nothing poisoned, find its outputs, and return the signature."""
    result = checker.call(entry.work)
    if against:
        checker.check = check_against(against, result)
    entry.reach = within_reach(entry.work)  # The call may have made arrays that it keeps.
    signature = checker.signature(entry, result)
    if checker.check:
        _find_outputs(checker, entry, result)
        outputs.poison_fresh(result, entry.reach)
    return signature


def _find_outputs(checker: Checker, entry: Entry, result: Any) -> None:
    """Fill ``entry.outputs`` with the lasting arrays that the result comes out of."""
    for buffer in outputs.returned_on_device(result):
        holders = [each for each in entry.reach if each.overlaps([buffer])]
        if holders:
            buffer.name = holders[0].name  # Messages then use the name of the user's variable.
            entry.outputs.append(buffer)

    sources = outputs.possible_sources(result, entry.reach, checker.start.check_reach)
    if sources:
        checker.start.restore(checker.start.shared)
        entry.outputs += outputs.written_by(lambda: checker.call_as_left(entry.work), sources)


def _watched_call(entry: Entry) -> Any:
    """Call the contender while gpukit notes its launches, and poisons the arrays that it makes."""
    with watching() as watch, for_nsight(entry.name), guarding():
        entry.watch = watch
        return entry.work()


def _check_can_fail(checker: Checker, check: Check, entry: Entry, result: Any) -> bool:
    """Return whether the check refuses a spoilt result. Once is enough for each form of result."""
    form = repr([(type(part), getattr(part, "dtype", "")) for _, part in parts(result)])
    if form not in checker.forms_that_can_fail:
        arrays = [*outputs.all_returned(result), *entry.outputs, *within_reach(result)]
        if can_fail(check, result, arrays):
            checker.forms_that_can_fail.add(form)
    return form in checker.forms_that_can_fail


def _record_call(entry: Entry, result: Any) -> None:
    """Record the launches of the watched call, its dtype and the memory that it needed."""
    entry.measured.launches = _distinct_launches(entry.watch)
    dtypes = [buffer.view.dtype for buffer in outputs.all_returned(result)]
    entry.dtype = next((dtype for dtype in dtypes if not is_integer(dtype)), None)
    if entry.measured.launches:
        result_bytes = sum(buffer.view.nbytes for buffer in outputs.returned_on_device(result))
        entry.measured.extra_bytes = max(entry.watch.peak - result_bytes, 0)


def _distinct_launches(watch: Watch) -> list[Launch]:
    distinct = {}
    for source, function, geometry in watch.launches:
        distinct[id(function), geometry] = source, function, geometry
    return [
        Launch(
            kernel=source.name,
            file=source.label,
            blocks=math.prod(geometry.grid),
            threads=math.prod(geometry.block),
            cluster=geometry.cluster,
            **function.resources(geometry),
        )
        for source, function, geometry in distinct.values()
    ]


def note_lower_precision(entries: Sequence[Entry]) -> None:
    """Add a note to each contender that returns narrower floats than a rival does.

    A check allows for the dtype that it is given, so a narrower one would win without remark.
    """
    with_floats = [entry for entry in entries if entry.dtype is not None]
    if not with_floats:
        return
    widest = max((entry.dtype for entry in with_floats), key=lambda dtype: dtype.itemsize)
    for entry in with_floats:
        if entry.dtype.itemsize < widest.itemsize:
            entry.add_note(f"it returns {entry.dtype}, and a rival {widest}")
