"""What the rest of gpukit may ask of a device. A GPU and the emulator both answer it."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from gpukit.device.source import Source
from gpukit.errors import UnavailableError

# A PyCUDA GPUArray, or the emulator's stand-in: shape, dtype, strides, nbytes, ptr and get().
DeviceArray = Any
Work = Callable[[], Any]
Dim3 = tuple[int, int, int]
AddressRange = tuple[int, int]  # It runs from the first address up to the second.


class Limits(NamedTuple):
    """What a planner knows of a device. Tests shrink these to reach every path on tiny arrays."""

    multiprocessors: int
    threads: int = 1024  # A block may have this many.
    resident_threads: int = 2048  # A multiprocessor holds this many.
    registers: int = 65536  # A multiprocessor has this many.
    cluster: int = 1  # The largest cluster has this many blocks. Without clusters it is 1.
    l2_bytes: int = 0
    shared_bytes: int = 48 * 1024  # One block may have this much.
    tensor_cores: bool = False  # They count only if they take both float16 and bfloat16.
    cooperative: bool = False  # The device can promise that a launch's blocks all run at once.

    @property
    def threads_on_chip(self) -> int:
        return self.multiprocessors * self.resident_threads

    @property
    def since_hopper(self) -> bool:
        """Early launches and prefetches of whole runs came with clusters, in Hopper."""
        return self.cluster > 1


class Geometry(NamedTuple):
    grid: Dim3
    block: Dim3
    shared: int = 0
    cluster: int = 1
    cooperative: bool = False
    # It may start while the launch before it ends, as its kernel calls await_earlier_launch.
    early: bool = False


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


class Allocation(NamedTuple):
    """An allocation's addresses, and how many bytes before and behind them belong to nobody."""

    low: int
    high: int
    before: int
    behind: int


@dataclass
class Ledger:
    """A ledger says who owns which memory during one call, so that a stray write can be told."""

    allocations: list[Allocation] = field(default_factory=list)  # These were there before the call.
    poisoned: list[AddressRange] = field(
        default_factory=list
    )  # These were nobody's, and got poison.
    claimed: list[AddressRange] = field(
        default_factory=list
    )  # These were handed out during the call.
    update: Callable[[], None] = lambda: None  # This adds what another library has handed out.
    peaks: dict[str, int] = field(default_factory=dict)  # By library, the most new bytes at once.

    def note(self, fresh: Allocation) -> None:
        """Note an allocation that was made during the call, and poisoned with its margins."""
        self.poisoned.append((fresh.low - fresh.before, fresh.high + fresh.behind))
        self.claimed.append((fresh.low, fresh.high))


class Function(Protocol):
    """A compiled kernel."""

    binary: bytes

    def launch(self, geometry: Geometry, arguments: bytes) -> None: ...

    def capacity(self, geometry: Geometry) -> int:
        """Return how many such blocks the whole device runs at once."""

    def resources(self, geometry: Geometry) -> dict[str, Any]:
        """Return registers, shared memory, spills and occupancy, where the device can tell."""


class Raw(NamedTuple):
    kind: str
    name: str
    start: int  # Times are in nanoseconds.
    end: int
    stream: int
    nbytes: int
    call: int  # This is the number of the API call that queued it.
    launch: tuple[int, ...] = ()  # A kernel has its grid, block, registers, shared and local bytes.


@dataclass
class Trace:
    now: Callable[[], int]  # This reads the clock that the records use.
    activities: list[Raw] = field(default_factory=list)
    called_at: dict[int, int] = field(default_factory=dict)


