import numpy as np
import pytest
import scipy.special

import gpukit
from gpukit import reference
from gpukit.device.current import limited_to
from gpukit.device.watch import watching
from gpukit.ops.planners import reduction
from tests.helpers import DTYPES, PATHS, assert_close, normal

VARIANTS = ["tuned", "composed", pytest.param("cudnn", marks=pytest.mark.gpu)]


def check_both_ways(x, axis, log=False, variant="tuned"):
    dtype, options = x.dtype.name, {"log": log, "variant": variant}
    slack = 2 if variant == "tuned" else 4
    y = gpukit.softmax(x, axis, **options)
    assert_close(y, reference.softmax(x, axis, log=log), dtype, slack)
    dy = normal(x.shape, dtype, seed=1)
    dx = gpukit.softmax_backward(dy, y, axis, **options)
    assert_close(dx, reference.softmax_backward(dy, y, axis, log=log), dtype, slack)


@pytest.mark.parametrize("axis", [0, -1, (0, 2), (1, 2), None, ()])
def test_the_reference_is_scipys(axis):
    x = normal((3, 4, 5), "float64")
    assert_close(reference.softmax(x, axis), scipy.special.softmax(x, axis), "float64")
    assert_close(
        reference.softmax(x, axis, log=True), scipy.special.log_softmax(x, axis), "float64"
    )


@pytest.mark.parametrize("log", [False, True])
def test_the_reference_gradient_matches_a_finite_difference(log):
    x, dy, step = (normal((3, 4), "float64", seed) for seed in range(3))
    ahead, behind = (reference.softmax(x + h * step, 0, log=log) for h in (1e-6, -1e-6))
    dx = reference.softmax_backward(dy, reference.softmax(x, 0, log=log), 0, log=log)
    assert (dx * step).sum() == pytest.approx(((ahead - behind) * dy).sum() / 2e-6, rel=1e-7)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.paths
def test_every_path(tiny, path, dtype):
    check_both_ways(normal(PATHS[path], dtype, scale=2), axis=1)


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((9, 6001), "float32"), ((8, 12000), "float16"), ((3, 400, 96), "float32")],
)
@pytest.mark.paths
def test_slices_spread_over_the_chip(spreading, shape, dtype, log):
    x = normal(shape, dtype, scale=2)
    x[1, : shape[1] // 2] = -np.inf
    check_both_ways(x, 1, log)
    assert len(spreading) == 2


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((5, 6001), "float32"), ((4, 3000), "float16"), ((2, 201, 170), "float32")],
)
@pytest.mark.paths
def test_blocks_that_prefetch_for_later_ones(tiny, monkeypatch, shape, dtype):
    """The emulator reads both ends of each run, so one that leaves the array faults."""
    if not tiny.since_hopper:
        pytest.skip("this GPU cannot prefetch a run")
    monkeypatch.setattr(reduction, "TWO_WAVES_BYTES", 0)
    with limited_to(l2_bytes=1), watching() as watch:  # Each block then prefetches the next tile.
        check_both_ways(normal(shape, dtype, scale=2), 1)
    assert any("#define PREFETCH 1" in source.text for source, *_ in watch.launches)


@pytest.mark.parametrize("path", PATHS)
def test_log_on_every_path(tiny, path):
    check_both_ways(normal(PATHS[path], scale=30), axis=1, log=True)


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("variant", VARIANTS[1:])
@pytest.mark.paths
def test_the_discussions_variants(variant, dtype, log):
    for shape in [(5, 33, 1), (3, 7, 50), (1, 20_000, 1), (1, 600, 40)]:
        check_both_ways(normal(shape, dtype), 1, log, variant)


@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "log"),
    [
        ((5, 33), 1, "float32", False),
        ((3, 7, 10), 1, "float16", False),
        ((70, 2, 3), 0, "float64", True),
        ((1, 700), 1, "bfloat16", True),  # Few slices are split into parts.
        ((2, 1, 40, 3, 2), (2, 3), "float32", False),
        ((3, 4, 5), (0, 2), "float32", False),
        ((3, 1), 1, "float32", False),
        ((), None, "float32", False),
    ],
)
@pytest.mark.paths
def test_cuda_jls_design(tiny, shape, axis, dtype, log):
    check_both_ways(np.asarray(normal(shape, dtype)), axis, log, "composed_julia")


def test_cuda_jls_design_gives_each_slice_a_block_even_along_a_strided_axis(tiny):
    with watching() as watch:
        gpukit.softmax(normal((3, 40, 20)), 1, variant="composed_julia")
    launches = [(geometry.grid[0], geometry.block[0]) for *_, geometry in watch.launches]
    assert launches == [(3 * 20, 64), (10, 256)] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_cudnn_as_it_was_timed_subtracts_no_maximum(axis):
    x = normal((5, 33, 40))
    check_both_ways(x, axis, variant="cudnn_fast")
    assert np.isnan(gpukit.softmax(x + 1000, axis, variant="cudnn_fast")).all()


