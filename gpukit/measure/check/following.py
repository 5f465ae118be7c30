"""Checking each contender on other inputs, which its result must follow.

One that computes its result once and then returns copies passes any check of one set of inputs. So
the inputs are altered, and the result must change. If the answer can be had for the altered inputs
too, from a function or from the contender that the others are held to, it must be that answer.

A contender may rightly ignore an input, because it reads a form of it that the set-up prepared,
such as packed weights. So where results disagree, the inputs are altered one at a time, which
shows who reads what.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gpukit.device.current import current
from gpukit.measure.check.against import Against
from gpukit.measure.check.alterations import ALTERATIONS, HALVED, REVERSED, Change
from gpukit.measure.check.buffers import Buffer, names_of
from gpukit.measure.check.checker import Checker, complaint_of
from gpukit.measure.check.entry import Entry
from gpukit.measure.check.judging import WrongResult
from gpukit.measure.check.matching import Check, matches
from gpukit.measure.check.outputs import all_returned

MOST_TRIED_ALONE = 16  # With more inputs than this, a disagreement is not looked into.
MOST_BYTES_KEPT = 2**24
ROUGHLY = 0.05  # A rival that nobody named as the reference is agreed with to this rtol.


@dataclass
class Reference:
    """A reference gives the answer for any inputs, from a function or a contender."""

    checker: Checker
    against: Against
    contender: Entry | None
    _checks: list[tuple[Change | None, Check]] = field(default_factory=list)
    _bytes_kept: int = 0

    def ask(self, change: Change | None) -> tuple[Any, Any]:
        """Return the function's answer and the contender's result. Either may be None."""
        self.checker.start.restore(self.checker.start.shared, change=change)
        answer = self.against.function() if self.against.function else None
        return answer, self.contender and self.checker.run(self.contender, self.contender.work)

    def answer(self, change: Change) -> Any:
        answer, theirs = self.ask(change)
        return answer if self.against.function else theirs

    def check(self, change: Change | None) -> Check:
        if known := [check for made_for, check in self._checks if made_for == change]:
            return known[0]
        if self._bytes_kept > MOST_BYTES_KEPT:  # Each check has a copy of its answer.
            self._checks.clear()
            self._bytes_kept = 0
        answers = self.ask(change)
        self._bytes_kept += sum(buffer.view.nbytes for buffer in all_returned(answers))
        self._checks.append((change, self.against.check_from(*answers)))
        return self._checks[-1][1]


def check_on_other_inputs(
    checker: Checker, entries: Sequence[Entry], against: Against | None
) -> None:
    passed = [entry for entry in entries if entry.passed and entry.in_race]
    inputs = _inputs(checker, passed)
    for entry in passed:
        with entry.dropping_out_on_error():
            entry.follows = _change_that_it_follows(checker, entry, inputs)
    for entry in passed:
        if entry.checked:
            with entry.dropping_out_on_error():
                _require_that_it_follows(checker, entry, passed, inputs)

    named = against if against and against.follows_the_inputs else None
    reference = named and _reference(checker, entries, named)
    # If the check knows one answer only, one that keeps arrays is held to one that keeps none.
    rival = next((r for r in passed if r.checked and r.follows and not r.keeps_state), None)
    stand_in = rival and _reference(checker, passed, _roughly(rival.name))
    for entry in passed:
        is_the_answer = named and named.contender_is_the_answer and named.contender == entry.name
        if not (entry.checked and entry.follows) or is_the_answer:
            continue
        # The rougher alterations may make an input invalid, so they are for suspects alone.
        alterations = [HALVED, entry.follows.alteration] if entry.keeps_state else [HALVED]
        for change in (alteration.of(inputs) for alteration in dict.fromkeys(alterations)):
            with entry.dropping_out_on_error():
                if reference and entry.checked and change.buffers:
                    _require_agreement(checker, entry, reference, change, is_named=True)
                elif stand_in and entry.keeps_state and entry.checked and change.buffers:
                    _compare_with_a_rival(checker, entry, stand_in, change)


def _inputs(checker: Checker, entries: Sequence[Entry]) -> list[Buffer]:
    """Return the arrays that were there at the start and that nobody writes, or were declared."""
    start = checker.start
    written = {buffer for entry in entries for buffer in (*entry.written, *entry.outputs)}
    reachable = {buffer for entry in entries for buffer in entry.reach} | {*start.reference_reach}
    return [
        buffer
        for buffer in start.arrays
        if buffer.lies_within(start.inputs)
        or (buffer in reachable and not buffer.overlaps(written))
    ]


def _own_inputs(checker: Checker, entry: Entry, inputs: list[Buffer]) -> list[Buffer]:
    """An array that equals the result may be an old answer. It counts only if nothing else does."""
    reach = [*entry.reach, *checker.start.inputs]
    own = [buffer for buffer in inputs if buffer.can_be_altered and buffer.overlaps(reach)]
    return [buffer for buffer in own if not buffer.overlaps(entry.echoes)] or own


def _change_that_it_follows(checker: Checker, entry: Entry, inputs: list[Buffer]) -> Change | None:
    own = _own_inputs(checker, entry, inputs)
    for alteration in ALTERATIONS:
        change = alteration.of(own)
        if not change.buffers:
            continue
        try:
            if not checker.is_accepted(entry, checker.call(entry, change=change)):
                return change
        except Exception:  # It refuses the altered input, so it has looked at it.
            current().synchronize()  # After a device fault nobody can run, and this raises it.
            return change
    return None


def _require_that_it_follows(
    checker: Checker, entry: Entry, rivals: Sequence[Entry], inputs: list[Buffer]
) -> None:
    own = _own_inputs(checker, entry, inputs)
    remembered = [buffer for buffer in entry.echoes if buffer in entry.kept]
    computed_from = {
        buffer
        for rival in rivals
        if rival.follows
        for buffer in rival.follows.buffers
        if not buffer.overlaps(rival.echoes)
    }
    only_copies = own and all(buffer.overlaps(entry.echoes) for buffer in own)
    others_compute = computed_from and computed_from.isdisjoint(own)
    if (remembered and not entry.follows) or (only_copies and others_compute):
        source = names_of(remembered or own)
        raise WrongResult(f"it does not follow its input: its result is a copy of {source}")
    if remembered:
        entry.leave_unchecked(f"it returns what it kept in {names_of(remembered)}")
    if entry.follows or entry.has_fixed_arrays:
        return
    if ignored := computed_from.intersection(own):
        raise WrongResult(
            f"it does not follow its input: its result stays the same when {names_of(ignored)} "
            "changes"
        )
    if own:
        entry.leave_unchecked(f"its result stays the same when {names_of(own)} changes")
    elif computed_from:
        entry.leave_unchecked("none of its inputs was found, so none could be changed: use inputs=")


def _reference(checker: Checker, entries: Sequence[Entry], against: Against) -> Reference | None:
    named = next((entry for entry in entries if entry.name == against.contender), None)
    if named and not (named.in_race and named.follows):
        return None
    return Reference(checker, against, named)


def _compare_with_a_rival(
    checker: Checker, entry: Entry, reference: Reference, change: Change
) -> None:
    if not _disagreement(checker, entry, reference, None):
        _require_agreement(checker, entry, reference, change, is_named=False)


def _roughly(name: str) -> Against:
    return Against(lambda _, theirs: matches(theirs, rtol=ROUGHLY), name, None, True)


def _disagreement(
    checker: Checker, entry: Entry, reference: Reference, change: Change | None
) -> str:
    try:
        return complaint_of(reference.check(change), checker.call(entry, change=change))
    except Exception:  # One of the two refuses the altered input.
        current().synchronize()
        return "" if change else "they cannot be compared"


def _require_agreement(
    checker: Checker, entry: Entry, reference: Reference, change: Change, is_named: bool
) -> None:
    if not (complaint := _disagreement(checker, entry, reference, change)):
        return
    complaint = f"with {names_of(change.buffers)} {change.alteration.done}, {complaint}"
    if len(change.buffers) > MOST_TRIED_ALONE:
        return entry.leave_unchecked(complaint)

    original = reference.check(None)
    alone = {buffer: change.alteration.of([buffer]) for buffer in change.buffers}
    theirs = {b for b in alone if complaint_of(original, reference.answer(alone[b]))}
    if not theirs:  # The answer may be one that scaling leaves as it is.
        theirs = {b for b in alone if complaint_of(original, reference.answer(REVERSED.of([b])))}
    mine = {b for b in alone if complaint_of(original, checker.call(entry, change=alone[b]))}
    if not theirs:  # The reference reads arrays that were not found, and gave its old answer.
        return None
    if mine == theirs and is_named and change.alteration is HALVED:
        reversal = REVERSED.of(theirs)
        moves = complaint_of(original, reference.answer(reversal))
        if (
            moves
            and not entry.keeps_state
            and not _disagreement(checker, entry, reference, reversal)
        ):
            return entry.leave_unchecked(
                f"{complaint}. If it may assume their scale, as of probabilities, check it against "
                "a fixed answer"
            )
        raise WrongResult(f"it does not follow its input: {complaint}")
    if entry.keeps_state:
        kept = names_of(entry.kept)
        return entry.leave_unchecked(
            f"{complaint}. It keeps {kept} from its first call: "
            "if that is meant, make it in the set-up"
        )
    if all(_disagreement(checker, entry, reference, alone[buffer]) for buffer in mine & theirs):
        return entry.leave_unchecked(f"{complaint}. That may be because the inputs belong together")
    if ignored := theirs - mine:
        entry.add_note(f"it does not read {names_of(ignored)}, as the reference does")
