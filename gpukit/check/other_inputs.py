"""Checking each contender on other values of its arguments, which its result must follow.

One that computes its result once and then returns copies passes any check of one set of inputs. So
gpukit's copy of the arguments is altered, and the result must change. If the reference can be asked
about the altered inputs too, it must be that answer.

A contender may rightly ignore an argument, because it reads a form of it that the set-up prepared,
such as packed weights. So where results disagree, the arguments are altered one at a time.
"""

from collections.abc import Sequence
from typing import Protocol

from gpukit.check.answer import Answer, Callee, Excused, attempt
from gpukit.check.entry import Entry, WrongResult, one_line
from gpukit.check.harness.arguments import AS_GIVEN, Variation
from gpukit.check.harness.contender import CallResult
from gpukit.check.harness.parts import Signature
from gpukit.check.matching import Inconclusive
from gpukit.check.tolerance import Tolerances

MAX_RIVALS = 3  # So many run straight before each contender. The rest have done so earlier.
ROUGHLY = Tolerances(rtol=0.05)  # A rival that nobody named as the reference is agreed with so.
ANOTHER_SEED = "made from another seed"  # This alteration is an isolated closure's only one.
_SCALED = Variation("scaled")
_REVERSED = Variation("reversed")


class Judge(Protocol):
    first: dict[Entry, Signature]  # Each contender's result on the given inputs had these bits.

    def judge(self, callee: Callee, outcome: CallResult, is_first: bool = True) -> float | None: ...

    def answer_for(self, variation: Variation) -> Answer | None: ...


