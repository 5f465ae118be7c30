"""Contenders are sampled in shuffled rounds, until their medians settle."""

import bisect
import functools
import math
import sys
import time
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from gpukit.device.arrays import view_of
from gpukit.device.graph import Graph
from gpukit.device.nearby import arrays_near
from gpukit.measure import timer as timing
from gpukit.measure.check.buffers import is_jax
from gpukit.measure.check.entry import Entry
from gpukit.measure.check.referee import Referee
from gpukit.measure.throttling import REPORTING_LAG, THROTTLED, ThrottleMonitor
from gpukit.results.statistics import median
from gpukit.results.timing import Conditions

FEWEST_ROUNDS = 12
USUAL_ROUNDS = 24
MOST_ROUNDS = 200
# If a round takes longer than SLOW_SECONDS, the fewest rounds that give an interval are enough.
SLOW_ROUNDS = 8
SLOW_SECONDS = 0.1
NARROW = 0.005  # Sampling may stop when every interval is narrower than this share of its median.

# A rival's kernels push a contender's out of the instruction caches, which costs it up to 1 µs.
# So work that is short enough to notice is run once, untimed, before each of its samples.
SHORT_US = 500

# Passing from the timer's stream to another and back takes an H100 0.3 µs, or up to 2.8 µs for
# some pairs of streams, and up to 5.9 µs with JAX. Intervals allow for that.
HANDOVER_US = 3
JAX_HANDOVER_US = 6
_JAX_TAIL_US = 20  # JAX's callbacks on the host end 80 µs or more after its kernels.
_HANDOVER_MATTERS_US = 5_000  # In a longer call, a handover is lost in the noise.

# The gate holds the GPU back until the host has queued the whole call. It gives way when the host
# stumbles, which passes, or when the call waits for the GPU, which happens at every try.
_GATED_TRIES = 4


class Sampled(Protocol):
    """A runner is one of these, and so is a contender in another process."""

    entry: Entry

    @property
    def wall_us(self) -> float: ...

    def sample(self, cold: bool) -> float: ...


class Runner:
    """A runner takes the samples of one checked contender. Making it finds out how to time it."""

    def __init__(
        self, referee: Referee, entry: Entry, graph: bool = False, wall: bool = False
    ) -> None:
        self.entry = entry
        self.work = entry.work
        self._referee = referee
        self._result: Any = None  # The latest timed call returned this.
        self._prepare = functools.partial(referee.prepare, entry)
        self._every_stream = True  # A sample ends when all streams are idle, not just the timer's.
        self._patience = 0.0  # The gate waits this many seconds for the host. Zero is no gate.
        with entry.dropping_out_on_error():
            self._choose_method(graph, wall)

    @property
    def wall_us(self) -> float:
        """Return how long an eager call takes, until the GPU has finished."""
        return self.entry.measured.wall_us or 0

    def sample(self, cold: bool) -> float:
        """Return one time in microseconds, or NaN if the contender has dropped out."""
        if not self.entry.in_race:
            return math.nan
        with self.entry.dropping_out_on_error():
            for tries in range(_GATED_TRIES + 1):
                if tries == _GATED_TRIES:
                    self._give_up_the_gate()
                us = self._try_sample(cold)
                if us is not None:
                    return us
        return math.nan

    def _choose_method(self, graph: bool, wall: bool) -> None:
        measured = self.entry.measured
        host_us, wall_us = timing.eager_times(self.work, self._prepare)
        measured.host_us = round(host_us, 2)
        measured.wall_us = round(wall_us, 2)
        if graph:
            self.work = Graph(self.entry.work, self._run_untimed)
            self._run_untimed()
            measured.method = "graph"
        if wall:
            measured.method = "ungated"
        else:
            self._patience = 0.02 + 4e-6 * measured.host_us
        if "jax" in sys.modules and _jax_arrays(self._run_untimed()):
            self._every_stream = False  # The time would otherwise include a callback on the host.
        if measured.method == "gated" and self.wall_us < _HANDOVER_MATTERS_US:
            self._allow_for_other_streams()

    def _allow_for_other_streams(self) -> None:
        """Widen the contender's intervals if most of its work is on a stream of its own."""
        measured = self.entry.measured
        if self._every_stream:
            all_streams_us = self._quicker_of_two()
            self._every_stream = False
            our_stream_us = self._quicker_of_two()
            self._every_stream = True
            if not our_stream_us < all_streams_us / 2:
                return
            if all_streams_us - our_stream_us > _JAX_TAIL_US and _jax_arrays(self.work):
                measured.doubt = "JAX can be timed only if its own arrays are returned"
        measured.tick = HANDOVER_US if self._every_stream else JAX_HANDOVER_US
        self.entry.add_note(f"it runs on another stream, which adds up to {measured.tick} µs")

    def _quicker_of_two(self) -> float:
        return min(self.sample(cold=True), self.sample(cold=True))

    def _give_up_the_gate(self) -> None:
        self._patience = 0.0
        self.entry.measured.method = "ungated"
        self.entry.add_note("it waits for the GPU, so its time includes the host's")

    def _try_sample(self, cold: bool) -> float | None:
        """Return one time, or None if the gate gave way."""
        timer = timing.timer()
        if not cold:
            timer.unpin_cache()
        if not cold or self.wall_us < SHORT_US:
            self._run_untimed()
        self._prepare(after_itself=not cold)
        if cold:
            self._referee.spoil_outputs(self.entry)
        try:
            us = timer.sample(self._run_timed, self._patience, cold, self._every_stream)
            self._referee.check_sample(self.entry, self._result)
        finally:
            self._result = None
        return us

    def _run_untimed(self) -> Any:
        self._prepare()
        return self.work()

    def _run_timed(self) -> None:
        self._result = self.work()
        if not self._every_stream:
            for array in _jax_arrays(self._result):
                view_of(array, "result")  # Taking a view makes the current stream wait for it.


