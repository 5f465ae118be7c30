"""The CPU as a device: it compiles the real ``.cu`` files with the host's compiler.

It is for correctness only. Arrays end at a guard page and start as poison, and accesses are
checked for alignment, so faults that a GPU might forgive are errors here.
"""

import ctypes
import functools
import hashlib
import math
import mmap
import os
import re
import subprocess
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from gpukit.device.arrays import host_array, upload, view_of
from gpukit.device.interface import Allocation, Device, Gemm, Geometry, Ledger, Limits, Work
from gpukit.device.module.build import Nvcc
from gpukit.device.ownership import Usage, once, this_thread
from gpukit.device.source import Source, compile_error, compiled, load_library
from gpukit.device.transfer import to_host
from gpukit.errors import CompileError, DeviceError, OutOfMemoryError, UnavailableError

_LIBC = ctypes.CDLL(None)
_HERE = Path(__file__).parent
_FLAGS = ["-std=c++17", "-shared", "-fPIC", "-pthread", "-w", "-U_FORTIFY_SOURCE"]
_WITH_HOOKS = "-fsanitize=thread"  # See hooks.h. It is for compiling alone, and not for linking.
_KERNEL_FLAGS = [
    "-O0", "-fvisibility=hidden", "-fno-strict-aliasing", "-fno-exceptions",
    "-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error",
]  # fmt: skip
_FAULTS = {
    1: "an illegal memory access",
    2: "a misaligned access, or an index outside a fixed-size array",
    3: "a barrier that some of its threads never reach",
}
_MAX_BYTES = 2**32
_MAX_TOGETHER = 16  # At most this many blocks run at once.
_MAX_SHARED = 227 * 1024
# Arrays start on a boundary of 16 bytes, so a few bytes may lie between one's end and its guard
# page. Each such mapping is here, under its address and the place of those bytes.
_padded = weakref.WeakValueDictionary[tuple[int, int, int], np.ndarray]()
_allocations = weakref.WeakValueDictionary[Allocation, np.ndarray]()
_MARGIN = 512  # The check may watch this many bytes before an array.
# A kernel with these may wait for an earlier block, so its blocks are never reversed.
_MAY_WAIT = re.compile(r"(?<!asm )\bvolatile\b|\bwhile\b.*\batomic")


def _queued(method: Callable[..., Any]) -> Callable[..., None]:
    """Make a method capturable. As on a GPU, a graph keeps bare addresses and runs nothing yet."""

    def queue(*arguments: Any) -> None:
        if this_thread.capture:
            return this_thread.capture.idle.setdefault("calls", []).append(
                lambda: method(*arguments)
            )
        method(*arguments)

    return queue


def _build(source: Source, text: str, flags: list[str]) -> bytes:
    command = [os.environ.get("CXX", "g++"), *_FLAGS, *flags, f"-I{_HERE}", f"-I{_HERE}/include"]

    def run(words: list[Any]) -> None:
        try:
            done = subprocess.run(words, input=text.encode(), capture_output=True, check=False)
        except FileNotFoundError:
            raise UnavailableError("the emulator needs g++, or a compiler in CXX") from None
        if done.returncode:
            raise compile_error(source, done.stderr.decode(errors="replace"))

    def build() -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            code = Path(folder) / "kernel.o"
            library = Path(folder) / "kernel.so"
            run([*command, "-x", "c++", "-", "-c", "-o", code])
            run([*(word for word in command if word != _WITH_HOOKS), code, "-o", library])
            return library.read_bytes()

    return compiled(source, f"{command} {_headers()} {text[:30]}", build)


@once
def _runtime_binary() -> bytes:
    source = Source("the emulator", (_HERE / "runtime.cpp").read_text(), {}, "runtime.cpp")
    # By this name, a Module that was linked with a copy finds the one that is loaded.
    return _build(source, source.text, ["-O2", "-Wl,-soname,libgpukit_emulator.so"])


