"""Device memory, from a stream-ordered pool that the driver shrinks when another library needs it.

A few blocks that were just freed are kept here, which is quicker, and gives a loop the same
addresses each time round.
"""

import functools
import sys
import time
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from cuda.bindings import driver

from gpukit.backends.cuda import context, streams
from gpukit.backends.cuda.context import attach, ok, relaxed
from gpukit.device.ownership import Lane, Usage, here
from gpukit.errors import DeviceError, OutOfMemoryError

_TOTAL = context.device.total_memory()
MOST_KEPT = _TOTAL // 64  # bytes of idle blocks that are kept here
MOST_IDLE = _TOTAL // 8  # and that the driver's pool keeps from other processes
_SMALLEST = 2**18  # what a kept block counts as, which bounds their number

_idle: dict[Any, list["Block"]] = {}  # by the stream that wrote them last, and their size
_kept_bytes = 0
# The garbage collector finalises a whole cycle: it would free a block that its lease then kept.
_leased: set["Block"] = set()
_to_free: deque[tuple[int, int, Usage]] = deque()
_unsettled_bytes = 0
_pauses: list[None] = []
_in_foreign_graphs: list["Block"] = []  # nothing says when such a graph is gone


@functools.cache
def pool() -> tuple[Any, Lane]:
    """With a stream of its own, on which blocks wait for their users before they are freed."""
    attach()
    properties = driver.CUmemPoolProps()
    properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    made = ok(driver.cuMemPoolCreate(properties), "making a memory pool")
    _keep_up_to(MOST_IDLE, made)
    return made, Lane(streams.create())


def _keep_up_to(nbytes: int, handle: Any) -> None:
    threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    ok(driver.cuMemPoolSetAttribute(handle, threshold, driver.cuuint64_t(nbytes)))


@contextmanager
def keeping_all() -> Iterator[None]:
    """Memory in use counts towards the bound, so large results would be mapped anew each time."""
    _keep_up_to(_TOTAL, pool()[0])
    try:
        yield
    finally:
        with suppress(DeviceError):  # after a fault, whose own error says more
            _keep_up_to(MOST_IDLE, pool()[0])


class Block:
    __slots__ = ("__weakref__", "pointer", "size", "usage")

    def __init__(self, pointer: int, size: int) -> None:
        self.pointer, self.size = pointer, size
        self.usage = here.capture.usage if here.capture else Usage()
        weakref.finalize(self, _free, (pointer, size, self.usage)).atexit = False


class Lease:
    """Keeps a block from the idle ones, until the arrays that use it are gone."""

    __slots__ = ("_home", "block")

    def __init__(self, block: Block, home: dict[Any, list[Block]] | None) -> None:
        self.block, self._home = block, home
        _leased.add(block)

    def __del__(self, exiting: Any = sys.is_finalizing, leased: set[Block] = _leased) -> None:
        global _kept_bytes
        block, home = self.block, self._home
        leased.discard(block)
        if home is None or exiting() or (home is _idle and block.size > MOST_KEPT):
            return
        if home is _idle:
            if _kept_bytes + block.size > MOST_KEPT:
                forget_idle()
            _kept_bytes += max(block.size, _SMALLEST)
        home.setdefault((block.usage.writers[0].handle, block.size), []).append(block)


def lease(nbytes: int, pooled: bool) -> Lease:
    global _kept_bytes
    size, capture, stream = -(-nbytes // 512) * 512, here.capture, here.stream
    if stream and not capture and streams.capture_id(stream):
        _in_foreign_graphs.append(block := Block(take(size, captured=True), size))
        return Lease(block, None)
    home = capture.idle if capture else _idle if pooled else None
    try:
        block = (home or {})[stream, size].pop()
    except LookupError:
        return Lease(Block(take(size, captured=bool(capture)), size), home)
    block.usage.use(writes=True)
    if not capture:
        _kept_bytes -= max(size, _SMALLEST)
        block.usage.lenders = ()
    return Lease(block, home)


def take(size: int, captured: bool) -> int:
    """A graph gets memory that is there before it runs, so that its addresses stay valid."""
    attach()
    with relaxed():
        handle, own = pool()
        for _ in range(2 if size <= _TOTAL else 0):
            stream = own.handle if captured else here.stream
            result = driver.cuMemAllocFromPoolAsync(size, handle, stream)
            if result[0] != driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                if captured:
                    ok(driver.cuStreamSynchronize(stream))
                return int(ok(result, "allocating"))
            if not captured:
                release()
        free = driver.cuMemGetInfo()[1]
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
                if _unsettled_bytes > MOST_KEPT and _settled(own.handle):
                    _unsettled_bytes = 0
        except (IndexError, RuntimeError):  # another thread was quicker, or the GPU has faulted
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
    ok(driver.cuMemFreeAsync(pointer, stream))


@contextmanager
def nothing_freed() -> Iterator[None]:
    """Freeing waits for the default stream, which would spoil a capture."""
    _pauses.append(None)
    try:
        yield
    finally:
        _pauses.pop()
        _free()


def forget_idle() -> None:
    global _kept_bytes
    _kept_bytes = 0
    _idle.clear()


def release() -> None:
    """Give every idle block back to the driver, and so to other processes."""
    forget_idle()
    ok(driver.cuStreamSynchronize(pool()[1].handle))
    ok(driver.cuMemPoolTrimTo(pool()[0], 0))
