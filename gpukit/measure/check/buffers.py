"""Reading, saving, filling and fingerprinting an array, whichever library made it."""

import warnings
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gpukit.device import transfer
from gpukit.device.arrays import POISON, RAW_MEMORY, View, allocate, is_array, upload, view_of
from gpukit.device.current import current
from gpukit.device.interface import Span
from gpukit.device.kernel import builtin, ceil_div, geometry_of
from gpukit.errors import DeviceError

_GLANCE = 64  # Arrays that are not equal nearly always differ among their first few elements.


class Buffer:
    """A buffer gives access to the elements of one array, on the device or on the host.

    The elements lie between the addresses ``low`` and ``high``. Two buffers are equal if they have
    the same elements, which ``key`` describes. ``name`` is what messages call the array.
    """

    def __init__(self, array: Any, name: str) -> None:
        self.name = name
        self.array = array
        view = view_of(_as_stored(array), name)
        if view.on_host:
            self.address = view.owner.ctypes.data
            strides = view.owner.strides
        else:
            self.address = view.ptr
            strides = view.steps
        self.key = (self.address, view.shape, strides, view.dtype)

        axes = list(zip(view.shape, strides, strict=True))
        extents = [(size - 1) * stride for size, stride in axes]
        self.low = self.address + sum(each for each in extents if each < 0)
        self.high = self.address + sum(each for each in extents if each > 0) + view.dtype.itemsize

        if not view.on_host and 0 in strides:  # A broadcast axis has only one element in memory.
            view = view._replace(shape=tuple(size if stride else 1 for size, stride in axes))
        self.view = view

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Buffer) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def span(self) -> Span:
        return self.low, self.high

    @property
    def moved(self) -> bool:
        """Return whether the array has left this memory, which must then not be written.

        PyTorch can give a tensor other memory, and JAX can take an array's memory away.
        """
        return buffers_of([(self.name, self.array)]) != [self]

    @property
    def holds_floats(self) -> bool:
        return not is_integer(self.view.dtype) and not self.view.dtype.names

    @property
    def can_be_altered(self) -> bool:
        """Say whether the check may try other values in it. A file's must never be touched."""
        return self.view.writable and not isinstance(self.array, np.memmap)

    def overlaps(self, others: Iterable["Buffer"]) -> bool:
        return any(self.low < other.high and other.low < self.high for other in others)

    def lies_within(self, others: Iterable["Buffer"]) -> bool:
        return any(other.low <= self.low and self.high <= other.high for other in others)

    def read(self) -> np.ndarray:
        """Return a copy on the host."""
        values = transfer.to_host(self.view)
        return values.copy() if self.view.on_host else values

    def save(self) -> View:
        """Return a copy, on the device if the array is there."""
        return view_of(self.read(), self.name) if self.view.on_host else copy_on_device(self.view)

    def write(self, values: Any) -> None:
        """Copy ``values`` into the array. A read-only host array is left as it is."""
        source = view_of(values, self.name)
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

    def spoil(self) -> None:
        """Fill floats with NaN. Integers may be indices or counters, so they get ones."""
        if is_integer(self.view.dtype):
            self.write(np.ones(self.view.shape, self.view.dtype))
        else:
            self.fill(POISON)

    def equals(self, other: "Buffer") -> bool:
        """Return whether the two hold the same elements in the same order, in whatever shape.

        Floats of different types are equal if those of ``other`` are these, converted.
        """
        one, two = self.view, other.view
        same_dtype = one.dtype == two.dtype
        if one.size == two.size and not same_dtype and self.holds_floats and other.holds_floats:
            return _is_converted(self._first(), other._first()) and _is_converted(
                self.read().reshape(-1), other.read().reshape(-1)
            )
        if one.nbytes != two.nbytes or not (same_dtype or np.uint8 in (one.dtype, two.dtype)):
            return False
        if same_dtype and one.on_host == two.on_host:
            return len(set(fingerprints([self, other]))) == 1
        if self._first().tobytes()[:_GLANCE] != other._first().tobytes()[:_GLANCE]:
            return False
        return self.read().tobytes() == other.read().tobytes()

    def _first(self) -> np.ndarray:
        if self.view.on_host:
            return np.asarray(self.view.owner.flat[:_GLANCE])
        dense = transfer.dense(self.view)
        first = dense._replace(shape=(min(dense.size, _GLANCE),))
        return transfer.to_host(first)


def _is_converted(source: np.ndarray, target: np.ndarray) -> bool:
    with warnings.catch_warnings(action="ignore"):
        return bool(np.array_equal(source.astype(target.dtype), target))


def copy_on_device(view: View) -> View:
    """Copy an array to memory outside the pool.

    A kernel's time can vary by a tenth with the address of its output, so that address must not
    depend on what the referee has copied.
    """
    saved = view_of(current().allocate(view.shape, view.dtype, pooled=False), "a copy")
    transfer.copy(view, saved)
    return saved


def fingerprints(buffers: Sequence[Buffer]) -> list[int]:
    """Return a hash of each array's bits. The host and the GPU hash differently."""
    device = current()
    on_gpu = [each for each in buffers if not (each.view.on_host or device.emulated)]
    hashes = dict(zip(on_gpu, hash_on_device([each.view for each in on_gpu]), strict=True))
    return [hashes[each] if each in hashes else _hash_on_host(each.view) for each in buffers]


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
    """Return a buffer for each distinct array of numbers among the things, unless it is empty."""
    found: dict[Any, Buffer] = {}
    for name, thing in named:
        if not is_array(thing):
            continue
        try:
            buffer = Buffer(thing, name)
        except DeviceError:
            raise
        except (TypeError, ValueError, RuntimeError, BufferError, AttributeError):
            continue  # The array is sparse, or deleted, or on another GPU.
        holds_numbers = buffer.view.dtype.kind not in "OSUT"  # Those are objects and strings.
        if buffer.address and buffer.view.size and holds_numbers:
            found.setdefault(buffer.key, buffer)
    return list(found.values())


def _as_stored(array: Any) -> Any:
    """Return an array of the values that are in memory, which a lazy tensor's are not."""
    if type(array).__name__.endswith(RAW_MEMORY):
        return current().as_bytes(array)
    if hasattr(array, "resolve_conj"):
        array = array.conj() if array.is_conj() else array
        return array._neg_view() if array.is_neg() else array
    return array


def names_of(buffers: Iterable[Buffer]) -> str:
    """Return up to three of the buffers' names, for a message."""
    names = sorted({f"`{buffer.name}`" for buffer in buffers})
    return ", ".join(names[:3])


def is_jax(thing: Any) -> bool:
    return type(thing).__module__.startswith("jax") and is_array(thing)


def is_integer(dtype: np.dtype) -> bool:
    """Return whether the dtype holds integers or booleans.

    Floats are recognised by this being false, because NumPy does not count bfloat16 as a float.
    """
    return dtype.kind in "biu"