def _jax_arrays(thing: Any) -> list[Any]:
    return [array for _, array in arrays_near(thing)[0] if is_jax(array)]


def sample_rounds(
    runners: Sequence[Sampled], cold: bool, budget: float, seed: int | None
) -> Conditions | None:
    """Give each runner's entry its samples, and return the conditions that they were taken in."""
    shuffler = np.random.default_rng(seed)
    monitor = ThrottleMonitor()
    rounds: list[np.ndarray] = []
    end_times: list[float] = []
    taken = 0  # This counts the rounds that were dropped, too.
    doubt = "" if monitor.wait_for_full_speed() else THROTTLED
    while len(rounds) < MOST_ROUNDS:
        rounds.append(_one_round(runners, cold, shuffler))
        end_times.append(time.perf_counter())
        taken += 1
        if monitor.is_throttled() and not doubt:
            clean = bisect.bisect_left(end_times, end_times[-1] - REPORTING_LAG)
            del rounds[clean:], end_times[clean:]
            if not monitor.wait_for_full_speed():
                if clean >= SLOW_ROUNDS:
                    break
                doubt = THROTTLED
        elif _enough(rounds, taken, monitor.seconds_sampled, budget):
            break

    for runner, samples in zip(runners, np.transpose(rounds), strict=True):
        if runner.entry.in_race:
            measured = runner.entry.measured
            measured.samples = samples.tolist()
            measured.tick = max(measured.tick, timing.timer().tick)
            measured.doubt = measured.doubt or doubt
    return monitor.conditions(dropped_rounds=taken - len(rounds))


def _one_round(runners: Sequence[Sampled], cold: bool, shuffler: np.random.Generator) -> np.ndarray:
    samples = np.empty(len(runners))
    for index in shuffler.permutation(len(runners)):
        samples[index] = runners[index].sample(cold)
    return samples


def _enough(rounds: list[np.ndarray], taken: int, seconds: float, budget: float) -> bool:
    fewest = SLOW_ROUNDS if seconds / taken > SLOW_SECONDS else FEWEST_ROUNDS
    if len(rounds) >= fewest and seconds > budget:
        return True
    return len(rounds) % USUAL_ROUNDS == 0 and all(map(_has_settled, np.transpose(rounds)))


def _has_settled(samples: np.ndarray) -> bool:
    middle, low, high = median(samples)
    too_wide = high - low > max(NARROW * middle, 1.1 * timing.timer().tick)
    return not too_wide  # A contender that dropped out has NaN, and holds nobody up.
