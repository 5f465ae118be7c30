"""Sizes that only a GPU can hold, on the plans that its real limits give."""

import pytest

import gpukit
from gpukit.device.current import current
from gpukit.ladders import layernorm, lstm, maxout, softmax
from gpukit.measure.race import verify

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("large")]


def assert_right(build, *arguments, **options):
    try:
        timings = verify(build(*arguments, **options))[0].timings
    except gpukit.OutOfMemoryError as error:
        pytest.skip(str(error))
    finally:
        current().make_room()
    for name, timing in timings.items():
        if timing.status == "skipped":
            pytest.skip(timing.note)
        assert timing.status == "checked", f"{name}: {timing}"


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((2**21 + 3, 1024), 1, "bfloat16"),  # these three have more than 2^31 elements
        ((33, 1000, 2**16), 1, "bfloat16"),
        ((8193, 2**18), 1, "bfloat16"),
        ((3, 10_000_019), 1, "float32"),
        ((512, 50_257), 1, "float16"),
        ((64, 300_000), 1, "float32"),
        ((64, 100_000), 1, "float64"),
        ((4096, 4096), 0, "float32"),
        ((100_000, 300), 0, "float32"),
    ],
)
def test_softmax(shape, axis, dtype, direction):
    assert_right(
        softmax.trial, ["tuned", "composed", "composed_julia"], shape, axis, dtype, direction
    )


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_maxout_past_2_to_the_31(direction):
    assert_right(maxout.trial, ["tuned", "per_output"], 2**20 + 1, 1024, 2, "float16", direction)


@pytest.mark.parametrize(
    ("rows", "length", "dtype"),
    [(8192, 327_680, "bfloat16"), (64, 327_680, "float32"), (3, 10_000_019, "float32")],
)
def test_layernorm(rows, length, dtype):
    assert_right(layernorm.trial, ["tuned", "cap 512"], rows, length, dtype)


@pytest.mark.parametrize(
    ("rows", "length", "dtype"),
    [
        (1000, 8192, "float32"),
        (3000, 4096, "bfloat16"),
        (64, 81_920, "float32"),
        (10**6, 6, "float64"),
        (30_001, 768, "bfloat16"),
        (10_001, 2690, "float16"),
        (9001, 1280, "float32"),
        (9001, 640, "float64"),
    ],
)
def test_layernorm_backward(rows, length, dtype):
    assert_right(layernorm.trial, ["tuned"], rows, length, dtype, direction="backward")


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
@pytest.mark.parametrize(("batch", "hidden"), [(16, 128), (64, 256), (61, 500), (256, 1024)])
def test_lstm(batch, hidden, dtype):
    assert_right(lstm.trial, ["tuned", "checkpoint"], 6, batch, hidden, dtype)
