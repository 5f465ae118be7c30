"""One description for any array, wherever it lives and whoever made it."""

import functools
import math
import operator
import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from gpukit.device import dlpack, ownership
from gpukit.device.current import current
from gpukit.device.interface import DeviceArray
from gpukit.device.ownership import StreamScope, Usage, borrow, this_thread
from gpukit.device.watch import watcher
from gpukit.errors import TransferError

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
C_TYPES = {
    np.dtype("float32"): "float",
    np.dtype("float64"): "double",
    np.dtype("float16"): "Half",
    BFLOAT16: "BFloat",
}
POISON = 0xFF  # With this in every byte, each float type reads NaN and an integer reads -1.
_ARRAY_ATTRIBUTES = ("__cuda_array_interface__", "__dlpack__", "gpudata")
RAW_MEMORY = "DeviceAllocation"  # PyCUDA's mem_alloc returns one, which has no shape or dtype.


class View(NamedTuple):
    """Where an array lies and how it is laid out.

    The strides are in bytes, and are None for a C-contiguous array. The owner keeps the memory
    alive. For an array on the host, it is the NumPy array itself.
    """

    ptr: int
    shape: tuple[int, ...]
    dtype: np.dtype
    strides: tuple[int, ...] | None
    owner: Any
    on_host: bool = False
    writable: bool = True

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def steps(self) -> tuple[int, ...]:
        """The strides, spelled out also when contiguous."""
        return self.strides or dense_strides(self.shape, self.dtype.itemsize)

    def rows(self, first: int, count: int) -> "View":
        """Return ``[first : first + count]`` of a dense array."""
        step = math.prod(self.shape[1:]) * self.dtype.itemsize
        return View(self.ptr + first * step, (count, *self.shape[1:]), self.dtype, None, self.owner)

    def row(self, index: int) -> "View":
        step = math.prod(self.shape[1:]) * self.dtype.itemsize
        return View(self.ptr + index * step, self.shape[1:], self.dtype, None, self.owner)

    def transposed(self, order: Sequence[int]) -> "View":
        shape, steps = (tuple(sizes[axis] for axis in order) for sizes in (self.shape, self.steps))
        owner = self.owner.transpose(order) if self.on_host else self.owner
        return self._replace(shape=shape, strides=_unusual(shape, steps, self.dtype), owner=owner)


_view = functools.partial(tuple.__new__, View)  # This takes a third of the time of View(...).


def is_array(thing: Any) -> bool:
    kind: Any = type(thing)  # Asking the object itself could run anybody's __getattr__.
    return _is_array_type(kind)


@functools.lru_cache(maxsize=1024)
def _is_array_type(kind: Any) -> bool:
    if kind is View or kind.__name__.endswith(RAW_MEMORY):
        return True
    return any(hasattr(kind, name) for name in _ARRAY_ATTRIBUTES)


def is_tensor(thing: Any) -> bool:
    return issubclass(type(thing), getattr(sys.modules.get("torch"), "Tensor", ()))


def host_array(
    pointer: int, shape: tuple[int, ...], dtype: np.dtype, strides: Any, owner: Any
) -> np.ndarray:
    """Return a NumPy array over host memory that ``owner`` keeps alive."""
    if 0 in shape:
        return np.empty(shape, dtype)
    layout = {"shape": shape, "strides": strides, "typestr": f"|V{dtype.itemsize}"}
    interface = {"version": 3, "data": (pointer, False), **layout}
    holder: Any = SimpleNamespace(__array_interface__=interface, owner=owner)
    return np.asarray(holder).view(dtype)


def address(view: View | None) -> int:
    return view.ptr if view else 0


def dense_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@functools.lru_cache(maxsize=4096)
def _unusual(
    shape: tuple[int, ...], strides: tuple[int, ...] | None, dtype: np.dtype
) -> tuple[int, ...] | None:
    """Return the strides, or None if they are those of a C-contiguous array."""
    if strides is None or 0 in shape:
        return None
    expected = dtype.itemsize
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size != 1 and stride != expected:
            return strides
        expected *= size
    return None


