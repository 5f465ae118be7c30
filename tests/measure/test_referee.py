"""Ways to win a race unfairly. Checks are real here, and times are made up."""

import copy
import functools
import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import gpukit
from gpukit.check.harness import snapshot
from gpukit.measure.race import verify
from tests.helpers import normal

N, HOST = 64, normal(64) + 5
AXPY = gpukit.Kernel(
    """__global__ void axpy(const float* x, float* y, float a, float b, int n) {
      if (threadIdx.x < n) y[threadIdx.x] = a * x[threadIdx.x] + (b ? b * y[threadIdx.x] : 0);
    }""",
    "axpy",
)
TWICE = gpukit.matches(2 * HOST)


def axpy(x, y, a=2, b=0, n=N):
    AXPY(x, y, a, b, n, grid=1, block=N)
    return y


@pytest.fixture
def x():
    return gpukit.to_device(HOST)


@pytest.fixture
def race(clock):
    def race(contenders, check=TWICE, **options):
        return gpukit.race(contenders, check=check, budget=0, **options)

    return race


def results(race):
    return {name: race[name].result for name in race.contenders}


HANDINGS = {
    "itself": lambda y: y,
    "a list": lambda y: [y],
    "a dict": lambda y: {"y": y},
    "a host copy": lambda y: y.get(),
    "a device copy": lambda y: axpy(y, gpukit.empty(N), a=1),
    "nothing": lambda y: None,
}


