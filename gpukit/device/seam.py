"""What the rest of gpukit may ask of a device. A GPU and the emulator both answer it."""

import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, ParamSpec, Protocol, TypeVar

import numpy as np

from gpukit.device.source import Source
from gpukit.errors import TransferError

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
    shared_bytes: int = 48 * 1024  # that one block may have


class Geometry(NamedTuple):
    grid: Dim3
    block: Dim3
    shared: int = 0
    cluster: int = 1


class Gemm(NamedTuple):
    """A product of dense row-major matrices: (m, k) by (k, n), after any transposing."""

    m: int
    n: int
    k: int
    transpose_a: bool
    transpose_b: bool
    add: bool
    inputs: np.dtype
    result: np.dtype


class Function(Protocol):
    """A compiled kernel."""

    binary: bytes

    def launch(self, geometry: Geometry, arguments: bytes) -> None: ...

    def capacity(self, geometry: Geometry) -> int:
        """How many such blocks the whole device runs at once."""

    def resources(self, geometry: Geometry) -> dict[str, Any]:
        """Registers, shared memory, spills and occupancy, where the device can tell."""


class Device(Protocol):
    name: str
    limits: Limits
    memory_bytes: int
    emulated: bool

    def load(self, source: Source) -> Function: ...

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype, pooled: bool = True) -> DeviceArray:
        """One that is not ``pooled`` has no effect on which addresses later arrays get."""

    def fill(self, pointer: int, byte: int, count: int) -> None: ...

    def copy(self, target: int, source: int, count: int) -> None: ...

    def upload(self, pointer: int, host: np.ndarray) -> None: ...

    def download(self, host: np.ndarray, pointer: int) -> None: ...

    def gemm(self, shape: Gemm, a: int, b: int, c: int) -> None: ...

    def replay(self, key: Hashable, launches: Callable[[], None]) -> None:
        """Call ``launches``, or replay it from a graph if it has been called with this key before.

        It must not allocate, and the key must hold everything that it depends on.
        """

    def wait_for(self, stream: int) -> None:
        """Make the current stream wait for what is queued on another."""

    def synchronize(self) -> None: ...


@dataclass
class Watch:
    """What gpukit did on the device during a ``watching()`` block."""

    launches: list[tuple[Source, Function, Geometry]] = field(default_factory=list)
    allocated: int = 0  # bytes that are, now
    peak: int = 0

    def note(self, change: int) -> None:
        self.allocated += change
        self.peak = max(self.peak, self.allocated)


class Span(NamedTuple):
    name: str
    start: int
    end: int
    depth: int
    operation: bool


@dataclass
class Spans:
    """The named ranges of host work during a profile."""

    now: Callable[[], int]
    depth: int = 0
    finished: list[Span] = field(default_factory=list)

    @contextmanager
    def named(self, name: str, operation: bool) -> Iterator[None]:
        start, self.depth = self.now(), self.depth + 1
        try:
            yield
        finally:
            self.depth -= 1
            self.finished.append(Span(name, start, self.now(), self.depth, operation))


class _ThreadState(threading.local):
    stream: int = 0
    watch: Watch | None = None
    spans: Spans | None = None
    transfers_allowed = True
    allocator: Callable[[tuple[int, ...], np.dtype], Any] | None = None  # another library's


state = _ThreadState()


_NO_SPAN = nullcontext()
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def span(name: str) -> AbstractContextManager[None]:
    """Name a range of host work, and the kernels queued in it, for ``gpukit.profile``."""
    return _NO_SPAN if state.spans is None else state.spans.named(str(name), operation=False)


def operation(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes each call of a public operation a span."""

    @functools.wraps(function)
    def spanned(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        if state.spans is None:
            return function(*arguments, **options)
        with state.spans.named(function.__name__, operation=True):
            return function(*arguments, **options)

    return spanned


@contextmanager
def watching() -> Iterator[Watch]:
    """Note launches and allocations, and poison new arrays so that unwritten parts show."""
    outer, state.watch = state.watch, Watch()
    try:
        yield state.watch
    finally:
        state.watch = outer


@contextmanager
def no_transfers() -> Iterator[None]:
    """Raise ``TransferError`` where gpukit would copy between host and device in this thread."""
    outer, state.transfers_allowed = state.transfers_allowed, False
    try:
        yield
    finally:
        state.transfers_allowed = outer


def permit_transfer(nbytes: int, direction: str) -> None:
    if not state.transfers_allowed:
        raise TransferError(f"this would copy {nbytes:,} bytes {direction}, inside no_transfers()")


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
