"""Reading, saving, filling and fingerprinting an array, whichever library made it."""

import re
import sys
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gpukit.device import transfer
from gpukit.device.arrays import RAW_MEMORY, View, allocate, is_array, is_tensor, upload, view_of
from gpukit.device.current import current
from gpukit.device.interface import AddressRange
from gpukit.device.kernel import builtin, ceil_div, geometry_of


class Buffer:
    """A buffer gives access to the elements of one array, on the device or on the host.

    The elements lie between the addresses ``low`` and ``high``. Two buffers are equal if they have
    the same elements, which ``key`` describes. ``name`` is what messages call the array.
    Resizing moves a tensor's storage or frees it, and its buffer follows.
    """

    def __init__(self, array: Any, name: str) -> None:
        self.name = name
        self.array = _as_stored(array)
        self._storage_bytes = self.array.untyped_storage().nbytes() if is_tensor(self.array) else 0
        view = view_of(self.array, name)
        self._locate(view)
        self.key = (self.address, view.shape, self.strides, view.dtype)

    def _locate(self, view: View) -> None:
        if view.on_host:
            self.address = view.owner.ctypes.data
            self.strides = view.owner.strides
        else:
            self.address = view.ptr
            self.strides = view.steps

        axes = list(zip(view.shape, self.strides, strict=True))
        extents = [(size - 1) * stride for size, stride in axes]
        self.low = self.address + sum(each for each in extents if each < 0)
        self.high = self.address + sum(each for each in extents if each > 0) + view.dtype.itemsize

        if not view.on_host and 0 in self.strides:  # A broadcast axis has one element in memory.
            view = view._replace(shape=tuple(size if stride else 1 for size, stride in axes))
        self._view = view

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Buffer) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def span(self) -> AddressRange:
        return self.low, self.high

    @property
    def view(self) -> View:
        """Describe the elements where they lie now. There are none while their memory is freed."""
        if self._storage_bytes and self.array.data_ptr() != self.address:
            if is_freed(self.array):
                return view_of(np.empty(0, self._view.dtype), self.name)
            self._locate(view_of(self.array, self.name))
        return self._view

    @property
    def holds_floats(self) -> bool:
        return not is_integer(self.view.dtype) and not self.view.dtype.names

    def overlaps(self, others: Iterable["Buffer"]) -> bool:
        return any(self.low < other.high and other.low < self.high for other in others)

    def lies_within(self, others: Iterable["Buffer"]) -> bool:
        return any(other.low <= self.low and self.high <= other.high for other in others)

    def read(self) -> np.ndarray:
        """Return a copy on the host."""
        values = transfer.to_host(self.view)
        return values.copy() if self.view.on_host else values

    def write(self, values: Any) -> None:
        """Copy ``values`` into the array. A read-only host array is left as it is."""
        source = view_of(values, self.name)
        if source.size and is_freed(self.array):
            self.array.untyped_storage().resize_(self._storage_bytes)
        if self.view.on_host:
            if self.view.owner.flags.writeable:
                self.view.owner[...] = source.owner
        elif source.on_host and self.view.strides is None:
            upload(source.owner, self.view)
        else:
            transfer.copy(transfer.dense(source), self.view)

    def fill(self, byte: int) -> None:
        """Set every byte of every element."""
        view = self.view
        element = np.full(view.dtype.itemsize, byte, np.uint8).view(view.dtype)
        if view.on_host:
            self.write(element.reshape(()))
        elif view.strides is None:
            current().fill(view.ptr, byte, view.nbytes)
        else:
            on_device = transfer.dense(view_of(element, self.name))
            broadcast = on_device._replace(shape=view.shape, strides=(0,) * len(view.shape))
            transfer.copy(broadcast, view)


def saved(view: View) -> View:
    """Return a copy on the same side. On the device, that is in memory outside the pool.

    A kernel's time can vary by a tenth with the address of its output, so that address must not
    depend on what the check has copied.
    """
    if view.on_host:
        return view_of(np.array(view.owner), "a copy")
    copy = view_of(current().allocate(view.shape, view.dtype, pooled=False), "a copy")
    transfer.copy(view, copy)
    return copy


