"""The referee, which decides whether each contender is right, wrong, failed or unchecked.

Take three ways to double ``x``, where ``y`` still holds the answer from an earlier run::

    contenders = {
        "whole": lambda x, y: double(x, out=y),
        "half": lambda x, y: double(x, out=y, count=x.size // 2),
        "cached": lambda x, y: answer.copy(),
    }
    gpukit.race(contenders, args=(x, y), check=gpukit.matches(2 * x.get()))

A plain comparison would pass all three. But "half" is wrong, because ``y`` is first poisoned, which
means filled with NaN, and half of that is still there. And "cached" is wrong, because its result
stays the same when the copy of ``x`` is scaled.
"""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Protocol

from gpukit.check import judging, tolerance
from gpukit.check.answer import Answer, Callee, Excused, attempt
from gpukit.check.entry import Doubt, Entry, Raised, WrongResult, one_line
from gpukit.check.harness.arguments import AS_GIVEN, Variation
from gpukit.check.harness.contender import CallResult, Contender, contenders_of
from gpukit.check.harness.parts import Signature, buffers_in, parts_of
from gpukit.check.harness.snapshot import RaceState
from gpukit.check.matching import Against, Inconclusive, Matcher, Unwritten, matches
from gpukit.check.other_inputs import OtherInputs
from gpukit.check.tolerance import Tolerances
from gpukit.check.trial import Trial
from gpukit.check.updates import compare_updates
from gpukit.check.warm_up import warm_up
from gpukit.device.arrays import view_of
from gpukit.device.buffers import names_of

# This ends each message about a contender that changes its input without saying so.
HOW_TO_DECLARE = "If that is meant, declare it with inputs= or reset="
_CANNOT_FAIL: Doubt = "no_check", "the check also passes a spoilt result"
MAX_EXPOSED = 4  # At most this many rivals are called after one that changes their input.


class AnyContender(Callee, Protocol):
    """A race asks this of every contender, be it of this process or of another."""

    check: Any

    @property
    def described_inputs(self) -> str: ...

    def call_in_dirty_memory(self) -> CallResult: ...

    def runner(self, make: Callable[..., Any], graph: bool, wall: bool) -> Any:
        """Return what takes its samples, which is made in the process that the work runs in."""

    def check_again(self, work: Any) -> None: ...


class Remote(AnyContender, Protocol):
    """One in another process takes these steps by itself, which local ones take together."""

    def warm_up(self, answer_is_fixed: bool) -> None: ...

    def require_same_inputs(self, rivals: Sequence[Any]) -> None: ...

    def record_kernels(self, cold: bool, with_counters: bool, workers: int) -> None: ...


