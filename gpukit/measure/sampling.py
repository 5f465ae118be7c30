"""Sampling contenders in shuffled rounds, until their medians settle."""

import bisect
import functools
import sys
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpukit.device.arrays import view_of
from gpukit.device.graph import Graph
from gpukit.measure import timer as timing
from gpukit.measure.buffers import arrays_near, is_jax
from gpukit.measure.referee import Entry, Referee
from gpukit.results.statistics import median
from gpukit.results.timing import Conditions

FEWEST_ROUNDS, USUAL_ROUNDS, MOST_ROUNDS = 12, 24, 200
SLOW_ROUNDS, SLOW_SECONDS = 8, 0.1  # the fewest that give an interval, for rounds this slow
NARROW = 0.005  # the width of an interval, as a share of its median, at which sampling may stop
# A rival's kernels push a contender's out of the instruction caches, which costs it up to 1 µs.
# So work that is short enough to notice is run once, untimed, before each of its samples.
SHORT_US = 500
REPORTING_LAG = 0.1  # seconds by which NVML's word of throttling may come late
COOLING_SECONDS = 5.0  # that one race may spend waiting for the clocks to come back
_THROTTLED = "the GPU kept throttling: cool it, or lock its clocks lower with nvidia-smi -lgc"
# Passing from the timer's stream to another and back takes an H100 0.3 µs, or up to 2.8 µs for
# some pairs of streams, and up to 5.9 µs with JAX. Intervals allow for that.
HANDOVER_US, JAX_HANDOVER_US = 3, 6
_JAX_TAIL_US = 20  # JAX's callbacks on the host end 80 µs or more after its kernels


class Runner:
    """A checked contender, ready to be sampled."""

    def __init__(
        self, referee: Referee, entry: Entry, graph: bool = False, wall: bool = False
    ) -> None:
        self.entry, self.work, self._referee = entry, entry.work, referee
        self._prepare = functools.partial(referee.prepare, entry)
        self._every_stream, self._patience, result = True, 0.0, entry.timing
        with referee.attempt(entry):
            eager = timing.eager_times(entry.work, self._prepare)
            result.host_us, result.wall_us = (round(us, 2) for us in eager)
            self._patience = 0 if wall else 0.02 + 4e-6 * result.host_us
            if graph:
                self.work = Graph(entry.work, self._untimed)
                self._untimed()
            result.method = "ungated" if wall else "graph" if graph else "gated"
            if "jax" in sys.modules and _jax_arrays(self._untimed()):
                self._every_stream = False  # or the time would include JAX's callback on the host
            if self._patience and not graph and (result.wall_us or 0) < 5_000:
                self._look_for_other_streams()

    def _untimed(self) -> Any:
        self._prepare()
        return self.work()

    def _look_for_other_streams(self) -> None:
        if self._every_stream:
            whole, self._every_stream = min(self.sample(cold=True) for _ in range(2)), False
            own, self._every_stream = min(self.sample(cold=True) for _ in range(2)), True
            if not own < whole / 2:
                return
            if whole - own > _JAX_TAIL_US and _jax_arrays(self.work):
                self.entry.timing.doubt = "JAX can be timed only if its own arrays are returned"
        tick = self.entry.timing.tick = HANDOVER_US if self._every_stream else JAX_HANDOVER_US
        self.entry.timing.add_note(f"it runs on another stream, which adds up to {tick} µs")

    def _timed(self) -> None:
        result = self.work()
        for array in () if self._every_stream else _jax_arrays(result):
            view_of(array, "result")  # which makes the current stream wait for it

    def sample(self, cold: bool) -> float:
        """NaN if the contender has dropped out."""
        result, timer = self.entry.timing, timing.timer()
        with self._referee.attempt(self.entry):
            # The gate gives way when the host stumbles, which passes, or when it waits for the GPU.
            for attempt in range(5 if self.entry.standing else 0):
                if attempt == 4:
                    self._patience, result.method = 0.0, "ungated"
                    result.add_note("it waits for the GPU, so its time includes the host's")
                if not cold:
                    timer.unpin_cache()
                if not cold or (result.wall_us or 0) < SHORT_US:
                    self._untimed()
                self._prepare(after_itself=not cold)
                found = timer.sample(self._timed, self._patience, cold, self._every_stream)
                if found is not None:
                    return found
        return float("nan")


def _jax_arrays(thing: Any) -> list[Any]:
    return [array for _, array in arrays_near(thing) if is_jax(array)]


def sample_rounds(
    runners: Sequence[Runner], cold: bool, budget: float, seed: int | None
) -> Conditions | None:
    """Gives each runner's timing its samples, and says under what conditions they were taken."""
    order, timer, watch = np.random.default_rng(seed), timing.timer(), _Throttling()
    rounds: list[np.ndarray] = []
    ended: list[float] = []
    taken_in_all, doubt = 0, "" if watch.wait() else _THROTTLED
    while len(rounds) < MOST_ROUNDS:
        rounds.append(np.empty(len(runners)))
        for index in order.permutation(len(runners)):
            rounds[-1][index] = runners[index].sample(cold)
        ended.append(time.perf_counter())
        taken_in_all += 1
        if watch.throttled() and not doubt:
            clean = bisect.bisect_left(ended, ended[-1] - REPORTING_LAG)
            del rounds[clean:], ended[clean:]
            if not watch.wait():
                if clean >= SLOW_ROUNDS:
                    break
                doubt = _THROTTLED
            continue
        fewest = SLOW_ROUNDS if watch.spent > SLOW_SECONDS * taken_in_all else FEWEST_ROUNDS
        if len(rounds) >= fewest and watch.spent > budget:
            break
        if len(rounds) % USUAL_ROUNDS == 0 and all(map(_settled, np.transpose(rounds))):
            break
    for runner, samples in zip(runners, np.transpose(rounds), strict=True):
        if runner.entry.standing:
            result = runner.entry.timing
            result.status, result.samples = "timed", samples.tolist()
            result.tick, result.doubt = max(result.tick, timer.tick), result.doubt or doubt
    return watch.conditions(dropped=taken_in_all - len(rounds))


def _settled(samples: np.ndarray) -> bool:
    middle, low, high = median(samples)
    return not high - low > max(NARROW * middle, 1.1 * timing.timer().tick)


class _Throttling:
    """Follows NVML through one race."""

    def __init__(self) -> None:
        self._began, self._waited = time.perf_counter(), 0.0
        self._seen: list[dict[str, Any]] = []

    @property
    def spent(self) -> float:
        """Seconds of sampling."""
        return time.perf_counter() - self._began - self._waited

    def throttled(self) -> bool:
        if seen := timing.timer().conditions():
            self._seen.append(seen)
        return bool(seen and seen["throttled"])

    def wait(self) -> bool:
        """Until the GPU is at full speed. False if the race has run out of patience first."""
        while self._waited < COOLING_SECONDS:
            if not self.throttled():
                return True
            time.sleep(REPORTING_LAG / 2)
            self._waited += REPORTING_LAG / 2
        return False

    def conditions(self, dropped: int) -> Conditions | None:
        if not self._seen:
            return None
        worst = {
            "throttled": sorted({reason for each in self._seen for reason in each["throttled"]}),
            "other_processes": max(each["other_processes"] for each in self._seen),
        }
        return Conditions(**self._seen[-1] | worst, dropped_rounds=dropped)
