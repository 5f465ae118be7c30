"""Calling one contender of this process: to be checked, and to be timed."""

import functools
import inspect
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from gpukit.check.entry import Entry, Raised, WrongResult
from gpukit.check.harness import guards, pytorch
from gpukit.check.harness.arguments import AS_GIVEN, Arguments, Variation
from gpukit.check.harness.parts import Parts, Signature, buffers_in, parts_of, signature_of
from gpukit.check.harness.snapshot import RaceState
from gpukit.device.arrays import POISON
from gpukit.device.buffers import Buffer, buffers_of, fingerprints
from gpukit.device.current import current
from gpukit.device.find_arrays import MAX_VISITED, search
from gpukit.device.interface import Work
from gpukit.device.watch import Watch, for_nsight
from gpukit.errors import UsageError
from gpukit.results.timing import Launch

MAX_HOST_BYTES = 2**28  # A larger host array is taken for a data set, not a kernel's argument.
MAX_DESCRIBED = 6
# After the timing, a contender is called until this many of its results have been compared. That
# finds one bad call in ten 999 times in 1,000. Slow work gets only what fits in MAX_SECONDS.
ENOUGH_COMPARED = 66
MAX_SECONDS = 0.05
MIN_IN_A_ROW = 12  # Timing compares every other call of short work, which could miss a pattern.


class CallResult(NamedTuple):
    """What one call gave. Its arrays may be overwritten by the next call."""

    returned: Any
    state: dict[str, Parts]  # This is what it left in each stateful argument that it changes.
    signature: Signature

    @property
    def left(self) -> Parts:
        return {name: part for each in self.state.values() for name, part in each.items()}


