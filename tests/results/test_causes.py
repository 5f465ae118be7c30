"""The rules, on what benchmarks/causes.py recorded on an H200."""

import json
from pathlib import Path

import pytest

from gpukit.plots.parts import numbers_of
from gpukit.results.causes import RULES
from gpukit.results.kernels import KernelRun
from gpukit.results.timing import NotMeasured, Peak, Race, Timing

RECORDED = json.loads(Path(__file__).with_name("planted.json").read_text())["races"]
CAUSES = {name: race.pop("cause") for name, race in RECORDED.items()}
MISSED = "second/logistic"  # Its last wave costs 8%, which is too little for the rule.
# One pair of each cause will do for the tests that are slow, or that ask nothing of the rules.
ONE_OF_EACH = {cause: name for name, cause in reversed(CAUSES.items())}


def race_of(fault):
    return Race.model_validate(RECORDED[ONE_OF_EACH.get(fault, fault)])


def test_each_rule_has_two_pairs():
    assert all([*CAUSES.values()].count(cause) >= 2 for cause in RULES)


@pytest.mark.parametrize("fault", RECORDED)
def test_a_planted_fault_is_named_first_whichever_way_it_is_asked(fault):
    race = race_of(fault)
    one, other = race.explain("clean", over="planted"), race.explain("planted", over="clean")
    assert one.causes[:1] == [CAUSES[fault]] * (fault != MISSED) and one.causes == other.causes
    assert one.headline.startswith("planted takes") and "e+" not in str(one)


@pytest.mark.parametrize("fault", ONE_OF_EACH)
def test_a_figure_names_the_cause(fault):
    figure = race_of(fault).explain("clean", over="planted").figure
    assert fault in RULES and fault in " ".join(figure.get_suptitle().split())


def test_a_symptom_is_no_second_cause():
    assert race_of("divergence").explain("clean", over="planted").causes == ["divergence"]


def test_a_wide_interval_is_not_called_level():
    race = race_of("divergence")
    race["again"].samples = [us * (0.5, 2)[n % 2] for n, us in enumerate(race["again"].samples)]
    assert race.explain("clean", over="again").headline.startswith("The noise hides")


@pytest.mark.parametrize("fault", RECORDED)
def test_a_kernel_against_itself_has_no_cause(fault):
    for other in ("again", "clean"):
        found = race_of(fault).explain("clean", over=other)
        assert found.causes == [] and "about as long" in found.headline


@pytest.mark.parametrize("fault", ONE_OF_EACH)
def test_a_difference_that_the_counters_do_not_show_gets_no_cause(fault):
    race = race_of(fault)
    race["again"].samples = [1.3 * us for us in race["again"].samples]
    race["again"].kernels[0].us *= 1.3
    race["again"].kernels[0].counters = dict(race["clean"].kernels[0].counters)
    found = race.explain("clean", over="again")
    assert found.causes == [] and "No counter differs by a tenth" in str(found)
    race["again"].kernels[0].counters["l2_sectors"] *= 3
    assert "differs most in these: l2_sectors" in str(race.explain("clean", over="again"))


def test_counters_of_only_a_part_of_a_call_explain_nothing():
    race = race_of("spills")
    kernel = race["planted"].kernels[0]
    race["planted"].kernels.append(kernel.model_copy(update={"name": "later", "counters": None}))
    found = race.explain("clean", over="planted")
    assert found.causes == [] and "too many launches" in str(found) and found.figure is None


def test_running_the_same_kernels_again_is_a_cause_that_needs_no_counters():
    def timing(forward_passes):
        shape = {"grid": (9, 1, 1), "block": (32, 1, 1), "registers": 8}
        memory = {"shared_bytes": 0, "local_bytes": 0}
        kernels = [
            KernelRun(name=name, calls=calls, us=20 * calls, **shape, **memory)
            for name, calls in {"forward": 300 * forward_passes, "backward": 400}.items()
        ]
        us = sum(each.us for each in kernels)
        return Timing(status="timed", samples=[us] * 12, kernels=kernels)

    found = Race(timings={"twice": timing(2), "once": timing(1)}).explain("once", over="twice")
    assert found.causes == ["launches"] and "no telling" not in str(found)
    assert "1,000 launches against 700: it runs the same kernels 300 more times" in found.reason
    table = numbers_of(found.figure).set_index(["kernel", "contender"])
    assert table.launches["forward"].to_dict() == {"twice": 600, "once": 300}


@pytest.mark.parametrize(("calls", "blamed"), [(1, False), (2, True)])
def test_idle_time_is_blamed_on_launches_only_if_there_are_several(calls, blamed):
    def timing(us):
        shape = {"grid": (9, 1, 1), "block": (32, 1, 1), "registers": 8}
        kernel = KernelRun(name="k", calls=calls, us=2, shared_bytes=0, local_bytes=0, **shape)
        return Timing(status="timed", samples=[us] * 12, kernels=[kernel])

    found = Race(timings={"slow": timing(9), "fast": timing(5)}).explain("fast", over="slow")
    assert ("launches" in found.causes) == blamed


def test_a_contenders_name_stays_text():
    race = race_of("divergence")
    race.timings["<b>$x$"] = race.timings.pop("planted")
    assert "<b>" not in race.explain("clean", over="<b>$x$")._repr_html_()


def test_the_ratio_of_kernels_is_given_only_where_launches_weigh():
    race = race_of("divergence")
    assert race.kernel_speedup("clean", "planted") is None
    race["clean"].kernels[0].us /= 2
    alone = race.kernel_speedup("clean", "planted")
    assert alone == pytest.approx(2 * race.speedup("clean", "planted").value, rel=0.05)
    assert f"{alone:.2f}×" in str(race.explain("clean", over="planted"))


@pytest.mark.parametrize(("copy_us", "binding"), [(10, 50), (80, 80)])
def test_the_limit_is_whichever_binds(copy_us, binding):
    race = race_of("no tensor cores")
    with pytest.raises(NotMeasured, match="both nbytes and flops"):
        race.roofline()
    count = len(race["clean"].samples)
    race.timings["memcpy"] = race["clean"].model_copy(update={"samples": [copy_us] * count})
    race.nbytes, race.flops, race.peak = 10**6, 5e9, Peak(dtype="float32", tflop_per_s=100)
    row = race.table().loc["clean"]
    assert row.of_limit == pytest.approx(binding / row.us, rel=0.01)
    assert row.tflop_per_s == pytest.approx(5e3 / row.us)
    assert "TFLOP/s" in race.roofline().get_suptitle()
