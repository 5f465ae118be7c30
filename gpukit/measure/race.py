"""A race checks each contender, times them all beside the limit, and checks each again."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from gpukit.device.current import current
from gpukit.device.interface import Work
from gpukit.device.kernel import builtin, ceil_div, geometry_of
from gpukit.device.watch import Watch
from gpukit.errors import OutOfMemoryError
from gpukit.identity.contents import settled
from gpukit.measure import timer as timing
from gpukit.measure.check.buffers import Buffer
from gpukit.measure.check.entry import Entry, remaining
from gpukit.measure.check.matching import Check
from gpukit.measure.check.referee import Referee
from gpukit.measure.check.trial import Trial
from gpukit.measure.counters import record_kernels
from gpukit.measure.inputs import random
from gpukit.measure.peak import peak_for
from gpukit.measure.sampling import Runner, sample_rounds
from gpukit.results.timing import COPIES, EMPTY, Conditions, Peak, Race, Timing

SMALL_US = 50  # If a contender is quicker than this, an empty launch is timed too.
_SURELY_NOT_SMALL_US = 20_000  # A call that takes this long by the wall clock is not tried.


def bench(
    fn: Work,
    *,
    check: Check | None = None,
    inputs: Sequence[Any] = (),
    outputs: Sequence[Any] | None = None,
    reset: Callable[[], Any] | None = None,
    cold: bool = True,
    graph: bool = False,
    budget: float = 1.0,
) -> Timing:
    """Time one function. The options are those of ``race``."""
    trial = Trial({"fn": fn}, check, graph=graph, inputs=inputs, reset=reset, outputs=outputs)
    return measure(trial, cold, budget, None)[0]["fn"]


def race(
    contenders: Mapping[str, Work],
    *,
    check: Check | str | None = None,
    inputs: Sequence[Any] = (),
    outputs: Sequence[Any] | None = None,
    reset: Callable[[], Any] | None = None,
    nbytes: int | None = None,
    flops: float | None = None,
    cold: bool = True,
    graph: bool | Collection[str] = False,
    wall: bool | Collection[str] = False,
    budget: float = 1.0,
    seed: int | None = None,
    counters: bool = True,
) -> Race:
    """Time functions that each queue the same work on the GPU and return its output.

    check: given each output, before the timing and through it; see ``gpukit.matches``. Or the name
        of the contender that the others must agree with. One that is wrong gets no time.
    inputs: arrays that contenders change. Every call starts from the values that they hold now.
    outputs: arrays that contenders fill, if gpukit cannot find them. A check first spoils them.
    reset: runs before every call, for instance to clear a sum. Neither it nor ``inputs`` is timed.
    nbytes: what the work must read and write. A copy of as many bytes then joins the race.
    flops: the arithmetic that it must do. The limit is then whichever of the two binds.
    cold: empty the L2 cache before each sample.
    graph: the contenders to replay from a CUDA graph, or True for all.
    wall: likewise, those whose time should include the host's, as a caller would feel it.
    budget: seconds of sampling after which to stop, even if the intervals are still wide.
    seed: for the order within rounds.
    counters: read each contender's hardware counters afterwards, which ``explain`` needs.
    """
    trial = Trial(contenders, check, nbytes, graph, wall, inputs, reset, flops, outputs)
    return measure(trial, cold, budget, seed, counters)[0]


def measure(
    trial: Trial, cold: bool, budget: float, seed: int | None, counters: bool = False
) -> tuple[Race, list[Watch]]:
    """Run a race, step by step. Return its result, and what each contender launched."""
    timing.timer()  # This refuses the emulator before any work is done.
    with current().keeping_memory():
        try:
            referee = Referee(trial)
        except OutOfMemoryError as error:
            return _skipped(trial, error)
        referee.check()
        with referee.start.put_back_on_error(), settled():
            runners = _runners(referee, trial)
            yardsticks = _yardsticks(runners, trial.nbytes, cold)
            everyone = runners + [Runner(referee, entry) for entry in remaining(yardsticks)]

            conditions = _time(everyone, cold, budget, seed)
            if not _check_again(referee, runners):
                # A shared array was changing between samples. From now on it is restored.
                conditions = _time(everyone, cold, budget, seed)
                _check_again(referee, runners)

            record_kernels(referee, cold, with_counters=counters)
        referee.restore(referee.remaining)

    timings = referee.timings() | {entry.name: entry.to_timing() for entry in yardsticks}
    result = Race(timings=timings, nbytes=trial.nbytes, cold=cold, conditions=conditions)
    if trial.flops:
        result.flops = float(trial.flops)
        result.peak = _arithmetic_peak(referee.entries)
    return result, [entry.watch for entry in referee.entries]


def verify(trial: Trial) -> tuple[Race, list[Watch]]:
    """Run a race with both of its checks and no timing, which is all that the emulator can do."""
    referee = Referee(trial)
    referee.check()
    with referee.start.put_back_on_error():
        referee.check_again({entry: entry.work for entry in referee.remaining})
    referee.restore(referee.remaining)
    result = Race(timings=referee.timings(), nbytes=trial.nbytes)
    return result, [entry.watch for entry in referee.entries]


def _skipped(trial: Trial, why: Exception) -> tuple[Race, list[Watch]]:
    timings = {name: Timing(status="skipped", note=str(why)) for name in trial.contenders}
    return Race(timings=timings, nbytes=trial.nbytes), [Watch() for _ in timings]


def _runners(referee: Referee, trial: Trial) -> list[Runner]:
    from_graph = trial.named("graph")
    by_wall_clock = trial.named("wall")
    return [
        Runner(referee, entry, entry.name in from_graph, entry.name in by_wall_clock)
        for entry in referee.remaining
    ]


def _time(runners: list[Runner], cold: bool, budget: float, seed: int | None) -> Conditions | None:
    if not any(runner.entry.in_race for runner in runners):
        return None
    return sample_rounds(runners, cold, budget, seed)


def _check_again(referee: Referee, runners: list[Runner]) -> bool:
    return referee.check_again({runner.entry: runner.work for runner in runners})


def _yardsticks(runners: list[Runner], nbytes: int | None, cold: bool) -> list[Entry]:
    """Return what is timed beside the contenders: an empty launch, and copies of ``nbytes``."""
    if not any(runner.entry.in_race for runner in runners):
        return []
    entries = []
    if any(_is_small(runner, cold) for runner in runners):
        entries.append(Entry(EMPTY, timing.empty_launch, checked=True))
    if nbytes:
        try:
            entries += [Entry(name, work, checked=True) for name, work in _copies(nbytes).items()]
        except OutOfMemoryError as error:
            for name in COPIES:
                entries.append(Entry(name, timing.empty_launch, dropout="skipped", note=str(error)))
    return entries


def _is_small(runner: Runner, cold: bool) -> bool:
    return runner.wall_us < _SURELY_NOT_SMALL_US and runner.sample(cold) < SMALL_US


def _copies(nbytes: int) -> dict[str, Work]:
    """Return two ways to read half of ``nbytes`` and write the other half."""
    vectors = ceil_div(nbytes, 32)  # Each vector has 16 bytes, and is both read and written.
    source = Buffer(random(4 * vectors), "buffer").save()
    target = Buffer(random(4 * vectors), "buffer").save()
    kernel = builtin("measure/copy.cu", "copy")
    geometry = geometry_of(ceil_div(vectors, 256), 256)
    return {
        "copy kernel": lambda: kernel.launch(geometry, source.ptr, target.ptr, vectors),
        "memcpy": lambda: current().copy(target.ptr, source.ptr, 16 * vectors),
    }


def _arithmetic_peak(entries: list[Entry]) -> Peak:
    views = [buffer.view for entry in entries for buffer in entry.reach]
    dtypes = [view.dtype for view in views if not view.on_host]
    return peak_for(dtypes + [entry.dtype for entry in entries])
