"""Results must follow their inputs, and a contender that does so by its own route is not blamed."""

import functools
import itertools
import time

import numpy as np
import pytest

import gpukit
from gpukit.check.harness import snapshot
from gpukit.device import find_arrays
from gpukit.measure.race import verify
from tests.helpers import normal
from tests.measure.test_referee import HOST, TWICE, N, axpy, results

WEIGHTS = normal(N, seed=1) + 3


@pytest.fixture
def x():
    return gpukit.to_device(HOST)


def checked(contenders, check=TWICE, **options):
    return verify(gpukit.Trial(contenders, check, **options))[0]


def once(work, copy=lambda y: axpy(y, gpukit.empty(N), a=1)):
    kept = []

    def cached(*args):
        if not kept:
            kept.append(work(*args))
        return copy(kept[0])

    return cached


def twice(x):
    return axpy(x, gpukit.empty(N))


@pytest.mark.parametrize("kind", ["array", "function", "contender", "own check"])
@pytest.mark.parametrize("filled_before", [False, True])
@pytest.mark.parametrize("kept_as", ["device", "host", "list"])
def test_a_cached_result_is_wrong(x, kind, filled_before, kept_as):
    cached = {
        "device": once(twice),
        "host": once(lambda x: twice(x).get(), gpukit.to_device),
        "list": once(lambda x: twice(x).get().tolist(), lambda y: gpukit.to_device(np.float32(y))),
    }[kept_as]
    if filled_before:
        cached(x)
    check = {
        "array": TWICE,
        "function": gpukit.matches(lambda x: 2 * x.get()),
        "contender": "honest",
        "own check": lambda y: np.allclose(y.get(), 2 * HOST),
    }[kind]
    found = checked({"honest": twice, "cached": cached}, check, args=(x,))
    assert results(found) == {"honest": "right", "cached": "wrong"}
    assert found["cached"].reason == "ignores_input"
    assert checked({"cached": cached}, args=(x,))["cached"].result != "right"


def test_a_closure_is_right_on_these_inputs_and_never_sees_others(x):
    seen = []

    def work():
        seen.append(x.get().tolist())
        return twice(x), x

    found = checked({"a": work, "b": work}, "a")
    assert results(found) == {"a": "right", "b": "right"} and found["b"].note == "on these inputs"
    assert len(seen) > 20 and all(each == HOST.tolist() for each in seen)
    assert not checked({"a": twice}, args=(x,))["a"].note


def test_a_function_without_parameters_is_a_fixed_answer(x):
    check = gpukit.matches(lambda: 2 * x.get())
    assert checked({"a": twice}, check, args=(x,))["a"].result == "right"


def test_a_cached_reference_is_wrong_too(x):
    found = checked({"before": once(twice), "after": twice}, "before", args=(x,))
    assert found["before"].result == "wrong" and found["after"].result == "right"


@pytest.mark.parametrize("check", ["plain", "function", "array"])
def test_one_that_caches_a_part_is_not_right(x, check):
    largest = once(lambda x: x.get().max(keepdims=True), lambda kept: kept)
    works = {"plain": lambda x: x.get() / x.get().max(), "stale": lambda x: x.get() / largest(x)}
    checks = {
        "function": gpukit.matches(works["plain"]),
        "array": gpukit.matches(works["plain"](x)),
    }
    found = results(checked(works, checks.get(check, check), args=(x,)))
    assert found["plain"] == "right" and found["stale"] != "right"


@pytest.mark.parametrize("check", ["plain", "function", "array"])
@pytest.mark.parametrize("pack", [np.flip, np.reciprocal])
@pytest.mark.parametrize("in_args", [False, True])
def test_weights_that_the_set_up_packed_are_right(x, check, pack, in_args):
    packed = gpukit.to_device(pack(WEIGHTS))
    works = {
        "plain": lambda x, weights, *_: x.get() * weights.get(),
        "packed": lambda x, weights, packed=packed: x.get() * pack(packed.get()),
    }
    checks = {"function": gpukit.matches(works["plain"]), "array": gpukit.matches(HOST * WEIGHTS)}
    args = [x, gpukit.to_device(WEIGHTS), *[packed] * in_args]
    assert set(results(checked(works, checks.get(check, check), args=args)).values()) == {"right"}


def test_one_that_ignores_a_weight_of_ones_is_not_right(x):
    works = {"plain": lambda x, w: x.get() * w, "forgets": lambda x, w: x.get()}
    found = checked(works, "plain", args=(x, np.ones(N, "float32")))
    assert results(found) == {"plain": "right", "forgets": "unchecked"}


def test_a_mask_of_floats_is_not_scaled(x):
    works = {"times": lambda x, m: x.get() * m, "where": lambda x, m: np.where(m, x.get(), 0)}
    found = checked(works, "times", args=(x, np.float32(np.arange(N) % 2)))
    assert results(found) == {"times": "right", "where": "right"}


