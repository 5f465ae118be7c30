"""Taking isolated contenders through a race. Each is a guest of the process that holds it."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from gpukit.backends import doctor
from gpukit.errors import GpukitError, UsageError
from gpukit.measure.entry import Entry, Lost, Raised, WrongResult
from gpukit.measure.harness.arguments import AS_GIVEN, Variation
from gpukit.measure.harness.contender import Outcome
from gpukit.measure.isolation import building
from gpukit.measure.isolation.link import Link
from gpukit.measure.isolation.parcels import Receiver
from gpukit.measure.isolation.sameness import Input, require_same
from gpukit.measure.isolation.side import Call
from gpukit.measure.timer import on_gpu
from gpukit.measure.trial import Trial

# Two processes can differ by 0.5 µs in the time of the same work, however long they are sampled.
# Intervals allow for that.
BETWEEN_PROCESSES_US = 0.75


class Guest:
    """A guest stands for one isolated contender, to the referee and to the sampling."""

    def __init__(self, name: str, call: Call) -> None:
        self.side = call.side
        self.arguments = call.arguments
        self.entry = Entry(name)
        self.link: Link | None = None
        self.check: Callable[[Outcome], Any] | None = None  # This judges its later results.
        self.inputs: list[Input] | None = None
        self.declared: tuple[int | None, float | None] = None, None  # These are nbytes and flops.
        self.input_bytes = 0
        self.described_inputs = ""
        self._remarks = ""  # This much of the worker's note has been taken over.
        self._receiver = Receiver()

    @property
    def wall_us(self) -> float:
        return self.entry.measured.wall_us or 0

    def ask(self, request: str, *arguments: Any) -> Any:
        """Make a request, unless it has left the race. Return None if there is no answer."""
        if self.entry.in_race and self.link:
            with self.entry.dropping_out_on_error():
                answer = self.link.ask(request, *arguments, consult=self._consult)
                self._mirror(self.link.state)
                return answer
        return None

    def warm_up(self, answer_is_fixed: bool) -> None:
        if found := self.ask("warm_up", self.entry.name, answer_is_fixed):
            self.inputs, self.input_bytes, self.described_inputs = found

    def call(self, variation: Variation = AS_GIVEN) -> Outcome:
        return self._outcome("call", variation)

    def call_in_dirty_memory(self) -> Outcome:
        return self._outcome("call_in_dirty_memory")

    def before_call(self, variation: Variation) -> Outcome:
        return self._outcome("before_call", variation)

    def _outcome(self, *request: Any) -> Outcome:
        """If its process is lost, that is its own failure, whichever rival was being judged."""
        answer = self.ask(*request)
        if not self.entry.in_race:
            raise Raised(Lost(self.entry.note, self.entry.dropout or "failed"))
        if isinstance(answer, Lost):
            raise Raised(answer)
        return self._unpacked(answer)

    def _unpacked(self, outcome: Outcome) -> Outcome:
        returned, state = self._receiver.unpack(outcome.returned)
        return Outcome(returned, state, outcome.signature)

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

    def _mirror(self, state: dict[str, Any]) -> None:
        """Take over what the worker has learnt since its last answer, and keep what we have."""
        entry = self.entry
        if not state:
            return
        if state["dropout"]:
            return entry.drop_out(state["dropout"], state["note"])
        ours, entry.measured = entry.measured, state["measured"]
        entry.measured.function = str(self.side)
        entry.measured.samples = ours.samples
        entry.measured.samples_with_host = ours.samples_with_host
        entry.measured.doubt = entry.measured.doubt or ours.doubt
        entry.measured.tick += BETWEEN_PROCESSES_US
        vars(entry).update(state["learnt"])
        if added := state["note"].removeprefix(self._remarks).removeprefix("; "):
            entry.add_note(added)
        self._remarks = state["note"]

    def _consult(self, packed: Outcome) -> tuple[str, str]:
        """Judge a result of the worker's that differs from its first."""
        outcome = self._unpacked(packed)
        try:
            if self.check:
                self.check(outcome)
        except WrongResult as wrong:
            return "wrong", str(wrong)
        except GpukitError as error:
            return "raised", str(error)
        return "passed", ""


class Guests(list[Guest]):
    """These are a race's guests, of which there may be none."""

    def trial_for_the_rest(self, trial: Trial) -> Trial:
        rest = {name: work for name, work in trial.contenders.items() if not isinstance(work, Call)}
        return dataclasses.replace(trial, contenders=rest)

    def require_same_inputs(self) -> None:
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
        counted = [g.input_bytes + g.entry.result_bytes for g in self if g.entry.in_race]
        return nbytes or min(filter(None, counted), default=None), flops

    def declares_bytes(self, trial: Trial) -> bool:
        return bool(trial.nbytes) or any(guest.declared[0] for guest in self)

    def choose_methods(self, trial: Trial) -> None:
        for guest in self:
            chosen = (guest.entry.name in trial.named(option) for option in ("graph", "wall"))
            guest.ask("choose_method", *chosen, bool(guest.check))

    def ask_each(self, request: str, *arguments: Any) -> None:
        for guest in self:
            guest.ask(request, *arguments)


@contextmanager
def inviting(trial: Trial) -> Iterator[Guests]:
    """Build each isolated contender's revision, and have its process make the inputs."""
    calls = {name: work for name, work in trial.contenders.items() if isinstance(work, Call)}
    declared = trial.args or trial.inputs or trial.outputs or trial.reset
    if calls and len(calls) == len(trial.contenders) and declared:
        raise ValueError(
            "an isolated function declares args, inputs, outputs and reset by returning a Trial"
        )
    if calls and doctor.is_exclusive() and on_gpu():
        raise UsageError(
            "The GPU is in exclusive-process mode, and an isolated function needs a second process "
            "on it. Use a GPU in the default compute mode: `nvidia-smi -c DEFAULT` sets that."
        )
    guests = Guests(Guest(name, call) for name, call in calls.items())
    sides = dict.fromkeys(call.side for call in calls.values())
    building.finish([build for side in sides if (build := side.build())])
    with ExitStack() as stack:
        for guest in guests:
            with guest.entry.dropping_out_on_error():
                guest.link = guest.side.borrow()
                stack.push(_seeing_off(guest))
                guest.link.send("prepare", guest.arguments)
        for guest in guests:
            if guest.entry.in_race and guest.link:
                with guest.entry.dropping_out_on_error():
                    guest.declared = guest.link.wait()
        yield guests


def _seeing_off(guest: Guest) -> Any:
    def see_off(interrupted: Any, *_: Any) -> None:
        assert guest.link
        if interrupted:
            guest.link.stop()
        with suppress(Lost):
            guest.side.give_back(guest.link)

    return see_off
