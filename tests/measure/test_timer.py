"""What the timer refuses, on made-up times, and what it covers, on a GPU. No speed is asserted."""

import itertools
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import gpukit
from gpukit.device import timer
from gpukit.device.current import current
from gpukit.measure import power, rounds, sampling
from gpukit.results.claims import Verdict, judge

CALM = {"sm_mhz": 1980, "memory_mhz": 2619, "celsius": 40, "throttled": [], "other_processes": 0}


def verdict(race):
    return judge("", lambda: race.speedup("b", "a"), above=1, claimed_on="", measured_on="")


@pytest.mark.parametrize(
    ("us", "nbytes", "words"), [(1.2, None, "less than an empty launch"), (40, 64, "a copy of")]
)
def test_an_impossible_time_is_flagged_and_gets_no_verdict(clock, us, nbytes, words):
    clock.copy = 100
    clock.idle = 100 if nbytes else 3
    works = {"a": lambda: clock.takes(176), "b": lambda: clock.takes(us), "c": lambda: None}
    race = gpukit.race(works, nbytes=nbytes, wall=["b"] * bool(nbytes), budget=0)
    assert words in race["b"].doubt and race.fastest("a", "b") == "a"
    assert verdict(race).outcome == "not measured" and words in verdict(race).reason
    directly = judge("", lambda: race["b"].time, above=1, claimed_on="", measured_on="")
    assert directly.outcome == "not measured"
    assert race.table().status["b"] == "in doubt"


def test_rounds_are_dropped_while_the_gpu_throttles(clock, monkeypatch):
    monkeypatch.setattr(rounds, "REPORTING_LAG", 0.002)
    monkeypatch.setattr(power, "REPORTING_LAG", 0.002)
    asked = itertools.count()

    def conditions():
        hot.append(5 <= next(asked) % 40 < 9)
        return CALM | {"throttled": ["power cap"] * hot[-1]}

    hot, clock.conditions = [False], conditions
    race = gpukit.race({"a": lambda: clock.takes(150 if len(hot) % 40 == 6 else 100)}, budget=0)
    assert max(race["a"].samples) < 110 and race.conditions.dropped_rounds and not race["a"].doubt


def test_a_gpu_that_never_stops_throttling_gives_no_verdict(clock, monkeypatch):
    monkeypatch.setattr(power, "COOLING_SECONDS", 0.1)
    clock.reported = CALM | {"throttled": ["power brake"]}
    race = gpukit.race({"a": lambda: clock.takes(200), "b": lambda: clock.takes(100)}, budget=0)
    assert verdict(race).outcome == "not measured" and "throttling" in verdict(race).reason


def test_the_handover_to_another_stream_decides_no_verdict(clock):
    def sample(work, gate_seconds, cold, every_stream=True):
        us = usual(work, gate_seconds, cold)
        return 1.2 if us > 5 and not every_stream else us

    usual, clock.sample = clock.sample, sample
    race = gpukit.race({"a": lambda: clock.takes(6), "b": lambda: clock.takes(3.8)}, budget=0)
    assert race["a"].tick == sampling.HANDOVER_US and verdict(race).outcome == "inconclusive"


def test_a_verdict_says_what_it_was_reached_beside(clock, monkeypatch):
    clock.reported = CALM | {"other_processes": 1}
    race = gpukit.race({"a": lambda: clock.takes(200), "b": lambda: clock.takes(100)}, budget=0)
    expected = ["a is unchecked", "another process was using the GPU", "b is unchecked"]
    assert (verdict(race).outcome, verdict(race).caveats) == ("reproduced", expected)


