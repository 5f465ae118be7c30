"""Finding out which parts of the CUDA stack are here, and what to do about those that are not."""

import ctypes
import functools
import importlib
import os
import re
import shutil
import textwrap
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from gpukit.errors import NoGPUError, UnavailableError

OLDEST_CUDA = 12050  # In an older driver, no event can wait for every stream.
OLDEST_CAPABILITY = (7, 5)
WITHOUT_A_GPU = (
    "Meanwhile, `gpukit run --source recorded` re-analyses any record that is published, "
    "and GPUKIT_DEVICE=emulator runs kernels on the CPU."
)
_INSTALL = "Install gpukit with its extra `{0}`: in a checkout, `python tools/install.py {0}`."
_NO_DEVICE = 100  # This is CUDA_ERROR_NO_DEVICE.
_MEMORY_POOLS = 115  # This is CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED.
_COMPUTE_MODE = 20  # This is CU_DEVICE_ATTRIBUTE_COMPUTE_MODE.
_EXCLUSIVE_PROCESS = 3  # This is CU_COMPUTEMODE_EXCLUSIVE_PROCESS.
_MPS = 133  # This is CU_DEVICE_ATTRIBUTE_MPS_ENABLED.
_TIMED_WITH = re.compile(
    r"gpukit|numpy|pycuda|cuda-bindings|nvidia-(cuda-nvrtc|cudnn|cublas)(-cu\d+)?"
    r"|torch|triton|liger-kernel|pytorch-crf"
)


class Diagnosis(NamedTuple):
    part: str
    ok: bool
    detail: str
    remedy: str = ""


def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def gpu_present() -> bool:
    """Say whether there is a GPU, even one whose software is broken."""
    driver = _driver()
    if driver is None:
        return Path("/dev/nvidia0").exists()
    return bool(driver.cuInit(0) != _NO_DEVICE)


def visible_gpus() -> list[str]:
    """Return each GPU that this process may use, as CUDA_VISIBLE_DEVICES would name it."""
    driver = _driver()
    count = ctypes.c_int()
    if driver is None or driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[: count.value] if named else [*map(str, range(count.value))]


def _attribute(number: int) -> int | None:
    """Return an attribute of the first GPU, or None if there is no GPU to ask."""
    driver = _driver()
    if driver is None or driver.cuInit(0):
        return None
    driver.cuDeviceGetAttribute(ctypes.byref(value := ctypes.c_int()), number, 0)
    return value.value


def is_exclusive() -> bool:
    """Say whether the GPU admits only one process. Under MPS, that one serves all the others."""
    return _attribute(_COMPUTE_MODE) == _EXCLUSIVE_PROCESS and not _attribute(_MPS)


def _hardware() -> Iterator[Diagnosis]:
    driver = _driver()
    remedy = "On a machine with an NVIDIA GPU, install driver 555 or newer."
    if driver is None:
        yield Diagnosis("driver", False, "no NVIDIA driver was found", remedy)
        return
    version = ctypes.c_int()
    major = ctypes.c_int()
    minor = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    supports = f"the driver supports CUDA {version.value // 1000}.{version.value % 1000 // 10}"
    yield Diagnosis("driver", version.value >= OLDEST_CUDA, supports, remedy)
    if int((bindings := _installed("cuda-bindings") or "0").split(".")[0]) > version.value // 1000:
        detail = f"{supports}, and cuda-bindings is {bindings}"
        yield Diagnosis("libraries", False, detail, "Use the `cuda12` extra in a new environment.")
    if status := driver.cuInit(0):
        detail = "the driver sees no GPU" if status == _NO_DEVICE else f"CUDA error {status}"
        yield Diagnosis("GPU", False, detail, "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES.")
        return
    name = ctypes.create_string_buffer(256)
    driver.cuDeviceGetName(name, len(name), 0)
    driver.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), 0)
    detail = f"{name.value.decode()}, compute capability {major.value}.{minor.value}"
    new_enough = (major.value, minor.value) >= OLDEST_CAPABILITY
    yield Diagnosis("GPU", new_enough, detail, "gpukit needs compute capability 7.5 or higher.")


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _toolkit() -> Diagnosis:
    found = (
        "PyCUDA is built" if _installed("pycuda") else shutil.which("nvcc") and "nvcc is on PATH"
    )
    remedy = (
        "Install the CUDA toolkit (developer.nvidia.com/cuda-downloads) and put its nvcc on PATH: "
        "PyCUDA is built against it."
    )
    return Diagnosis("toolkit", bool(found), found or "no CUDA toolkit was found", remedy)


