"""Living in one process with PyTorch, CuPy, streams and threads."""

import subprocess
import sys

import numpy as np
import pytest

import gpukit
from gpukit import reference
from gpukit.device import dlpack
from tests.helpers import DTYPES, assert_close, normal


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_dlpack_capsule_describes_the_same_memory(dtype):
    array = gpukit.to_device(normal((4, 6), dtype)).transpose((1, 0))

    class Exporter:
        def __dlpack__(self, stream):
            return dlpack.write(array)

    pointer, shape, found, strides, _ = dlpack.read(Exporter(), 0)
    assert (pointer, shape, found, tuple(strides)) == (array.ptr, (6, 4), dtype, array.strides)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_torch_tensors_in_and_out_without_a_copy(torch, dtype):
    from pycuda.gpuarray import GPUArray

    x = torch.randn(8, 300, device="cuda").to(getattr(torch, dtype)).T
    y = gpukit.softmax(x)
    wrapped = torch.from_dlpack(y)
    assert isinstance(y, GPUArray) and wrapped.data_ptr() == y.ptr
    torch.testing.assert_close(wrapped, x.softmax(-1))


@pytest.mark.gpu
def test_cupy_arrays_in_and_out_without_a_copy():
    cupy = pytest.importorskip("cupy")
    x = normal((8, 300))
    y = gpukit.softmax(cupy.asarray(x).T)
    assert cupy.asarray(y).data.ptr == y.ptr
    assert_close(cupy.asarray(y).get(), reference.softmax(x.T))


@pytest.mark.gpu
def test_a_call_is_queued_on_the_chosen_stream_and_does_not_wait(torch):
    side, x = torch.cuda.Stream(), torch.zeros(4, 8, device="cuda")
    with torch.cuda.stream(side), gpukit.stream(side):
        x[:, 0].fill_(1)
        gpukit.softmax(x)
        torch.cuda._sleep(10**9)
        x[:, 0].fill_(100)
        y = gpukit.softmax(x)
    assert not side.query()
    np.testing.assert_allclose(y.get()[:, 0], 1)


THREADED = """
import threading, numpy as np, gpukit
{before}
kept = []
def work():
    kept.append(gpukit.softmax(gpukit.to_device(np.zeros(4))))
    assert kept[-1].get().tolist() == [0.25] * 4
thread = threading.Thread(target=work)
thread.start(), thread.join()
{after}
thread = threading.Thread(target=work)
thread.start(), thread.join()
print(len(kept))
"""
TORCH = "import torch; assert torch.ones(3, device='cuda').sum().item() == 3"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", ""),
        ("", "work(); kept.pop()"),
        pytest.param(TORCH, "", marks=pytest.mark.gpu),
        pytest.param("", TORCH, marks=pytest.mark.gpu),
    ],
)
def test_a_second_thread_and_then_a_clean_exit(request, before, after):
    if TORCH in (before, after):
        request.getfixturevalue("torch")
    script = THREADED.format(before=before, after=after)
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (run.returncode, run.stdout, run.stderr) == (0, "2\n", "")
