"""The rules, on what benchmarks/causes.py recorded on an H200."""

import json
import re
from pathlib import Path

import pytest

import gpukit
from gpukit.errors import UsageError
from gpukit.results.causes import RULES
from gpukit.results.kernels import KernelRun, without_shared_units
from gpukit.results.race import Race
from gpukit.results.timing import Conditions, NotMeasured, Peak, Timing

RECORDED = json.loads(Path(__file__).with_name("planted.json").read_text())["races"]
CHANGES = json.loads(Path(__file__).with_name("planted_pytorch.json").read_text())["races"]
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
    assert one.causes == [CAUSES[fault]] * (fault != MISSED) and one.causes == other.causes
    assert one.headline.startswith("planted takes") and "e+" not in str(one)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_pytorch_or_triton_has_its_kernel_first_and_no_false_cause(change):
    fields = dict(CHANGES[change])
    kernel, true_causes = fields.pop("kernel"), fields.pop("true_causes")
    found = Race.model_validate(fields).explain("clean", over="planted")
    assert re.search(kernel, found.rows[0]["kernel"]) and set(found.causes) <= set(true_causes)


@pytest.mark.parametrize("fault", ONE_OF_EACH)
def test_a_figure_names_the_cause(fault):
    figure = race_of(fault).explain("clean", over="planted").figure
    assert fault in RULES and fault in " ".join(figure.get_suptitle().split())


def test_a_wide_interval_is_not_called_level():
    race = race_of("divergence")
    race["again"].samples = [us * (0.5, 2)[n % 2] for n, us in enumerate(race["again"].samples)]
    assert race.explain("clean", over="again").headline.endswith("too wide to tell")


@pytest.mark.parametrize("fault", RECORDED)
def test_a_kernel_against_itself_has_no_cause(fault):
    for other in ("again", "clean"):
        found = race_of(fault).explain("clean", over=other)
        assert found.causes == [] and found.reason == ""
        assert "no difference beyond" in found.headline or "takes 1.00×" in found.headline


@pytest.mark.parametrize("fault", ONE_OF_EACH)
def test_a_difference_that_the_counters_do_not_show_gets_no_cause(fault):
    race = race_of(fault)
    race["again"].samples = [1.3 * us for us in race["again"].samples]
    race["again"].kernels[0].us *= 1.3
    race["again"].kernels[0].counters = dict(race["clean"].kernels[0].counters)
    found = race.explain("clean", over="again")
    assert found.causes == [] and "No counter is worse by a tenth" in str(found)
    counters = race["again"].kernels[0].counters
    counters["l2_sectors"] = 3 * counters["l2_sectors"] + counters["instructions"]
    assert "differs most in these: l2_sectors" in str(race.explain("clean", over="again"))


@pytest.mark.parametrize("fault", RECORDED)
def test_beside_another_process_a_cause_is_the_true_one_or_none(fault):
    race = race_of(fault)
    for kernel in (race[name].kernels[0] for name in race.contenders):
        kernel.counters = without_shared_units(kernel.counters)
    found = race.explain("clean", over="planted")
    assert found.causes == [CAUSES[fault]] or (not found.causes and "may be shared" in str(found))
    if CAUSES[fault] in ("spills", "float64", "bank conflicts", "divergence", "no tensor cores"):
        assert found.causes


def kernel_of(fault, side="planted", **changes):
    """Return a recorded kernel, from which the tests below make up calls of several."""
    return race_of(fault)[side].kernels[0].model_copy(update=changes)


def bare(name, us, calls=1, **changes):
    launch = {"grid": (9, 1, 1), "block": (32, 1, 1), "registers": 8} | changes
    return KernelRun(name=name, calls=calls, us=us, shared_bytes=0, local_bytes=0, **launch)


def race_with(slow, fast, outside_us=(2, 2), **fields):
    def timing(work, outside_us):
        us = sum(each.us for each in work) + outside_us
        kernels, copies = ([k for k in work if k.is_copy == each] for each in (False, True))
        return Timing(status="timed", samples=[us] * 12, kernels=kernels, copies=copies)

    timings = dict(zip(("slow", "fast"), map(timing, (slow, fast), outside_us), strict=True))
    return Race(timings=timings, **fields)