class Referee:
    """A referee serves one race. ``remote`` are its contenders in other processes."""

    def __init__(self, state: RaceState, trial: Trial, remote: Sequence[Remote] = ()) -> None:
        self.state = state
        self.local = contenders_of(state, trial.contenders)
        check = trial.check
        self.everyone: list[AnyContender] = [*self.local, *remote]
        self.remote = remote
        # An ``Against`` waits for its answer. ``_check`` becomes the real check once that is known.
        self._check = matches(check) if isinstance(check, str) else check
        self._against = against = self._check if isinstance(self._check, Against) else None
        # The check names this contender: as the reference, or in ``as_well_as``.
        name = against and against.contender
        self._named = next((each for each in self.everyone if each.entry.name == name), None)
        # This gives the answer: a contender or a function.
        self._reference: AnyContender | None = None
        if against and callable(against.expected) and not isinstance(against.expected, Matcher):
            with_args = bool(state.arguments.values) and _has_parameters(against.expected)
            self._reference = Contender(state, Entry("the check"), against.expected, with_args)
        elif against and isinstance(against.expected, str):
            self._reference = self._named
        self.answer_is_fixed = self._check is not None and self._reference is None
        self._answers: dict[Variation, Answer] = {}
        self._why_no_check = "there is no check"
        self._errors: dict[str, float | None] = {}  # A check may be slow, so it is asked once.
        self._can_fail: dict[str, bool] = {}
        self.first: dict[Entry, Signature] = {}

    @property
    def remaining(self) -> list[Contender]:
        """Return the contenders of this process that are still in the race."""
        return [each for each in self.local if each.entry.in_race]

    def check(self) -> None:
        """Check every contender before it is timed, which also warms it up."""
        order = sorted(self.everyone, key=lambda each: each is not self._named)
        warm_up([each for each in order if isinstance(each, Contender)], self.answer_is_fixed)
        for remote in self.remote:
            remote.warm_up(self.answer_is_fixed)
        self._ask_for_the_answer()
        for each in order:
            if each.entry.in_race:
                with each.entry.dropping_out_on_error():
                    self._check_first_result(each)
            if each is self._named and each is self._reference and not each.entry.passed:
                self._check = self._reference = None
                self._why_no_check = f"{each.entry.name} gave nothing to compare with"
        for each in self.remaining:
            with each.entry.dropping_out_on_error():
                self._check_input_changes(each)
        self._compare_updates()
        OtherInputs(self, self._reference).check([each for each in order if each.entry.checked])
        judging.add_notes(self.local, [each.entry for each in self.everyone])
        for remote in self.remote:
            remote.require_same_inputs(self.remote)

    def _ask_for_the_answer(self) -> None:
        if not (against := self._against) or isinstance(against.expected, str):
            return
        self._check = against.expected
        if isinstance(function := self._reference, Contender):
            try:
                outcome = function.call()
            except Raised as raised:
                raise raised.error from None
            function.writes = set(self.state.dirty or ())
            function.entry.uses_rng = self.state.snapshot.drew()
            self._check = self._answer_from(outcome, AS_GIVEN)

    def _answer_from(self, outcome: CallResult, variation: Variation) -> Answer:
        assert self._against and self._reference
        answer = Answer(self._reference, outcome, self._against.given, variation)
        answer.is_a_contender = self._reference is self._named
        if isinstance(self._reference, Contender):
            answer.inputs = self._reference.reads
        # Each has a copy of its arrays, so only the given inputs' and the latest are kept.
        self._answers = {key: each for key, each in self._answers.items() if key == AS_GIVEN}
        self._answers[variation] = answer
        return answer

    def answer_for(self, variation: Variation) -> Answer | None:
        """Return None if the reference refuses these inputs."""
        assert self._reference
        if variation not in self._answers and (outcome := attempt(self._reference, variation)):
            answer = self._answer_from(outcome, variation)
            if self._named and self._named is not self._reference:
                self._allow_as_much_as(attempt(self._named, variation), answer)
        return self._answers.get(variation)

    @staticmethod
    def _allow_as_much_as(theirs: CallResult | None, matcher: Matcher) -> None:
        with suppress(AssertionError):
            for name, part in (matcher.paired(theirs.returned) if theirs else {}).items():
                view = view_of(part, "result")
                matcher.rivals[name] = tolerance.rivals_standard(matcher.wanted[name], view)

    def judge(self, callee: Callee, outcome: CallResult, is_first: bool = True) -> float | None:
        """Return the error that the check measured, or raise AssertionError."""
        assert self._check
        if isinstance(self._check, Answer):
            return self._check.judge(callee, outcome, is_first)
        key = repr(outcome.signature)
        if key not in self._errors or not outcome.signature:
            self._errors[key] = judging.ask(self._check, outcome.returned)
        return self._errors[key]

    def _check_first_result(self, contender: AnyContender) -> None:
        entry = contender.entry
        outcome = contender.call_in_dirty_memory()
        self.first[entry] = outcome.signature
        if not self._check:
            return entry.leave_unchecked("no_check", self._why_no_check)
        is_blank = judging.is_blank(parts_of(outcome.returned) | outcome.left)
        if contender is self._reference:
            if doubt := self._take_as_the_answer(contender, outcome):
                return entry.leave_unchecked(*doubt)
        elif not self._judge_first_result(contender, outcome):
            return None
        entry.passed = entry.checked = True
        contender.check = lambda outcome: self._judge_later_result(contender, outcome)
        if entry.is_idle and contender is not self._reference:
            why = f"it returns {entry.unwritten} without filling it. {HOW_TO_DECLARE}"
            raise WrongResult("unwritten", why)
        if is_blank:
            why = "its result is all zeros, NaN or infinities, which doing nothing could give too"
            entry.doubt = "blank", why
        elif entry.unwritten:
            why = (
                f"it returns {entry.unwritten} unchanged: if that is no input, name it in outputs="
            )
            entry.doubt = "unwritten", why
        if entry.doubt:
            entry.leave_unchecked(*entry.doubt)
        entry.is_reference = contender is self._reference

    def _take_as_the_answer(self, reference: AnyContender, outcome: CallResult) -> Doubt | None:
        """Make the check from the reference's result, or say why that cannot be one."""
        if any(map(judging.holds_poison, buffers_in(parts_of(outcome.returned)))):
            return "unwritten", "it leaves a part of its result unwritten"
        answer = self._answer_from(outcome, AS_GIVEN)
        or_args = "" if self.state.arguments.values else ", or args="
        if not answer.wanted:
            return "no_check", f"it returns nothing to compare: give it a result{or_args}"
        again = reference.call()
        reference.entry.repeats = again.signature == outcome.signature
        if not reference.entry.repeats:
            try:
                assert answer.is_near(answer.views_of(again))
            except AssertionError:
                remedy = f"give reset= for its state{or_args}"
                return "varies", f"its result differs from call to call: {remedy}"
            answer.measure_rounding()
        self._check = answer
        if not (answer.given.are_default or self._check_can_fail(reference, reference.call())):
            return _CANNOT_FAIL
        return None

    def _judge_first_result(self, contender: AnyContender, outcome: CallResult) -> bool:
        """Return whether it passes a check that can fail. Raise WrongResult if it is wrong."""
        entry, check = contender.entry, self._check
        if contender is self._named and isinstance(check, Matcher):
            self._allow_as_much_as(outcome, check)
        try:
            entry.error = self.judge(contender, outcome)
        except Excused as how:
            entry.is_excused = True
            entry.add_note(str(how))
        except Inconclusive as doubt:
            entry.leave_unchecked("inconclusive", str(doubt))
            return False
        except AssertionError as refusal:
            sentences = (
                one_line(refusal) or "the check failed",
                self._cause(contender, outcome, refusal),
            )
            raise WrongResult("mismatch", ". ".join(filter(None, sentences))) from None
        if (isinstance(check, Matcher) and check.given.are_default) or self._check_can_fail(
            contender, outcome
        ):
            return True
        entry.leave_unchecked(*_CANNOT_FAIL)
        if entry.error is not None:
            entry.add_note(f"it measured an error of {entry.error:g}")
        return False

    def _cause(self, contender: AnyContender, outcome: CallResult, refusal: AssertionError) -> str:
        if (again := attempt(contender, AS_GIVEN)) and again.signature != outcome.signature:
            with suppress(AssertionError):
                self.judge(contender, again)
                return "It reads memory that it has not written, or relies on its threads' order"
        if not isinstance(contender, Contender):
            return ""
        if own := [each for each in contender.reach if each.overlaps(self.state.originals)]:
            return f"It can reach your own {names_of(own)}, beside the copy that it is given"
        if contender.outputs and isinstance(refusal, Unwritten):
            outputs = names_of(contender.outputs)
            return f"It reads {outputs} or leaves a part unwritten. {HOW_TO_DECLARE}"
        return ""

    def _check_can_fail(self, contender: AnyContender, outcome: CallResult) -> bool:
        """Once is enough for each form of result."""
        assert self._check
        form = repr([type(outcome.returned), *(mark[:2] for mark in outcome.signature.values())])
        if form not in self._can_fail:
            if not parts_of(outcome.returned):  # The check reads what the call wrote.
                self.state.restore()
            outputs = contender.outputs if isinstance(contender, Contender) else []
            self.state.dirty = None
            self._can_fail[form] = judging.can_fail(self._check, outcome.returned, outputs)
        return self._can_fail[form]

    def _judge_later_result(self, contender: AnyContender, outcome: CallResult) -> None:
        entry = contender.entry
        try:
            self.judge(contender, outcome, is_first=False)
        except AssertionError as refusal:
            if not (isinstance(refusal, Inconclusive) or contender is self._reference):
                raise WrongResult("varies", one_line(refusal) or "the check failed") from None
            if entry.checked and not entry.is_excused:
                entry.leave_unchecked("varies", f"when called again, {one_line(refusal)}")

    def _check_input_changes(self, suspect: Contender) -> None:
        """A closure is wrong if it changes a rival's input, which the reference leaves alone."""
        state = self.state
        meant = [*suspect.outputs, *state.inputs, *state.snapshot.state]
        changed = [buffer for buffer in suspect.writes if not buffer.overlaps(meant)]
        if not changed:
            return
        harmless = [*suspect.returns.values(), *state.private]
        harmless += self._named.writes if isinstance(self._named, Contender) else []
        noted = []
        for rival in [each for each in self.remaining if each is not suspect][:MAX_EXPOSED]:
            exposed = [buffer for buffer in changed if buffer.overlaps(rival.reads)]
            noted += exposed
            hidden = [buffer for buffer in exposed if not buffer.overlaps(harmless)]
            if hidden and rival.entry in self.first:
                after = rival.call_after(suspect)
                is_harmed = after is None or after.signature != self.first[rival.entry]
                if is_harmed and rival.call().signature == self.first[rival.entry]:
                    cause = f"it changes {names_of(hidden)}, which {rival.entry.name} reads"
                    raise WrongResult("changes_input", f"{cause}. {HOW_TO_DECLARE}")
        if noted:
            suspect.entry.add_note(f"it changes {names_of(noted)}, which is restored for rivals")

    def _compare_updates(self) -> None:
        reference = self._reference
        if self._against and isinstance(reference, Contender) and reference.entry.in_race:
            rivals = [c for c in self.remaining if c.entry.checked and c is not reference]
            compare_updates(reference, rivals, Tolerances(rtol=self._against.given.rtol))

    def check_again(self, works: dict[AnyContender, Any]) -> bool:
        """Check the contenders after the timing, and return whether their samples can be kept.

        ``works`` has each in the form that was timed, which may be a graph. The samples cannot be
        kept if an array has changed that no earlier check saw change: it was not restored.
        """
        state = self.state
        state.find_new_changes()
        was_disturbed, state.disturbed = state.disturbed, False
        for contender, work in works.items():
            if contender.entry.in_race:
                with contender.entry.dropping_out_on_error():
                    contender.check_again(work)
                    if was_disturbed and isinstance(contender, Contender):
                        contender.call()
                        contender.writes |= state.dirty or set()
        for suspect in self.remaining if was_disturbed else ():
            with suspect.entry.dropping_out_on_error():
                self._check_input_changes(suspect)
        return not was_disturbed


@contextmanager
def run_checks(trial: Trial) -> Iterator[Referee]:
    """Check every contender. After the block, the user's program is as it was."""
    local = {name: work for name, work in trial.contenders.items() if name not in trial.remote}
    rest = dataclasses.replace(trial, contenders=local)
    with trial.start_remote() as remote, RaceState(rest) as state:
        referee = Referee(state, rest, remote)
        try:
            referee.check()
            yield referee
        finally:
            for each in referee.everyone:  # Break the reference cycle, to free memory at once.
                each.check = None


def _has_parameters(function: Any) -> bool:
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(function).parameters.values()
        return any(
            each.kind <= each.VAR_POSITIONAL and each.default is each.empty for each in parameters
        )
    return True
