import numpy as np
import pytest

import gpukit
from gpukit import reference
from gpukit.device.interface import Limits
from gpukit.device.watch import watching
from gpukit.ladders.layernorm import column_sums, trial as layernorm_trial
from gpukit.ops.layernorm import KEEPS, READS_AGAIN, design
from gpukit.ops.planners.reduction import ReductionJob, Slices
from tests.helpers import DTYPES, ROW_PATHS, assert_close, normal

VARIANTS = ["tuned", "block_per_row"]


def check_backward(x, weight=None, **options):
    dy = normal(x.shape, x.dtype, seed=3)
    found = gpukit.layernorm_backward(dy, x, weight, **options)
    expected = reference.layernorm_backward(dy, x, weight, **options)
    for got, want in zip(found, expected, strict=True):
        assert_close(got, np.asarray(want), x.dtype.name, slack=2)


def test_the_reference_gradients_match_finite_differences():
    inputs = [normal(shape, "float64", n) for n, shape in enumerate([(3, 4, 5), (4, 5), (4, 5)])]
    dy = normal((3, 4, 5), "float64", 4)
    for n, gradient in enumerate(reference.layernorm_backward(dy, *inputs[:2], axis=1)):
        step = normal(gradient.shape, "float64", 5)
        ahead, behind = (
            reference.layernorm(*inputs[:n], inputs[n] + h * step, *inputs[n + 1 :], axis=1)
            for h in (1e-6, -1e-6)
        )
        slope = ((ahead - behind) * dy).sum() / 2e-6
        assert (gradient * step).sum() == pytest.approx(slope, rel=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("path", ROW_PATHS)
@pytest.mark.paths
def test_every_path(tiny, path, dtype):
    rows, length, _ = ROW_PATHS[path]
    x = normal((rows, length), dtype) + np.linspace(-3, 3, length).astype(dtype)  # parts differ
    weight, bias = normal(length, dtype, 1), normal(length, dtype, 2)
    assert_close(gpukit.layernorm(x, weight, bias), reference.layernorm(x, weight, bias), dtype)
    check_backward(x, weight)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((1, 2), "float64"), ((700, 3), "float16"), ((3, 1000), "float32"), ((300, 257), "bfloat16")],
)
@pytest.mark.paths
def test_the_gpus_reference_for_the_column_sums_is_numpys(shape, dtype):
    dy, x = normal(shape, dtype, 1), normal(shape, dtype) + np.array(30, dtype)
    found = column_sums(gpukit.to_device(dy), gpukit.to_device(x))
    np.testing.assert_allclose(found, reference.layernorm_backward(dy, x)[1:], 1e-10, 1e-10)


@pytest.mark.paths
def test_rows_spread_over_the_chip(spreading):
    x, weight = normal((23, 6001)) + np.linspace(-3, 3, 6001, dtype="float32"), normal(6001, seed=1)
    assert_close(gpukit.layernorm(x, weight, weight), reference.layernorm(x, weight, weight))
    assert len(spreading) == 1


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((700, 12), "float32"),
        ((41, 512), "float32"),
        ((150, 3), "float32"),
        ((9001, 3), "float32"),
        ((301, 201), "float16"),
        ((11, 4001), "bfloat16"),
        ((13, 1366), "bfloat16"),
        ((13, 2560), "float16"),
    ],
)
@pytest.mark.paths
def test_backward_when_a_group_takes_many_rows(tiny, shape, dtype):
    check_backward(normal(shape, dtype), normal(shape[1], dtype, seed=1))