def explained(*sides, **options):
    return race_with(*sides, **options).explain("fast", over="slow")


@pytest.mark.parametrize("fault", ONE_OF_EACH)
def test_one_changed_kernel_among_others_is_named_with_its_cause(fault):
    others = [kernel_of("sgemm/naive", name="first"), kernel_of("divergence", name="last")]
    planted, clean = (kernel_of(fault, side, name="mine") for side in ("planted", "clean"))
    race = race_with([*others, planted], [clean, *others])
    table = race.kernels("fast", over="slow")
    assert (table.kernel[0], table.share[0]) == ("mine", pytest.approx(1))
    found = race.explain("fast", over="slow")
    assert found.causes == [fault] and found.reason.startswith("In slow, mine ")
    assert str(found).index("100%") < str(found).index(found.reason)
    assert list(race.kernels("slow").kernel) == ["first", "last", "mine"]


def test_one_more_register_is_no_cause():
    slow = kernel_of("registers limit occupancy", registers=255)
    fast = kernel_of("registers limit occupancy", "clean", registers=254, room_pct=slow.room_pct)
    found = explained([slow], [fast])
    assert found.causes == [] and found.rows[0]["launch"] == "registers 255 / 254"


@pytest.mark.parametrize("is_users", [True, False, None])
def test_advice_is_only_for_the_users_own_kernel(is_users):
    found = explained(*([kernel_of("spills", s, is_users=is_users)] for s in ("planted", "clean")))
    assert found.causes == ["spills"] and ("Try" in str(found)) == bool(is_users)
    assert "Try" not in found.reason


@pytest.mark.parametrize("fault", ["more instructions", "shared memory traffic"])
def test_two_algorithms_of_a_library_get_their_differences_and_no_cause(fault):
    name = "cutlass::Kernel2<cutlass_75_tensorop_gemm_align1>(Params)"
    slow = kernel_of(fault, name=name, is_users=False)
    found = explained([slow], [kernel_of(fault, "clean", name="nvjet_sm90_hsh_128x256")])
    assert found.causes == [] and "differs most in these" in str(found)
    assert (
        found.rows[0]["kernel"]
        == "Kernel2<cutlass_75_tensorop_gemm_align1> / nvjet_sm90_hsh_128x256"
    )


def test_a_kernel_that_its_tensor_cores_bind_is_not_blamed_on_shared_memory():
    slow, fast = (kernel_of("shared memory traffic", side) for side in ("planted", "clean"))
    slow.counters["tensor_pct"] = 90
    assert explained([slow], [fast]).causes == []


def test_work_that_moved_to_another_kernel_is_no_cause_in_the_first():
    slow, fast = (kernel_of("more instructions", side) for side in ("planted", "clean"))
    rest = kernel_of("divergence", name="rest", us=0.7 * (slow.us - fast.us))
    assert explained([slow], [fast, rest]).causes == []


@pytest.mark.parametrize("is_the_same_kernel", [True, False])
def test_two_passes_against_one_are_extra_traffic(is_the_same_kernel):
    once = kernel_of("spills", "clean")
    twice = [once, once.model_copy(update={"name": "second"})]
    if is_the_same_kernel:
        doubled = {n: v * (1 if n.endswith("_pct") else 2) for n, v in once.counters.items()}
        twice = [once.model_copy(update={"calls": 2, "us": 2 * once.us, "counters": doubled})]
    found = explained(twice, [once])
    assert found.causes == ["extra traffic"] and "MB more" in found.reason


def test_kernels_on_one_side_are_named_as_such_without_counters():
    transposes = [
        bare("cudnn::nchwToNhwcKernel<half>(int)", us, grid=(us, 1, 1)) for us in (69, 70)
    ]
    found = explained([*transposes, bare("xmma_fprop_a", 245)], [bare("xmma_fprop_b", 200)])
    first = found.rows[0]
    assert (first["kernel"], first["slow: calls"]) == ("nchwToNhwcKernel", 2)
    assert first["launch"] == "only in slow" and first["share"] == pytest.approx(139 / 184)
    assert found.reason == "Only slow runs nchwToNhwcKernel, which takes 139 µs."


