import itertools

import numpy as np
import pytest

import gpukit
from tests.helpers import DTYPES, assert_close, normal


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_transposition(dtype):
    a, b = normal((5, 300), dtype), normal((300, 7), dtype, seed=1)
    for flip_a, flip_b in itertools.product([False, True], repeat=2):
        found = gpukit.matmul(
            a.T if flip_a else a, b.T if flip_b else b, transpose_a=flip_a, transpose_b=flip_b
        )
        # One rounding for halves, and too tight for TF32.
        assert_close(found, a.astype(float) @ b.astype(float), dtype, slack=0.5)


def test_leading_axes_are_rows_and_add_adds_to_any_out():
    a, b, start = normal((2, 3, 4)), normal((4, 4), seed=1), normal((2, 3, 4), seed=2)
    assert_close(gpukit.matmul(a, a, transpose_a=True), np.einsum("abi,abj->ij", a, a, dtype=float))
    for out in (start.copy(), gpukit.to_device(start), gpukit.to_device(start.T).transpose()):
        gpukit.matmul(a, b, out=out, add=True)
        assert_close(out if isinstance(out, np.ndarray) else out.get(), start + a @ b.astype(float))
    same = gpukit.to_device(a)
    gpukit.matmul(same, b, out=same, add=True)
    assert_close(same.get(), a + a @ b.astype(float))
    assert not gpukit.matmul(a[..., :0], b[:0]).any()


@pytest.mark.gpu
@pytest.mark.parametrize("transpose_b", [False, True])
@pytest.mark.parametrize("transpose_a", [False, True])
def test_a_deep_product_of_halves_keeps_its_last_terms(transpose_a, transpose_b):
    """At the first depth, cuBLAS 13.1 by itself drops six terms on an H100."""
    for depth in (41_990, 41_992, 8_200, 16_392, 5_761):
        a, b = np.zeros((512, depth), "float16"), normal((depth, 128), "float16").round()
        a[:, [0, -129, -3, -1]] = normal((512, 4)).round()
        given = a.T if transpose_a else a, b.T if transpose_b else b
        found = gpukit.matmul(*given, transpose_a=transpose_a, transpose_b=transpose_b)
        np.testing.assert_array_equal(found, a.astype("float32") @ b.astype("float32"))


def test_bad_arguments_are_named():
    a = normal((3, 4))
    for arguments, options, name in [
        ((a, a), {}, "b"),
        ((a[0], a), {}, "a"),
        ((a, a.T), {"add": True}, "add"),
    ]:
        with pytest.raises(ValueError, match=f"^{name} "):
            gpukit.matmul(*arguments, **options)