@pytest.mark.parametrize(
    ("dtype", "given"), [("float32", "wb"), ("bfloat16", "wb"), ("float64", "w"), ("float16", "b")]
)
@pytest.mark.parametrize("more", [0, 1, 2])
@pytest.mark.paths
def test_many_long_rows_taken_in_turn_by_a_cluster(tiny, dtype, given, more):
    x = normal((37, 22_400 // np.dtype(dtype).itemsize + more), dtype)
    weight, bias = (x[n].copy() if name in given else None for n, name in enumerate("wb"))
    on_device = gpukit.to_device(x)
    with watching() as watch:
        gpukit.layernorm(on_device, weight, bias, out=on_device)
    assert watch.launches[0][0].label.endswith("tuned_long.cu") == (tiny.cluster > 1)
    assert_close(on_device.get(), reference.layernorm(x, weight, bias), dtype)


@pytest.mark.paths
@pytest.mark.parametrize("shape", [(40, 2400), (9, 20_000)])
def test_backward_of_many_long_rows(tiny, shape):
    check_backward(normal(shape))


@pytest.mark.parametrize("block_size", [32, 64, 128, 256, 512, 1024])
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.paths
def test_block_sizes(variant, block_size):
    x, weight = normal((3, 8200)), normal(8200, seed=1)
    with watching() as watch:
        y = gpukit.layernorm(x, weight, weight, variant=variant, block_size=block_size)
    assert_close(y, reference.layernorm(x, weight, weight))
    assert {geometry.block[0] for *_, geometry in watch.launches} == {block_size}


def test_the_discussions_kernel_takes_any_number_of_warps():
    x = normal((3, 8200))
    with watching() as watch:
        y = gpukit.layernorm(x, variant="block_per_row", block_size=384)
    assert_close(y, reference.layernorm(x))
    assert watch.launches[0][2].block[0] == 384
    with pytest.raises(ValueError, match="a multiple of 32"):
        gpukit.layernorm(x, variant="block_per_row", block_size=100)


def test_a_short_row_does_not_reach_the_cap():
    with watching() as watch:
        gpukit.layernorm(normal((2, 260)), variant="block_per_row", block_size=512)
    assert watch.launches[0][2].block[0] == 160  # 130 vectors, rounded up to warps


@pytest.mark.parametrize(
    ("rows", "length", "fused", "cap", "expected"),
    [
        (8192, 327_680, False, 256, (4, 256, READS_AGAIN)),
        (8192, 327_680, False, 512, (4, 512, KEEPS)),
        (8192, 262_140, False, 256, (4, 256, KEEPS)),
        (8192, 262_144, False, 256, (4, 256, READS_AGAIN)),
        (8192, 81_920, True, 512, (8, 512, KEEPS)),
        (8192, 2096, False, 1024, (4, 544, KEEPS)),
        (64, 512, True, 512, (2, 256, KEEPS)),
        (64, 1024, False, 512, (2, 512, KEEPS)),
        (8192, 8191, True, 32, (1, 32, KEEPS)),
    ],
)
def test_the_discussions_rules(rows, length, fused, cap, expected):
    job = ReductionJob(Slices(rows, length), 4, 16, 1, Limits(multiprocessors=132), cap)
    assert design(job, fused) == expected


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("length", "form"), [(8008, KEEPS), (66_000, READS_AGAIN)])
@pytest.mark.paths
def test_both_of_the_discussions_forms(tiny, length, form, dtype):
    x, weight = normal((3, length), dtype), normal(length, dtype, 1)
    x[1] += 40  # The mean square of this row cancels.
    with watching() as watch:
        y = gpukit.layernorm(x, weight, weight, variant="block_per_row", block_size=32)
    assert_close(y, reference.layernorm(x, weight, weight), dtype)
    assert watch.launches[0][0].name == form


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_axes_and_dtypes(seed):
    rng, dtype = np.random.default_rng(seed), DTYPES[seed % 4]
    shape = [int(2 ** rng.uniform(1.6, 5)) for _ in range(rng.integers(1, 4))]
    axis = int(rng.integers(-len(shape), len(shape)))
    x = normal(shape, dtype, seed)
    weight, bias = (normal(shape[axis:], dtype, n) if rng.random() < 0.5 else None for n in (1, 2))
    for variant in VARIANTS:
        y = gpukit.layernorm(x, weight, bias, axis=axis, eps=0.1, variant=variant)
        assert_close(y, reference.layernorm(x, weight, bias, axis=axis, eps=0.1), dtype)
    check_backward(x, weight, axis=axis, eps=0.1)


@pytest.mark.parametrize("variant", VARIANTS)
def test_known_values(variant):
    y = gpukit.layernorm(np.float32([50_000, 50_001, 50_002]), variant=variant)
    np.testing.assert_allclose(y, [-1.2247, 0, 1.2247], atol=1e-4)
    near_300 = normal((2, 8192), "float16") + np.float16(300)
    assert_close(
        gpukit.layernorm(near_300, variant=variant), reference.layernorm(near_300), "float16"
    )


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("path", ROW_PATHS)
def test_offsets_outliers_and_nan_in_place_on_every_path(tiny, path, variant):
    rows, length, _ = ROW_PATHS[path]
    offset, outlier, spoiled = (normal((rows, length)) for _ in range(3))
    offset += 50_000
    outlier[:, 0], outlier[-1, 1] = 1e4, -2e4
    spoiled[0, -1] = np.nan
    ones, zeros = np.ones(length, "float32"), np.zeros(length, "float32")
    for x in (offset, outlier, spoiled):
        on_device = gpukit.to_device(x)
        gpukit.layernorm(on_device, ones, zeros, variant=variant, out=on_device)
        assert_close(on_device.get(), reference.layernorm(x))
    check_backward(offset, ones)


@pytest.mark.parametrize(
    ("value", "dtype", "eps"), [(777.7, "float32", 1e-5), (0, "float16", 1e-12)]
)
@pytest.mark.parametrize("length", [300, 6001, 40_003])
def test_a_constant_row_gives_zeros_and_finite_gradients(tiny, length, value, dtype, eps):
    x, ones = np.full((2, length), value, dtype), np.ones(length, dtype)
    for variant in VARIANTS:
        assert not gpukit.layernorm(x, ones, 0 * ones, eps=eps, variant=variant).any()
    for gradient in gpukit.layernorm_backward(normal(x.shape, dtype), x, ones, eps=eps):
        assert np.isfinite(gradient).all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
@pytest.mark.parametrize("length", [3, 6001, 40_003])
def test_squares_that_overflow_give_nan_in_their_own_row(tiny, length, dtype):
    x = normal((2, length), dtype)
    x[0, -3:] = np.array([1, -1, 3]) * (1e160 if dtype == "float64" else 1e20)
    results = [gpukit.layernorm(x, variant=variant) for variant in VARIANTS]
    for found in (*results, gpukit.layernorm_backward(x, x).dx):
        assert np.isnan(found[0]).all() and np.isfinite(found[1]).all()


def test_an_overflow_in_an_ordinary_row_is_not_hidden():
    x, dy = np.float16([[0, 0.01, 0.03, 0.02]]), np.float16([[6e4, -6e4, 6e4, -6e4]])
    assert np.isinf(gpukit.layernorm_backward(dy, x).dx).any()


def test_gradients_have_the_same_bits_every_time():
    x, dy = normal((300, 96)), normal((300, 96), seed=1)
    first, second = (gpukit.layernorm_backward(dy, x) for _ in range(2))
    assert [part.tobytes() for part in first] == [part.tobytes() for part in second]


def launch_every_kernel():
    lengths = [("float32", 81_920), ("float32", 327_680), ("bfloat16", 4096), ("float64", 10**6)]
    for dtype, length in lengths:
        x, weight = gpukit.empty((8192, length), dtype), gpukit.empty(length, dtype)
        gpukit.layernorm_backward(gpukit.layernorm(x, weight, weight), x, weight)
    for length in (10**6, 2096):
        gpukit.layernorm(gpukit.empty((8192, length)), variant="block_per_row")


def test_a_complaint_about_some_rows_says_that_its_index_is_among_those():
    trial = layernorm_trial(["tuned"], 3, 40)
    y = trial.contenders["tuned"]().get()
    trial.check(gpukit.to_device(y))
    y[2, 7] += 1
    with pytest.raises(
        AssertionError, match=r"^among the slices that were checked, 1 of.*\[2, 7\]"
    ):
        trial.check(gpukit.to_device(y))