def test_a_copy_is_named_like_a_kernel():
    copy = bare("[copy device to device]", 50, block=(0, 0, 0))
    found = explained([kernel_of("spills"), copy], [kernel_of("spills")])
    assert found.rows[0]["kernel"] == copy.name and "no telling" not in str(found)


def test_a_kernel_that_was_not_counted_gets_no_cause():
    race = race_of("spills")
    kernel = race["planted"].kernels[0]
    race["planted"].kernels.append(bare("later", 3 * kernel.us))
    race["planted"].samples = [4 * us for us in race["planted"].samples]
    found = race.explain("clean", over="planted")
    assert found.causes == [] and "too many launches" in str(found) and found.figure is None


def test_running_the_same_kernels_again_is_a_cause_that_needs_no_counters():
    backward = bare("backward", 8000, 400)
    found = explained(
        [bare("forward", 12000, 600), backward], [bare("forward", 6000, 300), backward]
    )
    assert found.causes == ["repeated kernels"] and "no telling" not in str(found)
    assert found.reason == "slow runs the same kernels 300 more times, which takes 6,000 µs."
    assert (found.rows[0]["slow: calls"], found.rows[0]["fast: calls"]) == (600, 300)


@pytest.mark.parametrize(("calls", "blamed"), [(2, False), (4, True)])
def test_idle_time_is_blamed_on_launches_only_if_there_are_more(calls, blamed):
    found = explained([bare("k", 2, calls)], [bare("k", 2, 2)], outside_us=(7, 3))
    assert found.causes == ["launches"] * blamed and found.rows[0]["kernel"] == "(outside kernels)"


def test_a_slower_clock_at_the_power_cap_is_not_taken_for_gaps():
    capped = Conditions(throttled=[], other_processes=0, sustained=True)
    found = explained([bare("k", 1100)], [bare("k", 1000)], (200, 0), conditions=capped)
    assert [row["kernel"] for row in found.rows] == ["k"]


@pytest.mark.parametrize(
    ("name", "short"),
    [
        (
            "at::native::elementwise_kernel<128, 2, at::native::gpu_kernel_impl_nocast<at::native::"
            "neg_kernel_cuda(at::TensorIteratorBase&)::{lambda()#2}",
            "elementwise_kernel<neg_kernel_cuda>",
        ),
        (
            "at::native::vectorized_elementwise_kernel<4, at::native::BinaryFunctor<float, float, "
            "float, at::native::binary_internal::MulFunctor<float> >",
            "vectorized_elementwise_kernel<MulFunctor>",
        ),
        ("(anonymous namespace)::softmax_warp_forward<c10::Half, 1>(int)", "softmax_warp_forward"),
        ("std::enable_if<!(false), void>::type gemv<int>(Params)", "gemv"),
        ("scale(float const*, at::Half*)", "scale"),
    ],
)
def test_a_short_name_keeps_the_operation(name, short):
    assert bare(name, 1).short_name == short


def test_the_published_records_are_explained_by_their_kernels():
    sweep = gpukit.load("layernorm_block_size")["block sizes"]
    found = sweep.explain("cap 512", over="cap 256", rows=8192, length=327680, fused=False)
    assert found.causes == ["spills"] and "layernorm_keeps_the_row spills" in found.reason
    with pytest.raises(UsageError, match="2 cases match: choose one, as with fused=False"):
        sweep.speedup("cap 512", over="cap 256", rows=8192, length=327680)
    with pytest.raises(UsageError, match=r"H200=run\['block sizes'\]"):
        sweep.plot("length", H200=gpukit.load("h200/layernorm_block_size"))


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


def test_kernels_without_shared_memory_are_not_said_to_differ_in_it():
    fields = {k: v for k, v in CHANGES["two passes"].items() if k not in ("kernel", "true_causes")}
    race = Race.model_validate(fields)
    for kernel in (*race["planted"].kernels, *race["clean"].kernels):
        kernel.counters = without_shared_units(kernel.counters)
    said = str(race.explain("clean", over="planted"))
    assert "differs most in these" in said and "shared_accesses" not in said
