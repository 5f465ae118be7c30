import os
import subprocess
import sys

import numpy as np
import pytest

import gpukit
from gpukit.device import doctor, source

SCALE = """
extern "C" __global__ void scale(const float* x, float* y, char tag, double factor, long long n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = factor * x[i] + OFFSET + tag;
}
"""


def scaled(kernel, factor=2):
    x, y = gpukit.to_device(np.float32([1, 2, 3])), gpukit.empty(3)
    kernel(x, y, 0, factor, 3, grid=2, block=2)
    return y.get().tolist()


def test_plain_numbers_and_defines():
    assert scaled(gpukit.Kernel(SCALE, "scale", OFFSET=10), np.float32(0.5)) == [10.5, 11, 11.5]


def test_a_template_with_dynamic_shared_memory_and_atomics():
    text = """
    template <int STEP> __global__ void total(int* sum) {
      extern __shared__ int values[];
      values[threadIdx.x] = threadIdx.x * STEP;
      __syncthreads();
      atomicAdd(sum, __shfl_down_sync(0xffffffff, values[63 - threadIdx.x], 0));
    }"""
    total = gpukit.to_device(np.int32([0]))
    gpukit.Kernel(text, "total<2>")(total, grid=3, block=64, shared=256)
    assert total.get().tolist() == [3 * 63 * 64]


def test_an_edit_to_a_file_or_its_header_takes_effect_at_the_next_call(tmp_path):
    folder = tmp_path / "mes données"
    folder.mkdir()
    header = folder / "offset.cuh"
    (folder / "scale.cu").write_text('\ufeff#include "offset.cuh"\r\n' + SCALE)
    kernel = gpukit.Kernel(folder / "scale.cu", "scale")
    for offset in (0, 100):
        header.write_text(f"#pragma once\n#define OFFSET {offset}\n")
        os.utime(header, (offset, offset))
        assert scaled(kernel) == [offset + 2, offset + 4, offset + 6]


@pytest.mark.parametrize("compiler", ["device", "nvrtc"])
@pytest.mark.parametrize(("header", "place"), [("\n\noops;", r"part\.cuh.3"), ("", r"main\.cu.5")])
def test_a_compile_error_points_at_file_and_line(tmp_path, compiler, header, place):
    (tmp_path / "part.cuh").write_text(header)
    (tmp_path / "main.cu").write_text('#include "part.cuh"\n' + SCALE)
    with pytest.raises(gpukit.CompileError, match=place):
        if compiler == "nvrtc":
            nvrtc = pytest.importorskip("gpukit.device.cuda.nvrtc")
            nvrtc.compile_cubin(source.assemble(tmp_path / "main.cu", "scale", {}), "sm_90")
        else:
            scaled(gpukit.Kernel(tmp_path / "main.cu", "scale"))


def test_the_disk_cache_spares_the_compiler_and_survives_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUKIT_CACHE", str(tmp_path))
    text, builds = source.assemble(SCALE, "scale", {}), []

    def fetch():
        return source.compiled(text, "compiler", lambda: builds.append(1) or b"binary")

    assert fetch() == fetch() == b"binary" and len(builds) == 1
    (path,) = (tmp_path / "kernels").iterdir()
    path.write_bytes(path.read_bytes()[:-5])
    assert fetch() == b"binary" and len(builds) == 2


def test_bad_launches_are_refused():
    kernel, x = gpukit.Kernel(SCALE, "scale", OFFSET=10), gpukit.empty(4)
    for arguments, sizes, error, words in [
        ((x, x, 0, 1), {}, TypeError, "takes 5 arguments"),
        ((x.get(), x, 0, 1, 4), {}, TypeError, "argument 1 .* device array"),
        ((x, gpukit.empty(4, "float64"), 0, 1, 4), {}, TypeError, "argument 2 .* float32"),
        ((x[::2], x, 0, 1, 2), {}, ValueError, "contiguous"),
        ((x, x, 0, 1, 4.5), {}, TypeError, "argument 5 .* int64"),
        ((x, x, 0, 1, 4), {"grid": (1, 70_000)}, ValueError, "grid"),
        ((x, x, 0, 1, 4), {"grid": 1.5}, TypeError, "grid"),
        ((x, x, 0, 1, 4), {"block": (64, 64)}, ValueError, "1024"),
        ((x, x, 0, 1, 4), {"shared": 10**7}, gpukit.DeviceError, "scale"),
    ]:
        with pytest.raises(error, match=words):
            kernel(*arguments, **{"grid": 1, "block": 4} | sizes)
    with pytest.raises(FileNotFoundError, match=r"nowhere\.cu"):
        gpukit.Kernel("nowhere.cu", "scale")


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("x[4 + threadIdx.x] = 1;", "illegal memory access"),
        ("x[0] = ((float4*)(x + 1))->x;", "misaligned"),
        ("__shared__ float s[4]; s[threadIdx.x] = 1;", "outside a fixed-size array"),
        ("if (threadIdx.x) __syncthreads(); else __syncwarp();", "never reach"),
    ],
)
def test_the_emulator_turns_faults_into_errors(body, fault):
    kernel = gpukit.Kernel(f"__global__ void faulty(float* x) {{ {body} }}", "faulty")
    with pytest.raises(gpukit.DeviceError, match=f"faulty.*{fault}"):
        kernel(gpukit.empty(4), grid=1, block=8)
    assert gpukit.softmax([0.0, 0.0]).tolist() == [0.5, 0.5]


