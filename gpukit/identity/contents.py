"""Taking the digest of a file as it is now, and of the installed software."""

import functools
import hashlib
import os
import site
import sysconfig
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

MOST_HASHED_BYTES = 64 * 2**20  # A larger file goes by its size and its times.
# A file that is written twice within one step of the clock can keep its size and its times.
_CLOCK_STEP_NS = 50_000_000
_PACKAGE = Path(__file__).parents[1]
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages())
_LIBRARIES = tuple(f"{each}/" for each in (*_INSTALLED, sysconfig.get_path("stdlib"), _PACKAGE))
_SETTINGS = ("CUDA_", "CUBLAS", "CUDNN", "NVCC_", "NVIDIA_TF32", "TRITON_", "TORCH", "PYTORCH_")
_SEARCH_PATHS = ("CPATH", "LIBRARY_PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "GPUKIT_DEVICE")


def is_setting(name: str) -> bool:
    """Say whether a variable of the environment can change what is built or run."""
    return (name.startswith(_SETTINGS) or name in _SEARCH_PATHS) and name != "CUDA_VISIBLE_DEVICES"


# Libraries set variables of their own as they load, so these are the ones that we started with.
_ENVIRONMENT = sorted((name, value) for name, value in os.environ.items() if is_setting(name))

_digests: dict[Path, tuple[tuple[int, ...], str]] = {}
_settled: list[None] = []


def of_text(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()


def of_file(path: Path) -> str:
    """Return the file's SHA-256 with Unix's line ends, or nothing if it cannot be read."""
    try:
        status = path.stat()
        stamp = status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino
        if (known := _digests.get(path)) and known[0] == stamp:
            return known[1]
        if status.st_size > MOST_HASHED_BYTES:
            return of_text(stamp)
        digest = hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
    except OSError:
        return ""
    if time.time_ns() - status.st_ctime_ns > _CLOCK_STEP_NS:
        _digests[path] = stamp, digest
    return digest


def changed(digests: Mapping[Path, str]) -> list[Path]:
    """Return the files that no longer have their digest."""
    if _settled:
        return []
    return [path for path, then in digests.items() if of_file(path) != then]


@contextmanager
def settled() -> Iterator[None]:
    """Let no file count as changed, so that a race times one build and no search for edits."""
    _settled.append(None)
    try:
        yield
    finally:
        _settled.pop()


def is_library(file: str | os.PathLike[str]) -> bool:
    """Say whether a file is part of Python, of an installed package or of gpukit itself."""
    text = os.fspath(file)
    return text.startswith((*_LIBRARIES, "<frozen")) or "-packages/" in text


def of_installed() -> list[int]:
    """These times stand for every library. Installing a package changes the time of its folder."""
    return [Path(each).stat().st_mtime_ns for each in _INSTALLED if Path(each).is_dir()]


@functools.cache
def of_software() -> str:
    """This digest stands for every library, gpukit itself and the environment."""
    ours = sorted(path for path in _PACKAGE.rglob("*") if path.suffix in (".py", ".h", ".cpp"))
    return of_text(of_installed(), [of_file(path) for path in ours], _ENVIRONMENT)
