"""Reading, saving, filling and fingerprinting an array, whichever library made it."""

import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from gpukit.device import transfer
from gpukit.device.arrays import View, allocate, upload, view_of
from gpukit.device.current import current
from gpukit.device.kernel import builtin, ceil_div, geometry_of
from gpukit.errors import DeviceError

_ARRAY_ATTRIBUTES = ("__cuda_array_interface__", "__dlpack__", "gpudata")


class Buffer:
    """A buffer gives access to the elements of one array, on the device or on the host.

    The elements lie between the addresses ``low`` and ``high``. Two buffers with the same ``key``
    have the same elements. ``name`` is what messages call the array.
    """

    def __init__(self, array: Any, name: str) -> None:
        self.name = name
        self._array = array
        view = view_of(array, name)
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

    @property
    def moved(self) -> bool:
        """Return whether the array has left this memory, which must then not be written.

        PyTorch can give a tensor other memory, and JAX can take an array's memory away.
        """
        now = buffers_of([(self.name, self._array)])
        return [each.key for each in now] != [self.key]

    @property
    def is_device_float(self) -> bool:
        return not self.view.on_host and not is_integer(self.view.dtype)

    def overlaps(self, others: Iterable["Buffer"]) -> bool:
        return any(self.low < other.high and other.low < self.high for other in others)

    def lies_within(self, others: Iterable["Buffer"]) -> bool:
        return any(other.low <= self.low and self.high <= other.high for other in others)

    def read(self) -> np.ndarray:
        """Return a copy on the host."""
        return np.array(transfer.to_host(self.view))

    def save(self) -> View:
        """Return a copy, on the device if the array is there.

        The copy is made outside the memory pool. A kernel's time can vary by a tenth with the
        address of its output, so that address must not depend on what the referee has copied.
        """
        if self.view.on_host:
            return view_of(self.read(), self.name)
        memory = current().allocate(self.view.shape, self.view.dtype, pooled=False)
        saved = view_of(memory, self.name)
        transfer.copy(self.view, saved)
        return saved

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

    def fill_lowest_bytes(self, byte: int) -> None:
        """Set the lowest byte of every element, which changes only the last digits of a float."""
        lowest_bytes = self.view._replace(dtype=np.dtype("uint8"), strides=self.view.steps)
        Buffer(lowest_bytes, self.name).fill(byte)

    def fingerprint(self) -> int:
        """Return a hash of the elements' bits. The host and the device hash differently."""
        if self.view.on_host:
            contiguous = np.ascontiguousarray(self.view.owner)
            return zlib.crc32(contiguous.reshape(-1).view(np.uint8).data)
        return _fingerprint_on_device(transfer.dense(self.view))

    def equals(self, other: "Buffer") -> bool:
        """Return whether the two hold the same elements in the same order, in whatever shape."""
        if self.view.size != other.view.size or self.view.dtype != other.view.dtype:
            return False
        if self.view.on_host == other.view.on_host:
            return self.fingerprint() == other.fingerprint()
        return self.read().tobytes() == other.read().tobytes()


def _fingerprint_on_device(view: View) -> int:
    device = current()
    word_bytes = min(view.dtype.itemsize, 8)
    words = view.nbytes // word_bytes
    blocks = min(ceil_div(words, 2048), 8 * device.limits.multiprocessors)

    total = np.zeros(1, np.uint64)
    total_on_device = allocate(total.shape, total.dtype)
    device.fill(total_on_device.ptr, 0, total.nbytes)
    kernel = builtin("measure/fingerprint.cu", "fingerprint", WORD=transfer.WORDS[word_bytes])
    kernel.launch(geometry_of(blocks, 256), view.ptr, words, total_on_device.ptr)
    device.download(total, total_on_device.ptr)
    return int(total[0])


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


def names_of(buffers: Iterable[Buffer]) -> str:
    """Return up to three of the buffers' names, for a message."""
    names = sorted({f"`{buffer.name}`" for buffer in buffers})
    return ", ".join(names[:3])


def is_array(thing: Any) -> bool:
    kind = type(thing)  # Asking the object itself could run anybody's __getattr__.
    return kind is View or any(hasattr(kind, name) for name in _ARRAY_ATTRIBUTES)


def is_jax(thing: Any) -> bool:
    return type(thing).__module__.startswith("jax") and is_array(thing)


def is_integer(dtype: np.dtype) -> bool:
    """Return whether the dtype holds integers or booleans.

    Floats are recognised by this being false, because NumPy does not count bfloat16 as a float.
    """
    return dtype.kind in "biu"
