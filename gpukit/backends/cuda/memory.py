"""Pooled PyCUDA arrays that other libraries can wrap without a copy."""

import atexit
import ctypes
import functools
import math
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import pycuda.driver as pycuda
from cuda.bindings import driver
from pycuda.gpuarray import GPUArray
from pycuda.tools import DeviceMemoryPool

from gpukit.backends.cuda import context
from gpukit.device import dlpack
from gpukit.device.arrays import upload, view_of
from gpukit.device.tracing import permit_transfer, state
from gpukit.device.transfer import to_host
from gpukit.errors import OutOfMemoryError

_TOTAL = context.device.total_memory()
_MOST_IDLE = _TOTAL // 8  # bytes that a pool may keep for reuse while it grows

# A freed block may still be in use by queued work, so it is reused on the same stream only.
_pools: dict[int, Any] = {}
_unused: deque[Any] = deque()


class Array(GPUArray):  # type: ignore[misc]
    """A ``GPUArray`` that knows its stream and speaks DLPack."""

    stream = 0

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {**super().__cuda_array_interface__, "stream": self.stream or 1}

    @property
    def ptr(self) -> int:
        return int(self.gpudata or 0)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, 0

    def __dlpack__(self, *, stream: int | None = None, **_: Any) -> Any:
        if stream != -1 and (stream or 1) != (self.stream or 1):
            order_streams(first=self.stream, then=stream or 0)
        return dlpack.write(self)

    def __getitem__(self, index: Any) -> "Array":
        return self._derived(super().__getitem__(index))

    def reshape(self, *shape: Any, **options: Any) -> "Array":
        return self._derived(super().reshape(*shape, **options))

    def transpose(self, axes: Any = None) -> "Array":
        return self._derived(super().transpose(axes))

    def _derived(self, view: Any) -> "Array":
        view.__class__, view.stream = Array, self.stream
        return view  # type: ignore[no-any-return]

    def get(self, *arguments: Any, **options: Any) -> Any:
        if not arguments and not options:
            return to_host(self)  # which, unlike PyCUDA, takes any strides and bfloat16
        permit_transfer(self.nbytes, "to the host")
        with context.pushed():
            context.ok(driver.cuStreamSynchronize(self.stream))
            return super().get(*arguments, **options)

    def set(self, ary: np.ndarray, *arguments: Any, **options: Any) -> None:
        view = view_of(self, "array")
        if not arguments and not options and view.strides is None:
            return upload(ary, view)  # on the current stream, and without waiting for it
        permit_transfer(self.nbytes, "to the device")
        with context.pushed():
            super().set(ary, *arguments, **options)


def order_streams(first: int, then: int) -> None:
    context.attach()
    if capturing(then):
        return  # a graph cannot wait for outside work: that is left to whoever replays it
    event = context.ok(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
    context.ok(driver.cuEventRecord(event, first))
    context.ok(driver.cuStreamWaitEvent(then, event, 0))
    context.ok(driver.cuEventDestroy(event))


@functools.lru_cache(maxsize=4096)
def _attributes(shape: tuple[int, ...], dtype: np.dtype) -> dict[str, Any]:
    """GPUArray's constructor costs more than a launch, so its work is done once per shape."""
    return dict(vars(GPUArray(shape, dtype, gpudata=0)))


class _Lease:
    """Keeps a block, or a pool, until the arrays that use it are gone.

    PyCUDA aborts if it is handed memory back in a thread without its context, and garbage is
    collected in any thread. So the block is only put aside here, and freed at the next allocation.
    """

    __slots__ = ("_held",)

    def __init__(self, held: Any) -> None:
        self._held = held

    def __del__(self, put_aside: Callable[[Any], None] = _unused.append) -> None:
        put_aside(self._held)


def detach_pool(stream: int) -> object:
    """Take a stream's pool out of use. Its memory stays allocated while the result is kept."""
    return _Lease(_pools.pop(stream, None))


def allocate(shape: tuple[int, ...], dtype: np.dtype, pooled: bool = True) -> Array:
    if not context.thread.on_stack:
        with context.pushed():
            return allocate(shape, dtype, pooled)
    _unused.clear()
    stream, nbytes = state.stream, math.prod(shape) * dtype.itemsize
    array = Array.__new__(Array)
    array.__dict__.update(_attributes(shape, dtype), stream=stream)
    if nbytes:
        block = _take(stream, nbytes) if pooled else _or_release(pycuda.mem_alloc, nbytes)
        array.gpudata, array.base = int(block), _Lease(block)
    return array


def wrap(pointer: int, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    return Array(shape, dtype, gpudata=pointer)


def _take(stream: int, nbytes: int) -> Any:
    if nbytes > _TOTAL:
        raise _out_of_memory(nbytes)
    if stream not in _pools:
        _pools[stream] = DeviceMemoryPool()
    pool = _pools[stream]
    before = pool.managed_bytes
    block = _or_release(pool.allocate, nbytes)
    grew = pool.managed_bytes > before
    if grew and before - pool.active_bytes > _MOST_IDLE and not capturing(stream):
        pool.free_held()
    return block


def _or_release(take: Callable[[int], Any], nbytes: int) -> Any:
    try:
        return take(nbytes)
    except pycuda.MemoryError:
        release()
    try:
        return take(nbytes)
    except pycuda.MemoryError:
        raise _out_of_memory(nbytes) from None


def capturing(stream: int) -> bool:
    return bool(context.ok(driver.cuStreamIsCapturing(stream)))


def _out_of_memory(nbytes: int) -> OutOfMemoryError:
    free, _ = pycuda.mem_get_info()
    return OutOfMemoryError(f"too large for the GPU: {nbytes:,} bytes needed, {free:,} free")


def release() -> None:
    """Give idle blocks back to the driver, so that other libraries can have them."""
    with context.pushed():
        _unused.clear()
        for stream, pool in list(_pools.items()):
            if stream != state.stream or not capturing(stream):  # another may be destroyed by now
                pool.free_held()


@atexit.register
def _leave() -> None:
    """The driver frees everything at exit. PyCUDA would try too, without its context, and warn."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((_pools, _unused)))
