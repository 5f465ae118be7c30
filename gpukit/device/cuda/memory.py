"""Device memory, from a stream-ordered pool that the driver shrinks when another library needs it.

A few blocks that were just freed are kept here, which is quicker, and gives a loop the same
addresses each time round.
"""

import sys
import time
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from cuda.bindings import driver

from gpukit import processes
from gpukit.device.cuda import context
from gpukit.device.cuda.context import attach, ok, relaxed
from gpukit.device.interface import Allocation
from gpukit.device.ownership import StreamScope, Usage, once, this_thread
from gpukit.errors import DeviceError, OutOfMemoryError

_POOLS = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED
# Some virtual GPUs have no pools. Their blocks come from the driver itself, which is slower.
has_pools = bool(ok(driver.cuDeviceGetAttribute(_POOLS, 0)))
_TOTAL = context.device.total_memory()
MAX_KEPT = _TOTAL // 64  # This module keeps at most so many bytes of idle blocks.
MAX_IDLE = _TOTAL // 8  # The driver's pool keeps at most so many from other processes.
_SMALLEST = 2**18  # A kept block counts as at least this large, which bounds their number.
MARGIN = 512  # Each block has this many spare bytes at either end, where stray writes are sought.

# Idle blocks are listed by the stream that wrote them last, and by their size.
_idle: dict[Any, list["Block"]] = {}
_kept_bytes = 0
# The garbage collector finalises a whole cycle at once. Without these references it would free
# a block that the block's lease then put among the idle ones.
_leased: set["Block"] = set()
_to_free: deque[tuple[int, int, Usage]] = deque()
_unsettled_bytes = 0
_pauses: list[None] = []
# Blocks in another library's graph are never freed, since nothing says when that graph is gone.
_in_foreign_graphs: list["Block"] = []
# compute-sanitizer needs each array to be an allocation of its own, since a pool pads and reuses
# its blocks. That hides overruns, and reads of unwritten memory.
exact = processes.under_sanitizer()


@once
def pool() -> tuple[Any, StreamScope]:
    """Return the pool and its own stream, on which a block waits for its users before a free."""
    attach()
    if not has_pools:
        return None, StreamScope(context.create_stream())
    properties = driver.CUmemPoolProps()
    properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    made = ok(driver.cuMemPoolCreate(properties), "making a memory pool")
    _keep_up_to(MAX_IDLE, made)
    return made, StreamScope(context.create_stream())


def _keep_up_to(nbytes: int, handle: Any) -> None:
    threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    if has_pools:
        ok(driver.cuMemPoolSetAttribute(handle, threshold, driver.cuuint64_t(nbytes)))


@contextmanager
def keeping_all() -> Iterator[None]:
    """Lift the pool's bound, so that large results are not mapped anew in every timed call."""
    _keep_up_to(_TOTAL, pool()[0])
    try:
        yield
    finally:
        with suppress(DeviceError):  # This fails after a GPU fault, whose own error says more.
            _keep_up_to(MAX_IDLE, pool()[0])


class Block:
    """A block has ``size`` bytes from ``pointer`` on. The array that has it now uses ``used``."""

    __slots__ = ("__weakref__", "margin", "pointer", "size", "usage", "used")

    def __init__(self, size: int, captured: bool) -> None:
        self.size = self.used = size
        self.usage = this_thread.capture.usage if this_thread.capture else Usage()
        if exact:
            attach()
            self.margin = 0
            with relaxed():
                self.pointer = int(ok(driver.cuMemAlloc(size), "allocating"))
        else:
            start = take(size, captured)
            self.margin = MARGIN
            self.pointer = start + MARGIN
            weakref.finalize(self, _free, (start, size, self.usage)).atexit = False

    @property
    def allocation(self) -> Allocation:
        behind = self.size - self.used + self.margin
        return Allocation(self.pointer, self.pointer + self.used, self.margin, behind)


def allocations() -> list[Allocation]:
    return [block.allocation for block in list(_leased)]


class Lease:
    """A lease keeps a block out of the idle lists until the arrays that use it are gone."""

    __slots__ = ("_home", "block")

    def __init__(self, block: Block, nbytes: int, home: dict[Any, list[Block]] | None) -> None:
        block.used = nbytes
        self.block = block
        self._home = home
        _leased.add(block)

    def __del__(self, exiting: Any = sys.is_finalizing, leased: set[Block] = _leased) -> None:
        global _kept_bytes
        block = self.block
        home = self._home
        leased.discard(block)
        if home is None or exiting() or (home is _idle and block.size > MAX_KEPT):
            return
        if home is _idle:
            if _kept_bytes + block.size > MAX_KEPT:
                forget_idle()
            _kept_bytes += max(block.size, _SMALLEST)
        home.setdefault((block.usage.writers[0].handle, block.size), []).append(block)