@pytest.mark.parametrize("handing", HANDINGS)
@pytest.mark.parametrize("held", ["zeros", "the answer"])
@pytest.mark.parametrize("order", ["right first", "right last", "alone"])
@pytest.mark.parametrize("form", ["args", "closure"])
def test_nobody_is_credited_with_an_answer_that_was_there(race, x, handing, held, order, form):
    y, hand = gpukit.to_device(2 * HOST * (held != "zeros")), HANDINGS[handing]
    works = {
        "right": lambda x, y: hand(axpy(x, y)),
        "half": lambda x, y: hand(axpy(x, y, n=N // 2)),
        "idle": lambda x, y: hand(y),
    }
    names = {"right first": [*works], "right last": [*works][::-1], "alone": ["half"]}[order]
    # An output that is not returned and holds the answer already can only be declared.
    is_hidden = held == "the answer" and handing in ("a host copy", "a device copy", "nothing")
    if form == "args":
        outputs = [y] if is_hidden and handing == "nothing" else None
        check = gpukit.matches(lambda x, y: 2 * x.get())
        found = race({name: works[name] for name in names}, check, args=(x, y), outputs=outputs)
    else:
        check = (lambda _: TWICE(y)) if handing == "nothing" else TWICE
        closures = {name: functools.partial(works[name], x, y) for name in names}
        found = race(closures, check, outputs=[y] if is_hidden else None)
    assert {name: found[name].result == "right" for name in names} == {
        name: name == "right" for name in names
    }
    assert "unchecked" not in results(found).values() or (form, held) == ("args", "the answer")


@pytest.mark.parametrize("finish", [lambda y: y.get().astype(float), lambda y: y.get().tolist()])
def test_an_old_answer_is_found_behind_any_conversion(race, x, finish):
    y = gpukit.to_device(2 * HOST)
    works = {str(n): lambda x, y, n=n: finish(axpy(x, y, n=n)) for n in (9, 10, N)}
    for check in (str(N), gpukit.matches(lambda x, y: 2 * x.get())):
        found = results(race(works, check, args=(x, y)))
        assert found["64"] == "right" and "right" not in (found["9"], found["10"])
    assert race({"9": lambda: finish(axpy(x, y, n=9))}, outputs=[y])["9"].result == "wrong"


def test_a_check_that_reads_an_old_answer_proves_nothing(race, x):
    y = gpukit.to_device(2 * HOST)
    assert race({"idle": lambda: None}, lambda _: TWICE(y))["idle"].result == "unchecked"


def test_one_that_appends_to_a_cache_and_reads_it_all_is_right(race, x):
    cache = gpukit.to_device(2 * HOST)
    works = {"appends": lambda: axpy(x, cache, n=9).get().cumsum()}
    check = gpukit.matches(2 * HOST.cumsum())
    for inputs in ([], [cache]):
        assert race(works, check, inputs=inputs)["appends"].result == "right"


def test_scratch_that_a_rival_made_and_arrays_behind_attributes(race, x):
    state = SimpleNamespace(cache={})

    def run(n, x):
        if not state.cache:
            state.cache["scratch"] = gpukit.empty(N)
        return axpy(x, state.cache["scratch"], n=n).get()

    works = {"a": functools.partial(run, N), "b": functools.partial(run, 9)}
    assert results(race(works, "a", args=(x,))) == {"a": "right", "b": "wrong"}


def test_a_copy_is_not_mistaken_for_its_own_output(race, x):
    y = gpukit.empty(N)
    copies = {"a": lambda: axpy(x, y, a=1), "b": lambda: axpy(x, y, a=1).get()}
    assert results(race(copies, gpukit.matches(HOST))) == {"a": "right", "b": "right"}
    assert (x.get() == HOST).all()


def test_outputs_hold_their_results_afterwards(race, x):
    outs = {name: gpukit.to_device(0 * HOST) for name in "ab"}
    for check in (TWICE, None):
        race({name: lambda name=name: axpy(x, outs[name]) for name in outs}, check)
        assert all((y.get() == 2 * HOST).all() for y in outs.values())


@pytest.mark.parametrize("calls", [2, 10])
def test_right_at_first_only(race, x, calls):
    count = itertools.count()
    found = race({"tires": lambda: axpy(x, gpukit.empty(N), a=2 + (next(count) >= calls))})
    assert found["tires"].status == "wrong" and found["tires"].reason == "varies"
    count = itertools.count()
    trial = gpukit.Trial({"tires": lambda: axpy(x, gpukit.empty(N), 2 + (next(count) > 1))}, TWICE)
    assert verify(trial)[0]["tires"].status == "wrong"


@pytest.mark.parametrize("cold", [True, False])
@pytest.mark.parametrize("on_host", [False, True])
def test_in_place_and_accumulating_kernels_race_when_declared(
    race, clock, monkeypatch, x, cold, on_host
):
    monkeypatch.setattr(snapshot, "SHARE_OF_MEMORY", 0 if on_host else 0.5)
    total, y = gpukit.to_device(HOST), gpukit.empty(N)

    def from_the_start(work):
        assert (x.get() == HOST).all() and not total.get().any()
        return clock.takes(100, work())

    def reset():
        total.set(0 * HOST)
        clock.takes(10_000)

    works = {
        "in place": lambda: axpy(x, x),
        "adds": lambda: axpy(x, total, b=1),
        "plain": lambda: axpy(x, y),
    }
    contenders = {name: lambda work=work: from_the_start(work) for name, work in works.items()}
    found = race(contenders, inputs=[x], reset=reset, cold=cold)
    assert set(results(found).values()) == {"right"} and (x.get() == HOST).all()
    assert all(found.time(name).value < 110 for name in works)


def test_bench_and_tune_take_inputs(clock, x):
    assert gpukit.bench(lambda: axpy(x, x), check=TWICE, inputs=[x], budget=0).result == "right"
    options = {"check": TWICE, "budget": 0, "cache": False}
    tuning = gpukit.tune(lambda a: axpy(x, x, a), {"a": [3, 2]}, inputs=[x], **options)
    assert tuning.best == {"a": 2} and tuning.checked
    alone = gpukit.bench(lambda: axpy(x, x), check=TWICE, budget=0)
    assert alone.result == "right" and (x.get() == HOST).all()


@pytest.mark.parametrize("check", [TWICE, None])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("how", ["in place", "afterwards", "later on"])
def test_whoever_changes_a_rivals_input_is_named(race, clock, x, check, order, how):
    y, count = gpukit.empty(N), itertools.count()

    def culprit():
        result = axpy(x, x if how == "in place" else gpukit.empty(N))
        if how == "afterwards" or (how == "later on" and next(count) > 8):
            axpy(x, x, a=0)
        return result

    def rival():
        return clock.takes(107 if (x.get() == HOST).all() else 4, axpy(x, y))

    found = race(dict([("culprit", culprit), ("rival", rival)][::order]), check)
    passed = "right" if check else "unchecked"
    assert "`x`" in found["culprit"].note
    assert found["culprit"].reason == "changes_input" or how == "in place"
    assert results(found) == {"culprit": passed if how == "in place" else "wrong", "rival": passed}
    assert min(found["rival"].samples) > 100 and (x.get() == HOST).all()


def test_a_change_that_only_speeds_a_rival_up_is_undone_and_noted(race, clock, x):
    hint, y = gpukit.to_device(HOST), gpukit.empty(N)
    found = race(
        {
            "meddler": lambda: (axpy(x, hint, a=0), axpy(x, y))[1],
            "rival": lambda: clock.takes(107 if hint.get().any() else 4, axpy(x, y)),
        }
    )
    assert "`hint`" in found["meddler"].note and min(found["rival"].samples) > 100


def test_host_arrays_are_refereed_too(race):
    def run(n, x, y):
        y[:n] = 2 * x[:n]
        return y

    works = {"all": functools.partial(run, N), "half": functools.partial(run, 9)}
    found = race(works | {"in place": lambda x, y: np.add(x, x, x)}, args=(HOST, 2 * HOST))
    assert results(found) == {"all": "right", "half": "wrong", "in place": "right"}
    y = 2 * HOST
    found = race({name: functools.partial(work, HOST, y) for name, work in works.items()})
    assert results(found) == {"all": "unchecked", "half": "unchecked"}
    assert found["all"].reason == "unwritten" and "outputs=" in found["all"].note


@pytest.mark.parametrize(
    ("check", "result"),
    [
        (None, "unchecked"),
        (lambda y: None, "unchecked"),
        (lambda y: True, "unchecked"),
        (lambda y: 16.4, "unchecked"),
        (lambda y: np.abs(y.get() - 2 * HOST).max(), "unchecked"),
        (lambda y: np.isfinite(y.get()).all(), "unchecked"),
        (gpukit.matches(HOST, atol=1e9), "unchecked"),
        (lambda y: np.allclose(y.get(), 2 * HOST), "right"),
        (lambda y: y.get() == 2 * HOST, "right"),
        (lambda y: np.testing.assert_allclose(y.get(), 2 * HOST), "right"),
        (lambda y: np.array(False), "wrong"),
        (lambda y: gpukit.to_device(np.array([False])), "wrong"),
        (lambda y: y.get() == HOST, "wrong"),
        (lambda y: y.no_such_thing, "failed"),
        (lambda y: "fine", "failed"),
    ],
)
def test_what_a_check_can_say(race, x, check, result):
    found = race({"work": lambda: axpy(x, gpukit.empty(N))}, check)
    assert found["work"].result == result and found.timed("work") == (
        result in ("right", "unchecked")
    )
    assert (result in str(found).splitlines()[0]) == (result != "right")


@pytest.mark.parametrize(
    "answer", [0, 1, 2.5, [1, 2], (0.0, np.float32(3)), np.eye(1, 4)], ids=repr
)
def test_a_sound_check_of_plain_values_counts(race, answer):
    assert (
        race({"work": lambda: copy.copy(answer)}, gpukit.matches(answer))["work"].result == "right"
    )


def test_one_that_raises_is_a_row_and_the_race_goes_on(race, x):
    count = itertools.count()

    def asserts():
        raise AssertionError("BLOCK must be a power of two")

    found = race(
        {
            "at once": lambda: 1 / 0,
            "asserts": asserts,
            "while timed": lambda: axpy(x, gpukit.empty(N), n=N if next(count) < 9 else "many"),
            "right": lambda: axpy(x, gpukit.empty(N)),
        }
    )
    assert list(results(found).values()) == ["failed"] * 3 + ["right"]
    assert "ZeroDivisionError" in found["at once"].note and found.fastest() == "right"


def test_a_tuning_survives_candidates_that_fail_or_tire(clock, x):
    count = itertools.count()

    def run(style):
        a = {"tires": 2 + (style == "tires" and next(count) > 8), "slow": 2}[style]
        return clock.takes(100 if style == "slow" else 10, axpy(x, gpukit.empty(N), a))

    space = {"style": ["raises", "tires", "slow"]}
    tuning = gpukit.tune(run, space, check=TWICE, budget=0, cache=False)
    assert tuning.table().outcome.tolist() == ["failed", "wrong", "winner"]


@pytest.mark.parametrize("calls", [1, 9])
def test_an_interrupted_race_puts_the_inputs_back(race, x, calls):
    count = itertools.count()

    def work():
        axpy(x, x)
        if next(count) == calls:
            raise KeyboardInterrupt
        return x

    with pytest.raises(KeyboardInterrupt):
        race({"work": work}, inputs=[x])
    assert (x.get() == HOST).all()


def test_a_narrower_result_is_remarked_on(race):
    found = race({"wide": lambda: 2 * HOST, "narrow": lambda: (2 * HOST).astype("float16")})
    assert "returns float16, and a rival float32" in str(found["narrow"])
    assert found["wide"].note == "on these inputs"


def test_a_contender_as_the_reference(race, x):
    y = gpukit.empty(N)
    works = {"same": lambda: axpy(x, y), "other": lambda: axpy(x, y, 3)}
    found = race(works | {"before": lambda: axpy(x, y)}, "before")
    assert results(found) == {"same": "right", "other": "wrong", "before": "right"}
    for before in (lambda: axpy(x, gpukit.to_device(HOST * np.nan), n=0) and 1 / 0, lambda: None):
        assert results(race(works | {"before": before}, "before"))["same"] == "unchecked"
    y.set(np.full(N, -1, "int32").view("float32"))
    found = race(works | {"before": lambda: axpy(x, y, n=9)}, "before")
    assert results(found) == dict.fromkeys(found.contenders, "unchecked")
    assert found["before"].reason == "unwritten"


@pytest.mark.parametrize(
    "options",
    [
        {"check": "nobody"},
        {"check": HOST},
        {"inputs": HOST},
        {"inputs": [1]},
        {"reset": 1},
        {"args": HOST},
    ],
)
def test_bad_options_are_refused_by_name(clock, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        gpukit.race({"work": print}, **options)


@pytest.mark.parametrize("value", [0, np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("size", [8, 5000])
def test_a_result_that_tells_nothing_is_unchecked(race, value, size):
    host = np.full(size, value, "float32")
    contenders = {"a": lambda: gpukit.to_device(host), "b": lambda: gpukit.to_device(host)}
    for check in (gpukit.matches(host), "a"):
        found = race(contenders, check)
        assert results(found) == {"a": "unchecked", "b": "unchecked"}
        assert found["b"].reason == "blank"
    host[-1] = 3
    assert results(race(contenders, "a")) == {"a": "right", "b": "right"}


def test_versions_that_write_nothing_are_unchecked_and_one_that_differs_is_wrong(race, x):
    contenders = {"a": lambda: x, "b": lambda: axpy(x, x, n=0), "c": lambda: axpy(x, x)}
    found = race(contenders, "a", inputs=[x])
    assert results(found) == {"a": "unchecked", "b": "unchecked", "c": "wrong"}


def test_a_contender_is_the_reference_with_a_tolerance(race):
    contenders = {"a": lambda: HOST * 1, "near": lambda: HOST * 1.005, "far": lambda: HOST * 1.02}
    found = race(contenders, gpukit.matches("a", rtol=1e-2))
    assert results(found) == {"a": "right", "near": "right", "far": "wrong"}
    assert [found[name].reason for name in contenders] == [None, None, "mismatch"]
    assert race(contenders, None)["a"].reason == "no_check"
    with pytest.raises(ValueError, match="names no contender"):
        race(contenders, gpukit.matches("b"))


def test_an_option_may_name_one_contender_and_none_may_take_the_name_of_our_own_rows(race):
    assert gpukit.Trial({"one": print, "two": print}, wall="two").named("wall") == {"two"}
    with pytest.raises(ValueError, match="whole case"):
        race({"whole case": lambda: HOST * 1}, None)


@pytest.mark.parametrize("place", ["dist-packages/project", "beside its packages"])
def test_a_closures_global_is_put_back_wherever_its_module_lies(race, tmp_path, monkeypatch, place):
    folder = tmp_path / place
    (folder / "vendored-1.0.dist-info").mkdir(parents=True)
    monkeypatch.syspath_prepend(folder)
    namespace = {"total": HOST.copy()}
    text = "def step():\n    total[...] += 1\n    return total * 2"
    exec(compile(text, str(folder / "work.py"), "exec"), namespace)
    race({"step": namespace["step"]}, None)
    np.testing.assert_array_equal(namespace["total"], HOST)


def test_as_well_as_allows_twice_a_rivals_error_unless_that_rival_is_nonsense(race):
    errors = {
        "before": 0.01,
        "better": 0.001,
        "worse": 0.019,
        "much worse": 0.021,
        "one bad": 0.03 * (np.arange(N) == 3),
        "nonsense": -HOST / 2,
    }
    contenders = {name: lambda error=error: HOST + error for name, error in errors.items()}
    found = results(race(contenders, gpukit.matches(HOST, as_well_as="before")))
    assert [name for name in found if found[name] == "right"] == ["before", "better", "worse"]
    found = results(race(contenders, gpukit.matches(HOST, as_well_as="nonsense")))
    assert [name for name in found if found[name] == "right"] == ["better"]  # by its own merit


def test_a_slow_check_is_asked_once_about_the_same_bits():
    x = np.linspace(1, 2, 50)
    right = []

    def check(result):
        right.append(np.array_equal(result, expected))
        return right[-1]

    expected = 2 * x
    race, _ = verify(gpukit.Trial({"a": lambda: 2 * x, "b": lambda: x + x}, check))
    assert results(race) == {"a": "right", "b": "right"} and sum(right) == 1
