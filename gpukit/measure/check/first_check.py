"""The first check of each contender, which also warms it up.

1. A plain call shows which arrays the contender returns and changes.
2. The next is made in dirty memory, with its outputs poisoned, which means filled with NaN.
3. A call on altered arrays shows those that it rewrites with the values that they held.
4. The last is made with those poisoned too. If it passes, the check is shown a spoilt copy of it.

A contender is "right" so far only if the check refuses that copy, and if its result is not one that
doing nothing could have given. Otherwise it stays "unchecked".
"""

import functools
import inspect
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from gpukit.device.current import current
from gpukit.device.nearby import MOST_VISITED
from gpukit.device.watch import Watch
from gpukit.measure.check import informative, outputs, settings
from gpukit.measure.check.against import Against
from gpukit.measure.check.alterations import FLOATS_UNEVENLY, INTEGERS_UNEVENLY
from gpukit.measure.check.buffers import Buffer, fingerprints, is_integer, names_of
from gpukit.measure.check.checker import HOW_TO_DECLARE, Checker, complaint_of
from gpukit.measure.check.entry import Entry
from gpukit.measure.check.finding import search
from gpukit.measure.check.judging import WrongResult, can_fail, check_against
from gpukit.measure.check.matching import Check, parts
from gpukit.results.timing import Launch

_NAME_THEM = "name its outputs with outputs="


def check_each(checker: Checker, entries: Sequence[Entry], against: Against | None) -> None:
    """Check every contender. The one that ``against`` names goes first, and supplies the check."""
    reference = against and against.contender
    answer = against.function() if against and against.function else None
    if against and reference is None:
        checker.check = against.check_from(answer, None)
    for entry in sorted(entries, key=lambda entry: entry.name != reference):
        is_reference = entry.name == reference
        with checker.turn_of(entry):
            result = checker.call(entry)
            if against and is_reference:
                checker.check = check_against(against, answer, result)
            first = _learn_from_first_call(checker, entry, result)
            del result
            _check_one(checker, entry, *first)
        if is_reference and entry.checked:
            entry.add_note("the others are held to its result")
        elif is_reference and not entry.passed:
            checker.check = None
            checker.why_no_check = f"{entry.name} gave nothing to compare with"


def _learn_from_first_call(
    checker: Checker, entry: Entry, result: Any
) -> tuple[outputs.Signature, list[Buffer]]:
    """Return the result's signature, and the lasting arrays that it may have been copied from."""
    start = checker.start
    entry.switched = settings.switched_since(start.settings)
    found = search(entry.work)  # The call may have made arrays that it keeps.
    entry.kept = [buffer for buffer in found.buffers if not buffer.overlaps(start.arrays)]
    entry.reach = found.buffers
    entry.cut_short |= found.cut_short
    entry.written = set(start.differing([*entry.reach, *start.outputs]))
    signature = outputs.signature(result, also=[])
    if not checker.check:
        return signature, []

    for buffer in outputs.returned_on_device(result):
        if holders := [each for each in entry.reach if each.overlaps([buffer])]:
            buffer.name = holders[0].name  # Messages then use the name of the user's variable.
            entry.outputs.append(buffer)
    entry.outputs += [buffer for buffer in start.outputs if buffer not in entry.outputs]
    sources = outputs.possible_sources(result, entry.reach, start.check_reach)
    if outputs.all_returned(result):
        entry.echoes = sources
    start.keep(entry.reach)
    outputs.poison_fresh(result, entry.reach)
    return signature, sources


def _check_one(
    checker: Checker, entry: Entry, first: outputs.Signature, sources: list[Buffer]
) -> None:
    result = checker.call_in_dirty_memory(entry, entry.work, variation=1)
    _record_call(entry, result)
    repeats_itself = outputs.signature(result, also=[]) == first
    if not (check := checker.check):
        entry.add_note(checker.why_no_check)
        entry.accepted = checker.signature(entry, result) if repeats_itself else None
        return
    complaint = checker.complaint_in_full(entry, result)
    outputs.poison_fresh(result, entry.reach)
    del result
    if complaint:
        raise WrongResult(complaint + _cause(checker, check, entry, repeats_itself))

    _find_rewritten(checker, entry, sources)
    result, reads_what_it_held = _call_without_old_answers(checker, check, entry)
    signature = checker.signature(entry, result)
    if not _check_can_fail(checker, check, entry, result):
        entry.accepted = signature if repeats_itself else None
        entry.add_note("the check also passes a spoilt result")
        if entry.error is not None:
            entry.add_note(f"it measured an error of {entry.error:g}")
        return
    entry.accepted = signature
    entry.passed = entry.checked = True
    if doubt := _doubt(checker, entry, result, reads_what_it_held):
        entry.leave_unchecked(doubt)
    outputs.poison_fresh(result, entry.reach)


