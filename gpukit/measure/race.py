"""Racing contenders: check each, then sample all in shuffled rounds until the medians settle."""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from gpukit.device.arrays import view_of
from gpukit.device.kernel import builtin, geometry_of
from gpukit.device.seam import Watch
from gpukit.errors import OutOfMemoryError
from gpukit.measure import timer as timing
from gpukit.measure.check import Check, examine
from gpukit.measure.inputs import random
from gpukit.measure.timer import Work
from gpukit.measure.trial import Trial
from gpukit.ops.plan import ceil_div
from gpukit.results.statistics import median
from gpukit.results.timing import COPIES, EMPTY, LIMIT, Conditions, Race, Timing

FEWEST_ROUNDS, USUAL_ROUNDS, MOST_ROUNDS = 12, 24, 200
SLOW_ROUNDS, SLOW_SECONDS = 8, 0.1  # the fewest that give an interval, for rounds this slow
NARROW = 0.005  # the width of an interval, as a share of its median, at which sampling may stop
TICK_US = 0.035  # events count in steps of 32 ns, so no interval need be narrower
SMALL_US = 50  # below this, the time of an empty launch is shown too


def bench(
    fn: Work,
    *,
    check: Check | None = None,
    cold: bool = True,
    graph: bool = False,
    budget: float = 1.0,
) -> Timing:
    """Time one function. The options are those of ``race``."""
    return race({"fn": fn}, check=check, cold=cold, graph=graph, budget=budget)["fn"]


def race(
    contenders: Mapping[str, Work],
    *,
    check: Check | None = None,
    nbytes: int | None = None,
    cold: bool = True,
    graph: bool | Collection[str] = False,
    wall: bool | Collection[str] = False,
    budget: float = 1.0,
    seed: int | None = None,
) -> Race:
    """Time functions that each queue the same work on the GPU and return its output.

    check: given each output first; see ``gpukit.matches``. One that fails is not timed. Outputs
        are overwritten with NaN beforehand, so a contender must not return one of its inputs.
    nbytes: what the work must read and write. A copy of as many bytes then joins the race.
    cold: empty the L2 cache before each sample.
    graph: the contenders to replay from a CUDA graph, or True for all.
    wall: likewise, those whose time should include the host's, as a caller would feel it.
    budget: seconds of sampling after which to stop, even if the intervals are still wide.
    seed: for the order within rounds.
    """
    timing.timer()  # refuse the emulator before any work is done
    trial = Trial(contenders, check, nbytes, graph, wall)
    result, _ = verify(trial)
    return measure(trial, result, cold, budget, seed)


def verify(trial: Trial) -> tuple[Race, list[Watch]]:
    """The race as it stands before timing, and what each contender launched."""
    if not isinstance(trial.contenders, Mapping) or not trial.contenders:
        raise TypeError("contenders must be a dict of at least one name and function")
    for name, work in trial.contenders.items():
        if not isinstance(name, str) or not callable(work):
            raise TypeError(f"contender {name!r} must be a name with a function of no arguments")
        if name in (*COPIES, LIMIT, EMPTY):
            raise ValueError(f"the name {name!r} is kept for the limit: choose another")
    for option in ("graph", "wall"):
        trial.named(option)
    if trial.nbytes is not None and trial.nbytes <= 0:
        raise ValueError(f"nbytes must be positive, got {trial.nbytes}")
    examined = {name: examine(work, trial.check) for name, work in trial.contenders.items()}
    timings = {name: found for name, (found, _) in examined.items()}
    return Race(timings=timings, nbytes=trial.nbytes), [watch for _, watch in examined.values()]


@dataclass
class Runner:
    """A checked contender, ready to be sampled."""

    work: Work
    timing: Timing
    patience: float = 0.0

    @classmethod
    def ready(cls, work: Work, result: Timing, graph: bool = False, wall: bool = False) -> "Runner":
        result.host_us, result.wall_us = (round(us, 2) for us in timing.eager_times(work))
        if graph:
            work, result.method = timing.timer().graph(work), "graph"
            work()
        if wall:
            result.method = "ungated"
        return cls(work, result, patience=0 if wall else 0.02 + 4e-6 * result.host_us)

    def sample(self, cold: bool) -> float:
        # The gate gives way when the host stumbles, which passes, or when it waits for the GPU.
        for _ in range(4):
            if (found := timing.timer().sample(self.work, self.patience, cold)) is not None:
                return found
        self.patience, self.timing.method = 0.0, "ungated"
        self.timing.note = "it waits for the GPU, so its time includes the host's"
        return self.sample(cold)


def measure(trial: Trial, result: Race, cold: bool, budget: float, seed: int | None) -> Race:
    """Time the contenders that ``verify`` passed."""
    graphed, walled = trial.named("graph"), trial.named("wall")
    runners = []
    for name, found in result.timings.items():
        if found.status == "checked":
            try:
                runners.append(
                    Runner.ready(trial.contenders[name], found, name in graphed, name in walled)
                )
            except OutOfMemoryError as error:
                found.status, found.note = "skipped", str(error)
    if runners:
        quick = (runner for runner in runners if (runner.timing.wall_us or 0) < 20_000)
        small = any(runner.sample(cold) < SMALL_US for runner in quick)
        runners += _yardsticks(result, trial.nbytes, small)
        sample_rounds(runners, cold, budget, seed)
        conditions = timing.timer().conditions()
        result.conditions = Conditions(**conditions) if conditions else None
    result.cold = cold
    return result


def sample_rounds(runners: list[Runner], cold: bool, budget: float, seed: int | None) -> None:
    order = np.random.default_rng(seed)
    samples: list[list[float]] = [[] for _ in runners]
    began = time.perf_counter()
    for rounds in range(1, MOST_ROUNDS + 1):
        for index in order.permutation(len(runners)):
            samples[index].append(runners[index].sample(cold))
        spent = time.perf_counter() - began
        fewest = SLOW_ROUNDS if spent > SLOW_SECONDS * rounds else FEWEST_ROUNDS
        if rounds >= fewest and spent > budget:
            break
        if rounds % USUAL_ROUNDS == 0 and all(map(_settled, samples)):
            break
    for runner, taken in zip(runners, samples, strict=True):
        runner.timing.status, runner.timing.samples = "timed", taken


def _settled(samples: list[float]) -> bool:
    middle, low, high = median(samples)
    return high - low <= max(NARROW * middle, TICK_US)


def _yardsticks(result: Race, nbytes: int | None, small: bool) -> list[Runner]:
    works: dict[str, Work] = {EMPTY: timing.empty_launch} if small else {}
    try:
        works |= _copies(nbytes) if nbytes else {}
    except OutOfMemoryError as error:
        result.timings |= {name: Timing(status="skipped", note=str(error)) for name in COPIES}
    result.timings |= {name: Timing(status="checked") for name in works}
    return [Runner.ready(work, result.timings[name]) for name, work in works.items()]


def _copies(nbytes: int) -> dict[str, Work]:
    """Two ways to read half of ``nbytes`` and write the other half."""
    count = ceil_div(nbytes, 32)
    source, target = (view_of(random(4 * count), "buffer") for _ in range(2))
    kernel, geometry = builtin("measure/copy.cu", "copy"), geometry_of(ceil_div(count, 256), 256)
    return {
        "copy kernel": lambda: kernel.launch(geometry, source.ptr, target.ptr, count),
        "memcpy": lambda: timing.timer().memcpy(target.ptr, source.ptr, 16 * count),
    }
