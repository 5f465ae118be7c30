"""Poisoning the free memory of PyTorch and CuPy, and learning what they hand out during a call.

A block is written only while we hold it, since another thread may be given a free one at any time.
"""

import functools
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
from cuda.bindings import driver
from pycuda import driver as pycuda

from gpukit.device.arrays import POISON, is_tensor
from gpukit.device.cuda import arrays, memory
from gpukit.device.cuda.context import attach, ok
from gpukit.device.interface import Allocation, Ledger, Work
from gpukit.device.ownership import running_torch

_GRANULE = 512  # The driver and CuPy round each allocation up to this many bytes.
_SMALL = 2**20  # PyTorch serves requests up to this size from a pool of their own.
_MAX_TRACED = 10**6


@contextmanager
def dirty_memory(lasting: Sequence[Any], variation: int) -> Iterator[Ledger]:
    attach()
    ledger = Ledger(memory.allocations())
    ledger.allocations += filter(None, map(_foreign_allocation, lasting))
    with ExitStack() as stack:
        torch = running_torch()
        if torch and torch.cuda.get_allocator_backend() == "native":
            with _pytorchs_free_blocks_poisoned(torch, ledger):
                stack.enter_context(_tracing_pytorch(torch, ledger))
        if cupy := sys.modules.get("cupy"):
            stack.enter_context(_padding_cupy(cupy, ledger))
        yield ledger


@contextmanager
def _pytorchs_free_blocks_poisoned(torch: Any, ledger: Ledger) -> Iterator[None]:
    """Take each free block from the allocator, poison it, and give it back after the block."""
    free = []
    for segment in torch.cuda.memory_snapshot():
        # A graph's pool is left alone, since blocks that look free there may hold its results.
        if segment["device"] or any(segment["segment_pool_id"]):
            continue
        for block in segment["blocks"]:
            low, size = block["address"], block["size"]
            if block["state"] == "active_allocated":
                high = low + block["requested_size"]
                ledger.allocations.append(Allocation(low, high, 0, low + size - high))
            elif block["state"] == "inactive" and segment["segment_type"] == "small":
                free += [
                    (min(size - at, _SMALL), segment["stream"]) for at in range(0, size, _SMALL)
                ]
            elif block["state"] == "inactive" and size > _SMALL:
                free.append((size, segment["stream"]))
    with ExitStack() as held:
        ok(driver.cuCtxSynchronize())  # A free block may still be in use on its stream.
        for size, stream in sorted(free, reverse=True):
            with suppress(torch.OutOfMemoryError):  # Another thread was quicker.
                pointer = torch.cuda.caching_allocator_alloc(size, 0, stream)
                held.callback(torch.cuda.caching_allocator_delete, pointer)
                ok(driver.cuMemsetD8Async(pointer, POISON, size, stream))
                ledger.poisoned.append((pointer, pointer + size))
        ok(driver.cuCtxSynchronize())
        yield


@contextmanager
def _tracing_pytorch(torch: Any, ledger: Ledger) -> Iterator[None]:
    """Note what PyTorch allocates. A history that the user is recording is left switched on."""

    def update() -> None:
        events = torch.cuda.memory._snapshot()["device_traces"][0]
        for event in events:
            if event["action"] in ("alloc", "segment_free", "segment_unmap"):
                ledger.claimed.append((event["addr"], event["addr"] + event["size"]))
        if ours:  # The user's history has earlier work too.
            ledger.peaks["torch"] = _peak_bytes(events)

    ledger.update = update
    record = torch.cuda.memory._record_memory_history
    ours = not torch._C._cuda_isHistoryEnabled()
    if ours:
        record("all", context=None, stacks="python", max_entries=_MAX_TRACED)
    try:
        yield
    finally:
        if ours:
            record(None)


def _peak_bytes(events: list[dict[str, Any]]) -> int:
    """PyTorch's own peak would have to be reset for this, and the user may be reading that."""
    sizes: dict[int, int] = {}
    held = peak = 0
    for event in events:
        if event["action"] == "alloc":
            sizes[event["addr"]] = event["size"]
            held += event["size"]
            peak = max(peak, held)
        elif event["action"] == "free_requested":
            held -= sizes.pop(event["addr"], 0)
    return peak


def poison_like(array: Any) -> Work | None:
    """The function returns the poisoned block, which is free again once that is dropped."""
    if is_tensor(array):
        torch = sys.modules["torch"]
        size = (array.untyped_storage().nbytes(),)
        return functools.partial(torch.full, size, POISON, dtype=torch.uint8, device="cuda")
    if type(array).__module__.startswith("cupy"):
        return functools.partial(sys.modules["cupy"].full, array.nbytes, POISON, "uint8")
    if hasattr(array, "gpudata"):
        return functools.partial(_poisoned, array.nbytes, bool(getattr(array, "usage", None)))
    return None


def _poisoned(nbytes: int, is_ours: bool) -> Any:
    block = arrays.allocate((nbytes,), np.dtype("uint8")) if is_ours else pycuda.mem_alloc(nbytes)
    ok(driver.cuMemsetD8(block.ptr if is_ours else int(block), POISON, nbytes))
    return block


def _padding_cupy(cupy: Any, ledger: Ledger) -> Any:
    """CuPy does not list its free blocks, so each is poisoned as it is handed out, with margins."""
    allocate = cupy.cuda.get_allocator()
    used_bytes = cupy.get_default_memory_pool().used_bytes
    before = used_bytes()

    def padded(nbytes: int) -> Any:
        whole = allocate(nbytes + 2 * _GRANULE)
        whole.memset_async(POISON, nbytes + 2 * _GRANULE, cupy.cuda.get_current_stream())
        inner = whole + _GRANULE
        ledger.peaks["cupy"] = max(ledger.peaks.get("cupy", 0), used_bytes() - before)
        ledger.note(Allocation(inner.ptr, inner.ptr + nbytes, _GRANULE, _GRANULE))
        return inner

    return cupy.cuda.using_allocator(padded)


def _foreign_allocation(array: Any) -> Allocation | None:
    """Describe an array that CuPy or PyCUDA allocated, and that is no view of another."""
    if getattr(array, "base", array) is not None:
        return None
    if type(getattr(getattr(array, "data", None), "mem", None)).__name__ == "PooledMemory":
        low = array.data.ptr
        if low != array.data.mem.ptr or array.data.mem.size - array.nbytes >= _GRANULE:
            return None  # It was carved from a larger buffer.
    elif type(getattr(array, "gpudata", None)).__name__ == "DeviceAllocation":
        low = int(array.gpudata)
    else:
        return None
    return Allocation(low, low + array.nbytes, 0, -(low + array.nbytes) % _GRANULE)


def as_bytes(allocation: Any) -> Any:
    """Return an array of bytes over what PyCUDA's ``mem_alloc`` returned, unless it is freed."""
    attach()
    status, _, size = driver.cuMemGetAddressRange(int(allocation))
    return (
        None
        if status
        else arrays.wrap(int(allocation), (size,), np.dtype("uint8"), base=allocation)
    )
