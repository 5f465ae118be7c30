import numpy as np
import pytest

import gpukit
from gpukit import reference
from gpukit.check import comparing
from gpukit.device.arrays import view_of
from gpukit.device.buffers import hash_on_device
from tests.helpers import DTYPES, normal


def wrong(expected, found, words="", **options):
    with pytest.raises(AssertionError, match=words or None):
        gpukit.matches(expected, **options)(found)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize(("scale", "share"), [(1, 0.88), (1, 0.001), (4, 0.3)])
def test_a_softmax_without_its_small_outputs_is_wrong(dtype, scale, share):
    expected = reference.softmax(normal((4, 131072), dtype, scale=scale))
    found = expected.astype(dtype)
    gpukit.matches(expected)(found)
    found[expected < np.quantile(expected, share)] = 0
    wrong(expected, found)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("dtype", "length"), [("bfloat16", 4096), ("float16", 32768)])
def test_an_rmsnorm_that_never_divides_is_wrong(dtype, length, seed):
    x = normal((64, length), dtype, seed)
    root = np.sqrt(np.mean(x.astype(float) ** 2, 1, keepdims=True))
    gpukit.matches(x / root)(x * (1 / root).astype(dtype))  # rounded twice
    wrong(x / root, x)


@pytest.mark.parametrize("dtype", DTYPES)
def test_honest_products_pass_at_any_scale_of_rows_and_columns(dtype):
    scales = np.geomspace(0.03, 10, 64)
    a, b = (normal((64, 2048), seed=1) * scales[:, None]).astype(dtype), normal((2048, 64)) * scales
    b, wide = b.astype(dtype), "float64" if dtype == "float64" else "float32"
    expected = a.astype(float) @ b.astype(float)
    halves = [a[:, n::2].astype(wide) @ b[n::2].astype(wide) for n in (0, 1)]
    found = halves[0].astype(dtype) + halves[1].astype(dtype)
    gpukit.matches(expected)(found)
    gpukit.matches(np.maximum(expected, 0))(np.maximum(found, 0).astype(dtype))
    found[0] *= 1.5  # the smallest row
    wrong(expected, found, r"worst is \[0, ")


def test_one_huge_element_hides_nothing():
    expected = np.r_[1e30, normal(100, "float64")]
    wrong(expected, np.r_[1e30, np.zeros(100)].astype("float32"), "100 of 101")


def test_sums_that_cancel():
    x = normal((4096, 1000))
    gpukit.matches(x.sum(1, float))(x.cumsum(1)[:, -1])
    x -= x.mean(1, keepdims=True)  # nothing is left to tell the scale from
    wrong(x.sum(1, float), x.sum(1), "atol")
    gpukit.matches(x.sum(1, float), atol=1e-3)(x.sum(1))
    wrong(x.sum(1, float), x.sum(1) + 0.01, atol=1e-3)


def test_rtol_atol_and_tolerance():
    expected = np.array([100.0, 1.0])
    gpukit.matches(expected, 0.01)(expected + 0.9)
    wrong(expected, expected + 1.1, tolerance=0.01)
    gpukit.matches(expected, rtol=0.01)(expected * 1.009)
    wrong(expected, expected + 0.9, rtol=0.01)
    gpukit.matches(expected, rtol=0, atol=[1, 0])(np.array([100.9, 1]))
    wrong(expected, expected + 1e-13, rtol=0)
    for options in ({"tolerance": 1, "rtol": 1}, {"rtol": -1}, {"atol": np.nan}):
        with pytest.raises(ValueError, match=r"rtol|atol"):
            gpukit.matches(expected, **options)


def test_complex_numbers_and_large_integers_are_judged_as_what_they_are():
    z = normal(50, "float64") + 1j * normal(50, "float64", 1)
    gpukit.matches(z)(z.astype("complex64"))
    wrong(z, z.conj().astype("complex64"))
    wrong(z, z.real)
    for dtype, large in [("int64", -(2**62)), ("uint64", 2**64 - 2)]:
        exact = np.array([large, 0], dtype)
        assert gpukit.matches(exact)(exact) == 0
        wrong(exact, np.array([large + 1, 0], dtype), f"got {large + 1}, expected {large}")
    wrong(np.array([True, False]), np.array([True, True]))


