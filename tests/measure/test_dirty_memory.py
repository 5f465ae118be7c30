"""Kernels that lean on what memory held or on the order of threads, and ones that write astray."""

import functools

import numpy as np
import pytest

import gpukit
from gpukit.measure.race import verify
from tests.helpers import normal

N = 1000
HOST = normal(N) + 5
SOURCE = """
__global__ void twice(const float* x, float* y, int n, int stray) {
  const int i = blockIdx.x * 256 + threadIdx.x;
  if (i < n) y[i] = 2 * x[i];
  if (i == 0 && stray) y[stray] = 0;
}
__global__ void copy(const float* x, float* y, int n) {
  const int i = blockIdx.x * 256 + threadIdx.x;
  if (i < n) y[i] = x[i];
}
__global__ void total(const float* x, float* y, int cleared) {
  __shared__ float parts[256];
  if (threadIdx.x < 200) parts[threadIdx.x] = x[threadIdx.x];
  else if (cleared) parts[threadIdx.x] = 0;
  __syncthreads();
  float sum = 0;
  for (int i = 0; i < 256; ++i) sum += parts[i];
  if (threadIdx.x == 0) *y = sum;
}
__global__ void broadcast(const float* x, float* y, int waits) {
  __shared__ float first;
  if (threadIdx.x == 0) first = x[0];
  if (waits) __syncthreads();
  y[threadIdx.x] = first * x[threadIdx.x];
}
__global__ void histogram(const float* x, float* y, int atomic) {
  if (threadIdx.x < 16) y[threadIdx.x] = 0;
  __syncthreads();
  if (atomic) atomicAdd(&y[int(x[threadIdx.x])], 1.0f);
  else y[int(x[threadIdx.x])] += 1;
}
"""
KERNELS = {name: gpukit.Kernel(SOURCE, name) for name in ("twice", "copy")}


def outcome(work, expected, **options):
    return verify(gpukit.Trial({"work": work}, gpukit.matches(expected), **options))[0]["work"]


def twice(x, y, stray=0, n=N):
    KERNELS["twice"](x, y, n, stray, grid=4, block=256)
    return y


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("total", HOST[:200].sum(keepdims=True)),
        ("broadcast", HOST[0] * HOST[:256]),
        ("histogram", np.bincount(HOST[:256].astype(int), minlength=16)),
    ],
)
def test_old_shared_memory_a_lost_barrier_and_a_lost_update(name, expected):
    kernel, x = gpukit.Kernel(SOURCE, name), gpukit.to_device(HOST)
    y = gpukit.empty(expected.size)
    for sound, result in ((1, "right"), (0, "wrong")):
        found = outcome(lambda sound=sound: kernel(x, y, sound, grid=1, block=256) or y, expected)
        assert found.result == result


@pytest.mark.emulator
def test_the_emulator_varies_the_order_of_blocks_unless_they_wait_for_each_other():
    source = """__global__ void scan(const float* x, VOLATILE float* y) {
      WAIT; y[blockIdx.x] = x[blockIdx.x] + (blockIdx.x ? y[blockIdx.x - 1] : 0); }"""
    waiting = "while (blockIdx.x && y[blockIdx.x - 1] != y[blockIdx.x - 1]) {}"
    x = gpukit.to_device(HOST)
    for words, result in ((("", ""), "wrong"), (("volatile", waiting), "right")):
        kernel = gpukit.Kernel(
            source.replace("VOLATILE", words[0]).replace("WAIT", words[1]), "scan"
        )

        def work(kernel=kernel):
            return kernel(x, y := gpukit.empty(8), grid=8, block=1) or y

        assert outcome(work, HOST[:8].cumsum()).result == result


@pytest.mark.parametrize("output", ["lasting", "fresh", "a slice", "a slice in args"])
@pytest.mark.parametrize("stray", [0, -1, N, N + 23])
def test_a_stray_write_is_wrong(output, stray):
    # The stray write is a zero. Only in its own copy can gpukit see that among zeros.
    around = np.full(2 * N, output == "a slice", "float32")
    x, whole = gpukit.to_device(HOST), gpukit.to_device(around)
    y = whole[100 : 100 + N] if "a slice" in output else gpukit.empty(N)
    if output == "a slice in args":
        found = outcome(lambda x, y: twice(x, y, stray), 2 * HOST, args=(x, y))
    else:
        found = outcome(
            lambda: twice(x, gpukit.empty(N) if output == "fresh" else y, stray), 2 * HOST
        )
    if not stray:
        assert found.result == "right" and (whole.get()[100 + N :] == around[0]).all()
    elif found.result != "failed":  # The emulator stops at the end of an allocation.
        assert found.result == "wrong" and found.reason == "stray_write"
        assert ("before" if stray < 0 else "behind") in found.note
    else:
        assert stray > 0 and "a slice" not in output and "illegal memory access" in found.note


