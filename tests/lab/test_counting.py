"""A sweep reads a case's counters when they are asked for. The counters here are made up."""

import pytest

import gpukit
from gpukit import files
from gpukit.measure import counters, kernels, race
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
        found[0].counters = {"dram_read_bytes": 64}

    monkeypatch.setattr(race, "record_kernels", counters.record_kernels)
    monkeypatch.setattr(kernels, "trace", trace)
    monkeypatch.setattr(kernels, "count", count)
    return reasons


@pytest.fixture
def case(refusals, timed, tmp_path):
    def setup(n):
        x = gpukit.random(n)
        return gpukit.Trial({"only": lambda: timed.takes(10, x)}, inputs=[x])

    (case,) = gpukit.Experiment("counted", {"out": str(tmp_path)}).sweep("sizes", setup, n=[16])
    return case


def test_a_case_is_counted_once_the_other_process_has_gone(case, timed, monkeypatch):
    timed.reported = {"other_processes": 1}
    with monkeypatch.context() as patch:
        patch.setattr(kernels, "count", lambda *_: pytest.fail("the counters were read"))
        assert "dram_read_bytes" not in case.counters()
    assert case["only"].uncounted == counters.NOT_ALONE
    timed.reported = {"other_processes": 0}
    assert list(case.counters().dram_read_bytes) == [64]
    assert case["only"].uncounted is None


def test_counts_are_dropped_if_another_process_came_meanwhile(refusals, timed, monkeypatch):
    def count(subject, found):
        found[0].counters = {"dram_read_bytes": 64}
        timed.reported = {"other_processes": 1}

    monkeypatch.setattr(kernels, "count", count)
    assert "dram_read_bytes" not in gpukit.counters(lambda: None)


@pytest.mark.parametrize(("others", "counted"), [(2, True), (3, False)])
def test_isolated_sides_are_no_strangers(case, timed, monkeypatch, others, counted):
    monkeypatch.setattr(counters.other_processes, "workers", {"before", "after"})
    timed.reported = {"other_processes": others}
    assert ("dram_read_bytes" in case.counters()) == counted


SIDE = """
import gpukit
from gpukit.measure import timer
from tests.measure.conftest import FakeTimer

clock = FakeTimer()
timer.timer = lambda: clock

def case(n):
    x = gpukit.random(n)
    return lambda: clock.takes(10, 2 * x.get())
"""


def test_an_isolated_side_that_was_refused_is_explained_without_counters(
    refusals, timed, tmp_path, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", str(files.ROOT), prepend=":")
    (tmp_path / "bench.py").write_text(SIDE)
    side = gpukit.isolated(f"{tmp_path}/bench.py:case")

    def setup(n):
        return gpukit.Trial({"before": side(n=n), "after": side(n=n)}, "before")

    (case,) = gpukit.Experiment("sides", {"out": str(tmp_path)}).sweep("sizes", setup, n=[16])
    case["before"].uncounted = case["after"].uncounted = counters.NOT_ALONE
    assert counters.NOT_ALONE in str(case.explain("after", over="before"))


def test_a_refusal_that_will_last_is_not_tried_again(case, refusals):
    refusals.append("only an administrator may read counters")
    for _ in range(2):
        assert "dram_read_bytes" not in case.counters()
