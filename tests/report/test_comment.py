"""The comment for a pull request. The checks are real here, and the times are made up."""

import numpy as np
import pytest

import gpukit
from gpukit.report import comment as comments
from gpukit.results.record import Case
from gpukit.results.timing import Timing
from tests.measure.conftest import clock  # noqa: F401

pytestmark = pytest.mark.emulator


@pytest.fixture
def comment(clock, tmp_path, monkeypatch):  # noqa: F811
    def comment(after_us, with_bytes):
        def setup(n):
            x = np.arange(1.0, n + 1)
            contenders = {
                "before": lambda: clock.takes(100, 2 * x),
                "after": lambda: clock.takes(after_us[n], x + x),
            }
            return gpukit.Trial(contenders, "before", nbytes=64 if with_bytes else None)

        clock.noise, clock.idle, clock.copy = 0, 40, 40
        lab = gpukit.Experiment("change", {"source": "gpu", "out": str(tmp_path)})
        lab.sweep("sizes", setup, n=list(after_us))
        lab.finish()
        return (tmp_path / "change.md").read_text().replace("\\", "")

    return comment


@pytest.mark.parametrize("with_bytes", [True, False])
def test_each_size_has_a_row_with_or_without_a_limit(comment, with_bytes):
    text = comment({4: 80, 8: 50}, with_bytes)
    (row,) = (line for line in text.splitlines() if line.startswith("| n 8 | x 8 float64"))
    assert "| 100.00 µs | 50.00 µs | 2.00× [2.00, 2.00] | 0 |" in row
    assert ("| 40% → 80% |" in text) == ("Share of the limit" in text) == with_bytes
    assert "| n 4 |" in text and "SLOWER" not in text


def test_the_size_that_lost_most_is_said_first(comment):
    lines = comment({4: 107, 8: 120, 16: 50}, with_bytes=True).split("\n\n")
    assert lines[1].startswith("**SLOWER**: at n 8, after takes 20.0% longer than before")
    assert lines[2].startswith("**SLOWER**: at n 4, after takes 7.0% longer than before")
    assert "SLOWER" not in lines[3]


def test_no_difference_is_said_as_a_finding(comment):
    assert "1.000× [1.000, 1.000]: no difference beyond 0.0%" in comment({4: 100}, False)


def made_up(after_us, **fields):
    """Return a case for each time of "after", where "before" takes 100 µs, with 1% of noise."""
    rng = np.random.default_rng(0)

    def timing(us, **more):
        return Timing(status="timed", checked=True, samples=us * rng.normal(1, 0.01, 24), **more)

    return [
        Case(
            sweep="s",
            parameters={"n": n},
            timings={"before": timing(100), "after": timing(us, **fields)},
        )
        for n, us in enumerate(after_us)
    ]


def test_many_cases_that_are_alike_have_none_that_is_slower():
    pairs = comments.pairs_in(made_up([100] * 1000))
    assert any(pair.speedup.high < 1 for pair in pairs) and comments._slower(pairs) == []
    (found,) = comments._slower(comments.pairs_in(made_up([*[100] * 299, 110])))
    assert found.case.parameters == {"n": 299}


def test_a_change_that_only_a_caller_loses_by_is_slower():
    (case,) = made_up([80], eager_samples=[150] * 12)
    case["before"].eager_samples = [100] * 12
    (pair,) = comments._slower(comments.pairs_in([case]))
    said = "after's time over before's is 1.50× [1.50, 1.50] in eager calls, and 0.80×"
    assert said in comments._loss(pair, False)


@pytest.mark.parametrize("baseline", ["before", "ours"])
def test_a_study_with_an_answer_of_its_own_gets_no_tables(baseline):
    timing = Timing(status="timed", checked=True, samples=[100] * 12)
    timings = dict.fromkeys([baseline, "peer"], timing)
    cases = [Case(sweep=sweep, parameters={}, timings=timings) for sweep in ("widths", "peers")]
    assert len(comments.pairs_in(cases)) == 2 and comments.pairs_in(cases[:1], has_answer=True)
    assert bool(comments.pairs_in(cases, has_answer=True)) == (baseline == "before")