@pytest.mark.parametrize("seed", range(20))
def test_random_shapes_axes_and_dtypes(seed):
    rng = np.random.default_rng(seed)
    shape = [int(2 ** rng.uniform(0, 4)) for _ in range(rng.integers(1, 5))]
    shape[rng.integers(len(shape))] = int(2 ** rng.uniform(1, 9))
    count = rng.integers(1, len(shape) + 1)
    axes = tuple(int(a) - len(shape) * (seed % 2) for a in rng.permutation(len(shape))[:count])
    check_both_ways(normal(shape, DTYPES[seed % 4], seed), axes, log=seed % 3 == 0)


@pytest.mark.parametrize("variant", [*VARIANTS, "composed_julia"])
def test_known_values(variant):
    def run(values, axis=-1, log=False):
        return gpukit.softmax(np.float32(values), axis, log=log, variant=variant)

    expected = [[0.1192, 0.0474], [0.8808, 0.9526]]
    np.testing.assert_allclose(run([[1, 2], [3, 5]], 0), expected, atol=1e-4)
    for offset in (0, -90_000):
        found = run(np.array([1000, 1001, 1002]) + offset)
        np.testing.assert_allclose(found, [0.0900, 0.2447, 0.6652], atol=1e-4)
    np.testing.assert_allclose(run([0, -200], log=True), [0, -200], atol=1e-6)
    np.testing.assert_array_equal(run([-np.inf] * 70_000 + [0, 0]), [0] * 70_000 + [0.5, 0.5])


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("path", PATHS)
def test_infinities_and_nan_stay_in_their_own_slice(tiny, path, log):
    masked = np.r_[np.full(PATHS[path].length - 2, -np.inf), 0, 0]
    poisoned = [(slice(None), -np.inf), (-1, np.nan), (0, np.inf)]
    for where, value in [(slice(None), masked), *poisoned]:
        x = normal(PATHS[path]) - 90_000
        x[1, where, -1] = value
        y = gpukit.softmax(x, 1, log=log)
        assert np.isnan(y).sum() == (0 if value is masked else x.shape[1])
        assert_close(y, reference.softmax(x, 1, log=log))


@pytest.mark.parametrize("path", PATHS)
def test_in_place_on_every_path(tiny, path):
    x = normal(PATHS[path])
    on_device = gpukit.to_device(x)
    assert gpukit.softmax(on_device, 1, out=on_device) is on_device
    assert_close(on_device.get(), reference.softmax(x, 1))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.paths
def test_a_misaligned_start_leaves_its_neighbours_alone(tiny, path):
    x = normal(PATHS[path], "float16")
    source = gpukit.to_device(np.r_[np.float16(7), x.ravel()])[1:].reshape(*x.shape)
    padded = gpukit.to_device(np.full(x.size + 12, 7, "float16"))
    gpukit.softmax(source, 1, out=padded[3:-9].reshape(*x.shape))
    found = padded.get()
    assert (found[:3] == 7).all() and (found[-9:] == 7).all()
    assert_close(found[3:-9].reshape(x.shape), reference.softmax(x, 1), "float16", 2)


@pytest.mark.parametrize("axis", [(0, 2), (2, 0), 1, (0, 1, 3), (), None])
@pytest.mark.paths
def test_sets_of_axes_and_an_axis_of_length_one(axis):
    check_both_ways(normal((3, 1, 4, 2)), axis)
    check_both_ways(normal((3, 5, 4, 2)), axis)


@pytest.mark.parametrize("variant", VARIANTS)
def test_more_slices_than_a_grids_second_dimension_holds(variant):
    x = normal((70_000, 3, 2))
    assert_close(gpukit.softmax(x, 1, variant=variant), reference.softmax(x, 1))


def test_the_bug_warns_and_takes_the_last_axis():
    x = normal((4, 6))
    with pytest.warns(RuntimeWarning, match="bug"):
        wrong = gpukit.softmax(x, 0, variant="ignores_axis")
    assert_close(wrong, reference.softmax(x, 1))


@pytest.mark.emulator
def test_cudnn_is_never_imitated():
    with pytest.raises(gpukit.UnavailableError, match="real GPU"):
        gpukit.softmax(normal(3), variant="cudnn")


def launch_every_kernel():
    shapes = [(9, 50_257, 1), (9, 1000, 1000), (2, 10**7, 1), (9, 10**5, 64), (9999, 1000, 1)]
    shapes += [(99, 800_001, 1), (1, 1, 1), (3, 16_384, 1024)]
    for dtype, shape in zip(DTYPES * 2, shapes, strict=False):
        x = gpukit.empty(shape, dtype)
        gpukit.softmax_backward(x, gpukit.softmax(x, 1), 1)
    for variant in ("composed", "composed_julia"):
        gpukit.softmax(gpukit.random((4, 5, 6), "bfloat16"), (0, 2), variant=variant)