@once
def _runtime() -> ctypes.CDLL:
    return load_library(_runtime_binary(), ctypes.RTLD_GLOBAL)


class EmulatedFunction:
    def __init__(self, source: Source, device: "Emulator") -> None:
        _runtime()
        text = _with_dynamic_shared(source.text)
        flags = [*_KERNEL_FLAGS, _WITH_HOOKS]
        # The standard headers are slow, and may clash with a kernel's own definitions.
        try:
            lean = [*flags, "-nodefaultlibs"]  # The runtime has loaded those libraries.
            self.binary = _build(source, f'#include "cuda.h"\n{text}', lean)
        except CompileError:
            self.binary = _build(source, f'#include "standard.h"\n{text}', flags)
        self._library = load_library(self.binary)
        self._name = f"{source.name} ({source.label})"
        self._cluster = device.limits.cluster
        self._device = device
        self._may_wait = bool(_MAY_WAIT.search(source.text.partition("#line")[2]))

    @_queued
    def launch(self, geometry: Geometry, arguments: bytes) -> None:
        together = math.prod(geometry.grid) if geometry.cooperative else geometry.cluster
        most = _MAX_TOGETHER if geometry.cooperative else self._cluster
        if together > most or geometry.shared > _MAX_SHARED:
            raise DeviceError(f"launching {self._name} with {geometry} failed: it is too large")
        sizes = (ctypes.c_uint * 8)(*geometry.grid, *geometry.block, geometry.shared, together)
        _runtime().gpukit_choose_order(self._device.order, not self._may_wait)
        if fault := _runtime().gpukit_launch(self._library.gpukit_entry, arguments, sizes):
            raise DeviceError(f"{self._name} stopped at {_FAULTS[fault]}")
        for (_, start, end), pages in _padded.copy().items():
            if pages[start:end].tobytes().strip(b"\xff"):
                pages[start:end] = 0xFF
                raise DeviceError(f"{self._name} wrote past the end of an array")

    def capacity(self, geometry: Geometry) -> int:
        return 3 * geometry.cluster  # With so few, even a small array makes resident blocks loop.

    def resources(self, geometry: Geometry) -> dict[str, Any]:
        return {}


class EmulatedArray:
    """A stand-in for a ``GPUArray``. NumPy must not mistake it for a host array."""

    gpudata = 0

    def __init__(self, data: np.ndarray, base: "EmulatedArray | None" = None) -> None:
        self._data = data
        self.base = base
        usage: Usage | None = getattr(base, "usage", None)
        self.usage = usage or (this_thread.capture.usage if this_thread.capture else Usage())
        self.shape = data.shape
        self.dtype = data.dtype
        self.strides = data.strides
        self.size = data.size
        self.nbytes = data.nbytes
        self.ndim = data.ndim
        self.ptr = self.gpudata = data.ctypes.data

    def get(self) -> np.ndarray:
        return to_host(self)

    def set(self, host: np.ndarray) -> None:
        upload(host, view_of(self, "array", writes=True))

    def __getitem__(self, index: Any) -> "EmulatedArray":
        return EmulatedArray(self._data[index], self)

    def reshape(self, *shape: Any) -> "EmulatedArray":
        return EmulatedArray(self._data.reshape(*shape), self)

    def transpose(self, axes: Any = None) -> "EmulatedArray":
        return EmulatedArray(self._data.transpose(axes), self)