def view_of(array: Any, name: str, writes: bool = False) -> View:
    """Describe ``array`` without copying it, and wait for it. ``name`` is for messages."""
    if isinstance(array, View):
        return array
    if type(usage := getattr(array, "usage", None)) is Usage:
        ownership.use(array, usage, writes)
        shape = array.shape
        dtype = array.dtype
        return View(array.ptr, shape, dtype, _unusual(shape, array.strides, dtype), array)
    if view := _borrowed(array, name, writes):
        if this_thread.capture:
            ownership.use(view.owner, None, writes)
        return view
    try:
        if is_tensor(array) and array.is_cpu:
            # Its own numpy() knows no bfloat16, and would forbid resizing the tensor for good.
            view = tensor_view(array.resolve_conj().resolve_neg())
            host = host_array(view.ptr, view.shape, view.dtype, view.strides, view.owner)
            writable = view.owner is array
        else:
            host = np.asarray(array)
            writable = isinstance(array, np.ndarray) and host.flags.writeable
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} is not an array: {error}") from error
    return View(0, host.shape, host.dtype.newbyteorder("="), None, host, True, writable)


def _borrowed(array: Any, name: str, writes: bool) -> View | None:
    """Describe and borrow another library's device array. Return None for anything else."""
    # A tensor is read directly, since PyTorch's own interfaces cost more than a launch.
    if getattr(array, "is_cuda", False):
        if index := array.get_device():
            require_first_gpu(index, name)
        if array.is_conj() or array.is_neg():  # Its memory holds other values than it stands for.
            if writes:
                raise ValueError(f"{name} is lazily conjugated or negated, and cannot be written")
            array = array.resolve_conj().resolve_neg()
        if (handle := sys.modules["torch"]._C._cuda_getCurrentRawStream(0)) != this_thread.stream:
            borrow(StreamScope(handle))
        return tensor_view(array)
    # A PyCUDA array is read directly too, since its interface cannot say bfloat16.
    if hasattr(array, "gpudata"):
        base = array
        while base is not None and not getattr(base, "usage", None):
            base = getattr(base, "base", None)
        if base is not None:  # PyCUDA made this view of one of our arrays.
            ownership.use(base, base.usage, writes)
        borrow(ownership.DEFAULT)
        shape = array.shape
        dtype = array.dtype
        unusual = _unusual(shape, array.strides, dtype)
        return View(int(array.gpudata or 0), shape, dtype, unusual, array)
    if hasattr(array, "__dlpack_device__") and dlpack.on_gpu(array):
        require_first_gpu(array.__dlpack_device__()[1], name)
        lender = ownership.cupy_scope() if type(array).__module__.startswith("cupy") else None
        pointer, shape, dtype, strides, capsule = dlpack.read(
            array, -1 if lender else this_thread.stream
        )
        borrow(lender, capsule)
        return View(pointer, shape, dtype, _unusual(shape, strides, dtype), capsule)
    if (interface := getattr(array, "__cuda_array_interface__", None)) is not None:
        pointer, read_only = interface["data"]
        handle = interface.get("stream")
        require_first_gpu(current().index_of(pointer), name)
        if interface.get("mask") is not None:
            raise TypeError(f"{name} has a mask, which gpukit would not heed")
        borrow(None if handle is None else StreamScope(handle, array), array)
        shape = tuple(interface["shape"])
        code = interface["typestr"]
        dtype = BFLOAT16 if code[1:] == "V2" else np.dtype(code)
        unusual = _unusual(shape, tuple(interface.get("strides") or ()) or None, dtype)
        return View(pointer, shape, dtype, unusual, array, writable=not read_only)
    return None


def read_again(*kept: Any) -> None:
    """Wait for the views that an earlier call kept, which may have been on another stream."""
    for each in kept:
        if not isinstance(each, View):
            read_again(*each if isinstance(each, tuple | list) else ())
        elif usage := getattr(each.owner, "usage", None):
            ownership.use(each.owner, usage, writes=False)
        elif not each.on_host and this_thread.allocator is None:
            ownership.use(each.owner, None, writes=False)
            for scope in ownership.library_scopes():
                borrow(scope)


