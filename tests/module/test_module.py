"""On a GPU these build with nvcc. Elsewhere the emulator runs them, and nvcc builds a few."""

from pathlib import Path

import numpy as np
import pytest

import gpukit
from gpukit.device import doctor, timer
from gpukit.device.current import on_gpu
from gpukit.device.module import build
from tests.measure.conftest import FakeTimer


def module_of(folder, factor=2, **options):
    defines = {"FACTOR": factor}
    return gpukit.Module(
        folder / "ops.cu", include=[folder / "include"], defines=defines, **options
    )


@pytest.fixture(scope="module")
def project(tmp_path_factory, write_project):
    return write_project(tmp_path_factory.mktemp("mes sources"))


@pytest.fixture
def module(project):
    return module_of(project)


@pytest.fixture(params=["this device", pytest.param("nvcc", marks=pytest.mark.slow)])
def either(request, project):
    """Host code runs without a GPU, whichever compiler built it."""
    if request.param == "nvcc":
        request.getfixturevalue("nvcc")
    return module_of(project, arch="sm_90a" if request.param == "nvcc" else None)


def test_a_launcher_and_its_kernel_by_name(module):
    x, y = gpukit.to_device(np.arange(100, dtype="float32")), gpukit.empty(100)
    module.function("launch")(y, x, 100, None)
    assert y.get().tolist() == list(range(0, 200, 2))
    module.kernel("scale<float, 7>")(y, x, 100, grid=2, block=64, shared=256)
    assert y.get().tolist() == list(range(7, 207, 2))
    assert module.function("multiprocessors")() > 0


def test_kernels_share_the_files_variables(module):
    table, calls, y = module.symbol("table"), module.symbol("calls"), gpukit.empty(4)
    assert (table.shape, table.dtype, calls.dtype) == ((2, 4), "float32", "int32")
    table.set(np.arange(8, dtype="float32").reshape(2, 4))
    module.kernel("count")(grid=1, block=4)
    module.function("with_block")((2, 3))
    module.kernel("ops::look_up")(y, 0.5, grid=1, block=4)
    assert y.get().tolist() == [14.5, 15.5, 16.5, 17.5] and calls.get().tolist() == [10]
    module.function("set_table")(np.ones(8, "float32"))
    assert table.get().sum() == 8
    with pytest.raises(gpukit.CompileError, match="a calls of its own"):
        module.kernel("count_by<5>")


def test_a_template_that_is_asked_for_first_shares_them_too(module):
    count_by = module.kernel("count_by<5>")
    with pytest.raises(gpukit.CompileError, match="count_by"):
        module.kernel("count_by<float>")
    count_by(grid=1, block=1)
    assert module.symbol("calls").get().tolist() == [5]


def test_arguments_are_held_to_the_declaration(module):
    launch, x = module.function("launch"), gpukit.empty(4)
    for arguments, words in [
        ((x, x, 4), r"takes 4 arguments, not 3: real\* y, const real\* x, int n"),
        ((x, gpukit.empty(4, "float64"), 4, None), r"argument 2 .*real\* x.* float32"),
        ((x, x.get(), 4, None), "must be a device array"),
        ((x, x, 2**31, None), "must fit int32"),
        ((x, x, 4, x), "must be a CUDA stream"),
    ]:
        with pytest.raises(TypeError, match=words):
            launch(*arguments)
    with pytest.raises(TypeError, match="CPU alone"):
        module.function("total")(x, 4)


def test_a_cuda_error_is_raised_and_the_module_goes_on(module):
    with pytest.raises(gpukit.DeviceError, match=r"with_block.*CUDA says: invalid"):
        module.function("with_block")(2048)
    with pytest.raises(gpukit.DeviceError, match="called exit"):
        module.function("checked")(2048)
    module.function("checked")(3)
    assert module.symbol("calls").get().tolist() == [3]


def test_host_code(either):
    assert either.function("twice(double, const double&)")(1.5, 3) == 9
    assert either.function("total")(np.float32([1, 2, 4]), 3) == 7
    assert either.function("Text<1>::at")("abc", np.int32([2]).ctypes) == ord("d")
    for how, words in enumerate(["assertion failed: how != 0", "threw: too large", "called exit"]):
        with pytest.raises(gpukit.DeviceError, match=words):
            either.function("gives_up")(how)
    assert either.function("gives_up")(3) is None


def test_names_that_cannot_be_had_say_why(either):
    for method, name, error, words in [
        ("function", "lunch", ValueError, r"It has:\n  launch\(real\* y"),
        ("function", "twice", ValueError, r"twice\(int a\)\n  twice\(double a"),
        ("kernel", "scale", ValueError, r"scale<\.\.\.>\(T\* y"),
        ("function", "count", ValueError, "use module.kernel"),
        ("function", "main", ValueError, "no host function"),
        ("symbol", "tabel", ValueError, "It has:\n  table"),
        ("function", "count_of", TypeError, r"C\+\+ object"),
        ("function", "needs_data", gpukit.CompileError, "needs tile_size"),
        ("function", "needs_code", gpukit.CompileError, "needs elsewhere"),
        ("function", "needs_template", gpukit.CompileError, "needs far::scaled,"),
    ]:
        with pytest.raises(error, match=words):
            getattr(either, method)(name)