@pytest.mark.gpu
def test_the_tick_is_measured():
    timing = gpukit.bench(timer.empty_launch, budget=0)
    steps = np.array(timing.samples) / timing.tick
    assert 0 < timing.tick < 2 and np.abs(steps - steps.round()).max() < 0.2


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["torch", "cupy", "jax"])
def test_work_on_any_stream_is_inside_its_sample(library, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    module, x = pytest.importorskip(library), gpukit.random(2**26)
    if library == "jax":
        array, negate = module.numpy.asarray(x.get()), module.jit(lambda a: -a)
    else:
        array, side = module.from_dlpack(x), module.cuda.Stream()

        def negate(a):
            with module.cuda.stream(side) if library == "torch" else side:
                return -a

    def check(y):
        return (np.asarray(y[:9].tolist()) == -x[:9].get()).all() and y[-1] == -float(
            x[-1:].get()[0]
        )

    race = gpukit.race({"work": lambda: negate(array)}, check=check, nbytes=2 * x.nbytes)
    assert race["work"].result == "right" and race.timed("work"), race  # not an impossible time


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_other_libraries_arrays_are_refereed(library):
    module = pytest.importorskip(library)
    x = module.from_dlpack(gpukit.random(1000))
    y, expected = 2 * x, 2 * x

    def double(n, x, out):
        module.multiply(x[:n], 2, out=out[:n])
        return out + 0

    works = {"all": lambda x, y: double(1000, x, y), "half": lambda x, y: double(500, x, y)}
    works["in place"] = lambda x, y: double(1000, x, x)
    for graph in (False, True):
        race = gpukit.race(works, args=(x, y), check="all", graph=graph, budget=0)
        assert [race[name].result for name in works] == ["right", "wrong", "right"], race
    closures = {name: lambda work=work: work(x, y) for name, work in works.items()}
    for inputs, last in [([], "wrong"), ([x], "right")]:
        options = {"inputs": inputs, "outputs": [y], "budget": 0}
        race = gpukit.race(closures, check=lambda got: (got == expected).all(), **options)
        assert [race[name].result for name in works] == ["right", "wrong", last], race


def test_a_time_with_the_hosts_is_never_set_against_one_without(clock):
    def sample(work, gate_seconds, cold, every_stream=True):
        us = usual(work, gate_seconds, cold)
        if not gate_seconds:
            return us + 35
        return None if clock.order[-1] == 13 else us  # That one waits, so the gate gives way.

    usual, clock.sample = clock.sample, sample
    race = gpukit.race({"a": lambda: clock.takes(13), "b": lambda: clock.takes(18)}, budget=0)
    assert race["b"].time.value < race["a"].time.value and race.fastest() == "a"
    assert race.speedup("b", "a").value == pytest.approx(48 / 53, rel=0.01)
    assert "both times include the host's" in verdict(race).caveats
    race["b"].samples_with_host = None  # as in a record of an earlier release
    assert verdict(race).outcome == "not measured"


@pytest.fixture
def host(clock, monkeypatch):
    """Make a contender from its time on the GPU and its times on a made-up clock of the host's."""
    now = SimpleNamespace(seconds=0.0, gpu_is_free=0.0)

    def synchronize():
        now.seconds = max(now.seconds, now.gpu_is_free)

    monkeypatch.setattr(timer, "time", SimpleNamespace(perf_counter=lambda: now.seconds))
    monkeypatch.setattr(timer, "current", lambda: SimpleNamespace(synchronize=synchronize))
    monkeypatch.setattr(type(clock), "eager_times", timer.Timer.eager_times)

    def contender(gpu_us, *host_us):
        each = itertools.cycle(host_us)

        def work():
            now.seconds += next(each) / 1e6
            now.gpu_is_free = max(now.gpu_is_free, now.seconds) + gpu_us / 1e6
            clock.takes(gpu_us)

        return work

    return contender


@pytest.mark.parametrize(
    ("host_us", "eager", "opening"),
    [
        ((100, 100), None, "1.30× ["),
        ((2200, 2000), 1.1, "1.10× [1.10, 1.10] in eager calls, and 1.30× ["),
        ((2600, 2000), 1.3, "1.30× ["),
        ((100, 2600), 0.5, "0.50× ["),
    ],
)
def test_a_speedup_says_what_a_caller_gains(clock, host, host_us, eager, opening):
    clock.noise = 0
    race = gpukit.race({"a": host(1300, host_us[0]), "b": host(1000, host_us[1])}, budget=0)
    speedup = race.speedup("b", "a")
    assert (speedup.eager and speedup.eager.value) == pytest.approx(eager)
    assert str(speedup).startswith(opening) and ("eager" in str(speedup)) == bool(eager)
    assert len([*speedup]) == 3 and pickle.loads(pickle.dumps(speedup)).eager == speedup.eager
    stored = Verdict.model_validate_json(verdict(race).model_dump_json())
    assert str(stored.measured) == str(speedup)
    assert f"b over a is {speedup}" in str(race)
    assert str(race.time("a")) == "1,300.00 µs [1,300.00, 1,300.00]"


def test_a_slow_spell_of_the_host_is_no_slower_call(host):
    spells = [*[340] * 200, *[450] * 30]
    race = gpukit.race({"a": host(12, 340), "b": host(10, *spells)}, nbytes=64, budget=0)
    assert race.speedup("b", "a").eager.value == pytest.approx(1)
    assert race.speedup("b", "copy limit").eager is None


def test_work_that_must_be_reset_is_never_called_twice_in_a_row(host):
    calls, work = [], host(10, 50)
    works = {"a": lambda: calls.append(len(calls)) or work() or np.array(1 / (2 - len(calls)))}
    timing = gpukit.race(works, reset=calls.clear, budget=0)["a"]
    assert timing.eager_us == pytest.approx(50) and timing.is_host_bound


@pytest.mark.gpu
def test_a_kernel_that_only_writes_is_noted_and_a_large_block_has_its_occupancy():
    kernel = gpukit.Kernel(
        "__global__ void f(float* y) { y[blockIdx.x * 256 + threadIdx.x] = 1; }", "f"
    )
    assert kernel.resources(256, shared=60_000)["occupancy"] > 0
    y = gpukit.empty(current().limits.l2_bytes // 2048 * 256)
    timing = gpukit.bench(lambda: kernel(y, grid=y.size // 256, block=256) or y, budget=0)
    assert "can stay in L2" in timing.note


@pytest.mark.gpu
def test_torch_compile_that_runs_eagerly_is_unavailable(torch):
    x = gpukit.random((8, 8))
    with torch.compiler.set_stance("force_eager"):
        work = gpukit.peers.peer(gpukit.peers.compiled(lambda t: t.softmax(-1)), [x])
        assert gpukit.bench(work, budget=0).status == "unavailable"
    work = gpukit.peers.peer(gpukit.peers.compiled(lambda t: t.softmax(-1)), [x])
    assert gpukit.bench(work, budget=0).status == "timed"
