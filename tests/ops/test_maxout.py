import numpy as np
import pytest

import gpukit
from gpukit import reference
from tests.helpers import DTYPES, normal

VARIANTS = ["tuned", "per_row", "per_output"]


def check_both_ways(x, variant="tuned"):
    best, which = gpukit.maxout(x, variant=variant)
    expected = reference.maxout(x)
    assert (best.dtype, which.dtype) == (x.dtype, np.int32)
    np.testing.assert_array_equal(which, expected.which)
    np.testing.assert_array_equal(best.astype(float), expected.best)
    selected = np.take_along_axis(x, which[..., None], -1)[..., 0]
    np.testing.assert_array_equal(selected.astype(float), expected.best)

    dy, dirty = normal(best.shape, x.dtype, seed=1), gpukit.to_device(np.ones_like(x))
    gpukit.maxout_backward(dy, which, x.shape[-1], variant=variant, out=dirty)
    gradient = reference.maxout_backward(dy, which, x.shape[-1])
    np.testing.assert_array_equal(dirty.get().astype(float), gradient)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape", [(7, 9, 3), (60, 200, 3), (1001, 6, 2), (5, 3, 40), (3, 2, 4099), (1, 20_001)]
)
@pytest.mark.paths
def test_tuned_with_few_and_many_pieces(tiny, shape, dtype):
    check_both_ways(normal(shape, dtype).round(1))  # rounding makes ties


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("variant", VARIANTS[1:])
@pytest.mark.paths
def test_the_discussions_variants(variant, dtype):
    for shape in [(7, 9, 3), (17_000, 2, 2), (5,)]:  # the second has more rows than threads
        check_both_ways(normal(shape, dtype).round(1), variant)


@pytest.mark.parametrize("shape", [(3001, 3), (9, 41), (1, 30_001)])
@pytest.mark.paths
def test_a_misaligned_start(tiny, shape):
    x = normal(shape, "float16")
    best, which = gpukit.maxout(
        gpukit.to_device(np.r_[np.float16(9), x.ravel()])[1:].reshape(*shape)
    )
    np.testing.assert_array_equal(which.get(), x.argmax(-1))
    np.testing.assert_array_equal(best.get(), x.max(-1))


@pytest.mark.parametrize("shape", [(2, 5003), (4, 9001), (1, 30_001)])
@pytest.mark.paths
def test_the_ends_of_an_array_that_takes_several_rounds_of_loads(tiny, shape):
    for place in (0, 7, -8, -1):
        x = normal(shape, "float16")
        x[:, place] = 9
        assert (gpukit.maxout(x).which == place % shape[1]).all()


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_and_dtypes(seed):
    rng = np.random.default_rng(seed)
    shape = [int(2 ** rng.uniform(0, 5)) for _ in range(rng.integers(1, 4))]
    check_both_ways(normal(shape, DTYPES[seed % 4], seed))


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_first_piece_wins_a_tie(variant):
    assert gpukit.maxout(np.float32([2, 7, 7]), variant=variant) == (7, 1)
    assert gpukit.maxout(np.float32([-np.inf, -np.inf]), variant=variant) == (-np.inf, 0)


@pytest.mark.parametrize("pieces", [3, 40, 4099])
def test_the_first_nan_wins(tiny, pieces):
    x = normal((4, pieces))
    x[0, 1] = x[1, 1:] = x[2, -1] = np.nan
    x[3] = -np.inf
    best, which = gpukit.maxout(x)
    assert which.tolist() == [1, 1, pieces - 1, 0]
    np.testing.assert_array_equal(best, [np.nan, np.nan, np.nan, -np.inf])


@pytest.mark.parametrize("variant", VARIANTS[1:])
def test_the_discussions_variants_skip_a_nan(variant):
    assert gpukit.maxout(np.float32([1, np.nan, 3]), variant=variant) == (3, 2)


@pytest.mark.parametrize("variant", VARIANTS)
def test_which_out_of_range(variant):
    dy, which = np.float32([1, np.nan, 3]), np.int32([-1, 0, 2**30])
    with pytest.raises(ValueError, match="which"):
        gpukit.maxout_backward(dy, which, 2, variant=variant)
    dx = gpukit.maxout_backward(dy, gpukit.to_device(which), 2, variant=variant)
    np.testing.assert_array_equal(dx.get(), [[0, 0], [np.nan, 0], [0, 0]])


def launch_every_kernel():
    for variant, pieces in [("per_row", 3), ("per_output", 3), ("tuned", 3), ("tuned", 100)]:
        best, which = gpukit.maxout(gpukit.empty((10**6, pieces), "float16"), variant=variant)
        gpukit.maxout_backward(best, which, pieces, variant=variant)
