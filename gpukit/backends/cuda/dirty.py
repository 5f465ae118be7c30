"""Poisoning the free memory of PyTorch and CuPy, and learning what they hand out during a call."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from cuda.bindings import driver

from gpukit.backends.cuda import arrays, memory
from gpukit.backends.cuda.context import attach, ok
from gpukit.device.arrays import POISON
from gpukit.device.interface import Allocation, Ledger, Span
from gpukit.device.ownership import running_torch

_GRANULE = 512  # The driver and CuPy round each allocation up to this many bytes.
_MOST_TRACED = 10**6


@contextmanager
def dirty_memory(lasting: Sequence[Any], variation: int) -> Iterator[Ledger]:
    attach()
    ledger = Ledger(memory.allocations())
    ledger.allocations += filter(None, map(_foreign_allocation, lasting))
    with ExitStack() as stack:
        torch = running_torch()
        if torch and torch.cuda.get_allocator_backend() == "native":
            _poison_pytorch(torch, ledger)
            stack.enter_context(_tracing_pytorch(torch, ledger))
        if cupy := sys.modules.get("cupy"):
            stack.enter_context(_padding_cupy(cupy, ledger))
        ok(driver.cuCtxSynchronize())
        yield ledger


def _poison(span: Span, ledger: Ledger) -> None:
    low, high = span
    if low < high:
        ok(driver.cuMemsetD8(low, POISON, high - low))
        ledger.poisoned.append(span)


def _poison_pytorch(torch: Any, ledger: Ledger) -> None:
    """Poison each free block, and the padding at the end of each block that is in use."""
    for segment in torch.cuda.memory_snapshot():
        # A graph's pool is left alone, since blocks that look free there may hold its results.
        if segment["device"] or any(segment["segment_pool_id"]):
            continue
        for block in segment["blocks"]:
            low = block["address"]
            end = low + block["size"]
            if block["state"] == "inactive":
                _poison((low, end), ledger)
            elif block["state"] == "active_allocated":
                high = low + block["requested_size"]
                _poison((high, end), ledger)
                ledger.allocations.append(Allocation(low, high, 0, end - high))


@contextmanager
def _tracing_pytorch(torch: Any, ledger: Ledger) -> Iterator[None]:
    """Note what PyTorch allocates. A history that the user is recording is left switched on."""
    record = torch.cuda.memory._record_memory_history
    ours = not torch._C._cuda_isHistoryEnabled()
    if ours:
        record("all", context=None, stacks="python", max_entries=_MOST_TRACED)
    try:
        yield
        for event in torch.cuda.memory._snapshot()["device_traces"][0]:
            if event["action"] in ("alloc", "segment_free", "segment_unmap"):
                ledger.claimed.append((event["addr"], event["addr"] + event["size"]))
    finally:
        if ours:
            record(None)


def _padding_cupy(cupy: Any, ledger: Ledger) -> Any:
    """CuPy does not list its free blocks, so each is poisoned as it is handed out, with margins."""
    allocate = cupy.cuda.get_allocator()

    def padded(nbytes: int) -> Any:
        whole = allocate(nbytes + 2 * _GRANULE)
        whole.memset_async(POISON, nbytes + 2 * _GRANULE, cupy.cuda.get_current_stream())
        inner = whole + _GRANULE
        ledger.note(Allocation(inner.ptr, inner.ptr + nbytes, _GRANULE, _GRANULE))
        return inner

    return cupy.cuda.using_allocator(padded)


def _foreign_allocation(array: Any) -> Allocation | None:
    """Describe an array that CuPy or PyCUDA allocated, and that is no view of another."""
    if getattr(array, "base", array) is not None:
        return None
    if type(getattr(getattr(array, "data", None), "mem", None)).__name__ == "PooledMemory":
        low = array.data.ptr
    elif type(getattr(array, "gpudata", None)).__name__ == "DeviceAllocation":
        low = int(array.gpudata)
    else:
        return None
    return Allocation(low, low + array.nbytes, 0, -(low + array.nbytes) % _GRANULE)


def as_bytes(allocation: Any) -> Any:
    """Return an array of bytes over what PyCUDA's ``mem_alloc`` returned."""
    attach()
    status, _, size = driver.cuMemGetAddressRange(int(allocation))
    if status:
        raise ValueError("the allocation has been freed")
    return arrays.wrap(int(allocation), (size,), np.dtype("uint8"))
