import math

import numpy as np
import pytest

from gpukit.results import standing, statistics
from gpukit.results.claims import Verdict, assess, judge
from gpukit.results.record import Case
from gpukit.results.statistics import Estimate
from gpukit.results.sweep import Sweep
from gpukit.results.timing import NotMeasured, Timing


def verdict(measure, **claimed):
    return judge("a claim", measure, claimed_on="theirs", measured_on="ours", **claimed)


@pytest.mark.parametrize(
    ("low", "high", "claimed", "outcome"),
    [
        (4.4, 4.6, {"about": 4.7}, "reproduced"),
        (9.3, 9.5, {"about": 4.7}, "same direction"),
        (1.01, 1.02, {"about": 1.33}, "same direction"),
        (0.8, 0.9, {"about": 4.7}, "contradicted"),
        (0.9, 5, {"about": 4.7}, "inconclusive"),
        (1, 1, {"about": 1.1}, "inconclusive"),
        (0.6, 0.62, {"about": 0.617}, "reproduced"),
        (1.1, 1.2, {"about": 0.617}, "contradicted"),
        (0.995, 1.01, {"about": 1}, "reproduced"),
        (0.99, 1.05, {"about": 1}, "inconclusive"),
        (1.03, 1.05, {"about": 1}, "contradicted"),
        (1.01, math.inf, {"above": 1}, "reproduced"),
        (1, 1.2, {"above": 1}, "inconclusive"),
        (0.2, 0.3, {"below": 0.25}, "inconclusive"),
        (10, 11, {"below": 0.25}, "contradicted"),
    ],
)
def test_outcomes(low, high, claimed, outcome):
    found = verdict(lambda: Estimate(low, low, high), **claimed)
    assert (found.outcome, found.claimed_on, found.measured_on) == (outcome, "theirs", "ours")
    assert Verdict.model_validate_json(found.model_dump_json()) == found


def test_what_was_not_measured_says_why():
    sweep = Sweep([Case(sweep="s", parameters={"n": 1}, timings={"a": Timing(status="wrong")})])
    assert "a was not timed (wrong)" in verdict(lambda: sweep.speedup("b", "a"), above=1).reason
    missing = verdict(lambda: sweep.speedup("b", "a", n=2), above=1)
    assert missing.outcome == "not measured" and "n 2" in missing.reason
    with pytest.raises(ValueError, match="about="):
        verdict(lambda: None)


@pytest.mark.parametrize("count", [8, 12, 24, 200])
def test_the_interval_covers_the_true_median_as_often_as_it_says(count):
    draws = np.random.default_rng(0).lognormal(size=(3000, count))
    intervals = np.array([statistics.median(row) for row in draws])
    missed = ((intervals[:, 1] > 1) | (intervals[:, 2] < 1)).mean()
    assert 0.002 < missed < 0.014


def test_too_few_samples_give_no_interval():
    assert statistics.median([1, 2, 3]) == (2, 0, math.inf)


def test_pairing_cancels_drift():
    drift = np.linspace(100, 200, 24)
    assert statistics.paired_ratio(1.02 * drift, drift).low == pytest.approx(1.02)


def test_targets_count_losses():
    def case(nbytes, **times):
        timings = {name: Timing(status="timed", samples=[us] * 12) for name, us in times.items()}
        return Case(sweep="s", parameters={}, nbytes=nbytes, timings=timings)

    sweep = Sweep(
        [
            case(10**6, tuned=4.4, a=4, b=9, memcpy=2),  # behind, but by under 0.5 µs
            case(10**9, tuned=102, a=400, b=100, memcpy=96),  # and by under 3%
            case(10**9, tuned=104, a=100, memcpy=78),
        ]
    )
    assert standing.behind(sweep, ["a", "b"]) == 1
    assert standing.over_peers(sweep, ["a", "b"]) == pytest.approx((1.1 * 1.02 * 1.04) ** (-1 / 3))
    target = assess("limit", lambda: standing.least_of_limit(sweep), 0.93, None, "{:.0%}")
    assert (target.outcome, target.reached, target.goal) == ("missed", "75%", "at least 93%")
    with pytest.raises(NotMeasured):
        standing.behind(sweep, [])


def test_a_tables_share_of_the_limit_is_the_one_that_titles_and_targets_give():
    samples = {"tuned": [10, 20, 40], "memcpy": [9, 10, 36]}  # medians alone would give a half
    timings = {name: Timing(status="timed", samples=each) for name, each in samples.items()}
    sweep = Sweep([Case(sweep="s", parameters={}, nbytes=10**9, timings=timings)])
    assert sweep.table().of_limit[0] == standing.least_of_limit(sweep) == pytest.approx(0.9)