class Emulator(Device):
    name = "CPU emulator"
    memory_bytes = _MAX_BYTES
    emulated = True
    order = 0  # Threads run in this one of the orders that runtime.cpp lists.

    def __init__(self) -> None:
        self.limits = Limits(
            2,
            cluster=_MAX_TOGETHER,
            shared_bytes=_MAX_SHARED,
            tensor_cores=True,
            cooperative=True,
        )
        self._functions: dict[str, EmulatedFunction] = {}

    def load(self, source: Source) -> EmulatedFunction:
        if source.digest not in self._functions:
            self._functions[source.digest] = EmulatedFunction(source, self)
        return self._functions[source.digest]

    def allocate(
        self, shape: tuple[int, ...], dtype: np.dtype, pooled: bool = True
    ) -> EmulatedArray:
        nbytes = math.prod(shape) * dtype.itemsize
        page = mmap.PAGESIZE
        if nbytes > self.memory_bytes:
            raise OutOfMemoryError(
                f"too large for the emulator: {nbytes:,} bytes needed, {self.memory_bytes:,} free"
            )
        usable = -(-nbytes // page) * page
        pages = np.frombuffer(mmap.mmap(-1, usable + 2 * page), np.uint8)
        pages[page:-page] = 0xFF
        for guard in (pages[:page], pages[-page:]):
            _LIBC.mprotect(ctypes.c_void_p(guard.ctypes.data), ctypes.c_size_t(page), 0)
        start = page + (usable - nbytes) // 16 * 16
        if nbytes % 16:
            _padded[pages.ctypes.data, start + nbytes, page + usable] = pages
        array = EmulatedArray(pages[start : start + nbytes].view(dtype).reshape(shape))
        _allocations[self.allocation_of(array)] = pages
        if this_thread.capture:  # A race reads what a graph holds, so that has no guard pages.
            this_thread.capture.idle.setdefault("memory", []).append(array)
        return array

    def allocation_of(self, array: EmulatedArray) -> Allocation:
        before = min(array.ptr % mmap.PAGESIZE, _MARGIN)  # A guard page lies before that.
        return Allocation(array.ptr, array.ptr + array.nbytes, before, 0)

    @contextmanager
    def dirty_memory(self, lasting: Sequence[Any], variation: int) -> Iterator[Ledger]:
        """New arrays and shared memory are always poisoned here, so only the order changes."""
        self.order = variation
        try:
            yield Ledger(list(_allocations.keys()))
        finally:
            self.order = 0

    def wrap(
        self,
        pointer: int,
        shape: tuple[int, ...],
        dtype: np.dtype,
        strides: tuple[int, ...] | None = None,
        base: Any = None,
    ) -> EmulatedArray:
        return EmulatedArray(host_array(pointer, shape, dtype, strides, base), base)

    def compiler(self) -> "HostCompiler":
        # Launchers may throw, and exports.h is what hides a Module's names.
        flags = [f for f in _KERNEL_FLAGS if f not in ("-fno-exceptions", "-fvisibility=hidden")]
        _runtime()
        return HostCompiler([*_FLAGS, *flags], _runtime_binary())

    def run_module(self, name: str, run: Callable[[], bytes], for_a_gpu: bool) -> bytes:
        if for_a_gpu:
            raise DeviceError(f"{name} is built for a GPU: for the emulator, give no arch")
        _runtime().gpukit_choose_order(self.order, False)
        if not this_thread.capture:
            return run()
        _queued(run)()
        return bytes(4096)

    def capture(self, work: Work, warm_up: Work, owning: Callable[[], Any]) -> tuple[Work, Any]:
        warm_up()
        with owning():
            result = work()
            owned = this_thread.capture
        assert owned
        calls = owned.idle.get("calls", [])
        return _queued(lambda: [call() for call in calls]), result

    @_queued
    def fill(self, pointer: int, byte: int, count: int) -> None:
        ctypes.memset(pointer, byte, count)

    @_queued
    def copy(self, target: int, source: int, count: int) -> None:
        ctypes.memmove(target, source, count)

    def upload(self, pointer: int, host: np.ndarray) -> None:
        ctypes.memmove(pointer, host.ctypes.data, host.nbytes)

    def download(self, host: np.ndarray, pointer: int) -> None:
        ctypes.memmove(host.ctypes.data, pointer, host.nbytes)

    @_queued
    def gemm(self, shape: Gemm, a: int, b: int, c: int) -> None:
        def matrix(pointer: int, dtype: np.dtype, rows: int, columns: int, transposed: bool) -> Any:
            raw: Any = (ctypes.c_char * (rows * columns * dtype.itemsize)).from_address(pointer)
            return np.frombuffer(raw, dtype).reshape(
                rows, columns, order="F" if transposed else "C"
            )

        m, n, k, transpose_a, transpose_b, add, inputs, result = shape
        left = matrix(a, inputs, m, k, transpose_a)
        right = matrix(b, inputs, k, n, transpose_b)
        out = matrix(c, result, m, n, False)
        with np.errstate(all="ignore"):
            out[...] = left.astype(float) @ right.astype(float) + (out.astype(float) if add else 0)


# A Module's source for the emulator: each kernel<<<...>>>(...) becomes plain C++.

_DYNAMIC_SHARED = re.compile(
    r"extern\s+(?:__shared__|thread_local)\s+(?:__align__\(\d+\)\s+|__attribute__\(\(.*?\)\)\)\s+)?"
    r"(.+?)\s+(\w+)\[\];"
)
# A name with any template arguments, its configuration, and the rest of the statement.
_LAUNCH = re.compile(
    r"(?<![\w:])([\w:]++\s*+(?:<(?:[^<>;{}]|<[^<>;{}]*+>)*+>\s*+)?)<<<([^;]*?)>>>(?!>)([^;]*);"
)
_CUDA_LIBRARY = re.compile(r"-l(cu|nv|nccl)")
_AS_LAMBDA = r"emulator::Launch(\2) = [&] { \1\3; };"


@functools.cache
def _headers() -> str:
    return "".join(path.read_text() for path in sorted(_HERE.rglob("*.h")))


def _with_dynamic_shared(text: str) -> str:
    return _DYNAMIC_SHARED.sub(r"\1* const \2 = (\1*)emulator::dynamic_shared();", text)


class HostCompiler(Nvcc):
    def __init__(self, flags: list[str], runtime: bytes) -> None:
        self.system = _HERE
        self._runtime = runtime
        self.command = [os.environ.get("CXX", "g++"), *flags, f"-I{_HERE / 'include'}"]
        self.identity = f"{self.command} {_headers()} {hashlib.sha256(runtime).hexdigest()}"

    def options(self, flags: Sequence[str]) -> list[str]:
        """Keep those of nvcc's flags that mean the same to the host's compiler."""
        shared = r"(?m)^(-[DIULl](?!ineinfo)|-isystem|-include)[=\n]?(.+)|^-?(-std=.+)"
        return [
            "-x",
            "c++",
            "-include",
            "cuda_runtime.h",
            *map("".join, re.findall(shared, "\n".join(flags))),
        ]

    def run(self, *words: str | Path) -> str:
        try:
            return super().run(*words)
        except CompileError as error:
            raise CompileError(f"{error}\n(The emulator has only a part of CUDA.)") from None
        except FileNotFoundError:
            raise CompileError("the emulator needs g++, or a compiler in CXX") from None

    def compile(self, unit: Path, options: list[str], result: Path) -> None:
        text = self.run(*options, "-E", unit)
        plain = unit.with_suffix(".ii")
        plain.write_text(_with_dynamic_shared(_LAUNCH.sub(_AS_LAMBDA, text)))
        standard = [each for each in options if "-std=" in each]
        self.run(*standard, _WITH_HOOKS, "-c", plain, "-o", result)

    def link(self, objects: list[str], options: list[str], linker: list[str], result: Path) -> str:
        libraries = [each for each in options if each.startswith(("-L", "-l"))]
        folders = [f"-rpath={Path(each[2:]).resolve()}" for each in libraries if each[1] == "L"]
        for_linker = [f"-Wl,{word}" for word in (*linker, *folders)]
        own = [each for each in libraries if not _CUDA_LIBRARY.match(each)]
        runtime = result.with_name("runtime.so")
        runtime.write_bytes(self._runtime)
        return self.run(*objects, runtime, *own, *for_linker, "-o", result)
