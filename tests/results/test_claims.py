import math

import pytest

from gpukit.results import standing, statistics
from gpukit.results.claims import Verdict, add_reasons, assess, judge
from gpukit.results.record import Case
from gpukit.results.statistics import Estimate
from gpukit.results.sweep import Sweep
from gpukit.results.timing import NotMeasured, Timing


def verdict(measure, **claimed):
    return judge("a claim", measure, claimed_on="theirs", measured_on="ours", **claimed)


@pytest.mark.parametrize(
    ("low", "high", "claimed", "outcome"),
    [
        (1.35, 1.37, {"about": 1.39}, "reproduced"),
        (8.3, 8.4, {"about": 4.7}, "larger than claimed"),
        (2.0, 2.1, {"about": 10}, "smaller than claimed"),
        (1.03, 1.04, {"about": 2.77}, "contradicted"),
        (0.993, 1.003, {"about": 1.1}, "contradicted"),
        (1.0, 3, {"about": 10}, "contradicted"),
        (1.05, 5.7, {"about": 10}, "inconclusive"),
        (2, 11, {"about": 4.7}, "inconclusive"),  # on the mark, but noise must not help
        (0, math.inf, {"about": 4.7}, "inconclusive"),
        (0.8, 0.9, {"about": 4.7}, "contradicted"),
        (0.6, 0.62, {"about": 0.617}, "reproduced"),
        (0.3, 0.31, {"about": 0.617}, "smaller than claimed"),
        (0.70, 0.72, {"about": 0.937}, "smaller than claimed"),
        (0.85, 0.86, {"about": 0.617}, "larger than claimed"),
        (1.1, 1.2, {"about": 0.617}, "contradicted"),
        (0.47, 0.55, {"about": 0.76, "share": True}, "contradicted"),
        (0.78, 0.81, {"about": 0.8, "share": True}, "reproduced"),
        (0.1, 0.11, {"about": 0.2, "share": True}, "smaller than claimed"),
        (0.9, 1, {"above": 0.5, "share": True}, "reproduced"),
        (0.995, 1.01, {"about": 1}, "reproduced"),
        (0.99, 1.05, {"about": 1}, "inconclusive"),
        (1.03, 1.05, {"about": 1}, "contradicted"),
        (1.01, math.inf, {"above": 1}, "reproduced"),
        (1, 1.2, {"above": 1}, "inconclusive"),
        (0.989, 1.006, {"above": 1}, "no difference"),
        (0.989, 1.006, {"below": 1}, "no difference"),
        (0.99, 1.03, {"above": 1.02}, "inconclusive"),  # the claimed gain is inside the interval
        (0.495, 0.505, {"above": 0.5, "share": True}, "inconclusive"),
        (0.2, 0.3, {"below": 0.25}, "inconclusive"),
        (10, 11, {"below": 0.25}, "contradicted"),
    ],
)
def test_outcomes(low, high, claimed, outcome):
    found = verdict(lambda: Estimate(math.sqrt(low * min(high, 99)), low, high), **claimed)
    assert (found.outcome, found.claimed_on, found.measured_on) == (outcome, "theirs", "ours")
    assert Verdict.model_validate_json(found.model_dump_json()) == found


def test_what_was_not_measured_says_why():
    sweep = Sweep([Case(sweep="s", parameters={"n": 1}, timings={"a": Timing(status="skipped")})])
    assert "a was not timed (skipped)" in verdict(lambda: sweep.speedup("b", "a"), above=1).reason
    missing = verdict(lambda: sweep.speedup("b", "a", n=2), above=1)
    assert missing.outcome == "not measured" and "n 2" in missing.reason
    with pytest.raises(ValueError, match="about="):
        verdict(lambda: None)


def exactly(value):
    return lambda: Estimate(value, value, value)


def missing():
    raise NotMeasured("it did not run")


def test_a_verdict_names_both_gpus_and_whose_bar_it_is():
    theirs = verdict(exactly(4.5), about=4.7, quantity="The gain").account
    assert theirs == "The gain, on ours: 4.50×. The claim on theirs was about 4.7×."
    ours = verdict(exactly(0.1), below=0.25, reading="barely").account
    assert "The claim on theirs was below 0.25×, as we read “barely”." in ours
    assert verdict(missing, above=1).account.endswith("It cannot be judged: it did not run.")


@pytest.mark.parametrize(
    ("value", "why", "end"),
    [
        (9, "It spills.", "It spills."),
        (9, lambda: "It spills.", "It spills."),
        (9, missing, "about 4.7×."),
        (9, "", "about 4.7×."),
        (4.7, "It spills.", "about 4.7×."),
    ],
)
def test_a_verdict_that_differs_says_why(value, why, end):
    found = verdict(exactly(value), about=4.7)
    add_reasons(found, why, {})
    assert found.account.endswith(end)


