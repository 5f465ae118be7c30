"""A race checks each contender, times them all beside the limit, and checks each again."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from gpukit.check.entry import Entry
from gpukit.check.harness.contender import Baseline
from gpukit.check.matching import Check
from gpukit.check.referee import AnyContender, Referee, run_checks
from gpukit.check.trial import Trial
from gpukit.device import timer
from gpukit.device.current import current
from gpukit.device.watch import Watch
from gpukit.digests import ignore_edits
from gpukit.errors import OutOfMemoryError
from gpukit.measure.baselines import baselines_for, outruns_the_copies, peak_for
from gpukit.measure.rounds import Sampled, sample_eager_calls, sample_rounds
from gpukit.measure.sampling import BaselineRunner, Runner
from gpukit.measure.tools.counters import (
    count_when_asked,
    let_go_of_earlier_races,
    record_all_kernels,
)
from gpukit.results.race import Race
from gpukit.results.timing import COPIES, Conditions, Peak, Timing


def bench(
    fn: Callable[..., Any],
    *,
    args: Sequence[Any] = (),
    check: Check | None = None,
    inputs: Sequence[Any] = (),
    outputs: Sequence[Any] | None = None,
    reset: Callable[[], Any] | None = None,
    cold: bool = True,
    graph: bool = False,
    budget: float = 1.0,
) -> Timing:
    """Time one function. The options are those of ``race``."""
    trial = Trial(
        {"fn": fn}, check, graph=graph, inputs=inputs, reset=reset, outputs=outputs, args=args
    )
    return measure(trial, cold, budget, None)[0]["fn"]


def race(
    contenders: Mapping[str, Callable[..., Any]],
    *,
    args: Sequence[Any] = (),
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
    counters: bool | None = None,
) -> Race:
    """Time functions that each queue the same work on the GPU and return its output.

    args: what each function is called with. gpukit copies it, and never writes your own objects.
    check: given each output, before the timing and through it; see ``gpukit.matches``. Or the name
        of the contender that the others must agree with. One that is wrong gets no time.
    inputs: arrays and modules that a closure changes. Every call starts from what they hold now.
    outputs: arrays that contenders fill without returning them. A check first spoils them.
    reset: runs before every call, for instance to clear a sum. Neither it nor ``inputs`` is timed.
    nbytes: what the work must read and write. A copy of as many bytes then joins the race.
    flops: the arithmetic that it must do. The limit is then whichever of the two binds.
    cold: empty the L2 cache before each sample.
    graph: the contenders to replay from a CUDA graph, or True for all.
    wall: likewise, those whose time should include the host's, as a caller would feel it.
    budget: seconds of sampling after which to stop, even if the intervals are still wide.
    seed: for the order within rounds.
    counters: True reads hardware counters now, and False never. By default ``explain`` reads them
        by calling the contenders again, so the result holds on to those and to ``args``.
    """
    trial = Trial(contenders, check, nbytes, graph, wall, inputs, reset, flops, outputs, args)
    return measure(trial, cold, budget, seed, counters)[0]


def measure(
    trial: Trial, cold: bool, budget: float, seed: int | None, counters: bool | None = False
) -> tuple[Race, list[Watch]]:
    """Run a race, step by step. Return its result, and what each contender launched."""
    timer.timer()  # This refuses the emulator before any work is done.
    trial.validate()
    let_go_of_earlier_races()
    with current().keeping_memory(), ExitStack() as stack:
        try:
            referee = stack.enter_context(run_checks(trial))
        except OutOfMemoryError as error:  # There is no room for the copies.
            return _skipped(trial, error)
        declared_bytes, flops = _declared_work(trial, referee)
        nbytes = declared_bytes or _estimated_bytes(referee)
        # Work that declares bytes and no arithmetic seldom reaches the power cap.
        heavy = bool(flops) or not declared_bytes
        with ignore_edits():
            runners = {e: _runner(e, trial) for e in referee.everyone if e.entry.in_race}
            baselines = baselines_for(list(runners.values()), nbytes, cold)
            sampled = [*runners.values(), *_baseline_runners(referee, baselines)]
            timed_forms = {each: runner.work for each, runner in runners.items()}

            conditions = _time(sampled, cold, budget, seed, heavy)
            sample_eager_calls(list(runners.values()), budget, seed)
            if not referee.check_again(timed_forms):
                # An array was changing between samples. From now on it is restored.
                conditions = _time(sampled, cold, budget, seed, heavy)
                referee.check_again(timed_forms)
            record_all_kernels(referee, cold, bool(counters))
        held_bytes = sum(each.view.nbytes for each in referee.state.snapshot.values)
        for contender in referee.remaining:
            contender.leave_results()

    timings = _timings(trial, referee) | {entry.name: entry.to_timing() for entry in baselines}
    if not declared_bytes and outruns_the_copies(timings):
        # The bytes were taken from the arrays, and the work plainly touches only some of them.
        timings = {name: each for name, each in timings.items() if name not in COPIES}
        nbytes = None
    inputs = _described_inputs(referee)
    result = Race(timings=timings, nbytes=nbytes, inputs=inputs, cold=cold, conditions=conditions)
    if flops:
        result.flops = float(flops)
        result.peak = _arithmetic_peak(referee)
    if counters is None:
        count_when_asked(result, trial, held_bytes)
    return result, _watches(trial, referee)


def verify(trial: Trial) -> tuple[Race, list[Watch]]:
    """Run a race with all of its checks and no timing, which is all that the emulator can do."""
    trial.validate()
    with run_checks(trial) as referee:
        referee.check_again(dict.fromkeys(referee.everyone))
        for contender in referee.remaining:
            contender.leave_results()
    inputs = _described_inputs(referee)
    result = Race(timings=_timings(trial, referee), nbytes=trial.nbytes, inputs=inputs)
    return result, _watches(trial, referee)


def _declared_work(trial: Trial, referee: Referee) -> tuple[int | None, float | None]:
    """Return the bytes and the arithmetic that the trial gives, or else a contender."""
    givers: list[Trial | Entry] = [trial, *(each.entry for each in referee.everyone)]
    nbytes = next((each.nbytes for each in givers if each.nbytes), None)
    return nbytes, next((each.flops for each in givers if each.flops), None)


def _estimated_bytes(referee: Referee) -> int | None:
    estimates = (each.entry.estimated_bytes for each in referee.everyone if each.entry.in_race)
    return min(filter(None, estimates), default=None)


def _described_inputs(referee: Referee) -> str | None:
    contenders: list[AnyContender] = [*referee.remote, *referee.local]
    return next(filter(None, (each.described_inputs for each in contenders)), None)


def _timings(trial: Trial, referee: Referee) -> dict[str, Timing]:
    found = {each.entry.name: each.entry.to_timing() for each in referee.everyone}
    return {name: found[name] for name in trial.contenders}


def _watches(trial: Trial, referee: Referee) -> list[Watch]:
    found = {each.entry.name: each.entry.watch for each in referee.everyone}
    return [found[name] for name in trial.contenders]


def _skipped(trial: Trial, why: Exception) -> tuple[Race, list[Watch]]:
    timings = {name: Timing(status="skipped", note=str(why)) for name in trial.contenders}
    return Race(timings=timings, nbytes=trial.nbytes), [Watch() for _ in timings]


def _runner(contender: AnyContender, trial: Trial) -> Runner:
    graph, wall = (contender.entry.name in trial.named(option) for option in ("graph", "wall"))
    return contender.runner(Runner, graph, wall)


def _baseline_runners(referee: Referee, baselines: Mapping[Entry, Any]) -> list[BaselineRunner]:
    return [
        BaselineRunner(Baseline(referee.state, entry, work, with_args=False))
        for entry, work in baselines.items()
        if entry.in_race
    ]


def _time(
    runners: Sequence[Sampled], cold: bool, budget: float, seed: int | None, heavy: bool
) -> Conditions | None:
    if not any(runner.entry.in_race for runner in runners):
        return None
    conditions = sample_rounds(runners, cold, budget, seed, heavy)
    if conditions:
        conditions.other_processes = timer.without_workers(conditions.other_processes)
    return conditions


def _arithmetic_peak(referee: Referee) -> Peak:
    views = [buffer.view for each in referee.local for buffer in each.reach]
    dtypes = [view.dtype for view in views if not view.on_host]
    return peak_for(dtypes + [each.entry.dtype for each in referee.everyone])