@pytest.mark.emulator
def test_the_emulator_rounds_halves_as_numpy_does():
    text = """#include "common/numbers.cuh"
    __global__ void round_trip(float* x) { float& v = x[blockIdx.x * 64 + threadIdx.x]; v = widen(narrow(v)); }"""  # noqa: E501
    halves = np.arange(0, 2**16, 16, dtype=np.uint16).view("float16")
    with np.errstate(all="ignore"):
        x = np.float32(halves) * np.float32([[1], [1 + 2**-11], [1 + 3 * 2**-11], [1.03]])
        for name, dtype in [("Half", "float16"), ("BFloat", "bfloat16")]:
            on_device = gpukit.to_device(x)
            gpukit.Kernel(text, "round_trip", T=name)(on_device, grid=x.size // 64, block=64)
            np.testing.assert_array_equal(on_device.get(), x.astype(dtype).astype("float32"))


def python(script, **environment):
    command = [sys.executable, "-c", script]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_without_a_gpu_nothing_falls_back():
    run = python("import gpukit; gpukit.softmax([1.0])", GPUKIT_DEVICE="", CUDA_VISIBLE_DEVICES="")
    assert "NoGPUError" in run.stderr and "GPUKIT_DEVICE=emulator" in run.stderr


def test_a_gpu_without_a_toolkit_says_what_to_install_and_how_to_read_the_record(monkeypatch):
    monkeypatch.setattr(doctor, "_hardware", lambda: [doctor.Diagnosis("GPU", True, "a GPU")])
    monkeypatch.setattr(doctor, "_installed", lambda package: None)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(gpukit.NoGPUError, match=r"Install the CUDA toolkit.*--source recorded"):
        doctor.require_gpu()


def test_a_notebook_does_not_load_the_libraries_that_run_notebooks():
    heavy = "{'nbformat', 'nbconvert', 'papermill'}"
    run = python(f"import sys; from gpukit import Experiment; print({heavy} & set(sys.modules))")
    assert run.stdout == "set()\n"


def test_the_operations_wait_for_no_heavy_library():
    heavy = "{'pycuda', 'matplotlib', 'pandas', 'pydantic'}"
    run = python(f"import sys; from gpukit import layernorm; print({heavy} & set(sys.modules))")
    assert run.stdout == "set()\n"


@pytest.mark.gpu
def test_a_fault_on_the_gpu_names_the_kernel_and_says_to_restart():
    script = """
import gpukit
x = gpukit.empty(4)
gpukit.Kernel("__global__ void stray(float* x) { x[1LL << 40] = 1; }", "stray")(x, grid=1, block=1)
x.get()
"""
    message = python(script).stderr
    assert "latest first: stray" in message and "restart" in message


@pytest.mark.emulator
def test_the_emulator_notices_a_write_just_past_the_end():
    kernel = gpukit.Kernel("__global__ void fill(float* y) { y[threadIdx.x] = 1; }", "fill")
    with pytest.raises(gpukit.DeviceError, match="past the end"):
        kernel(gpukit.empty(3), grid=1, block=4)


@pytest.mark.parametrize("name", ["norm", "rhypot"])
@pytest.mark.parametrize("header", ["", "#include <cmath>\n#include <cstdint>\n"])
def test_a_kernel_may_have_the_name_of_a_function_of_cudas(name, header):
    text = f"{header}__global__ void {name}(float* y) {{ y[threadIdx.x] = 7; }}"
    gpukit.Kernel(text, name)(y := gpukit.empty(4), grid=1, block=4)
    assert (y.get() == 7).all()
    nvrtc = pytest.importorskip("gpukit.device.cuda.nvrtc")
    symbol, _ = nvrtc.compile_cubin(source.assemble(text, name, {}), "sm_90")
    assert symbol == f"_Z{len(name)}{name}Pf"


@pytest.mark.parametrize("name", ["third", "norm"])
def test_a_wrong_name_gets_one_line_with_the_names_found(name):
    text = """// __global__ void old(int)
    __global__ void __launch_bounds__(64) first(int) {}
    template <int N> __global__ void second(int) {}"""
    with pytest.raises(
        gpukit.CompileError, match=rf"^\S+ has no kernel called {name}. It has: first, second.$"
    ):
        gpukit.Kernel(text, name).resources()
