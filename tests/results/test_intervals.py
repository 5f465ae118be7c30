"""Every kind of 99% interval, held to its word by a seeded simulation."""

import math

import numpy as np
import pytest
from scipy import stats

from gpukit.results import statistics
from gpukit.results.statistics import Estimate, median, paired_ratio

NOISES = {  # with a median of 0
    "normal": lambda rng, size: rng.normal(size=size),
    "long tails": lambda rng, size: rng.standard_t(3, size),
    "skewed": lambda rng, size: rng.lognormal(size=size) - 1,
}


def assert_covers(estimates, truth):
    """No more misses than a true 99% interval would exceed once in a thousand seeds."""
    missed = sum(not low <= truth <= high for _, low, high in estimates)
    assert missed <= stats.binom.ppf(0.999, len(estimates), 0.01)


def samples(noise, *size, seed=0):
    return np.exp(0.02 * NOISES[noise](np.random.default_rng(seed), size))


def medians(draws):
    """`median` of the last axis, for many at once."""
    ordered, count = np.sort(draws), draws.shape[-1]
    ranks = median(np.arange(count))
    ends = ordered[..., int(ranks.low)], ordered[..., int(ranks.high)]
    return np.stack([np.median(draws, -1), *ends], -1)


@pytest.mark.parametrize("count", [8, 12, 24, 200])
def test_a_median(count):
    intervals = [median(row) for row in samples("skewed", 3000, count)]
    assert 0.002 < np.mean([not low <= 1 <= high for _, low, high in intervals]) < 0.014


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("rounds", [5, 7])
def test_the_few_rounds_of_a_race_at_the_cap(noise, rounds):
    turns = np.median(samples(noise, 2000, 2, rounds, 5), -1)
    assert_covers([paired_ratio(3 * a, b) for a, b in turns], 3)
    times = [median(each) for each in turns[:, 0]]
    assert all(low < value < high < 2 for value, low, high in times)
    assert np.mean([not low <= 1 <= high for _, low, high in times]) < 0.017


@pytest.mark.parametrize("noise", NOISES)
def test_a_paired_ratio_under_drift(noise):
    drift = np.linspace(100, 200, 24)
    assert_covers([paired_ratio(3 * a, b) for a, b in samples(noise, 2000, 2, 24) * drift], 3)


@pytest.mark.parametrize("clock", ["rounds down", "rounds", "random phase"])
@pytest.mark.parametrize(("slow", "fast"), [(5.3, 5.0), (5.99, 5.01), (100, 5.9), (5.51, 5.49)])
def test_a_coarse_clock(clock, slow, fast):
    true = samples("normal", 300, 2, 24) ** 0.05 * np.array([[slow], [fast]])
    phase = {"rounds down": 0, "rounds": 0.5}.get(
        clock, np.random.default_rng(1).random(true.shape)
    )
    read = np.floor(true + phase)
    assert_covers([paired_ratio(a, b, tick=1) for a, b in read], slow / fast)
    assert_covers([median(a, tick=1) for a, _ in read], slow)


def test_the_tick_of_some_readings():
    assert statistics.tick_of([3.104, 3.136, 3.137, 13.152]) == 0.032
    assert statistics.tick_of([5, 5, 6, 9]) == 1 and statistics.tick_of([5, 5]) == 0.5


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("cases", [2, 8])
def test_a_ratio_and_a_mean_of_separate_estimates(noise, cases):
    runs = [[Estimate(*each) for each in run] for run in medians(samples(noise, 2000, cases, 12))]
    assert_covers([run[0].over(run[1]) for run in runs], 1)
    assert_covers([statistics.geometric_mean(run) for run in runs], 1)


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize(
    ("cases", "count"), [(1, 12), (2, 8), (8, 12), (64, 8), (64, 24), (500, 12)]
)
def test_the_extremes_of_tied_ratios(noise, cases, count):
    runs = medians(samples(noise, 1000, cases, count))
    assert_covers([statistics.smallest(run) for run in runs], 1)
    assert_covers([statistics.largest(run) for run in runs], 1)


def test_the_best_of_worst_cases_and_an_extreme_that_stands_out():
    runs = medians(samples("normal", 300, 6, 28, 12))
    assert_covers([statistics.smallest(map(statistics.largest, run)) for run in runs], 1)
    assert statistics.smallest([*runs[0, 0], Estimate(0.5, 0.49, 0.51)]).high < 0.55


SPREADS = {  # of the logarithm of a ratio over cases, each with its mean
    "normal": (lambda rng, size: rng.normal(size=size), 0),
    "skewed": (lambda rng, size: rng.exponential(size=size), 1),
    "mostly level": (lambda rng, size: rng.exponential(size=size) * (rng.random(size) < 0.3), 0.3),
}


@pytest.mark.parametrize("spread", SPREADS)
@pytest.mark.parametrize("cases", [statistics.MIN_CASES, 72])
def test_a_mean_across_cases(spread, cases):
    draw, mean = SPREADS[spread]
    runs = np.exp(draw(np.random.default_rng(0), (700, cases)))
    assert_covers([statistics.across_cases(run) for run in runs], math.exp(mean))


@pytest.mark.parametrize("count", [1, 3, 8])
def test_too_few_give_no_interval(count):
    few = statistics.across_cases(np.linspace(1, 2, count))
    assert few[1:] == (0, math.inf) and "too few" in str(few)
    assert median([1, 2, 3]) == (2, 0, math.inf)
    assert statistics.smallest([few, Estimate(9, 8, 10)]).low == 0
