"""The same tests run on the GPU where there is one, and under the emulator elsewhere."""

import functools
import os
import sys
import weakref

import pytest

from gpukit import digests, paths
from gpukit.device import current, doctor, timer
from gpukit.device.current import emulator_requested
from gpukit.device.emulator import EmulatedFunction, Emulator
from gpukit.ops.planners import launches, reduction
from tests import older_gpu

if not doctor.gpu_present():
    os.environ["GPUKIT_DEVICE"] = "emulator"
ON_GPU = not emulator_requested()
shared_emulator = functools.cache(Emulator)


@pytest.fixture(autouse=True)
def _device(request, monkeypatch):
    if request.node.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("needs a GPU")
    if request.node.get_closest_marker("alone") and "PYTEST_XDIST_WORKER" in os.environ:
        pytest.skip("needs the GPU to itself: run pytest -m alone")
    if request.node.get_closest_marker("emulator"):
        monkeypatch.setenv("GPUKIT_DEVICE", "emulator")
        monkeypatch.setattr(current, "_device", shared_emulator())


@pytest.fixture(autouse=True)
def _as_in_a_new_process(request, monkeypatch):
    """What one test imported, checked out or started must not count in another."""
    if not request.node.get_closest_marker("alone"):  # There, NVML really lists those workers.
        monkeypatch.setattr(timer, "workers", weakref.WeakSet())
    for each in (paths.asked, paths._latest, digests.imported):
        each.clear()


def pytest_addoption(parser):
    parser.addoption("--as-gpu", choices=older_gpu.GPUS, help="see tests/older_gpu.py")


@pytest.fixture(scope="session", autouse=True)
def _as_an_older_gpu(request):
    with pytest.MonkeyPatch.context() as monkeypatch:
        if name := request.config.getoption("--as-gpu"):
            assert ON_GPU, "--as-gpu needs a GPU"
            older_gpu.pretend(name, monkeypatch)
        yield


@pytest.fixture
def tiny(monkeypatch):
    """Limits so small that small arrays reach the cluster paths and those that read twice."""
    device = current.current()
    limits = device.limits._replace(
        multiprocessors=1, threads=64, cluster=min(device.limits.cluster, 4), cooperative=False
    )
    monkeypatch.setattr(device, "limits", limits)
    return limits


@pytest.fixture
def spreading(tiny, monkeypatch):
    """Without clusters, so that a slice of a few thousand is spread over blocks."""
    monkeypatch.setattr(current.current(), "limits", tiny._replace(cluster=1, cooperative=True))
    monkeypatch.setattr(reduction, "BANDWIDTH_BOUND_BYTES", 0)
    monkeypatch.setattr(EmulatedFunction, "capacity", lambda _, geometry: 12)
    made, spread = [], launches.spread

    def noted(*arguments):
        made.append(spread(*arguments) or pytest.fail("the chip had no room"))
        return made[-1]

    monkeypatch.setattr(launches, "spread", noted)
    return made


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    return module


@pytest.fixture(autouse=True)
def no_figure_left_open():
    """The next test would draw on it."""
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")
