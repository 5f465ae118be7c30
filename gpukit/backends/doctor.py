"""Finding out which parts of the CUDA stack are here, and what to do about those that are not."""

import ctypes
import importlib
import os
import shutil
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from gpukit.errors import NoGPUError

OLDEST_CUDA = 13000  # of the driver: the libraries of the `cuda` extra are CUDA 13's
OLDEST_CAPABILITY = (7, 5)
WITHOUT_A_GPU = (
    "Meanwhile, `gpukit run --source recorded` re-analyses any record that is published, "
    "and GPUKIT_DEVICE=emulator runs kernels on the CPU."
)
_INSTALL = 'Run `pip install ".[cuda]"` in the gpukit checkout.'
_PEERS = 'Optional: `pip install ".[peers]"` in the gpukit checkout.'
_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE


class Finding(NamedTuple):
    part: str
    ok: bool
    detail: str
    remedy: str = ""


def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return None


def gpu_present() -> bool:
    """True also where there is a GPU whose software is broken."""
    driver = _driver()
    if driver is None:
        return Path("/dev/nvidia0").exists()
    return bool(driver.cuInit(0) != _NO_DEVICE)


def visible_gpus() -> list[str]:
    """Each GPU that this process may use, as CUDA_VISIBLE_DEVICES would name it."""
    driver, count = _driver(), ctypes.c_int()
    if driver is None or driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[: count.value] if named else [*map(str, range(count.value))]


def _hardware() -> Iterator[Finding]:
    driver = _driver()
    if driver is None:
        remedy = "On a machine with an NVIDIA GPU, install driver 580 or newer."
        yield Finding("driver", False, "no NVIDIA driver was found", remedy)
        return
    version, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    supports = f"supports CUDA {version.value // 1000}.{version.value % 1000 // 10}"
    if version.value < OLDEST_CUDA:
        detail = f"the driver is too old: it {supports}, and 13.0 is needed"
        yield Finding("driver", False, detail, "Install NVIDIA driver 580 or newer.")
    else:
        yield Finding("driver", True, supports)
    if status := driver.cuInit(0):
        detail = "the driver sees no GPU" if status == _NO_DEVICE else f"CUDA error {status}"
        yield Finding("GPU", False, detail, "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES.")
        return
    name = ctypes.create_string_buffer(256)
    driver.cuDeviceGetName(name, len(name), 0)
    driver.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), 0)
    detail = f"{name.value.decode()}, compute capability {major.value}.{minor.value}"
    new_enough = (major.value, minor.value) >= OLDEST_CAPABILITY
    yield Finding("GPU", new_enough, detail, "gpukit needs compute capability 7.5 or higher.")


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _toolkit() -> Finding:
    if shutil.which("nvcc"):
        return Finding("toolkit", True, "nvcc is on PATH")
    if _installed("pycuda"):
        return Finding("toolkit", True, "not needed: PyCUDA is already built")
    remedy = (
        "Install the CUDA 13 toolkit (developer.nvidia.com/cuda-downloads) and put its nvcc "
        "on PATH: PyCUDA is built against it."
    )
    return Finding("toolkit", False, "no CUDA toolkit was found", remedy)


def _module(part: str, package: str, module: str) -> Finding:
    if not (version := _installed(package)):
        return Finding(part, False, f"{package} is not installed", _INSTALL)
    try:
        importlib.import_module(module)
    except ImportError as error:
        return Finding(part, False, f"{package} does not load: {error}", _INSTALL)
    return Finding(part, True, version)


def _library(part: str, name: str) -> Finding:
    try:
        from cuda import pathfinder

        pathfinder.load_nvidia_dynamic_lib(name)
    except (ImportError, RuntimeError):
        return Finding(part, False, f"{part} was not found", _INSTALL)
    return Finding(part, True, "found")


def required() -> Iterator[Finding]:
    """What measuring needs, in the order in which to mend it."""
    yield from _hardware()
    yield _toolkit()
    yield _module("PyCUDA", "pycuda", "pycuda.driver")
    yield _module("CUDA bindings", "cuda-bindings", "cuda.bindings.driver")
    yield _library("NVRTC", "nvrtc")


def optional() -> Iterator[Finding]:
    yield _library("cuDNN", "cudnn")
    yield _module("nvmath", "nvmath-python", "nvmath.bindings.cublas")
    yield _library("cuBLAS", "cublas")
    yield _module("cupti-python", "cupti-python", "cupti")
    yield _library("CUPTI", "cupti")
    yield _module("NVML", "nvidia-ml-py", "pynvml")
    for part, package in (("PyTorch", "torch"), ("Liger", "liger-kernel"), ("pytorch-crf",) * 2):
        version = _installed(package)
        yield Finding(part, bool(version), version or f"{package} is not installed", _PEERS)
    version = _installed("submitit")
    remedy = 'Only a sweep on Slurm needs it: `pip install ".[slurm]"` in the gpukit checkout.'
    yield Finding("submitit", bool(version), version or "submitit is not installed", remedy)
    compiler = shutil.which(os.environ.get("CXX", "g++"))
    detail = "a C++ compiler is on PATH" if compiler else "no C++ compiler was found"
    yield Finding("emulator", bool(compiler), detail, "Install g++, or name a compiler in CXX.")


def require_gpu() -> None:
    for finding in required():
        if not finding.ok:
            raise NoGPUError(
                f"Cannot use a GPU: {finding.detail}. {finding.remedy} {WITHOUT_A_GPU}"
            )


def versions() -> dict[str, str]:
    """The installed packages that can change a time."""
    packages = (
        "gpukit", "numpy", "pycuda", "cuda-bindings", "nvidia-cuda-nvrtc", "nvidia-cudnn-cu13",
        "nvidia-cublas",
        "torch", "triton", "liger-kernel", "pytorch-crf",
    )  # fmt: skip
    return {package: version for package in packages if (version := _installed(package))}
