"""Streams, graphs, contexts and memory beside PyTorch, CuPy and PyCUDA, on a GPU."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpukit
from gpukit import reference
from gpukit.device.current import current
from tests.helpers import assert_close, normal

pytestmark = pytest.mark.gpu
X = normal((64, 300))
Y = reference.softmax(X)
STALL = gpukit.Kernel(
    "__global__ void stall() { for (auto t = clock64(); clock64() - t < 1e8;); }", "stall"
)


def stall():
    STALL(grid=1, block=1)


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def x():
    """With the kernels loaded, since loading one waits for every stream."""
    stall()
    gpukit.softmax(array := gpukit.to_device(X)).get()
    return array


def test_a_result_outlives_its_stream(cupy, x):
    for handle_only in (False, True):
        side = cupy.cuda.Stream(non_blocking=True)
        with gpukit.stream(side.ptr if handle_only else side):
            stall()
            y = gpukit.softmax(x)
        del side
        gc.collect()
        assert_close(y.get(), Y)


def test_a_tensor_is_read_after_its_stream_wrote_it_and_before_it_writes_again(torch, x):
    source, tensor = torch.from_numpy(X).cuda(), torch.zeros(X.shape, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        tensor.copy_(source)
        first = gpukit.softmax(tensor)
        stall()
        second = gpukit.softmax(tensor)
        tensor.zero_()
    assert_close(first.get(), Y), assert_close(second.get(), Y)


def test_out_written_on_another_stream_is_waited_for_by_every_library(torch, cupy, x):
    readers = [
        lambda y: y.get(),
        lambda y: (y + 0).get(),
        lambda y: gpukit.softmax(y.ravel()[:1]).get() * y.get(),
        lambda y: torch.from_dlpack(y).cpu().numpy(),
        lambda y: torch.as_tensor(y, device="cuda").cpu().numpy(),
        lambda y: cupy.asarray(y).get(),
        lambda y: np.from_dlpack(y, device="cpu"),
    ]
    for read in readers:
        y = gpukit.to_device(np.zeros_like(X))
        with gpukit.stream(cupy.cuda.Stream(non_blocking=True)):
            stall()
            gpukit.softmax(x, out=y)
        with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True):
            assert_close(read(y), Y)


@pytest.mark.parametrize("kept", [True, False])
def test_memory_is_not_reused_while_another_stream_reads_it(torch, x, kept, monkeypatch):
    from gpukit.device.cuda import memory

    monkeypatch.setattr(memory, "MAX_KEPT", memory.MAX_KEPT * kept)
    side, mine, lent = torch.cuda.Stream(), gpukit.to_device(X), gpukit.to_device(X)
    with torch.cuda.stream(side), gpukit.stream(side):
        torch.ones(1, device="cuda") * 1
        stall()
        y = gpukit.softmax(mine)
    with torch.cuda.stream(side):
        copied = torch.from_dlpack(lent) * 1
    del mine, lent
    others = [gpukit.to_device(np.zeros_like(X)) for _ in range(4)]
    side.synchronize()
    assert_close(y.get(), Y), assert_close(copied.cpu().numpy(), X)
    assert not any(each.get().any() for each in others)


def test_two_streams_read_one_array_at_once(torch, x):
    slow, quick = torch.cuda.Stream(), torch.cuda.Stream()
    for delay in (0, 2 * 10**9):
        with torch.cuda.stream(slow), gpukit.stream(slow):
            torch.cuda._sleep(delay)
            gpukit.softmax(x)
        with gpukit.stream(quick):
            gpukit.softmax(x)
        quick.synchronize()
    assert not slow.query()


def test_graphs_with_cupy_temporaries_keep_them_apart(cupy):
    a, b = cupy.asarray(X), cupy.asarray(2 * X)
    first, second = (
        gpukit.Graph(lambda v=v: (gpukit.softmax(v + 1), v * 2 + 1)[1]) for v in (a, b)
    )
    one, other = first(), second()
    others = [cupy.zeros_like(a) for _ in range(8)]
    first()
    assert_close(one.get(), 2 * X + 1), assert_close(other.get(), 4 * X + 1)
    assert not any(each.any() for each in others)


def test_a_graphs_result_taken_by_dlpack_is_not_given_away(torch, x):
    result = torch.from_dlpack(gpukit.Graph(lambda: gpukit.softmax(x))())
    gc.collect()
    others = [gpukit.Graph(lambda: gpukit.softmax(x, log=True))() for _ in range(3)]
    assert_close(result.cpu().numpy(), Y), assert_close(others[0].get(), np.log(Y))


def test_a_capture_that_fails_says_so_once_and_spoils_nothing(torch, x):
    leaf = torch.randn(8, device="cuda", requires_grad=True)
    loss = (leaf * leaf).sum()
    for work in (
        lambda: x + x,
        lambda: leaf.sum().item(),
        lambda: loss.backward(retain_graph=True),
    ):
        with pytest.raises(gpukit.DeviceError, match="cannot be captured"):
            gpukit.Graph(work)
        assert gpukit.bench(lambda: gpukit.softmax(x), graph=True, budget=0).status == "timed"
        assert torch.rand(4, device="cuda").sum().item() > 0
        torch.cuda.empty_cache()


def test_inside_pytorchs_capture_a_call_needs_its_stream(torch, x):
    tensor, graph = torch.zeros(X.shape, device="cuda"), torch.cuda.CUDAGraph()
    gpukit.matmul(tensor, tensor, transpose_b=True)
    with torch.cuda.graph(graph):
        with pytest.raises(gpukit.GpukitError, match=r"gpukit\.stream"):
            gpukit.softmax(tensor)
        with gpukit.stream(torch.cuda.current_stream()):
            y = gpukit.softmax(gpukit.softmax(tensor))
            square = gpukit.matmul(y, y, transpose_b=True)
    tensor.copy_(torch.from_numpy(X))
    graph.replay()
    expected = reference.softmax(Y)
    assert_close(square.get(), expected @ expected.T)


def test_the_protocols_copies_and_negative_strides(torch, cupy, x):
    assert_close(gpukit.softmax(cupy.asarray(X)[::-1, ::-1]).get(), Y[::-1, ::-1])
    copied = torch.utils.dlpack.from_dlpack(x.__dlpack__(copy=True))
    assert copied.data_ptr() != x.ptr and (copied.cpu().numpy() == X).all()
    with pytest.raises(BufferError):
        x.__dlpack__(dl_device=(2, 1))


@pytest.mark.xdist_group("large")
def test_memory_that_we_dropped_can_be_had_by_other_libraries(torch, cupy):
    most = int(0.55 * torch.cuda.mem_get_info()[0])
    for take in (
        lambda: torch.empty(most, dtype=torch.uint8, device="cuda"),
        lambda: cupy.empty(most, "uint8"),
    ):
        gpukit.empty(most, "uint8")
        assert take().shape == (most,)
        torch.cuda.empty_cache(), cupy.get_default_memory_pool().free_all_blocks()


def test_the_memory_of_arrays_that_died_in_a_cycle_is_sound_when_reused():
    cycle = [gpukit.empty(X.shape) for _ in range(8)]
    cycle.append(cycle)
    del cycle
    gc.collect()
    current().synchronize()
    arrays = [gpukit.to_device(X + n) for n in range(32)]
    assert all((array.get() == X + n).all() for n, array in enumerate(arrays))


def test_a_new_thread_can_begin_with_an_array_or_a_view(x):
    for first in (lambda: gpukit.empty((3, 1237)), lambda: x[5:18].reshape(-1)):
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(first).result().size in (3711, 3900)


SCRIPT = """
import numpy as np, gpukit
{before}
import pycuda.autoinit
from pycuda import compiler, gpuarray
text = "__global__ void f(float* y, float* x) {{ y[threadIdx.x] = 2 * x[threadIdx.x]; }}"
twice = compiler.SourceModule(text)
x = gpuarray.to_gpu(np.arange(64, dtype="float32"))
y, f = gpuarray.empty_like(x), twice.get_function("f")
works = {{"kernel": lambda: f(y, x, block=(64, 1, 1)) or y, "arithmetic": lambda: x + x}}
race = gpukit.race(works, check=gpukit.matches(2 * x.get()), budget=0, counters=False)
total = float(gpuarray.sum(gpukit.softmax(x)).get())
print(*(race[name].result for name in works), round(total, 3))
"""


@pytest.mark.parametrize("before", ["", "gpukit.softmax(np.ones(3))"])
def test_an_ordinary_pycuda_script_in_either_order(before):
    script = SCRIPT.format(before=before)
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (run.returncode, run.stdout, run.stderr) == (0, "right right 1.0\n", "")


LAUNCHERS = """#include <cublas_v2.h>
__global__ void twice(float* y, const float* x) { y[threadIdx.x] = 2 * x[threadIdx.x]; }
void launch(float* y, const float* x) { twice<<<1, 64>>>(y, x); }
void meddle(cublasHandle_t handle) {
  cublasSetMathMode(handle, CUBLAS_TF32_TENSOR_OP_MATH);
  cublasSetPointerMode(handle, CUBLAS_POINTER_MODE_DEVICE);
}"""


@pytest.mark.parametrize("flags", ["-lcublas", "-lcublas --default-stream per-thread"])
def test_a_launcher_without_a_stream_and_one_that_meddles_with_its_handle(tmp_path, flags, torch):
    (tmp_path / "launchers.cu").write_text(LAUNCHERS)
    module = gpukit.Module(tmp_path / "launchers.cu", flags=flags)
    launch, x, y = module.function("launch"), gpukit.to_device(X[0, :64] * 0), gpukit.empty(64)
    given = gpukit.to_device(X[0, :64])
    launch(y, x)
    with gpukit.stream(torch.cuda.Stream()):
        stall()
        gpukit.softmax(given, out=x)
        launch(y, x)
        assert_close(y.get(), 2 * reference.softmax(X[0, :64]))
    with pytest.raises(gpukit.GpukitError, match="cannot be captured"):
        gpukit.Graph(lambda: launch(y, x))

    module.function("meddle")(None)
    a = normal((256, 256))
    assert np.abs(gpukit.matmul(a, a) - a.astype(float) @ a).max() < 1e-3


def test_a_graph_of_dropout_gets_new_masks_and_keeps_a_tensor_whose_name_is_rebound(torch):
    x = torch.ones(4096, device="cuda")
    graph = gpukit.Graph(lambda: torch.nn.functional.dropout(x))
    x = None
    others = [torch.full((4096,), 7.0, device="cuda") for _ in range(50)]
    first, second = graph().clone(), graph().clone()
    assert set(first.tolist()) == {0, 2} and not torch.equal(first, second) and others