def _cause(checker: Checker, check: Check, entry: Entry, repeats_itself: bool) -> str:
    """Say why a call in dirty memory went wrong, if the one before it gave something else."""
    if repeats_itself:
        return ""
    if not complaint_of(check, checker.call(entry, poisoned=entry.outputs)):
        return ". It reads memory that it has not written, or relies on the order of its threads"
    return _reads_its_outputs(entry) if entry.outputs else ""


def _reads_its_outputs(entry: Entry) -> str:
    return f". It reads {names_of(entry.outputs)} or leaves a part unwritten. {HOW_TO_DECLARE}"


def _find_rewritten(checker: Checker, entry: Entry, sources: list[Buffer]) -> None:
    """Find the arrays that it writes without changing them, as when they hold the answer already.

    To make such a write visible, they are altered first.
    """
    start = checker.start
    known = [*entry.written, *entry.outputs, *start.inputs]
    unchanged = [buffer for buffer in entry.reach if not buffer.overlaps(known)]
    integers = [buffer for buffer in sources if buffer in unchanged]
    rewritten = []
    for change in (FLOATS_UNEVENLY.of(unchanged), INTEGERS_UNEVENLY.of(integers)):
        if change.buffers:
            start.restore(start.shared, change=change)
            altered = fingerprints(change.buffers)
            with suppress(Exception):  # It may refuse the altered input.
                checker.run(entry, entry.work)
            current().synchronize()
            after = zip(change.buffers, altered, fingerprints(change.buffers), strict=True)
            rewritten += [buffer for buffer, was, now in after if was != now]
    entry.written.update(rewritten)
    entry.outputs += [buffer for buffer in sources if buffer in entry.written]
    entry.echoes = [buffer for buffer in entry.echoes if buffer not in entry.written]
    entry.held = [b for b in rewritten if not b.overlaps([*entry.outputs, *entry.kept])]


def _call_without_old_answers(checker: Checker, check: Check, entry: Entry) -> tuple[Any, bool]:
    """Return a result that has passed, and whether it needed what was in ``entry.held``."""
    if entry.held:
        result = checker.call(entry, poisoned=[*entry.outputs, *entry.held])
        with suppress(WrongResult):
            entry.error = checker.judge(entry, result)
            return result, False
    result = checker.call(entry, poisoned=entry.outputs)
    try:
        entry.error = checker.judge(entry, result)
    except WrongResult as wrong:
        del result
        if entry.outputs and not complaint_of(check, checker.call(entry)):
            raise WrongResult(f"{wrong}{_reads_its_outputs(entry)}") from None
        raise WrongResult(f"when called again, {wrong}") from None
    return result, bool(entry.held)


def _doubt(checker: Checker, entry: Entry, result: Any, reads_what_it_held: bool) -> str:
    """Say why a result that has passed proves nothing, or return ""."""
    if informative.is_blank(result):
        return "its result is all zeros, NaN or infinities, which doing nothing could give too"
    if informative.is_as_it_started(result, checker.start):
        return f"its result is its input, unchanged: if that is no input, {_NAME_THEM}"
    if reads_what_it_held:
        return (
            f"it writes a part of {names_of(entry.held)} and reads the rest, which may be an old "
            "answer: name that in inputs= or outputs="
        )
    if entry.cut_short and not checker.start.outputs_are_declared:
        return f"the search for its arrays ended after {MOST_VISITED:,} objects: {_NAME_THEM}"
    return ""


def _check_can_fail(checker: Checker, check: Check, entry: Entry, result: Any) -> bool:
    """Return whether the check refuses a spoilt result. Once is enough for each form of result."""
    form = repr([(type(part), getattr(part, "dtype", "")) for _, part in parts(result)])
    if form not in checker.forms_that_can_fail:
        arrays = [*outputs.all_returned(result), *entry.outputs, *search(result).buffers]
        if can_fail(check, result, arrays):
            checker.forms_that_can_fail.add(form)
    return form in checker.forms_that_can_fail


def _record_call(entry: Entry, result: Any) -> None:
    """Record the launches of the watched call, its dtype and the memory that it needed."""
    entry.measured.launches = _distinct_launches(entry.watch)
    dtypes = [buffer.view.dtype for buffer in outputs.all_returned(result)]
    entry.dtype = next((dtype for dtype in dtypes if not is_integer(dtype)), None)
    entry.result_bytes = sum(buffer.view.nbytes for buffer in outputs.returned_on_device(result))
    if entry.measured.launches:
        entry.measured.extra_bytes = max(entry.watch.peak - entry.result_bytes, 0)
    entry.measured.function = _function_of(entry)


def _function_of(entry: Entry) -> str | None:
    """Name the function of a Module that it calls, or the one that it was made from."""
    names = [each.split()[1] for each in sorted(entry.watch.modules)]
    arguments = entry.work.args if isinstance(entry.work, functools.partial) else ()
    names = names or [each.__name__ for each in arguments if inspect.isfunction(each)]
    return ", ".join(dict.fromkeys(names)) or None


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
