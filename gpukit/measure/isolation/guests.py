"""Taking isolated contenders through a race. Each is a guest of the process that holds it."""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from gpukit.errors import GpukitError
from gpukit.measure.check.against import Against
from gpukit.measure.check.checker import complaint_of
from gpukit.measure.check.entry import Entry
from gpukit.measure.check.judging import WrongResult, judge
from gpukit.measure.check.matching import Check, matches
from gpukit.measure.check.remarks import note_precision
from gpukit.measure.check.trial import Trial
from gpukit.measure.isolation import building
from gpukit.measure.isolation.link import Link, Lost
from gpukit.measure.isolation.parcels import Receiver
from gpukit.measure.isolation.sameness import Input, require_same
from gpukit.measure.isolation.side import Call

# Two processes can differ by 0.5 µs in the time of the same work, however long they are sampled.
# Intervals allow for that.
BETWEEN_PROCESSES_US = 0.75
MOST_TRIED_ALONE = 8


class Guest:
    """A guest stands for one isolated contender. To the sampling it is a runner like any other."""

    def __init__(self, name: str, call: Call) -> None:
        self.call = call
        self.entry = Entry(name, call)
        self.link: Link | None = None
        self.check: Check | None = None
        self.against: Against | None = None  # If this is set, the guest's result makes the check.
        self.inputs: list[Input] | None = None
        self.follows = False
        self.declared: tuple[int | None, float | None] = None, None  # These are nbytes and flops.
        self.nbytes = 0  # Its inputs and its result have this many bytes.
        self.described = ""
        self.remarks = ""  # These come from the race's process, and the worker does not know them.
        self.receiver = Receiver()

    @property
    def wall_us(self) -> float:
        return self.entry.measured.wall_us or 0

    @contextmanager
    def dropping_out_if_lost(self) -> Iterator[None]:
        try:
            yield
        except Lost as lost:
            self.entry.drop_out(lost.dropout, str(lost))

    def ask(self, request: str, *arguments: Any) -> Any:
        """Make a request, unless it has left the race. Return None if there is no answer."""
        if self.entry.in_race and self.link:
            with self.dropping_out_if_lost():
                answer = self.link.ask(request, *arguments, consult=self._consult)
                self._mirror(self.link.state)
                return answer
        return None

    def sample(self, cold: bool) -> float:
        return self.ask("run", "sample", cold) or math.nan

    def sample_with_host(self, cold: bool) -> float:
        return self.ask("run", "sample_with_host", cold) or math.nan

    def take_turn(self, cold: bool) -> float:
        return self.ask("run", "take_turn", cold) or math.nan

    def holds_the_cap(self) -> bool:
        return bool(self.ask("run", "holds_the_cap"))

    def time_eager_call(self) -> None:
        self.ask("run", "time_eager_call")

    def be_checked(self, check: Check | None, why_none: str = "") -> None:
        self.check = check
        role = "reference" if self.against else "checked" if check else "unchecked"
        if found := self.ask("check", self.entry.name, role):
            self.inputs, self.follows, self.nbytes, self.described = found
        if why_none and role == "unchecked" and self.entry.in_race:
            self.entry.note = why_none

    def result_with_inputs_halved(self, fingerprint: int | None = None) -> Any:
        return self.receiver.unpack(self.ask("result_with_inputs_halved", fingerprint))

    def _mirror(self, state: dict[str, Any]) -> None:
        """Take over what the worker has learnt since its last answer, and keep what we have."""
        entry = self.entry
        if not state:
            return
        if state["dropout"]:
            return entry.drop_out(state["dropout"], state["note"])
        ours, entry.measured = entry.measured, state["measured"]
        entry.measured.function = str(self.call.side)
        entry.measured.samples = ours.samples
        entry.measured.samples_with_host = ours.samples_with_host
        entry.measured.doubt = entry.measured.doubt or ours.doubt
        entry.measured.tick += BETWEEN_PROCESSES_US
        if self.inputs is None:
            for name in ("passed", "checked", "error", "dtype"):
                setattr(entry, name, state[name])
        if added := state["note"].removeprefix(self.remarks).removeprefix("; "):
            entry.add_note(added)
        self.remarks = state["note"]

    def _consult(self, question: str, packed: Any) -> tuple[str, Any]:
        result = self.receiver.unpack(packed)
        if question == "reference" and self.against:
            answer = self.against.function() if self.against.function else None
            self.check = self.against.check_from(answer, result)
            return "passed", None
        assert self.check
        try:
            return "passed", judge(self.check, result)
        except WrongResult as wrong:
            return "wrong", str(wrong)
        except GpukitError as error:
            return "raised", str(error)


