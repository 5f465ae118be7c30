"""Contenders are sampled in shuffled rounds, until their medians settle.

A *gated* sample leaves the host's time out, and an *ungated* one includes it. An *eager* sample is
of plain calls in a loop. Work is *sustained* if it holds the GPU at its power cap.
"""

import bisect
import time
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from gpukit.check.entry import Entry
from gpukit.device import timer
from gpukit.measure.power import REPORTING_LAG, THROTTLED, TRYING_SECONDS, ThrottleMonitor, typical
from gpukit.results.statistics import MIN_AVERAGES, MIN_FOR_SIGNS, median
from gpukit.results.timing import COPIES, EMPTY, Conditions

MIN_ROUNDS = 12
USUAL_ROUNDS = 24
MAX_ROUNDS = 200
# If a round takes longer than SLOW_SECONDS, the fewest rounds that give an interval are enough.
SLOW_ROUNDS = MIN_FOR_SIGNS
SLOW_SECONDS = 0.1
# Sampling may stop when every interval is narrower than this share of its median.
NARROW_ENOUGH = 0.005
# After a tenth of the budget, this width will do if each contender is FAR_APART from the next.
ROUGHLY_ENOUGH = 0.02
FAR_APART = 1.1
MAY_BIND = 0.7  # The host may bind a contender if it takes this share of its time on the GPU.
EAGER_SECONDS = 0.1
HEAVY_US = 1000  # Work that takes this long is tried for whether it holds the power cap.


class Sampled(Protocol):
    """A runner is one of these, and so is a contender in another process."""

    entry: Entry

    @property
    def wall_us(self) -> float: ...

    def sample(self, cold: bool) -> float:
        """Return one time in microseconds, or NaN if the contender has dropped out."""

    def sample_with_host(self, cold: bool) -> float:
        """Return a time that includes the host's, whatever its own method is."""

    def take_turn(self, cold: bool) -> float:
        """Return its time in sustained use."""

    def holds_the_cap(self) -> bool: ...

    def sample_eager(self, gpu_us: float) -> float:
        """Return the time of a call in a plain loop, given its time on the GPU."""


def sample_rounds(
    runners: Sequence[Sampled], cold: bool, budget: float, seed: int | None, heavy: bool = True
) -> Conditions | None:
    """Give each runner's entry its samples, and return the conditions that they were taken in.

    Work is tried for the power cap if it may be ``heavy``, and the budget would cover the trial.
    Otherwise it is only watched.
    """
    heavy = heavy and budget >= TRYING_SECONDS
    shuffler = np.random.default_rng(seed)
    monitor = ThrottleMonitor()
    doubt = "" if monitor.wait_for_full_speed() else THROTTLED
    tried = (each for each in runners if heavy and each.entry.in_race and each.wall_us >= HEAVY_US)
    if not monitor.sustained and any(each.holds_the_cap() for each in tried):
        monitor.sustained = True
    monitor.begin()

    rounds: list[np.ndarray] = []
    end_times: list[float] = []
    taken = 0  # This counts the rounds that were dropped, too.
    while len(rounds) < MAX_ROUNDS:
        way = _ungated(runners), monitor.sustained
        rounds.append(_one_round(runners, cold, monitor.sustained, shuffler))
        end_times.append(time.perf_counter())
        taken += 1
        throttled = monitor.is_throttled() and not doubt
        if throttled:
            clean = bisect.bisect_left(end_times, end_times[-1] - REPORTING_LAG)
            del rounds[clean:], end_times[clean:]
            if not monitor.wait_for_full_speed():
                if clean >= SLOW_ROUNDS:
                    break
                doubt = THROTTLED
        if way != (_ungated(runners), monitor.sustained):  # Samples of two kinds must not mix.
            del rounds[:], end_times[:]
        elif not throttled and _enough(runners, rounds, taken, monitor, budget):
            break

    for runner, (samples, with_host) in zip(runners, np.transpose(rounds, (1, 2, 0)), strict=True):
        if runner.entry.in_race:
            measured = runner.entry.measured
            measured.samples = samples.tolist()
            measured.samples_with_host = None if np.isnan(with_host).any() else with_host.tolist()
            measured.tick = max(measured.tick, timer.timer().tick)
            measured.doubt = measured.doubt or doubt
    return monitor.conditions(dropped_rounds=taken - len(rounds))


def sample_eager_calls(runners: Sequence[Sampled], budget: float, seed: int | None) -> None:
    """Time plain calls if the host may bind anybody. A host has slow spells, so this has rounds."""
    gpu_us = {
        runner: median(runner.entry.measured.samples).value
        for runner in runners
        if runner.entry.in_race and runner.entry.measured.method != "ungated"
    }
    gated = [each for each in gpu_us if each.entry.measured.method == "gated"]
    if all((each.entry.measured.host_us or 0) < MAY_BIND * gpu_us[each] for each in gated):
        return
    samples: dict[Sampled, list[float]] = {runner: [] for runner in gpu_us}
    order = list(samples)
    shuffler = np.random.default_rng(seed)
    deadline = time.perf_counter() + min(EAGER_SECONDS, budget)
    for done in range(1, MIN_ROUNDS + 1):
        for runner in (order[index] for index in shuffler.permutation(len(order))):
            samples[runner].append(runner.sample_eager(gpu_us[runner]))
        if done >= MIN_AVERAGES and time.perf_counter() > deadline:
            break
    for runner, taken in samples.items():
        runner.entry.measured.eager_samples = taken if runner.entry.in_race else None


def _ungated(runners: Sequence[Sampled]) -> list[bool]:
    return [runner.entry.measured.method == "ungated" for runner in runners]


def _one_round(
    runners: Sequence[Sampled], cold: bool, sustained: bool, shuffler: np.random.Generator
) -> np.ndarray:
    """Where one time includes the host's, every other contender gets a second one that does."""
    ungated = _ungated(runners)
    samples = np.full((len(runners), 2), np.nan)
    for index in shuffler.permutation(len(runners)):
        runner = runners[index]
        samples[index, 0] = runner.take_turn(cold) if sustained else runner.sample(cold)
        if any(ungated) and not ungated[index]:
            with_host = runner.sample_with_host
            samples[index, 1] = typical(with_host, cold) if sustained else with_host(cold)
    return samples


def _enough(
    runners: Sequence[Sampled],
    rounds: list[np.ndarray],
    taken: int,
    monitor: ThrottleMonitor,
    budget: float,
) -> bool:
    seconds = monitor.seconds_sampled
    is_slow = seconds / taken > SLOW_SECONDS
    fewest = MIN_AVERAGES if monitor.sustained else SLOW_ROUNDS
    if len(rounds) >= (fewest if is_slow else MIN_ROUNDS) and seconds > budget:
        return True
    if len(rounds) % USUAL_ROUNDS:
        return False
    samples_of_each = np.transpose(rounds)[0]
    contenders = [r.entry.in_race and r.entry.name not in (*COPIES, EMPTY) for r in runners]
    times = np.sort(np.median(samples_of_each[contenders], axis=1))
    is_decided = len(times) > 1 and all(times[1:] > FAR_APART * times[:-1])
    width = ROUGHLY_ENOUGH if is_decided and seconds > budget / 10 else NARROW_ENOUGH
    return all(_has_settled(samples, width) for samples in samples_of_each)


def _has_settled(samples: np.ndarray, width: float) -> bool:
    middle, low, high = median(samples)
    too_wide = high - low > max(width * middle, 1.1 * timer.timer().tick)
    return not too_wide  # A contender that dropped out has NaN, and holds nobody up.
