"""Taking the samples of one contender. ``rounds.py`` decides how many, and in which order."""

import math
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

from gpukit.check.entry import Raised
from gpukit.check.harness.contender import Contender
from gpukit.device import timer
from gpukit.device.arrays import view_of
from gpukit.device.buffers import is_jax, is_packed
from gpukit.device.find_arrays import search
from gpukit.device.graph import Graph
from gpukit.device.interface import Work
from gpukit.errors import GpukitError
from gpukit.measure import power

# A rival's kernels push a contender's out of the instruction caches, which costs it up to 1 µs.
# So work that is short enough to notice is run once, untimed, before each of its samples.
SHORT_US = 500

# Passing from the timer's stream to another and back takes an H100 0.3 µs, or up to 2.8 µs for
# some pairs of streams, and up to 5.9 µs with JAX. Intervals allow for that.
HANDOVER_US = 3
JAX_HANDOVER_US = 6
# JAX's callbacks on the host end 80 µs or more after its kernels. So its time ends when the arrays
# that it returns are ready.
_JAX_TAIL_US = 20
_HANDOVER_MATTERS_US = 5_000  # In a longer call, a handover is lost in the noise.

# The gate holds the GPU back until the host has queued the whole call. It gives way when the host
# stumbles, which passes, or when the call waits for the GPU, which happens at every try.
_GATED_TRIES = 4


class Runner:
    """A runner takes the samples of one checked contender. Making it finds out how to time it.

    ``rounds.Sampled`` says what its methods return.
    """

    def __init__(self, contender: Contender, graph: bool = False, wall: bool = False) -> None:
        self.contender = contender
        self.entry = entry = contender.entry
        self.work: Work = contender.work
        self._result: Any = None  # The latest timed call returned this.
        self._joules: list[float] = []  # A call took so much energy in each turn.
        self._prepare = contender.prepare
        self._every_stream = True  # A sample ends when all streams are idle, not just the timer's.
        self._gate_seconds = 0.0  # The gate waits this many seconds for the host. Zero is no gate.
        self._leaves_threads = False  # Its threads on the host go on spinning after a call.
        with entry.dropping_out_on_error():
            self._choose_method(graph, wall)

    @property
    def wall_us(self) -> float:
        """Return how long an eager call takes, until the GPU has finished."""
        return self.entry.measured.wall_us or 0

    def sample(self, cold: bool) -> float:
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

    def sample_with_host(self, cold: bool) -> float:
        gate_seconds, self._gate_seconds = self._gate_seconds, 0.0
        try:
            return self.sample(cold)
        finally:
            self._gate_seconds = gate_seconds

    def holds_the_cap(self) -> bool:
        with self.entry.dropping_out_on_error():
            if self._can_keep_the_gpu_busy:
                power.keep_busy(self._run_untimed, self.wall_us, power.TRYING_SECONDS)
                return power.is_capped()
        return False

    def sample_eager(self, gpu_us: float) -> float:
        if self.entry.in_race:
            with self.entry.dropping_out_on_error():
                us = timer.timer().eager_sample(self.work, self._prepare, gpu_us)
                self._leaves_threads = self._leaves_threads and _await_idle_threads()
                return round(us, 2)
        return math.nan

    def take_turn(self, cold: bool) -> float:
        if not (self.entry.in_race and self._can_keep_the_gpu_busy):
            return power.typical(self.sample, cold)
        with self.entry.dropping_out_on_error():
            pace = power.keep_busy(self._run_untimed, self.wall_us, power.SETTLING_SECONDS)
            us, watts = power.with_watts(lambda: self._mean_time(pace, cold))
            if watts and self.entry.in_race:
                self._joules.append(watts * us / 1e6)
                self.entry.measured.joules = round(statistics.mean(self._joules), 5)
            return us
        return math.nan

    @property
    def _can_keep_the_gpu_busy(self) -> bool:
        """Calls in a row would include the host's time, unless that is much the shorter."""
        measured = self.entry.measured
        host_keeps_up = measured.method != "gated" or (measured.host_us or 0) < self.wall_us / 2
        return self.wall_us >= power.SHORTEST_US and host_keeps_up and self._every_stream

    def _mean_time(self, pace: float, cold: bool) -> float:
        if self._prepare():  # What must be restored between calls is no part of their time.
            return power.mean_of_single_calls(self.sample, cold)
        calls = power.calls_in(power.TIMED_SECONDS, pace)

        def in_a_row() -> None:
            for _ in range(calls - 1):
                self.work()
            self._run_timed()

        return (self._checked_sample(in_a_row, 0.0, cold=False) or math.nan) / calls

    def _choose_method(self, graph: bool, wall: bool) -> None:
        measured = self.entry.measured
        threads_were_busy = _watch_threads()
        host_us, wall_us = timer.timer().eager_times(self.contender.work, self._prepare)
        measured.host_us, measured.wall_us = round(host_us, 2), round(wall_us, 2)
        self._leaves_threads = threads_were_busy() and _await_idle_threads()
        if graph:
            self.work = self._captured()
            self._run_untimed()
            measured.method = "graph"
        if wall:
            measured.method = "ungated"
        else:
            self._gate_seconds = 0.02 + 4e-6 * (measured.host_us or 0)
        if "jax" in sys.modules and _jax_arrays(self._run_untimed()):
            self._every_stream = False  # The time would otherwise include a callback on the host.
        if measured.method == "gated" and self.wall_us < _HANDOVER_MATTERS_US:
            self._allow_for_other_streams()

    def _captured(self) -> Work:
        """The capture starts from the same state as a call, and any error in it is the work's."""
        contender = self.contender

        def warm_up() -> None:
            self._run_untimed()
            self._prepare()

        try:
            graph = Graph(contender.plain_work, warm_up)
        except (Raised, GpukitError):
            raise
        except Exception as error:
            raise Raised(error) from error
        return graph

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
            if all_streams_us - our_stream_us > _JAX_TAIL_US and _jax_arrays(
                (self.contender.function, self.contender.args)
            ):
                measured.doubt = "JAX can be timed only if its own arrays are returned"
        measured.tick = HANDOVER_US if self._every_stream else JAX_HANDOVER_US
        self.entry.add_note(f"it runs on another stream, which adds up to {measured.tick} µs")

    def _quicker_of_two(self) -> float:
        return min(self.sample(cold=True), self.sample(cold=True))

    def _give_up_the_gate(self) -> None:
        self._gate_seconds = 0.0
        self.entry.measured.method = "ungated"
        self.entry.add_note("it waits for the GPU, so its time includes the host's")

    def _try_sample(self, cold: bool) -> float | None:
        """Return one time, or None if the gate gave way."""
        if not cold:
            timer.timer().unpin_cache()
        if not cold or self.wall_us < SHORT_US:
            self._run_untimed()
        self._prepare()
        if cold:
            self.contender.poison_outputs()
        us = self._checked_sample(self._run_timed, self._gate_seconds, cold)
        if self._leaves_threads and not self._gate_seconds:  # They would slow no gated rival.
            self._leaves_threads = _await_idle_threads()
        return us

    def _checked_sample(self, work: Work, gate_seconds: float, cold: bool) -> float | None:
        try:
            us = timer.timer().sample(work, gate_seconds, cold, self._every_stream)
            self.contender.check_sample(self._result)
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
                # Taking a view makes the current stream wait for it.
                array.block_until_ready() if is_packed(array) else view_of(array, "result")