class Contender:
    def __init__(
        self, state: RaceState, entry: Entry, function: Callable[..., Any], with_args: bool = True
    ) -> None:
        self.state = state
        self.entry = entry
        self.function = function
        self.args = state.arguments.values if with_args else ()
        # It could read or write these arrays.
        self.reach = [*state.arguments.buffers * with_args, *state.inputs, *state.outputs]
        self.writes: set[Buffer] = set()  # It has been seen to change these.
        self.outputs = list(state.outputs)  # It fills these whatever they hold.
        self.returns: dict[str, Buffer] = {}  # These parts of its result outlive a call.
        self.returns_nothing_else = False
        self.returns_no_view = False
        self.rebinds = False  # It sets attributes, such as a gradient.
        self.stateful: list[str] = []  # It changes these modules and optimizers among its args.
        self.check: Callable[[CallResult], Any] | None = None  # This judges its later results.
        self._accepted: Signature | None = None  # A result with these bits needs no judging.
        self._fresh: list[Work] = []  # Each poisons the block that a part of its result will get.
        self._has_repeated = True  # Each later result has had those bits.
        self._compared = 0
        entry.has_own_arrays = bool(self.save_what_it_reaches())
        self._at_first = list(self.reach)
        if self.args:
            entry.alterable = {way: list(each) for way, each in state.arguments.alterable.items()}

    def save_what_it_reaches(self) -> list[tuple[str, Any]]:
        """Save what it can reach beside its arguments, and return those arrays."""
        found = search(self.function)
        buffers = buffers_of(found.arrays)
        buffers = [b for b in buffers if not b.view.on_host or b.view.nbytes <= MAX_HOST_BYTES]
        self.state.snapshot.add(found)
        self.state.snapshot.save(buffers)
        self.reach = list(dict.fromkeys([*buffers, *self.reach]))
        if found.cut_short and not self.state.outputs:
            self.entry.doubt = (
                "unknown_inputs",
                (
                    f"the search for its arrays ended after {MAX_VISITED:,} objects: "
                    "give args=, or name its outputs with outputs="
                ),
            )
        return found.arrays

    @property
    def reads(self) -> list[Buffer]:
        """Return the arrays that were there from the start, and that are no output or scratch."""
        written = [b for b in (*self.writes, *self.outputs) if not b.overlaps(self.state.inputs)]
        return [buffer for buffer in self._at_first if not buffer.overlaps(written)]

    @property
    def described_inputs(self) -> str:
        """Give their shapes and dtypes, as a reviewer would ask."""
        inputs = [b for b in self._at_first if b in self.reads or b.overlaps(self.updates.values())]
        shown = [each for each in inputs if not each.view.on_host] or inputs
        texts = [f"{b.name} {'×'.join(map(str, b.view.shape)) or 1} {b.view.dtype}" for b in shown]
        more = f", and {len(texts) - MAX_DESCRIBED} more" if len(texts) > MAX_DESCRIBED else ""
        return ", ".join(texts[:MAX_DESCRIBED]) + more

    @property
    def updates(self) -> dict[str, Buffer]:
        """Return the parts of its result that it changes in place."""
        changed = [buffer for buffer in self.writes if not buffer.overlaps(self.outputs)]
        return {name: each for name, each in self.returns.items() if each.overlaps(changed)}

    def plain_work(self, arguments: Arguments | None = None) -> Any:
        result = self.function(*(arguments.values if arguments else self.args))
        return self.result_in_args(arguments) if result is None and self.args else result

    def result_in_args(self, arguments: Arguments | None = None) -> Any:
        """The arguments that a contender writes stand for a result of None."""
        arrays = (arguments or self.state.arguments).arrays
        written = tuple(arrays[name] for name in self.state.results)
        return written[0] if len(written) == 1 else written or None

    def work(self, arguments: Arguments | None = None) -> Any:
        """Call the user's function, and mark an error as its own."""
        try:
            return self.plain_work(arguments)
        except (UsageError, WrongResult):
            raise
        except Exception as error:
            raise Raised(error) from error

    def run(self, work: Work | None = None) -> Any:
        """Call it with everything as it is, under its own settings, and wait."""
        pytorch.apply_settings(self.state.settings | self.entry.switched)
        result = (work or self.work)()
        current().synchronize()
        return result

    def run_watching(self, buffers: list[Buffer]) -> tuple[Any, set[Buffer]]:
        """Return its result, and those of the arrays that it changes."""
        before = fingerprints([each.view for each in buffers])
        result = self.run()
        marks = zip(buffers, before, fingerprints([each.view for each in buffers]), strict=True)
        return result, {buffer for buffer, one, other in marks if one != other}

    @contextmanager
    def turn(self, poisoned: Iterable[Buffer] = (), generators: bool = True) -> Iterator[None]:
        self.state.restore(poisoned, generators)
        yield
        self.state.dirty = self.state.snapshot.changed(self.reach)

    def call(self, variation: Variation = AS_GIVEN) -> CallResult:
        state = self.state
        if variation.other_draws:
            self.call()
        with self.turn(self.outputs, generators=not variation.other_draws):
            altered = state.arguments.alter(variation)
            state.snapshot.mark_written(altered)
            if variation.in_float64:
                wide = Arguments(self.args, state.arguments.names, widen=True)
                return self._outcome(self.run(functools.partial(self.work, wide)), wide)
            result, written = self.run_watching(list(altered))
            self.entry.written_args |= {altered[buffer] for buffer in written}
            return self._outcome(result)

    def call_after(self, rival: "Contender") -> CallResult | None:
        """Call it on the arrays as the rival leaves them. Return None if it refuses those."""
        rival.call()
        self.state.dirty = None
        self.state.snapshot.restore_all(self.writes)
        with suppress(Raised):
            return self._outcome(self.run())
        return None

    def before_call(self, variation: Variation) -> CallResult:
        """Return what it updates, in its result and in its arguments, as it is before a call."""
        with self.turn():
            self.state.snapshot.mark_written(self.state.arguments.alter(variation))
            return CallResult(
                {name: b.view for name, b in self.updates.items()}, self.state_in_args(), {}
            )

    def call_in_dirty_memory(self, order: int = 1, work: Work | None = None) -> CallResult:
        """Call it with all poisoned that it should not read. A stray write is WrongResult."""
        state = self.state
        margins = state.arguments.allocations
        watched = guards.Watched(self.reach, self.outputs, state.private, margins)
        with self.turn(self.outputs), for_nsight(self.entry.name):
            pytorch.apply_settings(state.settings | self.entry.switched)
            with pytorch.CompiledCalls() as compiled:
                result, watch, stray = guards.call_guarded(work or self.work, watched, order)
        if stray:
            del result  # The traceback would keep its memory.
            raise WrongResult("stray_write", stray)
        if order == 1:
            self._accepted = self._signature(result)
            self.entry.uses_rng = state.snapshot.drew()
            self._record(result, watch)
            self.entry.measured.ran_eagerly = compiled.ran_eagerly
        return self._outcome(result)

    def state_in_args(
        self, arguments: Arguments | None = None, every: bool = False
    ) -> dict[str, Parts]:
        if not (self.args and (every or self.stateful)):
            return {}
        state = (arguments or self.state.arguments).state()
        return state if every else {name: state[name] for name in self.stateful}

    def _outcome(self, result: Any, arguments: Arguments | None = None) -> CallResult:
        outcome = CallResult(result, self.state_in_args(arguments), self._signature(result))
        outcome.signature.update(signature_of(outcome.left))
        return outcome

    def _signature(self, result: Any) -> Signature:
        """A check of the user's own may read what the call wrote, beside what it returned."""
        written = [*self.writes, *self.outputs]
        read = (buffer for buffer in self.state.read_by_the_check if buffer.overlaps(written))
        return signature_of(parts_of(result) | {f"`{each.name}`": each.view for each in read})

    def _record(self, result: Any, watch: Watch) -> None:
        """Record the launches of the watched call, its dtype and the memory that it needed."""
        entry, measured = self.entry, self.entry.measured
        returned = buffers_in(parts_of(result))
        on_device = [buffer for buffer in returned if not buffer.view.on_host]
        fresh = (buffer.array for buffer in on_device if not buffer.overlaps(self.reach))
        self._fresh = list(filter(None, map(current().poison_like, fresh)))
        entry.watch = watch
        entry.dtype = next((each.view.dtype for each in returned if each.holds_floats), None)
        entry.result_bytes = sum(buffer.view.nbytes for buffer in on_device)
        launches = {(id(each[1]), each[2]): each for each in watch.launches}
        measured.launches = [
            Launch(
                kernel=source.name,
                file=source.label,
                blocks=math.prod(geometry.grid),
                threads=math.prod(geometry.block),
                cluster=geometry.cluster,
                **function.resources(geometry),
            )
            for source, function, geometry in launches.values()
        ]
        measured.peak_bytes = watch.peak + sum(watch.ledger.peaks.values()) or None
        if launches:
            measured.extra_bytes = max(watch.peak - entry.result_bytes, 0)
        # This names the function of a Module that it calls, or the one that it was made from.
        names = [name for name, _, _ in sorted(watch.modules)]
        bound = self.function.args if isinstance(self.function, functools.partial) else ()
        names = names or [each.__name__ for each in bound if inspect.isfunction(each)]
        measured.function = ", ".join(dict.fromkeys(names)) or None

    def runner(self, make: Callable[..., Any], graph: bool, wall: bool) -> Any:
        return make(self, graph, wall)

    def prepare(self) -> bool:
        """Undo what the last call did, before a timed one. Return False if nothing needed it.

        Restoring everything would make a race slow, and disturb a cache that is meant to be warm.
        """
        state, last = self.state, self.state.last
        if state.any_switches:
            pytorch.apply_settings(state.settings | self.entry.switched)
        if last:
            state.dirty = state.unexplained | last._to_restore
            if last is not self and last.outputs:
                state.dirty |= {each for each in last.outputs if each.overlaps(self._read_arrays)}
        is_needed = bool(
            not last or state.dirty or state.reset or last.rebinds or last.entry.uses_rng
        )
        if is_needed:
            state.restore()
        state.dirty, state.last = None, self
        return is_needed

    @functools.cached_property
    def _to_restore(self) -> set[Buffer]:
        """One that accumulates gradients may have stepped only in a rival's first call."""
        state = {*self.state.snapshot.state}
        is_training = self.rebinds or state & self.writes
        written = self.writes | (state & self.state.written if is_training else set())
        return {buffer for buffer in written if not buffer.lies_within(self.outputs)}

    @functools.cached_property
    def _read_arrays(self) -> list[Buffer]:
        return self.reads

    def poison_outputs(self) -> None:
        """Do this before a timed call, so that one which writes nothing is wrong."""
        if self.check:
            for buffer in () if self.state.reset else self.outputs:
                buffer.fill(POISON)
            with suppress(MemoryError, RuntimeError):  # There may be no room for one more result.
                _ = [poison() for poison in self._fresh]
            current().synchronize()  # The call may be on another stream, and overtake the poison.

    def check_sample(self, result: Any) -> None:
        """Raise WrongResult if a later result is wrong, unless its input had been changed."""
        if not self.check:
            return
        self._compared += 1
        signature = self._signature(result)
        if signature and signature == self._accepted:
            return
        # Judging may call the reference, and so put the inputs back before they are looked at.
        if self._has_repeated and self.state.find_new_changes():
            return
        self._has_repeated = False
        try:
            self.check(CallResult(result, {}, signature))
        except WrongResult as wrong:
            if not self.state.find_new_changes():
                raise WrongResult("varies", f"when called again, {wrong}") from None

    def check_again(self, work: Work | None = None) -> None:
        """Compare more calls after the timing. ``work`` is the form that was timed, as a graph."""
        if not self.check:
            return
        wall_us = self.entry.measured.wall_us
        lacking = ENOUGH_COMPARED - self._compared if wall_us else 0
        # A busy machine must not cut short the few calls that are quick by their own time.
        fewest = 1 if MIN_IN_A_ROW * (wall_us or 0) > 1e6 * MAX_SECONDS else MIN_IN_A_ROW
        deadline = time.monotonic() + MAX_SECONDS
        for done in range(1, max(lacking, MIN_IN_A_ROW) + 1):
            self.prepare()
            self.poison_outputs()
            self.check_sample(self.run(work))
            if done >= fewest and time.monotonic() > deadline:
                break
        self.check_sample(self.call_in_dirty_memory(2, work).returned)

    def leave_results(self) -> None:
        """Fill its outputs for good, as a caller would expect to find them after the race."""
        state = self.state
        outputs = {buffer for buffer in self.outputs if not buffer.overlaps(state.private)}
        if self.entry.in_race and outputs - state.filled:
            with self.entry.dropping_out_on_error():
                state.dirty = None
                state.restore()
                self.run()
                state.filled |= outputs


class Baseline(Contender):
    """A copy or an empty launch has only gpukit's arrays, which are neither saved nor watched."""

    def save_what_it_reaches(self) -> list[tuple[str, Any]]:
        return []


def contenders_of(state: RaceState, functions: Any) -> list[Contender]:
    return [Contender(state, Entry(name), function) for name, function in functions.items()]