class OtherInputs:
    def __init__(self, referee: Judge, reference: Callee | None) -> None:
        self._referee = referee
        self._reference = reference
        self._follows: dict[Callee, Variation] = {}  # This variation changes each one's result.

    def check(self, contenders: Sequence[Callee]) -> None:
        for each in contenders:
            with each.entry.dropping_out_on_error():
                ways = map(Variation, each.entry.alterable)
                if variation := next((way for way in ways if self._moves(each, way)), None):
                    self._follows[each] = variation
        for each in contenders:
            if each.entry.checked:
                with each.entry.dropping_out_on_error():
                    self._require_that_it_follows(each)
        self._check_after_rivals([each for each in contenders if each.entry.in_race])

    def _moves(self, callee: Callee, variation: Variation) -> bool:
        """One that refuses the altered input has looked at it."""
        outcome = attempt(callee, variation)
        return not outcome or outcome.signature != self._referee.first[callee.entry]

    def _complaint(self, callee: Callee, variation: Variation) -> AssertionError | None:
        """Return what the check for the given inputs has against this call."""
        try:
            if outcome := attempt(callee, variation):
                self._referee.judge(callee, outcome, is_first=False)
        except AssertionError as refusal:
            return (
                None if isinstance(refusal, Inconclusive) and callee.entry.is_excused else refusal
            )
        return None

    def _require_that_it_follows(self, contender: Callee) -> None:
        entry, reference = contender.entry, self._reference
        if not entry.alterable:
            return entry.add_note("on these inputs")
        rivals = [each for each in self._follows if each.entry.alterable == entry.alterable]
        if reference and (reference.entry.alterable != entry.alterable or reference.entry.dropout):
            reference = None
        if contender not in self._follows:
            return self._judge_unmoved(contender, rivals[:MAX_RIVALS], reference)
        variation = Variation(next(iter(entry.alterable)))
        if variation.alteration not in ("scaled", ANOTHER_SEED) or contender is reference:
            return None  # The rougher alterations may make an input invalid.
        if reference:
            if refusal := self._disagreement(contender, variation):
                self._explain(contender, reference, variation, refusal)
        elif entry.keeps and (rival := next((r for r in rivals if not r.entry.keeps), None)):
            agrees = [_agree(contender, rival, each) for each in (AS_GIVEN, variation)]
            if agrees == [True, False]:
                entry.leave_unchecked(
                    "stale_memory", f"it differs from a rival on other inputs{_keeps(entry)}"
                )

    def _judge_unmoved(
        self, contender: Callee, rivals: list[Callee], reference: Callee | None
    ) -> None:
        """Its result never changed. That is wrong if somebody else's did."""
        entry = contender.entry
        witnesses = [(each, self._follows[each]) for each in rivals]
        if reference and reference is not contender:
            witnesses += [(reference, Variation(way)) for way in entry.alterable]
        for witness, variation in witnesses:
            if self._complaint(witness, variation):
                how = f"{_with(entry, variation)}, its result stays the same"
                raise WrongResult("ignores_input", f"it does not follow its input: {how}")
        if reference or ANOTHER_SEED in entry.alterable:  # As the gradient of a sum, it need not.
            return entry.add_note("on these inputs")
        return entry.leave_unchecked(
            "ignores_input", "its result stays the same when its arguments change"
        )

    def _disagreement(self, contender: Callee, variation: Variation) -> AssertionError | None:
        answer = self._referee.answer_for(variation)
        try:
            if answer and (outcome := attempt(contender, variation)):
                answer.judge(contender, outcome)
        except Excused:
            return None
        except AssertionError as refusal:
            return refusal
        return None

    def _explain(
        self, contender: Callee, reference: Callee, variation: Variation, refusal: AssertionError
    ) -> None:
        entry = contender.entry
        complaint = f"{_with(entry, variation)}, {one_line(refusal)}"
        names = entry.alterable[variation.alteration]
        alone = {name: variation._replace(only=name) for name in names}
        mine, theirs = (
            {name for name in names if self._complaint(each, alone[name])}
            for each in (contender, reference)
        )
        if entry.keeps:
            return entry.leave_unchecked("stale_memory", f"{complaint}{_keeps(entry)}")
        # What is written is an output, and what it held is an old answer and no prepared form.
        written = set().union(*(each.entry.written_args for each in self._follows))
        has_another_form = bool(mine - theirs) or entry.has_own_arrays
        if old := ", ".join(f"`{name}`" for name in sorted((mine - theirs) & written)):
            raise WrongResult(
                "stale_memory", f"it relies on what its output {old} held: {complaint}"
            )
        if mine and theirs - mine and has_another_form:
            ignored = ", ".join(f"`{name}`" for name in sorted(theirs - mine))
            return entry.add_note(f"it does not read {ignored}, as the reference does")
        if isinstance(refusal, Inconclusive):
            return entry.leave_unchecked("inconclusive", complaint)
        belong_together = mine == theirs and len(mine) > 1
        if belong_together or (
            variation == _SCALED and self._agrees_reversed(contender, reference)
        ):
            return entry.leave_unchecked(
                "inconclusive",
                f"{complaint}. If it may assume their scale, as of probabilities, or that they "
                "belong together, check it against a fixed answer",
            )
        raise WrongResult("ignores_input", f"it does not follow its input: {complaint}")

    def _agrees_reversed(self, contender: Callee, reference: Callee) -> bool:
        moves = self._complaint(reference, _REVERSED)
        return bool(moves) and not self._disagreement(contender, _REVERSED)

    def _check_after_rivals(self, contenders: Sequence[Callee]) -> None:
        """Make sure that nobody passes with an answer that a rival has left in memory.

        Not all memory can be poisoned: a library may have a pool of its own. But a rival that runs
        on altered inputs leaves a wrong answer wherever it would have left the right one.
        """
        followers = [
            c for c in contenders if c in self._follows and ANOTHER_SEED not in c.entry.alterable
        ]
        the_rest = followers[MAX_RIVALS:]
        for rival in the_rest:
            attempt(rival, self._follows[rival])
        for contender in contenders if len(contenders) > 1 else ():
            rivals = [each for each in followers if each is not contender][:MAX_RIVALS]
            with contender.entry.dropping_out_on_error():
                for rival in rivals:
                    attempt(rival, self._follows[rival])
                is_tried = rivals and contender is not self._reference
                complaint = self._complaint(contender, AS_GIVEN) if is_tried else None
                if complaint and not isinstance(complaint, Inconclusive):
                    raise WrongResult(
                        "stale_memory",
                        f"it may rely on what a rival leaves in memory: "
                        f"when called again, {one_line(complaint)}",
                    )
                if contender in the_rest:  # Its own check has just left the right answer again.
                    attempt(contender, self._follows[contender])


def _agree(contender: Callee, rival: Callee, variation: Variation) -> bool:
    try:
        theirs = attempt(rival, variation)
        answer = theirs and Answer(rival, theirs, ROUGHLY, variation)
        if answer and (mine := attempt(contender, variation)):
            answer.judge(contender, mine)
    except AssertionError:
        return False
    return True


def _with(entry: Entry, variation: Variation) -> str:
    names = ", ".join(f"`{name}`" for name in entry.alterable[variation.alteration][:3])
    return f"with {names or 'its inputs'} {variation.alteration}"


def _keeps(entry: Entry) -> str:
    return f". It keeps {entry.keeps} from its first call: if that is meant, make it in the set-up"