class BaselineRunner(Runner):
    """A copy or an empty launch gives a limit, and needs no turn at the power cap."""

    def __init__(self, contender: Contender) -> None:
        super().__init__(contender)
        self.entry.measured.host_us = None  # Nobody calls it in a loop.

    @property
    def _can_keep_the_gpu_busy(self) -> bool:
        return False


def _jax_arrays(thing: Any) -> list[Any]:
    return [array for _, array in search(thing).arrays if is_jax(array)]


# A library such as OpenBLAS leaves its threads spinning for a tenth of a second after a call. They
# share the cores with whatever runs next, whose Python then takes half as long again.

PROBE_SECONDS = 0.015  # A system may count other threads' time only every 10 ms.
# Threads that stay busy for this long have other work, and for a while nobody waits for them.
MAX_BUSY_SECONDS = 0.5
IGNORED_SECONDS = 10
_BUSY_SHARE = 0.25
_MIN_SECONDS = 0.001  # Less than this may be only the error of reading two clocks.

_ignored_until = 0.0


def _watch_threads() -> Callable[[], bool]:
    """Return a function that says whether this process's other threads have been busy since."""
    began = time.perf_counter()
    spent = _seconds_of_others()

    def were_busy() -> bool:
        elapsed = time.perf_counter() - began
        return _seconds_of_others() - spent > max(_BUSY_SHARE * elapsed, _MIN_SECONDS)

    return were_busy


def _seconds_of_others() -> float:
    return time.process_time() - time.thread_time()


def _await_idle_threads() -> bool:
    """Wait for the other threads to rest. Return False if they were resting, or never do."""
    global _ignored_until
    if time.perf_counter() < _ignored_until:
        return False
    for probes in range(round(MAX_BUSY_SECONDS / PROBE_SECONDS)):
        were_busy = _watch_threads()
        end = time.perf_counter() + PROBE_SECONDS
        while time.perf_counter() < end:  # A core that has slept would be slow for a while.
            pass
        if not were_busy():
            return probes > 0
    _ignored_until = time.perf_counter() + IGNORED_SECONDS
    return False