@functools.cache
def load(module: str = "", library: str = "") -> Any:
    """Load one of NVIDIA's Python modules and return it, or a library and return its path."""
    try:
        finder = importlib.import_module("cuda.pathfinder")
        path = library and finder.load_nvidia_dynamic_lib(library).abs_path
        return importlib.import_module(module) if module else path
    except (ImportError, RuntimeError) as error:
        raise UnavailableError(
            f"{_not_loaded(module or library, error)}: see `gpukit doctor`"
        ) from error


def _not_loaded(name: str, error: object) -> str:
    return f"{name} does not load ({textwrap.shorten(str(error), 70)})"


def _part(
    part: str, package: str = "", extra: str = "cuda", module: str = "", library: str = ""
) -> Diagnosis:
    if package and not _installed(package):
        return Diagnosis(part, False, f"{package} is not installed", _INSTALL.format(extra))
    try:
        if module or library:
            load(module, library)
    except UnavailableError as error:
        why = _not_loaded(module or library, error.__cause__)
        return Diagnosis(part, False, why, _INSTALL.format(extra))
    return Diagnosis(part, True, (package and _installed(package)) or "found")


def required() -> Iterator[Diagnosis]:
    """Check what measuring needs, in the order in which to mend it."""
    yield from _hardware()
    yield _toolkit()
    yield _part("PyCUDA", "pycuda", module="pycuda.driver")
    yield _part("CUDA bindings", "cuda-bindings", module="cuda.bindings.driver")
    yield _part("NVRTC", library="nvrtc")


def optional() -> Iterator[Diagnosis]:
    if (supported := _attribute(_MEMORY_POOLS)) is not None:
        detail = "the GPU has them" if supported else "the GPU has none, as some vGPUs do not"
        remedy = "gpukit works without, but a large result then makes its call wait for the GPU."
        yield Diagnosis("memory pools", bool(supported), detail, remedy)
    yield _part("cuDNN", library="cudnn")
    yield _part("cuBLAS", "nvmath-python", module="nvmath.bindings.cublas", library="cublas")
    yield _part("CUPTI", "cupti-python", module="cupti.cupti", library="cupti")
    yield _part("NVML", "nvidia-ml-py", module="pynvml")
    yield from (_part(each, each, "peers") for each in ("torch", "liger-kernel", "pytorch-crf"))
    yield _part("Slurm", "submitit", "slurm")
    compiler = shutil.which(os.environ.get("CXX", "g++"))
    detail = "a C++ compiler is on PATH" if compiler else "no C++ compiler was found"
    yield Diagnosis("emulator", bool(compiler), detail, "Install g++, or name a compiler in CXX.")


def require_gpu() -> None:
    for diagnosis in required():
        if not diagnosis.ok:
            raise NoGPUError(
                f"Cannot use a GPU: {diagnosis.detail}. {diagnosis.remedy} {WITHOUT_A_GPU}"
            )


def versions() -> dict[str, str]:
    """Return the versions of the installed packages that can change a time."""
    names = sorted({str(each.name).lower().replace("_", "-") for each in metadata.distributions()})
    return {name: metadata.version(name) for name in names if _TIMED_WITH.fullmatch(name)}
