"""Pooled PyCUDA arrays that other libraries can wrap without a copy."""

import atexit
import ctypes
import functools
import math
from typing import Any

import numpy as np
import pycuda.driver as pycuda
from cuda.bindings import driver
from pycuda.gpuarray import GPUArray
from pycuda.tools import DeviceMemoryPool

from gpukit.device import context, dlpack
from gpukit.device.layout import to_host
from gpukit.device.seam import state
from gpukit.errors import OutOfMemoryError

_TOTAL = context.device.total_memory()
_MOST_IDLE = _TOTAL // 8  # bytes that a pool may keep for reuse while it grows

# A freed block may still be in use by queued work, so it is reused on the same stream only.
pools: dict[int, Any] = {}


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
        with context.pushed():
            context.ok(driver.cuStreamSynchronize(self.stream))
            if arguments or options:
                return super().get(*arguments, **options)
            return to_host(self)  # which, unlike PyCUDA, takes any strides and bfloat16


def order_streams(first: int, then: int) -> None:
    context.attach()
    event = context.ok(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
    context.ok(driver.cuEventRecord(event, first))
    context.ok(driver.cuStreamWaitEvent(then, event, 0))
    context.ok(driver.cuEventDestroy(event))


@functools.lru_cache(maxsize=4096)
def _attributes(shape: tuple[int, ...], dtype: np.dtype) -> dict[str, Any]:
    """GPUArray's constructor costs more than a launch, so its work is done once per shape."""
    return dict(vars(GPUArray(shape, dtype, gpudata=0)))


def allocate(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    if not context.on_stack():
        with context.pushed():
            return allocate(shape, dtype)
    stream, nbytes = state.stream, math.prod(shape) * dtype.itemsize
    block = _take(stream, nbytes) if nbytes else None
    array = Array.__new__(Array)
    array.__dict__.update(_attributes(shape, dtype), gpudata=block, stream=stream)
    return array


def _take(stream: int, nbytes: int) -> Any:
    if nbytes > _TOTAL:
        raise _out_of_memory(nbytes)
    if stream not in pools:
        pools[stream] = DeviceMemoryPool()
    pool = pools[stream]
    before = pool.managed_bytes
    try:
        block = pool.allocate(nbytes)
    except pycuda.MemoryError:
        release()
        try:
            block = pool.allocate(nbytes)
        except pycuda.MemoryError:
            raise _out_of_memory(nbytes) from None
    grew = pool.managed_bytes > before
    if grew and before - pool.active_bytes > _MOST_IDLE and not _capturing(stream):
        pool.free_held()
    return block


def _capturing(stream: int) -> bool:
    return bool(context.ok(driver.cuStreamIsCapturing(stream)))


def _out_of_memory(nbytes: int) -> OutOfMemoryError:
    free, _ = pycuda.mem_get_info()
    return OutOfMemoryError(f"too large for the GPU: {nbytes:,} bytes needed, {free:,} free")


def release() -> None:
    """Give idle blocks back to the driver, so that other libraries can have them."""
    with context.pushed():
        for stream, pool in list(pools.items()):
            if stream != state.stream or not _capturing(stream):
                pool.free_held()


@atexit.register
def _leave() -> None:
    """The driver frees everything at exit. PyCUDA would try too, without its context, and warn."""
    for pool in pools.values():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pool))
