"""Racing contenders: check each, time them all beside the limit, and check each again."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from gpukit.device.current import current
from gpukit.device.interface import Work
from gpukit.device.kernel import builtin, ceil_div, geometry_of
from gpukit.device.tracing import Watch
from gpukit.errors import OutOfMemoryError
from gpukit.identity.contents import settled
from gpukit.measure import timer as timing
from gpukit.measure.buffers import Buffer
from gpukit.measure.counters import look_inside
from gpukit.measure.inputs import random
from gpukit.measure.matching import Check
from gpukit.measure.peak import peak_for
from gpukit.measure.referee import Entry, Referee
from gpukit.measure.sampling import Runner, sample_rounds
from gpukit.measure.trial import Trial
from gpukit.results.timing import COPIES, EMPTY, Conditions, Race, Timing

SMALL_US = 50  # below this, the time of an empty launch is shown too


def bench(
    fn: Work,
    *,
    check: Check | None = None,
    inputs: Sequence[Any] = (),
    reset: Callable[[], Any] | None = None,
    cold: bool = True,
    graph: bool = False,
    budget: float = 1.0,
) -> Timing:
    """Time one function. The options are those of ``race``."""
    trial = Trial({"fn": fn}, check, graph=graph, inputs=inputs, reset=reset)
    return measure(trial, cold, budget, None)[0]["fn"]


def race(
    contenders: Mapping[str, Work],
    *,
    check: Check | str | None = None,
    inputs: Sequence[Any] = (),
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

    check: given each output, before the timing and after it; see ``gpukit.matches``. Or the name
        of the contender that the others must agree with. One that is wrong gets no time.
    inputs: arrays that contenders change. Every call starts from the values that they hold now.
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
    trial = Trial(contenders, check, nbytes, graph, wall, inputs, reset, flops)
    return measure(trial, cold, budget, seed, counters)[0]


def verify(trial: Trial) -> tuple[Race, list[Watch]]:
    """The race with both of its checks and no timing, and what each contender launched."""
    referee = Referee(trial)
    with referee.kept():
        referee.recheck({entry: entry.work for entry in referee.standing})
    referee.finish(referee.standing)
    timings = {entry.name: entry.timing for entry in referee.entries}
    return Race(timings=timings, nbytes=trial.nbytes), [entry.watch for entry in referee.entries]


def measure(
    trial: Trial, cold: bool, budget: float, seed: int | None, counters: bool = False
) -> tuple[Race, list[Watch]]:
    timing.timer()  # refuse the emulator before any work is done
    with current().keeping_memory():
        referee = Referee(trial)
        with referee.kept(), settled():
            yardsticks, conditions = _time(referee, trial, cold, budget, seed)
            look_inside(referee, referee.standing, cold, counters)
        referee.finish(referee.standing)
    timings = {entry.name: entry.timing for entry in (*referee.entries, *yardsticks)}
    result = Race(timings=timings, nbytes=trial.nbytes, cold=cold, conditions=conditions)
    if trial.flops:
        arrays = (b.view for entry in referee.entries for b in entry.reach if not b.view.on_host)
        dtypes = [*(view.dtype for view in arrays), *(entry.dtype for entry in referee.entries)]
        result.flops, result.peak = float(trial.flops), peak_for(dtypes)
    return result, [entry.watch for entry in referee.entries]


def _time(
    referee: Referee, trial: Trial, cold: bool, budget: float, seed: int | None
) -> tuple[list[Entry], Conditions | None]:
    graphed, walled = trial.named("graph"), trial.named("wall")
    runners = [Runner(referee, e, e.name in graphed, e.name in walled) for e in referee.standing]
    if not referee.standing:
        return [], None
    quick = (runner for runner in runners if (runner.entry.timing.wall_us or 0) < 20_000)
    yardsticks = _yardsticks(trial.nbytes, any(runner.sample(cold) < SMALL_US for runner in quick))
    everyone = runners + [Runner(referee, entry) for entry in yardsticks if entry.standing]
    for _ in range(2):
        conditions = sample_rounds(everyone, cold, budget, seed)
        if referee.recheck({runner.entry: runner.work for runner in runners}):
            break
    return yardsticks, conditions


def _yardsticks(nbytes: int | None, small: bool) -> list[Entry]:
    works: dict[str, Work] = {EMPTY: timing.empty_launch} if small else {}
    skipped = []
    try:
        works |= _copies(nbytes) if nbytes else {}
    except OutOfMemoryError as error:
        skipped = [
            Entry(n, timing.empty_launch, [], Timing(status="skipped", note=str(error)))
            for n in COPIES
        ]
    return [
        Entry(name, work, [], Timing(status="checked", checked=True))
        for name, work in works.items()
    ] + skipped


def _copies(nbytes: int) -> dict[str, Work]:
    """Two ways to read half of ``nbytes`` and write the other half."""
    count = ceil_div(nbytes, 32)
    source, target = (Buffer(random(4 * count), "buffer").save() for _ in range(2))
    kernel, geometry = builtin("measure/copy.cu", "copy"), geometry_of(ceil_div(count, 256), 256)
    return {
        "copy kernel": lambda: kernel.launch(geometry, source.ptr, target.ptr, count),
        "memcpy": lambda: current().copy(target.ptr, source.ptr, 16 * count),
    }
