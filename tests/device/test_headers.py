"""What a Kernel takes of ordinary CUDA, and what it leaves to Module."""

import numpy as np
import pytest

import gpukit
from gpukit.device import source

ORDINARY = """
#include <assert.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <inttypes.h>
#include <algorithm>
#include <cfloat>
#include <climits>
#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>
__global__ void k(float* y, uint32_t n, std::int64_t m) {
  static_assert(std::is_same_v<uint8_t, unsigned char>);
  assert(n < INT_MAX && n < UINT32_MAX);
  y[0] = -INFINITY, y[1] = FLT_MAX, y[2] = M_PI, y[3] = std::sqrt(4.f) + __expf(0) + isnan(NAN);
  y[4] = std::numeric_limits<float>::lowest(), y[5] = std::max(1.f, fmaxf(n, m));
}"""
OWN = "typedef unsigned long long uint64_t; constexpr float INFINITY = 1; __global__ void k() {}"


def with_nvrtc(text):
    nvrtc = pytest.importorskip("gpukit.device.cuda.nvrtc")
    return nvrtc.compile_cubin(source.assemble(text, "k", {}), "sm_90")[1]


def test_the_standard_headers_and_constants():
    y, most = gpukit.empty(6), np.finfo("float32").max
    gpukit.Kernel(ORDINARY, "k")(y, 1, 2, grid=1, block=1)
    np.testing.assert_array_equal(y.get(), np.float32([-np.inf, most, np.pi, 4, -most, 2]))
    gpukit.Kernel(OWN, "k")(grid=1, block=1)


@pytest.mark.parametrize(
    "text",
    [
        ORDINARY,
        OWN,
        "__global__ void k(float* y, uint32_t n) { y[n] = INFINITY; }",
        """#include <mma.h>
        using namespace nvcuda::wmma;
        __global__ void k(half* a) { fragment<accumulator, 16, 16, 16, half> f; fill_fragment(f, *a); }""",  # noqa: E501
        """#include <cub/cub.cuh>
        __global__ void k(float* y) { *y = cub::BlockReduce<float, 64>().Sum(*y); }""",
        "#include <cooperative_groups.h>\n#include <cuda_bf16.h>\n#include <cuda_runtime.h>\n"
        "__global__ void k(nv_bfloat16*) { cooperative_groups::this_thread_block().sync(); }",
    ],
    ids=range(6),
)
@pytest.mark.slow
def test_nvrtc_takes_them(text):
    assert with_nvrtc(text).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    "text",
    [
        "__global__ void k() {}\nvoid launch() { k<<<1, 1>>>(); }",
        '#include "project/types.h"\n__global__ void k() {}',
        '__global__ void k() { asm volatile("wgmma.fence.sync.aligned;"); }',
    ],
)
def test_what_needs_nvcc_points_to_module(text):
    with pytest.raises(gpukit.CompileError, match=r"use gpukit\.Module"):
        with_nvrtc(text)


@pytest.mark.parametrize(
    "given",
    [{"options": ["--use_fast_math"]}, {"extra_cflags": ["-O3"]}, {"nvcc": "--fmad=false"}],
    ids=str,
)
def test_options_are_not_taken_for_a_define(given):
    with pytest.raises(TypeError, match=rf"{next(iter(given))}, use gpukit\.Module"):
        gpukit.Kernel(OWN, "k", **given)
    assert gpukit.Kernel(OWN, "k", LOW=-1, STEP="-OFFSET").defines == {"LOW": -1, "STEP": "-OFFSET"}


def test_vectors_and_halves_are_checked():
    text = """#include <cuda_fp16.h>
    __global__ void k(const float4* x, __half* y, __half by, const uint4*) {
      *y = __float2half(x->w * __half2float(by));
    }"""
    kernel, x = gpukit.Kernel(text, "k"), gpukit.to_device(np.float32([1, 2, 3, 4]))
    y = gpukit.empty(1, "float16")
    for by in (2.0, 2, np.float32(2), np.float16(2), np.float16(2).tobytes()):
        kernel(x, y, by, x, grid=1, block=1)
        assert y.get().tolist() == [8]
    with pytest.raises(TypeError, match="must fit float16"):
        kernel(x, y, 1e9, x, grid=1, block=1)
    for arguments in [(gpukit.empty(4, "float64"), y), (x, x), (x, gpukit.empty(1, "bfloat16"))]:
        with pytest.raises(TypeError, match="points to float"):
            kernel(*arguments, 2.0, x, grid=1, block=1)