def test_a_table_that_is_made_once_is_right_and_weights_packed_once_are_not_wrong(x):
    table = once(lambda: np.arange(N, dtype="float32"), lambda kept: kept)
    packed = once(lambda weights: weights.get(), lambda kept: kept)
    works = {
        "plain": lambda x, weights: x.get() * weights.get() + np.arange(N, dtype="float32"),
        "table": lambda x, weights: x.get() * weights.get() + table(),
        "packed": lambda x, weights: x.get() * packed(weights) + table(),
    }
    found = checked(works, "plain", args=(x, gpukit.to_device(WEIGHTS)))
    assert results(found) == {"plain": "right", "table": "right", "packed": "unchecked"}
    assert found["packed"].reason == "stale_memory"


def test_each_may_have_its_own_copy_of_the_input(x):
    works = {
        "ours": lambda x, wide: np.exp(x.get()),
        "theirs": lambda x, wide: np.exp(wide).astype("float32"),
    }
    assert set(results(checked(works, "ours", args=(x, HOST.astype(float)))).values()) == {"right"}


@pytest.mark.parametrize(
    ("values", "work"),
    [
        (HOST, lambda v: np.argsort(v.get())),
        (np.arange(N) * 7 % 11, lambda v: np.bincount(v.get(), minlength=11)),
        (np.arange(N) % 2 == 1, lambda v: np.cumsum(v.get())),
    ],
)
def test_results_that_scaling_leaves_alone_must_follow_another_change(values, work):
    works = {"honest": work, "cached": once(work, np.copy)}
    found = checked(works, "honest", args=(gpukit.to_device(values),))
    assert results(found) == {"honest": "right", "cached": "wrong"}


