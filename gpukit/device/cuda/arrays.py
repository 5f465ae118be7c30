"""PyCUDA arrays in our memory, which other libraries can wrap without a copy."""

import functools
import math
from typing import Any

import numpy as np
from pycuda.gpuarray import GPUArray

from gpukit.device import dlpack, ownership, transfer
from gpukit.device.arrays import permit_transfer, upload, view_of
from gpukit.device.cuda import context, memory
from gpukit.device.current import current
from gpukit.device.ownership import DEFAULT, StreamScope, Usage, this_thread


class Array(GPUArray):  # type: ignore[misc]
    """A ``GPUArray`` that knows who has used it, and speaks DLPack."""

    usage: Usage | None = None  # An array that PyCUDA's arithmetic makes has none.

    @property
    def gpudata(self) -> Any:
        """PyCUDA's own kernels ask for this, and run on the default stream."""
        if self.usage:
            ownership.use(self, self.usage, writes=True)
            self.usage.share(DEFAULT)
        return vars(self)["gpudata"]

    @gpudata.setter
    def gpudata(self, memory: Any) -> None:
        self.__dict__["gpudata"] = memory

    @property
    def ptr(self) -> int:
        return int(self.__dict__["gpudata"] or 0)

    def _lend(self, scopes: list[StreamScope]) -> None:
        ownership.use(self, self.usage, writes=True)
        for scope in scopes:
            if self.usage:
                self.usage.lend(scope)
            else:
                scope.wait_for(DEFAULT)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        self._lend(ownership.library_scopes())  # PyTorch ignores the stream that is named below.
        return {
            "version": 3,
            "shape": self.shape,
            "strides": self.strides,
            "typestr": self.dtype.str,
            "data": (self.ptr, False),
            "stream": None if this_thread.scope.capture else 1,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, 0

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: bool | None = None,
    ) -> Any:
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            if tuple(dl_device) != (dlpack.CPU, 0) or copy is False:
                raise BufferError("this array is on GPU 0, and can be copied only to the host")
            return self.get().__dlpack__(max_version=max_version)
        array = allocate(self.shape, self.dtype) if copy else self
        if copy:
            transfer.copy(view_of(self, "array"), view_of(array, "copy"))
        if stream != -1:
            consumer = StreamScope(stream or 0)
            known = [
                scope for scope in ownership.library_scopes() if scope.handle == consumer.handle
            ]
            array._lend(known)
            # A bare handle is valid only now, so it waits once and is not kept as a lender.
            if not known and array.usage:
                array.usage.finish_before(consumer)
            elif not known:
                consumer.wait_for(DEFAULT)
        return dlpack.write(array)

    def __getitem__(self, index: Any) -> "Array":
        return self._viewed(GPUArray.__getitem__, index)

    def reshape(self, *shape: Any, **options: Any) -> "Array":
        return self._viewed(GPUArray.reshape, *shape, **options)

    def transpose(self, axes: Any = None) -> "Array":
        return self._viewed(GPUArray.transpose, axes)

    def _viewed(self, method: Any, *arguments: Any, **options: Any) -> "Array":
        """Take a view through a plain GPUArray, so that it does not count as a use of memory."""
        context.attach()
        twin = GPUArray.__new__(GPUArray)
        vars(twin).update(vars(self), base=self)
        view = method(twin, *arguments, **options)
        view.__class__ = Array
        view.usage = self.usage
        return view  # type: ignore[no-any-return]

    def get(self, *arguments: Any, **options: Any) -> Any:
        if not arguments and not options:
            return transfer.to_host(self)  # Unlike PyCUDA, this takes any strides and bfloat16.
        permit_transfer(self.nbytes, "to the host")
        with context.pushed():
            current().synchronize()
            return super().get(*arguments, **options)

    def set(self, ary: np.ndarray, *arguments: Any, **options: Any) -> None:
        with ownership.borrowing():
            view = view_of(self, "array", writes=True)
            if not arguments and not options and view.strides is None:
                return upload(ary, view)  # This uses the current stream, and does not wait for it.
        permit_transfer(self.nbytes, "to the device")
        with context.pushed():
            super().set(ary, *arguments, **options)


@functools.lru_cache(maxsize=4096)
def _attributes(shape: tuple[int, ...], dtype: np.dtype) -> tuple[dict[str, Any], int]:
    """GPUArray's constructor costs more than a launch, so its work is done once per shape."""
    context.attach()
    return dict(vars(GPUArray(shape, dtype, gpudata=0))), math.prod(shape) * dtype.itemsize


def allocate(shape: tuple[int, ...], dtype: np.dtype, pooled: bool = True) -> Array:
    attributes, nbytes = _attributes(shape, dtype)
    array = Array.__new__(Array)
    array.__dict__ = own = attributes.copy()
    if nbytes:
        own["base"] = lease = memory.lease(nbytes, pooled)
        own["gpudata"] = lease.block.pointer
        own["usage"] = lease.block.usage
    return array


def wrap(
    pointer: int,
    shape: tuple[int, ...],
    dtype: np.dtype,
    strides: tuple[int, ...] | None = None,
    base: Any = None,
) -> Array:
    context.attach()
    array = Array(shape, dtype, gpudata=pointer, strides=strides, base=base)
    array.usage = getattr(base, "usage", None)
    return array
