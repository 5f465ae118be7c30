"""Counters are read when they are asked for. The counters here are made up."""

import pickle
import sys
import weakref
from types import SimpleNamespace

import pytest

import gpukit
from gpukit import files
from gpukit.device.current import current
from gpukit.measure.tools import counters, profiler
from gpukit.results.kernels import KernelRun

pytestmark = [pytest.mark.emulator, pytest.mark.filterwarnings("ignore:gpukit goes on without")]


@pytest.fixture
def refusals(monkeypatch, timed):
    """Each attempt to count is refused with the next of these reasons, until none is left."""
    reasons = []

    def trace(subjects):
        launch = {"grid": (1, 1, 1), "block": (32, 1, 1)}
        launch |= {"registers": 8, "shared_bytes": 0, "local_bytes": 0}
        return [[KernelRun(name="kernel", calls=1, us=5, **launch)] for _ in subjects]

    def count(subject, found):
        if reasons:
            raise gpukit.UnavailableError(reasons.pop(0))
        subject.run()
        found[0].counters = {"dram_read_bytes": 64, "instructions": 8}

    timed.can_trace = True
    monkeypatch.setattr(profiler, "kernels_of", trace)
    monkeypatch.setattr(profiler, "count", count)
    return reasons


@pytest.fixture
def case(refusals, timed, tmp_path):
    def setup(n):
        x = gpukit.random(n)
        return gpukit.Trial({"only": lambda: timed.takes(10, x)}, inputs=[x])

    (case,) = gpukit.Experiment("counted", {"out": str(tmp_path)}).sweep("sizes", setup, n=[16])
    return case


def test_beside_another_process_only_what_it_can_disturb_waits(case, timed, monkeypatch):
    timed.reported = {"other_processes": 1}
    assert "dram_read_bytes" not in case.counters() and list(case.counters().instructions) == [8]
    with monkeypatch.context() as patch:
        patch.setattr(profiler, "count", lambda *_: pytest.fail("the counters were read again"))
        case.counters()
    timed.reported = {"other_processes": 0}
    assert list(case.counters().dram_read_bytes) == [64] and not case["only"].lacks_counters


def race_on(x, timed, **options):
    works = {"a": lambda x: timed.takes(20), "b": lambda x: timed.takes(10)}
    return gpukit.race(works, args=(x,), budget=0, **options)


@pytest.mark.parametrize("option", [None, True, False])
def test_a_race_is_counted_when_somebody_asks_why(refusals, timed, option):
    found = race_on(gpukit.random(16), timed, counters=option)
    assert len(found.kernels()) == 2 and found["a"].counted == bool(option)
    assert pickle.loads(pickle.dumps(found)).timings == found.timings
    found.explain("b", over="a")
    assert found["a"].counted == found["b"].counted == (option is not False)


def test_races_that_are_kept_hold_only_so_much_memory(refusals, timed, monkeypatch):
    monkeypatch.setattr(counters, "HELD_SHARE", 2.5 * 4096 / current().memory_bytes)
    races, arrays = [], []
    for _ in range(5):
        x = gpukit.random(1024)
        arrays.append(weakref.ref(x))
        races.append(race_on(x, timed))
    assert [each() is not None for each in arrays] == [False, False, True, True, True]
    assert "counters=True" in races[0]["a"].uncounted and "instructions" in races[2].counters()
    del x, races
    assert not any(each() for each in arrays)


def test_counters_of_work_that_has_changed_since_are_refused(refusals, timed):
    found = race_on(gpukit.random(16), timed)
    found["a"].kernels[0].us = 50
    assert "no longer run as they did" in str(found.explain("b", "a")) and not found["a"].counted


@pytest.mark.parametrize("maker", ["Kernel", "Module", "gpukit"])
def test_the_users_own_kernels_are_told_from_others(refusals, timed, tmp_path, maker):
    path = tmp_path / "mine.cu"
    path.write_text("__global__ void __launch_bounds__(32) kernel(float* x) { x[0] = 1; }")
    x = gpukit.random(16)
    own = (
        gpukit.Module(path).kernel("kernel") if maker == "Module" else gpukit.Kernel(path, "kernel")
    )
    work = gpukit.softmax if maker == "gpukit" else lambda x: own(x, grid=1, block=1)
    (kernel,) = gpukit.race({"a": work}, args=(x,), budget=0, counters=True)["a"].kernels
    assert kernel.is_users == (maker != "gpukit")


def test_shared_counts_are_dropped_if_another_process_came_meanwhile(refusals, timed, monkeypatch):
    def count(subject, found):
        found[0].counters = {"dram_read_bytes": 64, "instructions": 8}
        timed.reported = {"other_processes": 1}

    monkeypatch.setattr(profiler, "count", count)
    assert "dram_read_bytes" not in gpukit.counters(lambda: None)


@pytest.mark.parametrize(("others", "counted"), [(2, True), (3, False)])
def test_isolated_sides_are_no_strangers(case, timed, monkeypatch, others, counted):
    monkeypatch.setattr(counters.timer, "workers", {"before", "after"})
    timed.reported = {"other_processes": others}
    assert ("dram_read_bytes" in case.counters()) == counted


SIDE = """
import gpukit
from gpukit.device import timer
from tests.measure.conftest import FakeTimer

clock = FakeTimer()
timer.timer = lambda: clock

def case(n):
    x = gpukit.random(n)
    return lambda: clock.takes(10, 2 * x.get())
"""


def test_an_isolated_side_is_counted_in_its_process_when_asked(
    refusals, timed, tmp_path, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", str(files.ROOT), prepend=":")
    (tmp_path / "bench.py").write_text(SIDE)
    side = gpukit.isolated(f"{tmp_path}/bench.py:case")

    def setup(n):
        return gpukit.Trial({"before": side(n=n), "after": side(n=n)}, "before")

    (case,) = gpukit.Experiment("sides", {"out": str(tmp_path)}).sweep("sizes", setup, n=[16])
    case["before"].uncounted = case["after"].uncounted = None
    case.counters()
    assert "the emulator cannot be profiled" in case["before"].uncounted
    assert "the emulator cannot be profiled" in str(case.explain("after", over="before"))


def test_a_refusal_that_will_last_is_not_tried_again(case, refusals):
    refusals.append("only an administrator may read counters")
    for _ in range(2):
        assert "dram_read_bytes" not in case.counters()


def test_a_triton_function_that_torch_compile_has_emptied_is_passed_over(
    refusals, timed, monkeypatch
):
    jit = SimpleNamespace(JITFunction=type("JITFunction", (), {"fn": None}))
    monkeypatch.setitem(sys.modules, "triton.runtime.jit", jit)
    contenders = {"a": gpukit.softmax}
    emptied = jit.JITFunction()
    found = gpukit.race(contenders, args=(gpukit.random(16),), budget=0, counters=True)
    assert emptied.fn is None and found["a"].counted