def test_infinities_zeros_scalars_and_empty_arrays():
    special = np.array([np.inf, -np.inf, np.nan, 0, 1])
    assert gpukit.matches(special)(special.astype("float16")) == 0
    for index in range(5):
        wrong(special, np.where(np.arange(5) == index, 7, special))
    wrong(np.zeros(3), np.full(3, 1e-20, "float32"))
    gpukit.matches(2.5)(np.float32(2.5))
    gpukit.matches(np.zeros((0, 3)))(np.zeros((0, 3)))
    gpukit.matches(np.zeros((3, 0)))(np.zeros((3, 0)))


def test_several_outputs_say_which_where_what_and_how_many():
    a, b = np.ones((2, 3)), np.arange(12.0).reshape(3, 4)
    bad = b.copy()
    bad[2, 1], bad[0, 3] = 90, 3.1
    wrong((a, b), (a, bad), r"output 1: 2 of 12 .* \[2, 1\]: got 90.0, expected 9.0")
    wrong({"a": a, "b": b}, {"b": bad, "a": a}, "output b")
    wrong((a, b), a, "1 arrays, not 2")
    for expected, found in [
        ((a, b), [a, b]),
        (a, [a]),
        (a, list(a)),
        (list(a), a),
        (a, a.tolist()),
    ]:
        assert gpukit.matches(expected)(found) == 0


def test_floats_that_stand_for_indices_must_be_those_indices():
    indices = np.arange(100_000, 100_064)
    gpukit.matches(indices)(indices.astype("float32") + 0.01)
    gpukit.matches(indices * 1001)((indices * 1001).astype("float32"))  # which rounds them
    wrong(indices, indices.astype("float32") + 1)
    gpukit.matches(indices, rtol=1e-4)(indices.astype("float32") + 5)


@pytest.mark.parametrize("mask", [-1e9, -1e4])
@pytest.mark.parametrize("signs", ["both", "negative"])
def test_a_mask_sets_no_scale_for_what_it_keeps(mask, signs):
    logits = normal((4, 32000), "float64") - (0 if signs == "both" else 9)
    kept = logits >= np.sort(logits)[:, [-50]]
    expected = logits + mask * ~kept
    gpukit.matches(expected)(expected.astype("float32"))
    wrong(expected, np.where(kept, -expected, expected).astype("float32"), "200 of")


def test_a_function_is_asked_for_the_answer():
    values = np.ones(3)
    check = gpukit.matches(lambda: 2 * values)
    check(np.full(3, 2.0))
    values += 1
    with pytest.raises(AssertionError):
        check(np.full(3, 2.0))


@pytest.mark.parametrize("seed", range(24))
def test_the_device_judges_as_the_host_does(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    shape = [(70, 45), (3000,), (200, 3), (2, 40, 33)][seed % 4]
    wanted, given = [("float64", "bfloat16"), ("float32", "float32"), ("int64", "int64")][seed % 3]
    options = [{}, {"tolerance": 1e-2}, {"atol": rng.random(shape[-1]) / 100}, {}][seed // 6]
    expected = (normal(shape, "float64", seed) * np.geomspace(1, 90, shape[-1])).astype(wanted)
    if wanted == "int64":
        expected += 2**60
    elif seed % 2:
        expected.flat[:4] = np.inf, -np.inf, np.nan, 0
    good = expected.astype(given)
    bad = good.copy()
    bad.flat[rng.integers(bad.size, size=5)] += 1 + (wanted != "int64") * 9

    def verdicts():
        check = gpukit.matches(gpukit.to_device(expected), **options)
        yield check(gpukit.to_device(good))
        try:
            yield check(gpukit.to_device(bad))
        except AssertionError as error:
            yield str(error)

    on_host = list(verdicts())
    monkeypatch.setattr(comparing, "LARGE", 1)
    monkeypatch.setattr(comparing, "compare", None)
    assert list(verdicts()) == pytest.approx(on_host)


def test_the_devices_fingerprint_sees_a_bit_and_an_exchange():
    values = normal(5000)
    nudged, exchanged = values.copy(), values.copy()
    nudged[77] = np.nextafter(nudged[77], 9)
    exchanged[[3, 4000]] = exchanged[[4000, 3]]
    arrays = [gpukit.to_device(each) for each in (values, values, nudged, exchanged)]
    first, *others = hash_on_device([view_of(each, "array") for each in arrays])
    assert [each == first for each in others] == [True, False, False]