def tensor_view(tensor: Any) -> View:
    """Describe a PyTorch tensor, whose memory is taken to be the device's."""
    shape = tuple(tensor.shape)
    dtype = _dtype_named(tensor.dtype)
    strides = None
    if not tensor.is_contiguous():
        strides = _unusual(shape, tuple(step * dtype.itemsize for step in tensor.stride()), dtype)
    return _view((tensor.data_ptr(), shape, dtype, strides, tensor, False, True))


@functools.cache
def _dtype_named(dtype: Any) -> np.dtype:
    """A type that NumPy lacks, such as two packed floats of four bits, is taken for its bits."""
    name = str(dtype).removeprefix("torch.")
    is_known = name != "complex32" and (hasattr(np, name) or hasattr(ml_dtypes, name))
    return np.dtype(name if is_known else f"uint{8 * dtype.itemsize}")


def require_first_gpu(index: int, name: str) -> None:
    if index != 0:
        raise ValueError(
            f"{name} is on GPU {index}, but gpukit uses GPU 0: choose with CUDA_VISIBLE_DEVICES"
        )


def allocate(shape: tuple[int, ...], dtype: np.dtype) -> View:
    if this_thread.allocator is not None:
        return view_of(this_thread.allocator(shape, dtype), "a new array")
    device = current()
    array = device.allocate(shape, dtype)
    pointer = array.ptr
    if watcher.watch is not None:
        watcher.watch.note(array.nbytes)
        weakref.finalize(array, watcher.watch.note, -array.nbytes)
        if array.nbytes:
            fresh = device.allocation_of(array)
            device.fill(pointer - fresh.before, POISON, fresh.before + array.nbytes + fresh.behind)
            watcher.watch.ledger.note(fresh)
    return _view((pointer, shape, dtype, None, array, False, True))


def empty(shape: int | Sequence[int], dtype: DTypeLike = "float32") -> DeviceArray:
    """Return an uninitialised device array from the memory pool."""
    sizes = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    if min(sizes, default=0) < 0:
        raise ValueError(f"shape must not be negative, got {shape}")
    if np.dtype(dtype).hasobject:
        raise TypeError("dtype must be numeric: Python objects cannot go to a device")
    return allocate(sizes, np.dtype(dtype)).owner


def to_device(array: Any) -> DeviceArray:
    """Return a contiguous device copy of a host array."""
    view = view_of(array, "array")
    if not view.on_host:
        raise TypeError("array is already on the device")
    result = empty(view.shape, view.dtype)
    upload(view.owner, view_of(result, "array"))
    return result


def upload(host: np.ndarray, target: View) -> None:
    """Copy a host array into a dense device array of the same shape and dtype."""
    if (host.shape, host.dtype.newbyteorder("=")) != (target.shape, target.dtype) or target.strides:
        raise ValueError(
            f"expected a {target.dtype} array of shape {target.shape}, for dense memory"
        )
    if host.size:
        permit_transfer(host.nbytes, "to the device")
        current().upload(target.ptr, np.ascontiguousarray(host, dtype=target.dtype))


@contextmanager
def no_transfers() -> Iterator[None]:
    """Raise ``TransferError`` where gpukit would copy between host and device in this thread."""
    outer = this_thread.may_transfer
    this_thread.may_transfer = False
    try:
        yield
    finally:
        this_thread.may_transfer = outer


def permit_transfer(nbytes: int, direction: str) -> None:
    """Raise if this copy is forbidden. Every copy between host and device asks first."""
    if this_thread.capture or this_thread.scope.capture:
        raise TransferError(
            f"a graph cannot copy {nbytes:,} bytes {direction} when it is replayed: "
            "give it device arrays, also for lengths and tags, and read its results afterwards"
        )
    if not this_thread.may_transfer:
        raise TransferError(f"this would copy {nbytes:,} bytes {direction}, inside no_transfers()")