def test_slices_of_one_array_may_all_be_written():
    x, whole = gpukit.to_device(HOST), gpukit.empty(2 * N)
    first, second = whole[:N], whole[N:]
    assert outcome(lambda: twice(twice(x, first), second), 4 * HOST).result == "right"


@pytest.fixture(params=["gpukit", "torch", "cupy", "pycuda"])
def library(request):
    """Return that library's way to make an empty array."""
    if request.param == "torch":
        torch = request.getfixturevalue("torch")
        return lambda: torch.empty(N, device="cuda")
    if request.param == "cupy":
        cupy = pytest.importorskip("cupy")
        return lambda: cupy.empty(N, "float32")
    if request.param == "pycuda":
        return lambda: pytest.importorskip("pycuda.gpuarray").empty(N, "float32")
    return lambda: gpukit.empty(N)


@pytest.mark.gpu
@pytest.mark.parametrize("fresh", [False, True])
def test_a_copy_that_lost_its_bound(library, fresh, request):
    if fresh and "pycuda" in request.node.name:
        pytest.skip("the driver's own allocations are watched only if they last")
    x, y = twice(gpukit.to_device(HOST / 2), library()), None if fresh else library()
    for n, result in ((N, "right"), (1024, "wrong")):

        def work(n=n):
            return KERNELS["copy"](x, out := library() if fresh else y, n, grid=4, block=256) or out

        found = outcome(work, HOST)
        assert found.result == result and (n == N or "24 elements behind" in found.note)


@pytest.mark.gpu
def test_half_written_scratch_and_a_nested_output(library, request):
    # The driver's free memory cannot be poisoned: only other inputs show an old answer in it.
    refusals = ("wrong", "unchecked") if "pycuda" in request.node.name else ("wrong",)
    x = gpukit.to_device(HOST)
    works = {
        "scratch": lambda n, x: twice(twice(x, library(), n=n), gpukit.empty(N)),
        "nested": lambda n, x: (twice(x, library()), (x.get(), twice(x, library(), n=n))),
    }
    for work in works.values():
        both = {str(n): functools.partial(work, n) for n in (N, 500)}
        found = verify(gpukit.Trial(both, str(N), args=(x,)))[0]
        assert found[str(N)].result == "right"
        assert found["500"].result in refusals


@pytest.mark.gpu
@pytest.mark.parametrize("fresh", [False, True])
def test_an_output_from_mem_alloc(fresh):
    from pycuda import compiler, driver

    gpukit.empty(1)
    text = "__global__ void f(float* y, float* x, int n) { int i = threadIdx.x; if (i < n) y[i] = 2 * x[i]; }"  # noqa: E501
    kernel = compiler.SourceModule(text).get_function("f")
    x, lasting = gpukit.to_device(HOST), driver.to_device(2 * HOST)

    def run(n, x):
        kernel(y := driver.mem_alloc(4 * N) if fresh else lasting, x, np.int32(n), block=(N, 1, 1))
        return driver.from_device_like(y, HOST)

    works = {str(n): functools.partial(run, n) for n in (N, 500)}
    outputs = None if fresh else [lasting]
    found = verify(gpukit.Trial(works, gpukit.matches(2 * HOST), args=(x,), outputs=outputs))[0]
    assert [found[name].result for name in works] == ["right", "wrong"]


@pytest.mark.gpu
def test_one_that_switches_tf32_on_is_named_and_harms_nobody(torch):
    a = torch.randn(512, 512, device="cuda")

    def switches():
        torch.backends.cuda.matmul.allow_tf32 = True
        return a @ a

    works = {"switches": switches, "innocent": lambda: a @ a}
    found = gpukit.race(
        works, check=gpukit.matches(lambda: a.double() @ a.double()), counters=False
    )
    assert found["innocent"].result == "right" and not torch.backends.cuda.matmul.allow_tf32
    assert "switches PyTorch's" in found["switches"].note


@pytest.mark.gpu
def test_a_lazily_conjugated_tensor_is_judged_by_its_values(torch):
    z = torch.randn(N, dtype=torch.complex64, device="cuda")
    works = {"plain": lambda: 2 * z, "lazy": lambda: (2 * z).conj()}
    for check, results in (("plain", ["right", "wrong"]), ("lazy", ["wrong", "right"])):
        found = verify(gpukit.Trial(works, check))[0]
        assert [found[name].result for name in works] == results
