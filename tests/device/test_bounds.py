"""A long run must not fill the GPU or the disk."""

import os
import subprocess
import sys

import numpy as np
import pytest

import gpukit
from gpukit import files
from gpukit.device import source

ADD = 'extern "C" __global__ void add(float* x) { x[0] += AMOUNT; }'


def test_a_full_disk_cache_loses_the_kernels_that_were_not_used_for_longest(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUKIT_CACHE", str(tmp_path))
    monkeypatch.setattr(source, "MAX_CACHED", 8)
    cache, builds = files.cache_folder("kernels"), []

    def use(number):
        for path in cache.iterdir():  # A minute goes by.
            os.utime(path, (0, path.stat().st_mtime - 60))
        text = source.assemble(ADD, "add", {"AMOUNT": number})
        source.compiled(text, "a compiler", lambda: builds.append(number) or b"binary")

    for number in range(50):
        use(number)
        use(0)
    use(45)
    use(1)
    assert builds == [*range(50), 1]
    assert len(list(cache.iterdir())) == 8


def test_the_cache_may_be_deleted_while_a_notebook_runs(tmp_path):
    (tmp_path / "add.cu").write_text(ADD)
    script = """
import shutil, gpukit, numpy as np
x = gpukit.to_device(np.float32([0]))
for amount in (1, 20):
    gpukit.Kernel("add.cu", "add", AMOUNT=amount)(x, grid=1, block=1)
    shutil.rmtree("cache")
    gpukit.Module("add.cu", defines={"AMOUNT": 100 * amount}).kernel("add")(x, grid=1, block=1)
print(x.get()[0])
"""
    environment = os.environ | {"GPUKIT_CACHE": "cache"}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)
    assert float(printed) == 2121


@pytest.mark.gpu
def test_kernels_are_unloaded_but_not_from_under_a_graph(monkeypatch):
    import functools

    from gpukit.device.cuda import functions

    monkeypatch.setattr(functions, "MAX_LOADED", 8)
    monkeypatch.setattr(functions, "loaded", functools.lru_cache(maxsize=8)(functions.LoadedKernel))
    x = gpukit.to_device(np.float32([0]))
    graph = gpukit.Graph(lambda: gpukit.Kernel(ADD, "add", AMOUNT=1000)(x, grid=1, block=1))
    kernels = [gpukit.Kernel(ADD, "add", AMOUNT=number) for number in range(20)]
    before = x.get()[0]
    for kernel in kernels * 2:
        kernel(x, grid=1, block=1)
    graph()
    assert x.get()[0] - before == 1000 + 2 * sum(range(20))
    assert len(functions._dropped) <= 1


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
def test_ten_thousand_calls_of_mixed_shapes():
    from gpukit.device.cuda import functions, memory

    rng, numbers = np.random.default_rng(0), gpukit.random(2**23)
    held, loaded = [], []
    for _ in range(2):
        for _ in range(1250):
            rows, length = int(2 ** rng.uniform(0, 12)), int(rng.choice([3, 96, 1000, 2047]))
            x = numbers[: rows * length].reshape(rows, length)
            gpukit.softmax_backward(x, gpukit.softmax(x))
            gpukit.layernorm_backward(x, x)
            gpukit.maxout(x)
        reserved = memory.driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
        held.append(int(memory.driver.cuMemPoolGetAttribute(memory.pool()[0], reserved)[1]))
        loaded.append(functions.loaded.cache_info().misses)
    assert held[1] <= 1.5 * held[0] and held[1] < memory.MAX_IDLE + 2**28
    assert loaded[1] - loaded[0] <= 4