def lease(nbytes: int, pooled: bool) -> Lease:
    global _kept_bytes
    if exact:  # Such a block is never freed, so no later array gets its address.
        return Lease(Block(nbytes, captured=False), nbytes, None)
    size = -(-nbytes // 512) * 512
    capture = this_thread.capture
    stream = this_thread.stream
    if stream and not capture and context.capture_id(stream):
        block = Block(size, captured=True)
        _in_foreign_graphs.append(block)
        return Lease(block, nbytes, None)
    home = _idle if pooled else None
    if capture:
        home = capture.idle
    try:
        block = (home or {})[stream, size].pop()
    except LookupError:
        return Lease(Block(size, captured=bool(capture)), nbytes, home)
    block.usage.use(writes=True)
    if not capture:
        _kept_bytes -= max(size, _SMALLEST)
        block.usage.lenders = ()
    return Lease(block, nbytes, home)


def take(size: int, captured: bool) -> int:
    """Allocate a block with its margins. A graph's exists before it runs, so its addresses hold."""
    attach()
    with relaxed():
        handle, own = pool()
        for _ in range(2 if size <= _TOTAL else 0):
            stream = own.handle if captured else this_thread.stream
            if has_pools:
                result = driver.cuMemAllocFromPoolAsync(size + 2 * MARGIN, handle, stream)
            else:
                result = driver.cuMemAlloc(size + 2 * MARGIN)
            if result[0] != driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                if captured:
                    ok(driver.cuStreamSynchronize(stream))
                return int(ok(result, "allocating"))
            if not captured:
                release()
        free = unclaimed_bytes()
    raise OutOfMemoryError(f"too large for the GPU: {size:,} bytes needed, {free:,} free")


def _free(*blocks: tuple[int, int, Usage]) -> None:
    """Garbage is collected in any thread at any time, so nothing here may raise."""
    global _unsettled_bytes
    _to_free.extend(blocks)
    while _to_free and not _pauses:
        try:
            pointer, size, usage = _to_free.popleft()
            with relaxed():
                usage.finish_before(own := pool()[1])
                give(pointer, own.handle)
                _unsettled_bytes += size
                if _unsettled_bytes > MAX_KEPT and _settled(own.handle):
                    _unsettled_bytes = 0
        except (IndexError, RuntimeError):  # Another thread was quicker, or the GPU has faulted.
            return


def _settled(stream: int) -> bool:
    """Other libraries can have freed memory only once the host has waited for its stream.

    A GPU that is at work is not waited for: the next call that waits for all of it will do.
    """
    end = time.perf_counter() + 0.002
    while not driver.cuStreamQuery(0)[0] and time.perf_counter() < end:
        if not driver.cuStreamQuery(stream)[0]:
            return not driver.cuStreamSynchronize(stream)[0]
    return False


def give(pointer: int, stream: int) -> None:
    attach()
    if has_pools:
        ok(driver.cuMemFreeAsync(pointer, stream))
    else:
        ok(driver.cuStreamSynchronize(stream))
        ok(driver.cuMemFree(pointer))


@contextmanager
def nothing_freed() -> Iterator[None]:
    """Put off all frees. A free waits for the default stream, which would spoil a capture."""
    _pauses.append(None)
    try:
        yield
    finally:
        _pauses.pop()
        _free()


def unclaimed_bytes() -> int:
    """Return what the driver has free."""
    status, free, _ = driver.cuMemGetInfo()
    return int(ok((status, free)))


def free_bytes() -> int:
    """Return what the driver has free, with what our pool holds and is not using."""
    attach()
    if not has_pools:
        return unclaimed_bytes()
    kinds = driver.CUmemPool_attribute
    reserved, used = (
        int(ok(driver.cuMemPoolGetAttribute(pool()[0], kind)))
        for kind in (
            kinds.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT,
            kinds.CU_MEMPOOL_ATTR_USED_MEM_CURRENT,
        )
    )
    return unclaimed_bytes() + reserved - used


def forget_idle() -> None:
    global _kept_bytes
    _kept_bytes = 0
    _idle.clear()


def release() -> None:
    """Give every idle block back to the driver, and so to other processes."""
    forget_idle()
    ok(driver.cuStreamSynchronize(pool()[1].handle))
    if has_pools:
        ok(driver.cuMemPoolTrimTo(pool()[0], 0))
