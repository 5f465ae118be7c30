import subprocess
import sys
import time
import warnings

import numpy as np
import pytest

import gpukit
from gpukit.device import timer
from gpukit.device.current import current
from gpukit.measure.tools.counters import _warn_once

pytestmark = [pytest.mark.gpu, pytest.mark.alone]
N = 2**24
SOURCE = """
__global__ void add_one(float* x) {
  __shared__ float tile[256];
  tile[threadIdx.x] = x[blockIdx.x * 256 + threadIdx.x];
  __syncthreads();
  x[blockIdx.x * 256 + threadIdx.x] = tile[threadIdx.x ^ 1] + 1;
}"""


def adding(x):
    kernel = gpukit.Kernel(SOURCE, "add_one")
    return lambda: kernel(x, grid=x.size // 256, block=256) or x


@pytest.fixture
def allowed():
    """Skips where the machine keeps its counters, or another process holds the GPU."""
    if timer.conditions_if_shared():
        pytest.skip("needs the GPU to itself")
    try:
        current().count(lambda: None, adding(gpukit.random(256)), 1)
    except gpukit.UnavailableError as why:
        pytest.skip(str(why))


def test_counts_are_exact_and_inputs_come_out_unchanged(allowed):
    x = gpukit.random(N)
    before = x.get()
    (row,) = gpukit.counters(adding(x), inputs=[x]).to_dict("records")
    np.testing.assert_array_equal(x.get(), before)
    assert (row["grid"], row["block"], row["shared_bytes"]) == ((N // 256, 1, 1), (256, 1, 1), 1024)
    assert row["load_sectors"] == row["store_sectors"] == N // 8 and row["sectors_per_load"] == 4
    assert row["dram_read_bytes"] == pytest.approx(x.nbytes, rel=0.05)


def test_counters_see_the_cache_that_the_samples_did(allowed):
    x = gpukit.random(2**20)
    cold, warm = (
        gpukit.counters(adding(x), cold=each).dram_read_bytes[0] for each in (True, False)
    )
    assert cold > 0.95 * x.nbytes and warm < x.nbytes / 4


def test_the_kernels_of_every_library_are_recorded(allowed, torch):
    cupy, tensor = pytest.importorskip("cupy"), torch.ones(N, device="cuda")
    array = cupy.ones(N, "float32")
    works = {"torch": lambda: (tensor.cos(), tensor.cos()), "cupy": lambda: cupy.sin(array)}
    race = gpukit.race(works | {"ours": lambda: gpukit.softmax(tensor.view(-1, 256))}, budget=0)
    assert not race["torch"].counted and len(race.counters()) == 3
    for name, word, calls in [("torch", "cos", 2), ("cupy", "sin", 1), ("ours", "softmax", 1)]:
        (kernel,) = race[name].kernels
        assert word in kernel.name and kernel.calls == calls and kernel.registers > 0
        assert kernel.counters["load_sectors"] == calls * N // 8
        assert not kernel.is_users
    assert "cos" in race.explain("cupy", over="torch").rows[0]["kernel"]


def test_peak_memory_and_copies_are_recorded_for_every_library(torch):
    cupy, tensor = pytest.importorskip("cupy"), torch.ones(N, device="cuda")
    array = cupy.ones(N, "float32")
    works = {"torch": lambda: tensor.clone().cos().sin(), "cupy": lambda: cupy.sin(cupy.cos(array))}
    torch.empty(4 * N, device="cuda")
    users_peak = torch.cuda.max_memory_allocated()
    race = gpukit.race(works, budget=0)
    assert [race[name].peak_bytes for name in works] == pytest.approx([8 * N] * 2, rel=0.01)
    assert torch.cuda.max_memory_allocated() >= users_peak
    assert race.kernels("torch").kernel.iloc[-1] == "[copy device to device]"


def test_where_counters_are_not_allowed_the_race_goes_on_and_says_so_once(allowed, monkeypatch):
    def refuse(*_):
        raise gpukit.UnavailableError("not for you")

    monkeypatch.setattr(current(), "count", refuse)
    _warn_once.cache_clear()
    x = gpukit.random(2**16)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        race = gpukit.race({"a": adding(x), "b": adding(x)}, inputs=[x], budget=0, counters=True)
    assert sum("not for you" in str(each.message) for each in said) == 1
    assert race.timed("a") and race["a"].kernel_us
    assert "not for you" in race["a"].uncounted


NEIGHBOUR = "import gpukit; print(gpukit.random(1).get(), flush=True); input()"


def test_dram_is_not_counted_until_another_process_has_left_the_gpu(allowed):
    x = gpukit.random(N)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], **pipes) as neighbour:
        assert neighbour.stdout.readline()
        _warn_once.cache_clear()
        with pytest.warns(RuntimeWarning, match="another process"):
            beside = gpukit.counters(adding(x))
        assert "dram_read_bytes" not in beside and list(beside.load_sectors) == [N // 8]
        neighbour.communicate("\n")
    time.sleep(0.5)  # NVML's last answer is kept for a moment.
    (read,) = gpukit.counters(adding(x)).dram_read_bytes
    assert read == pytest.approx(x.nbytes, rel=0.05)


SIDE = """
import gpukit

def case(n):
    x = gpukit.random((n // 256, 256))
    return lambda: gpukit.softmax(x)
"""


def test_isolated_sides_do_not_keep_each_other_from_counting(allowed, tmp_path):
    (tmp_path / "bench.py").write_text(SIDE)
    sides = {name: gpukit.isolated(f"{tmp_path}/bench.py:case")(n=N) for name in ("one", "other")}
    race = gpukit.race(sides, check="one", budget=0.05)
    assert list(race.counters().dram_read_bytes) == pytest.approx([4 * N, 4 * N], rel=0.05)


def test_a_graph_of_the_users_own_is_not_given_the_counters_of_something_else(allowed):
    x, y = gpukit.random(2**16), gpukit.random(2**20)
    first, second = adding(x), adding(y)
    graph = gpukit.Graph(lambda: (first(), second()))
    with warnings.catch_warnings(action="ignore"):
        table = gpukit.counters(graph)
    assert [grid[0] for grid in table.grid] == [256, 4096]
    assert "load_sectors" not in table or list(table.load_sectors) == [2**13, 2**17]


def test_flops_bring_the_peak_of_the_dtype_that_is_multiplied(torch):
    a = torch.randn(2048, 2048, device="cuda", dtype=torch.float16)
    race = gpukit.race({"mm": lambda: a @ a}, nbytes=3 * a.nbytes, flops=2 * 2048**3, budget=0)
    row = race.table().loc["mm"]
    assert race.peak.dtype == "float16"
    assert row.of_limit == pytest.approx(row.tflop_per_s / race.peak.tflop_per_s)
    assert "TFLOP/s" in race.roofline().get_suptitle()


def test_a_sweep_reads_counters_when_asked_and_its_record_keeps_them(allowed, tmp_path):
    def setup(n):
        x = gpukit.random(n)
        once = adding(x)
        return gpukit.Trial({"once": once, "twice": lambda: (once(), once())[0]}, inputs=[x])

    lab = gpukit.Experiment("counted", {"out": str(tmp_path), "source": "gpu"})
    sweep = lab.sweep("sizes", setup, n=[2**10, N])
    live = sweep.explain("once", over="twice", n=N)
    lab.finish()
    stored = gpukit.load(tmp_path / "counted.json")
    assert str(stored["sizes"].explain("once", over="twice", n=N)) == str(live)
    assert set(stored.counters().n) == {N} and live.rows[0]["twice: calls"] == 2


def test_a_profile_works_after_pytorchs_profiler_and_is_refused_during_it(torch):
    x = gpukit.random(2**16)
    with (
        warnings.catch_warnings(action="ignore"),
        torch.profiler.profile(),
        pytest.raises(gpukit.UnavailableError, match="already in use"),
        gpukit.profile(),
    ):
        pass
    with gpukit.profile() as profile:
        gpukit.softmax(x)
    assert "softmax" in profile.table("span").Name[0] and 0 < profile.busy < 1