class Device:
    """The defaults are those of a device with no streams or clock, as the emulator is."""

    name: str
    limits: Limits
    memory_bytes: int
    emulated: bool

    def load(self, source: Source) -> Function: ...

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype, pooled: bool = True) -> DeviceArray:
        """Allocate an array. One that is not ``pooled`` does not shift later arrays' addresses."""

    def allocation_of(self, array: DeviceArray) -> Allocation:
        """Describe the memory of an array that ``allocate`` has just returned."""

    def free_bytes(self) -> int:
        return self.memory_bytes

    def dirty_memory(
        self, lasting: Sequence[Any], variation: int
    ) -> AbstractContextManager[Ledger]:
        """Spoil what a call in the block could inherit from other libraries' pools.

        ``lasting`` has the arrays that the call can reach. The emulator runs threads in another
        order for each ``variation``, which is 1 or 2.
        """

    def poison_like(self, array: Any) -> Work | None:
        """Return what poisons the free block that this array's library would give the next one."""
        return None

    def as_bytes(self, allocation: Any) -> DeviceArray:
        """Return an array of bytes over what PyCUDA's ``mem_alloc`` returned, or None if freed."""

    def wrap(
        self,
        pointer: int,
        shape: tuple[int, ...],
        dtype: np.dtype,
        strides: tuple[int, ...] | None = None,
        base: Any = None,
    ) -> DeviceArray:
        """Return an array over memory that ``base`` owns, or that is never freed."""

    def compiler(self) -> Any:
        """Return what builds a Module for this device, as ``Nvcc`` in module/build.py does."""

    def run_module(self, name: str, run: Callable[[], bytes], for_a_gpu: bool) -> bytes:
        """Call a Module's code, which uses the device."""

    def cublas_handle(self) -> int:
        raise UnavailableError("cuBLAS needs a real GPU")

    def fill(self, pointer: int, byte: int, count: int) -> None: ...

    def copy(self, target: int, source: int, count: int) -> None: ...

    def upload(self, pointer: int, host: np.ndarray) -> None: ...

    def download(self, host: np.ndarray, pointer: int) -> None: ...

    def gemm(self, shape: Gemm, a: int, b: int, c: int) -> None: ...

    def replay(self, key: Hashable, launches: Callable[[], None]) -> None:
        """Call ``launches``, or replay it from a graph if it has been called with this key before.

        It must not allocate, and the key must hold everything that it depends on.
        """
        launches()

    def cudnn_softmax(
        self,
        inputs: tuple[int, ...],
        output: int,
        shape: Dim3,
        dtype: np.dtype,
        log: bool,
        fast: bool,
    ) -> None:
        raise UnavailableError("cuDNN needs a real GPU")

    def capture(
        self, work: Work, warm_up: Work, owning: Callable[[], AbstractContextManager[None]]
    ) -> tuple[Work, Any]:
        """Capture the launches of ``work``, by any library. Return their replay and its result.

        ``work`` is called inside ``owning()``.
        """

    def timer(self) -> Any:
        raise UnavailableError("the emulator cannot be timed: its speed says nothing of a GPU's")

    def keeping_memory(self) -> AbstractContextManager[None]:
        """Keep freed memory during work that allocates the same large arrays again and again."""
        return nullcontext()

    def count(self, prepare: Work, work: Work, launches: int) -> list[dict[str, float]]:
        """Return the hardware counters of each of the first launches of ``work``.

        It is called several times, each after ``prepare``, since few counters can be read at once.
        """
        raise UnavailableError("the emulator has no hardware counters")

    def tracing(self, calls: bool = True) -> AbstractContextManager[Trace]:
        """Collect every kernel and copy, and with ``calls`` also when each was queued.

        The trace is complete once the block has ended.
        """
        raise UnavailableError("the emulator cannot be profiled: its speed says nothing of a GPU's")

    def details(self) -> dict[str, Any]:
        """Return what a record says of the machine, beside its name."""
        return {}

    def make_room(self) -> None:
        """If memory is short, empty every library's pool, so that none starves another."""

    def capture_id(self, stream: int) -> int:
        """Return the id of the graph that a stream is being captured into, or 0."""
        return 0

    def captured_nodes(self, stream: int) -> int:
        """Count the nodes of that graph."""
        return 0

    def record(self, stream: int) -> Any:
        """Record an event after what is queued on a stream."""

    def wait(self, stream: int, event: Any) -> None: ...

    def reached(self, event: Any) -> bool:
        return True

    def index_of(self, pointer: int) -> int:
        """Return the number of the GPU that an address is on."""
        return 0

    def synchronize(self) -> None:
        """Wait for every stream."""