@pytest.mark.parametrize(("place", "other_place"), [(0, 1), (0, 5), (3, 5), (4, 5), (5, 0), (5, 4)])
def test_an_answer_in_memory_that_cannot_be_found_is_not_inherited(x, place, other_place):
    scratch = gpukit.empty(N)
    address = scratch.ptr

    def run(n, x):
        hidden = gpukit.device.current.current().wrap(address, (N,), np.dtype("float32"))
        time.sleep(0.005 * (n == N))
        return axpy(x, hidden, n=n).get()

    run(N, x)
    works = [(f"plain {n}", lambda x: 2 * x.get()) for n in range(1 + max(place, other_place))]
    works[place] = "all", functools.partial(run, N)
    works[other_place] = "half", functools.partial(run, N // 2)
    found = results(checked(dict(works), args=(x,)))
    assert found.pop("half") == "wrong" and set(found.values()) == {"right"}


def test_an_output_that_is_a_class_attribute_is_found(x):
    class Holder:
        y = gpukit.to_device(2 * HOST)

    for idle in (lambda: Holder.y, lambda held=Holder(): held.y):  # noqa: B008
        assert checked({"idle": idle})["idle"].result == "wrong"


def test_a_search_that_was_cut_short_needs_outputs(x, monkeypatch):
    monkeypatch.setattr(find_arrays, "MAX_VISITED", 100)
    y = gpukit.to_device(2 * HOST)
    haystack = [[[number]] for number in range(200)] + [[[y]]]
    works = {str(n): lambda n=n: axpy(x, haystack[-1][0][0], n=n) for n in (N, 9)}
    found = checked(works)
    assert "right" not in results(found).values() and found["64"].reason == "unknown_inputs"
    assert "outputs=" in found["64"].note
    assert results(checked(works, outputs=[y])) == {"64": "right", "9": "wrong"}


@pytest.mark.parametrize("check", [True, False])
def test_the_users_arrays_get_their_values_back(x, check):
    cache = gpukit.to_device(WEIGHTS)
    expected = np.r_[2 * HOST[:8], WEIGHTS[8:]]
    for work, answer in [
        (lambda: axpy(x, cache, n=8), expected),
        (lambda: x.reshape(8, 8), HOST.reshape(8, 8)),
        (lambda: axpy(x, x), 2 * HOST),
    ]:
        checked({"work": work}, gpukit.matches(answer) if check else None)
        assert (x.get() == HOST).all() and (cache.get() == WEIGHTS).all()


def test_an_output_that_is_not_returned_holds_its_result_if_it_is_declared(x):
    y = gpukit.to_device(WEIGHTS)

    def work():
        axpy(x, y)

    checked({"work": work}, None)
    assert (y.get() == WEIGHTS).all()
    checked({"work": work}, None, outputs=[y])
    assert (y.get() == 2 * HOST).all()


@pytest.mark.parametrize("fault", ["a wrong value", "nothing written"])
@pytest.mark.parametrize("phase", range(10))
def test_one_bad_call_in_ten_is_found(clock, x, fault, phase):
    y, count = gpukit.empty(N), itertools.count()

    def work():
        call = next(count)
        if call < 10 or call % 10 != phase:
            return axpy(x, y)
        return y if fault == "nothing written" else axpy(x, y, a=3)

    assert gpukit.bench(work, check=TWICE, budget=0).result == "wrong"


def test_a_race_is_skipped_if_its_copies_fit_nowhere(clock, x, monkeypatch):
    monkeypatch.setattr(snapshot, "SHARE_OF_MEMORY", 0)
    monkeypatch.setattr(snapshot, "SHARE_OF_HOST_MEMORY", 0)
    found = gpukit.bench(lambda: axpy(x, gpukit.empty(N)), check=TWICE)
    assert found.status == "skipped" and "no room to copy" in found.note


def test_a_much_larger_error_is_noted(x):
    errors = {"exact": 3e-7, "coarse": 3e-5}
    works = {name: lambda e=e: 2 * x.get() * np.float32(1 + e) for name, e in errors.items()}
    found = checked(works)
    assert "× that of exact" in found["coarse"].note and "×" not in found["exact"].note


def test_one_that_returns_the_reference_in_another_dtype_is_wrong(x):
    reference = np.exp(HOST.astype(float))
    works = {"honest": lambda x: np.exp(x.get()), "copies": lambda x: reference.astype("float32")}
    found = checked(works, gpukit.matches(reference), args=(x,))
    assert results(found) == {"honest": "right", "copies": "wrong"}


def test_one_that_assumes_probabilities_is_not_called_wrong():
    works = {"any": lambda p: np.log(p / p.sum()), "assumes": np.log}
    found = checked(works, "any", args=(HOST / HOST.sum(),))
    assert found["assumes"].result == "unchecked" and found["assumes"].reason == "inconclusive"


def test_an_output_that_already_holds_the_answer_is_still_the_result(x):
    def writing(a):
        def write(x, y):
            axpy(x, y, a=a)

        return write

    works = {"a": writing(2), "b": writing(2), "idle": lambda x, y: None, "off": writing(3)}
    found = checked(works, "a", args=(x, twice(x)))
    assert results(found) == {"a": "right", "b": "right", "idle": "wrong", "off": "wrong"}


@pytest.mark.parametrize("returns", [False, True])
def test_an_array_of_structs_is_compared_field_by_field(returns):
    def moving(steps):
        def move(particles):
            particles["position"] += steps * particles["speed"]
            return particles if returns else None

        return move

    particles = np.zeros(N, [("position", "f4"), ("speed", "f4"), ("kind", "i2")])
    particles["speed"] = HOST
    found = checked({"a": moving(1), "b": moving(1), "c": moving(2)}, "a", args=(particles,))
    assert results(found) == {"a": "right", "b": "right", "c": "wrong"}


def test_so_is_one_on_the_device(x):
    source = """struct Pair { float value; int index[2]; };
    __global__ void fill(const float* x, Pair* y) {
      y[threadIdx.x] = {SCALE * x[threadIdx.x], {7, 8}};
    }"""

    def filling(scale):
        kernel = gpukit.Kernel(source, "fill", SCALE=scale)
        return lambda x, y: kernel(x, y, grid=1, block=N) or y

    y = gpukit.to_device(np.zeros(N, [("value", "f4"), ("index", "i4", 2)]))
    found = checked({"a": filling(1), "b": filling(1), "c": filling(2)}, "a", args=(x, y))
    assert results(found) == {"a": "right", "b": "right", "c": "wrong"}


def with_momentum(x, momentum, scratch, a=2):
    axpy(x, momentum, a=a, b=1)
    return axpy(axpy(x, scratch, a=1), gpukit.empty(N))


@pytest.mark.parametrize("expected", ["reference", with_momentum])
def test_what_the_reference_updates_beside_its_result_must_be_updated_alike(x, expected):
    contenders = {
        "reference": with_momentum,
        "needs no scratch": lambda x, momentum, _: with_momentum(x, momentum, gpukit.empty(N)),
        "skips it": lambda x, *_: twice(x),
        "another rate": functools.partial(with_momentum, a=1.9),
    }
    check = gpukit.matches(expected)
    args = x, gpukit.to_device(WEIGHTS), gpukit.empty(N)
    found = checked(contenders, check, args=args)
    assert list(results(found).values()) == ["right", "right", "unchecked", "unchecked"]
    assert "`momentum`" in found["skips it"].note and found["skips it"].reason == "other_state"
    assert "inputs=" in found["skips it"].note
    assert set(results(checked(contenders, check, args=args, inputs=args[1:2])).values()) == {
        "right"
    }
    assert (args[1].get() == WEIGHTS).all()