def test_versions_with_the_same_symbols_do_not_mix(project):
    calls = [module_of(project, factor).function("next") for factor in (2, 2, 10)]
    assert [each() for each in calls * 2] == [2, 2, 10, 4, 4, 20]


def test_a_build_is_kept_until_a_header_or_a_flag_changes(tmp_path, monkeypatch):
    (tmp_path / "value.h").write_text("#define VALUE 1\n")
    (tmp_path / "more.cu").write_text("int more() { return MORE; }")
    (tmp_path / "f.cu").write_text(
        '#include "value.h"\nint more();\nint f() { return VALUE + more(); }'
    )

    def function(more):
        paths = [tmp_path / "f.cu", tmp_path / "more.cu"]
        return gpukit.Module(paths, flags=f"-DMORE={more} --use_fast_math -std=c++14").function("f")

    first = function(10)
    assert (first(), function(20)()) == (11, 21)
    (tmp_path / "value.h").write_text("#define VALUE 2\n")
    assert first() == 12
    run = build.Nvcc.run
    monkeypatch.setattr(
        build.Nvcc, "run", lambda *words: pytest.fail("built") if "-o" in words else run(*words)
    )
    assert function(10)() == 12


@pytest.mark.parametrize("arch", [None, "sm_80"])
def test_a_compile_error_is_the_compilers_own(tmp_path, request, arch):
    if arch:
        request.getfixturevalue("nvcc")
    (tmp_path / "part.cuh").write_text("\n\nint f() { return oops; }\n")
    (tmp_path / "main.cu").write_text('#include "part.cuh"\n')
    with pytest.raises(gpukit.CompileError, match=r"part\.cuh.3.*oops") as raised:
        gpukit.Module(tmp_path / "main.cu", arch=arch).build()
    assert str(tmp_path) not in str(raised.value)


HOPPER = """
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cub/cub.cuh>
namespace cg = cooperative_groups;
__global__ void sums(const float* x, float* y) {
  using Reduce = cub::BlockReduce<float, 128>;
  __shared__ Reduce::TempStorage room;
  asm volatile("wgmma.fence.sync.aligned;");
  const float all = Reduce(room).Sum(x[threadIdx.x]);
  const auto warp = cg::tiled_partition<32>(cg::this_thread_block());
  const float some = cg::reduce(warp, x[threadIdx.x], cg::plus<float>());
  if (threadIdx.x == 0) y[0] = all, y[1] = some;
}
"""


@pytest.mark.slow
def test_cub_cooperative_groups_and_wgmma_build_without_a_gpu(tmp_path, nvcc):
    (tmp_path / "hopper.cu").write_text(HOPPER)
    assert gpukit.Module(tmp_path / "hopper.cu", flags=["-arch", "sm_90a"]).build().kernel("sums")


BLAS = """
#include <cublas_v2.h>
int add(cublasHandle_t handle, float* y, const float* x, int n) {
  const float one = 1;
  return cublasSaxpy(handle, n, &one, x, 1, y, 1);
}
"""


@pytest.mark.gpu
def test_hopper_and_cublas_on_a_gpu(tmp_path):
    (tmp_path / "blas.cu").write_text(BLAS)
    (tmp_path / "hopper.cu").write_text(HOPPER)
    x, y = (gpukit.to_device(np.ones(128, "float32")) for _ in range(2))
    library = Path(doctor.load(library="cublas"))  # the toolkit may have none of its own
    flags = [f"-Xcompiler=-idirafter,{library.parents[1]}/include", f"-L{library.parent}"]
    module = gpukit.Module(tmp_path / "blas.cu", flags=[*flags, f"-l:{library.name}"])
    assert module.function("add")(None, y, x, 128) == 0
    assert y.get().sum() == 256
    if gpukit.device.current.current().capability == (9, 0):
        gpukit.Module(tmp_path / "hopper.cu").kernel("sums")(x, y, grid=1, block=128)
        assert y.get()[:2].tolist() == [128, 32]


@pytest.fixture
def timed(monkeypatch):
    if not on_gpu():
        monkeypatch.setattr(timer, "timer", FakeTimer)


@pytest.mark.slow
def test_a_tuned_winner_is_forgotten_with_its_source(project, timed, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUKIT_CACHE", str(tmp_path / "cache"))
    x, y = gpukit.random(64), gpukit.empty(64)

    def cached(factor):
        launch = module_of(project, factor).function("launch")
        return gpukit.tune(lambda n: launch(y, x, n, None), {"n": [1, 64]}, check=None).cached

    assert [cached(factor) for factor in (2, 2, 10)] == [False, True, False]


def test_a_race_from_a_graph(project, timed):
    x, y = gpukit.random(1000), gpukit.empty(1000)
    works = {
        name: lambda f=module_of(project, factor).function("launch"): f(y, x, 1000, None) or y  # noqa: B008
        for name, factor in {"before": 2, "after": 2, "broken": 10}.items()
    }
    race = gpukit.race(works, check="before", graph=["after"], budget=0)
    assert [race[name].result for name in works] == ["right", "right", "wrong"]
