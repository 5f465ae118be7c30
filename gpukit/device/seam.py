"""What the rest of gpukit may ask of a device. A GPU and the emulator both answer it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from gpukit.device.source import Source

# A PyCUDA GPUArray, or the emulator's stand-in: shape, dtype, strides, nbytes, ptr and get().
DeviceArray = Any
Dim3 = tuple[int, int, int]


class Limits(NamedTuple):
    """What a planner knows of a device. Tests shrink these to reach every path on tiny arrays."""

    multiprocessors: int
    threads: int = 1024  # in a block
    resident_threads: int = 2048  # on a multiprocessor
    registers: int = 65536  # on a multiprocessor
    cluster: int = 1  # blocks in the largest cluster; 1 where there are no clusters
    l2_bytes: int = 0


class Geometry(NamedTuple):
    grid: Dim3
    block: Dim3
    shared: int = 0
    cluster: int = 1


class Function(Protocol):
    """A compiled kernel."""

    binary: bytes

    def launch(self, geometry: Geometry, arguments: bytes) -> None: ...

    def resources(self, geometry: Geometry) -> dict[str, Any]:
        """Registers, shared memory, spills and occupancy, where the device can tell."""


class Device(Protocol):
    name: str
    limits: Limits
    emulated: bool

    def load(self, source: Source) -> Function: ...

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> DeviceArray: ...

    def fill(self, pointer: int, byte: int, count: int) -> None: ...

    def upload(self, pointer: int, host: np.ndarray) -> None: ...

    def download(self, host: np.ndarray, pointer: int) -> None: ...

    def wait_for(self, stream: int) -> None:
        """Make the current stream wait for what is queued on another."""

    def synchronize(self) -> None: ...


@dataclass
class Watch:
    """What gpukit did on the device during a ``watching()`` block."""

    launches: list[tuple[Source, Function, Geometry]] = field(default_factory=list)
    allocated: int = 0


class _ThreadState(threading.local):
    stream: int = 0
    watch: Watch | None = None


state = _ThreadState()


@contextmanager
def watching() -> Iterator[Watch]:
    """Note launches and allocations, and poison new arrays so that unwritten parts show."""
    outer, state.watch = state.watch, Watch()
    try:
        yield state.watch
    finally:
        state.watch = outer


@contextmanager
def stream(chosen: Any) -> Iterator[None]:
    """Queue this thread's work on a PyCUDA, CuPy or PyTorch stream, or on a raw handle."""
    names = ("cuda_stream", "ptr", "handle")
    handle = next((getattr(chosen, name) for name in names if hasattr(chosen, name)), chosen)
    if not isinstance(handle, int) or handle < 0:
        raise TypeError(f"stream must be a CUDA stream or its handle, not {chosen!r}")
    outer, state.stream = state.stream, handle
    try:
        yield
    finally:
        state.stream = outer