def fingerprints(views: Sequence[View]) -> list[int]:
    """Return a hash of each array's bits. The host and the GPU hash differently."""
    on_gpu = [bool(view.size and not (view.on_host or current().emulated)) for view in views]
    hashes = iter(
        hash_on_device([view for view, is_on in zip(views, on_gpu, strict=True) if is_on])
    )
    return [
        next(hashes) if is_on else _hash_on_host(view)
        for view, is_on in zip(views, on_gpu, strict=True)
    ]


def _hash_on_host(view: View) -> int:
    contiguous = np.ascontiguousarray(transfer.to_host(view))
    return zlib.crc32(contiguous.reshape(-1).view(np.uint8).data)


def hash_on_device(views: Sequence[View]) -> list[int]:
    if not views:
        return []
    device = current()
    totals = allocate((len(views),), np.dtype("uint64"))
    device.fill(totals.ptr, 0, totals.nbytes)
    for index, view in enumerate(map(transfer.dense, views)):
        word_bytes = min(view.dtype.itemsize, 8)
        words = view.nbytes // word_bytes
        blocks = min(ceil_div(words, 2048), 8 * device.limits.multiprocessors)
        kernel = builtin("measure/fingerprint.cu", "fingerprint", WORD=transfer.WORDS[word_bytes])
        kernel.launch(geometry_of(blocks, 256), view.ptr, words, totals.row(index).ptr)
    found = np.empty(totals.shape, totals.dtype)
    device.download(found, totals.ptr)
    return [int(total) for total in found]


def buffers_of(named: Iterable[tuple[str, Any]]) -> list[Buffer]:
    """Return a buffer for each distinct array of numbers that has memory which may be written."""
    found: dict[Buffer, None] = {}
    for name, thing in named:
        if is_array(thing) and has_plain_memory(thing) and not is_freed(thing):
            buffer = Buffer(thing, name)
            if buffer.address and buffer.view.size:
                found.setdefault(buffer)
    return list(found)


def is_freed(array: Any) -> bool:
    """A sharded model keeps tensors that have a shape, and no memory until they are needed."""
    return is_tensor(array) and not array.untyped_storage().nbytes()


def has_plain_memory(array: Any) -> bool:
    """Say whether its elements are numbers at fixed strides, on the host or on our GPU."""
    if is_tensor(array):
        torch = sys.modules["torch"]
        is_special = array.is_nested or array.is_quantized or torch.nn.parameter.is_lazy(array)
        is_special = is_special or array._is_zerotensor()
        is_wrapper = type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        is_here = array.is_cpu or (array.is_cuda and not array.get_device())
        return bool(is_here and array.layout == torch.strided and not (is_special or is_wrapper))
    if type(array).__name__.endswith(RAW_MEMORY):
        return current().as_bytes(array) is not None
    if isinstance(array, np.ndarray):
        return array.dtype.kind not in "OSUTMm"  # Those are objects, strings and times.
    if is_jax(array) or not hasattr(array, "shape"):
        return False
    return not (hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[1])


def _as_stored(array: Any) -> Any:
    """Return an array of the values that are in memory, which a lazy tensor's are not.

    A tensor gets an alias, which stays with that memory if the tensor's ``data`` is set.
    """
    if type(array).__name__.endswith(RAW_MEMORY):
        return current().as_bytes(array)
    if is_tensor(array):
        array = array.detach().conj() if array.is_conj() else array.detach()
        return array._neg_view() if array.is_neg() else array
    return array


def names_of(buffers: Iterable[Buffer]) -> str:
    """Return up to three of the buffers' names, for a message."""
    return ", ".join(sorted({f"`{buffer.name}`" for buffer in buffers})[:3])


def is_jax(thing: Any) -> bool:
    return type(thing).__module__.startswith("jax") and is_array(thing)


def is_packed(thing: Any) -> bool:
    """Say whether it is one of JAX's arrays of under eight bits, which DLPack cannot describe."""
    return is_jax(thing) and bool(re.fullmatch(r"u?int[124]|float[46]_.*", thing.dtype.name))


def is_integer(dtype: np.dtype) -> bool:
    """Return whether the dtype holds integers or booleans.

    Floats are recognised by this being false, because NumPy does not count bfloat16 as a float.
    """
    return dtype.kind in "biu" or dtype.name.startswith(("int", "uint"))