def test_a_verdict_says_what_another_assumption_would_make_of_it():
    found, same = (verdict(exactly(9), about=4.7, assuming="96 outputs") for _ in range(2))
    others = {"8": exactly(2), "16": missing, "32": exactly(4.6), "300": exactly(20)}
    add_reasons(found, "", others)
    assert (
        "We assumed 96 outputs. Over the values that we tried it runs "
        "from 2× to 20×, and the verdict would be “smaller than claimed” with 8, and “reproduced” "
        "with 32."
    ) in found.account
    add_reasons(same, "", {"300": exactly(20)})
    assert "from 9× to 20×, with the same verdict." in same.account
    assert Verdict.model_validate_json(found.model_dump_json()) == found


def test_no_difference_comes_with_its_width():
    found = verdict(lambda: Estimate(0.997, 0.989, 1.006), above=1)
    assert found.remark == "No difference beyond 1.1%." and found.remark in found.account


def test_a_share_is_shown_as_one():
    found = verdict(lambda: Estimate(0.49, 0.474, 0.551), about=0.76, share=True)
    assert (found.claimed, found.found) == ("about 76%", "49.0% [47.4%, 55.1%]")


def test_a_claim_that_rests_on_a_wrong_or_missing_case_says_so():
    def sweep(status):
        right = Timing(status="timed", checked=True, samples=[5] * 12)
        sides = [right, Timing(status=status)]
        return Sweep(
            [
                Case(sweep="s", parameters={"n": n}, timings={"a": right, "b": sides[n]})
                for n in (0, 1)
            ]
        )

    def everywhere(cases):
        return verdict(lambda: statistics.smallest(cases.each_speedup("b", "a")), about=1)

    assert verdict(lambda: sweep("wrong").speedup("b", "a", n=1), above=1).outcome == "wrong"
    assert everywhere(sweep("wrong")).outcome == "wrong"
    assert everywhere(sweep("wrong").timed("b")).outcome == "wrong"
    assert everywhere(sweep("wrong").timed("b").where(n=0)).outcome == "reproduced"
    assert everywhere(sweep("failed")).caveats == ["cases are left out (b: failed)"]
    assert everywhere(sweep("skipped")).caveats == ["cases that do not fit are left out"]
    assert everywhere(sweep("unavailable")).caveats == []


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
    lowest = min(case.speedup("tuned", "copy limit").value for case in sweep if case.nbytes > 1e6)
    target = assess("limit", lambda: lowest, 0.93, None, "{:.0%}")
    assert (target.outcome, target.reached, target.goal) == ("missed", "75%", "at least 93%")
    with pytest.raises(NotMeasured):
        standing.behind(sweep, [])


def test_a_loss_is_counted_by_the_ratio_that_tables_give():
    def behind(ours, theirs):
        timings = {"tuned": Timing(status="timed", samples=ours), "peer": theirs}
        return standing.behind(Sweep([Case(sweep="s", parameters={}, timings=timings)]), ["peer"])

    # The clock drops in the middle of a round, so the two medians are from different clocks.
    drifting = Timing(status="timed", samples=[100] * 7 + [120] * 6)
    assert behind([100] * 6 + [120] * 7, drifting) == 0
    assert behind([110] * 7 + [132] * 6, drifting) == 1


def test_a_peers_time_with_the_host_does_not_hide_a_loss():
    timings = {
        "tuned": Timing(status="timed", samples=[10] * 12, samples_with_host=[40] * 12),
        "peer": Timing(status="timed", samples=[30] * 12, method="ungated"),
    }
    assert standing.behind(Sweep([Case(sweep="s", parameters={}, timings=timings)]), ["peer"]) == 1


def test_a_tables_share_of_the_limit_is_the_one_that_titles_and_targets_give():
    samples = {"tuned": [10, 20, 40], "memcpy": [9, 10, 36]}  # medians alone would give a half
    timings = {name: Timing(status="timed", samples=each) for name, each in samples.items()}
    sweep = Sweep([Case(sweep="s", parameters={}, nbytes=10**9, timings=timings)])
    assert (
        sweep.table().of_limit[0]
        == sweep.speedup("tuned", "copy limit").value
        == pytest.approx(0.9)
    )


def test_a_copy_limit_that_did_not_fit_says_so():
    copies = dict.fromkeys(["copy kernel", "memcpy"], Timing(status="skipped", note="too large"))
    race = Case(sweep="s", parameters={}, timings=copies)
    with pytest.raises(NotMeasured, match="skipped: too large"):
        race.time("copy limit")


@pytest.mark.parametrize(
    ("about", "share"), [(10, False), (0.97, False), (1, False), (0.2, True), (0.76, True)]
)
def test_the_band_that_a_page_shows_is_the_one_that_is_judged(about, share):
    def at(value):
        return verdict(lambda: Estimate(value, value, value), about=about, share=share)

    low, high = (float(end[:-1]) / (100 if share else 1) for end in at(about).band.split("–"))
    step = (high - low) / 20
    values = low - step, low + step, high - step, high + step
    assert [at(each).outcome == "reproduced" for each in values] == [False, True, True, False]