class Guests(list[Guest]):
    """These are a race's guests, of which there may be none."""

    def trial_for_the_rest(self, trial: Trial) -> Trial:
        """Return the trial without the guests. If one of them is the reference, check it now."""
        check = matches(trial.check) if isinstance(trial.check, str) else trial.check
        self._against = check if isinstance(check, Against) else None
        name = self._against and self._against.contender
        self._reference = next((guest for guest in self if guest.entry.name == name), None)
        if reference := self._reference:
            reference.against = self._against
            reference.be_checked(None)
            check = reference.check if reference.entry.passed else None
        self._why_none = f"{name} gave nothing to compare with" if name else ""
        rest = {name: work for name, work in trial.contenders.items() if not isinstance(work, Call)}
        return dataclasses.replace(trial, contenders=rest, check=check)

    def check(self, check: Check | None) -> None:
        for guest in self:
            if guest is not self._reference:
                guest.be_checked(check, self._why_none)
        self._require_same_inputs()
        reference = self._reference
        if reference and reference.entry.passed and self._against:
            for guest in self if self._against.contender_is_the_answer else ():
                if guest is not reference and guest.entry.passed and reference.follows:
                    _check_on_other_inputs(guest, reference, self._against)
        note_precision([guest.entry for guest in self if guest.entry.in_race])

    def _require_same_inputs(self) -> None:
        known = [(guest.entry, guest.inputs) for guest in self if guest.inputs is not None]
        for entry, inputs in known[1:]:
            first, first_inputs = known[0]
            agree = first.passed and entry.passed
            is_shown = require_same((first.name, entry.name), first_inputs, inputs, agree)
            if not is_shown and entry.checked:
                entry.leave_unchecked(f"no input was found that shows it got what {first.name} did")

    def amounts(self, trial: Trial) -> tuple[int | None, float | None]:
        """Return the bytes and the arithmetic. Undeclared bytes are those of inputs and result."""
        declared = [(trial.nbytes, trial.flops), *(guest.declared for guest in self)]
        nbytes, flops = (next(filter(None, each), None) for each in zip(*declared, strict=True))
        counted = [guest.nbytes for guest in self if guest.entry.in_race and guest.nbytes]
        return nbytes or min(counted, default=None), flops

    def declares_bytes(self, trial: Trial) -> bool:
        return bool(trial.nbytes) or any(guest.declared[0] for guest in self)

    def described_inputs(self) -> str:
        return next((guest.described for guest in self if guest.described), "")

    def choose_methods(self, trial: Trial) -> None:
        for guest in self:
            chosen = (guest.entry.name in trial.named(option) for option in ("graph", "wall"))
            guest.ask("choose_method", *chosen)

    def ask_each(self, request: str, *arguments: Any) -> None:
        for guest in self:
            guest.ask(request, *arguments)


def _check_on_other_inputs(guest: Guest, reference: Guest, against: Against) -> None:
    """Its own referee has seen whether its result changes. Here that is held to the reference's."""

    def disagreement(fingerprint: int | None = None) -> str:
        theirs = reference.result_with_inputs_halved(fingerprint)
        check = theirs is not None and against.check_from(None, theirs)
        mine = guest.result_with_inputs_halved(fingerprint)
        return complaint_of(check, mine) if check and mine is not None else ""

    entry = guest.entry
    if not guest.follows:
        why = f"its result stays the same when that of {reference.entry.name} changes"
        return entry.drop_out("wrong", f"it does not follow its input: {why}")
    if not (entry.checked and (complaint := disagreement())):
        return
    complaint = f"with the inputs halved, {complaint}"
    inputs = [each.fingerprint for each in guest.inputs or () if not each.is_written]
    if len(inputs) <= MOST_TRIED_ALONE and all(map(disagreement, inputs)):
        return entry.drop_out("wrong", f"it does not follow its input: {complaint}")
    entry.leave_unchecked(f"{complaint}. That may be because the inputs belong together")


@contextmanager
def inviting(trial: Trial) -> Iterator[Guests]:
    """Build each isolated contender's revision, and have its process make the inputs."""
    calls = {name: work for name, work in trial.contenders.items() if isinstance(work, Call)}
    if (
        calls
        and len(calls) == len(trial.contenders)
        and (trial.inputs or trial.outputs or trial.reset)
    ):
        raise ValueError(
            "an isolated function declares inputs, outputs and reset by returning a Trial"
        )
    guests = Guests(Guest(name, call) for name, call in calls.items())
    sides = dict.fromkeys(call.side for call in calls.values())
    building.finish([build for side in sides if (build := side.build())])
    with ExitStack() as stack:
        for guest in guests:
            with guest.dropping_out_if_lost():
                guest.link = guest.call.side.borrow()
                stack.push(_seeing_off(guest))
                guest.link.send("prepare", guest.call.arguments)
        for guest in guests:
            if guest.entry.in_race and guest.link:
                with guest.dropping_out_if_lost():
                    guest.declared = guest.link.wait()
        yield guests


def _seeing_off(guest: Guest) -> Any:
    def see_off(interrupted: Any, *_: Any) -> None:
        assert guest.link
        if interrupted:
            guest.link.stop()
        with suppress(Lost):
            guest.call.side.give_back(guest.link)

    return see_off
