"""The arrays that a function can reach, and saving, spoiling and comparing what they hold."""

import functools
import gc
import site
import sysconfig
import types
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from gpukit.device import transfer
from gpukit.device.arrays import View, allocate, upload, view_of
from gpukit.device.current import current
from gpukit.device.kernel import Kernel, builtin, geometry_of
from gpukit.device.module import Module
from gpukit.errors import DeviceError

MOST_VISITED = 5000  # objects, the nearest first
MOST_HOST_BYTES = 2**28  # a larger host array is a data set, not a kernel's argument
LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_NOT_THE_USERS = (*LIBRARIES, str(Path(__file__).parents[1]) + "/")


class Buffer:
    """The elements of one array, on the device or on the host."""

    def __init__(self, array: Any, name: str) -> None:
        self.name, self._array, view = name, array, view_of(array, name)
        steps = view.owner.strides if view.on_host else view.steps
        start = view.owner.ctypes.data if view.on_host else view.ptr
        reach = [(size - 1) * step for size, step in zip(view.shape, steps, strict=True)]
        self.low = start + sum(each for each in reach if each < 0)
        self.high = start + sum(each for each in reach if each > 0) + view.dtype.itemsize
        self.key = (start, view.shape, steps, view.dtype)
        if not view.on_host and 0 in steps:  # a broadcast axis has one element
            shape = tuple(size if step else 1 for size, step in zip(view.shape, steps, strict=True))
            view = view._replace(shape=shape)
        self.view = view

    @property
    def moved(self) -> bool:
        """PyTorch can give a tensor other memory, and JAX can take an array's away."""
        return [each.key for each in buffers_of([(self.name, self._array)])] != [self.key]

    def overlaps(self, others: Iterable["Buffer"]) -> bool:
        return any(self.low < other.high and other.low < self.high for other in others)

    def read(self) -> np.ndarray:
        return np.array(transfer.to_host(self.view))

    def save(self) -> View:
        """A copy outside the pool: a kernel's time can vary by a tenth with its output's address,
        and that must not depend on what the referee has copied."""
        if self.view.on_host:
            return view_of(self.read(), self.name)
        saved = view_of(
            current().allocate(self.view.shape, self.view.dtype, pooled=False), self.name
        )
        transfer.copy(self.view, saved)
        return saved

    def write(self, values: Any) -> None:
        source = view_of(values, self.name)
        if self.view.on_host:
            if self.view.owner.flags.writeable:
                self.view.owner[...] = source.owner
        elif source.on_host and self.view.strides is None:
            upload(source.owner, self.view)
        else:
            transfer.copy(transfer.dense(source), self.view)

    def fill(self, byte: int) -> None:
        view = self.view
        one = np.full(view.dtype.itemsize, byte, np.uint8).view(view.dtype)
        if view.on_host:
            self.write(one.reshape(()))
        elif view.strides is None:
            current().fill(view.ptr, byte, view.nbytes)
        else:
            source = transfer.dense(view_of(one, self.name))
            transfer.copy(source._replace(shape=view.shape, strides=(0,) * len(view.shape)), view)

    @property
    def is_device_float(self) -> bool:
        return not self.view.on_host and self.view.dtype.kind not in "biu"

    def blur(self, byte: int) -> int:
        """Overwrite the last digits of every float, and give the new fingerprint."""
        lowest_bytes = self.view._replace(dtype=np.dtype("uint8"), strides=self.view.steps)
        Buffer(lowest_bytes, self.name).fill(byte)
        return self.fingerprint()

    def fingerprint(self) -> int:
        if self.view.on_host:
            return zlib.crc32(np.ascontiguousarray(self.view.owner).reshape(-1).view(np.uint8).data)
        view, device = transfer.dense(self.view), current()
        size, total = min(view.dtype.itemsize, 8), np.zeros(1, np.uint64)
        count, on_device = view.nbytes // size, allocate(total.shape, total.dtype)
        geometry = geometry_of(min(-(-count // 2048), 8 * device.limits.multiprocessors), 256)
        device.fill(on_device.ptr, 0, total.nbytes)
        kernel = builtin("measure/fingerprint.cu", "fingerprint", WORD=transfer.WORDS[size])
        kernel.launch(geometry, view.ptr, count, on_device.ptr)
        device.download(total, on_device.ptr)
        return int(total[0])

    def equals(self, other: "Buffer") -> bool:
        mine, theirs = self.view, other.view
        if (mine.size, mine.dtype) != (theirs.size, theirs.dtype):
            return False
        if mine.on_host == theirs.on_host:
            return self.fingerprint() == other.fingerprint()
        return self.read().tobytes() == other.read().tobytes()


def is_array(thing: Any) -> bool:
    kind = type(thing)  # asking the object itself could run anybody's __getattr__
    return kind is View or any(
        hasattr(kind, name) for name in ("__cuda_array_interface__", "__dlpack__", "gpudata")
    )


def is_jax(thing: Any) -> bool:
    return type(thing).__module__.startswith("jax") and is_array(thing)


def buffers_of(named: Iterable[tuple[str, Any]]) -> list[Buffer]:
    """Those of the things that are arrays of numbers and not empty, each once."""
    found: dict[Any, Buffer] = {}
    for name, thing in named:
        try:
            buffer = Buffer(thing, name) if is_array(thing) else None
        except DeviceError:
            raise
        except (TypeError, ValueError, RuntimeError, BufferError, AttributeError):
            continue  # a sparse or deleted array, or one on another GPU
        if buffer and buffer.key[0] and buffer.view.size and buffer.view.dtype.kind not in "OSUT":
            found.setdefault(buffer.key, buffer)
    return list(found.values())


def within_reach(root: Any) -> list[Buffer]:
    """The arrays that a contender or a check could write. JAX's cannot be written."""
    found = buffers_of(each for each in arrays_near(root) if not is_jax(each[1]))
    return [b for b in found if not b.view.on_host or b.view.nbytes <= MOST_HOST_BYTES]


def arrays_near(root: Any) -> Iterator[tuple[str, Any]]:
    """Through closures, the globals that a user's function names, containers and attributes."""
    waiting, seen = deque([("an array", root)]), {id(root)}
    while waiting:
        name, thing = waiting.popleft()
        if is_array(thing):
            yield name, thing
            continue
        for label, each in _held_by(thing, name):
            if len(seen) >= MOST_VISITED:
                break
            if id(each) not in seen and not isinstance(each, str | int | float | None):
                seen.add(id(each))
                waiting.append((label, each))


def _held_by(thing: Any, name: str) -> Iterator[tuple[str, Any]]:
    kind = type(thing)
    if kind is types.FunctionType:
        code, defaults = thing.__code__, thing.__defaults__ or ()
        for label, cell in zip(code.co_freevars, thing.__closure__ or (), strict=True):
            with suppress(ValueError):  # it has no value yet
                yield label, cell.cell_contents
        yield from zip(code.co_varnames[code.co_argcount - len(defaults) :], defaults, strict=False)
        yield from (thing.__kwdefaults__ or {}).items()
        if not code.co_filename.startswith(_NOT_THE_USERS):
            named = _names_in(code)
            used = [thing.__globals__.get(label) for label in named]
            modules = [vars(each) for each in used if isinstance(each, types.ModuleType)]
            for scope in (thing.__globals__, *modules):
                yield from ((label, scope[label]) for label in named if label in scope)
    elif issubclass(kind, functools.partial):
        labels = getattr(getattr(thing.func, "__code__", None), "co_varnames", ())
        for n, each in enumerate(thing.args):
            yield labels[n] if n < len(labels) else f"argument {n + 1}", each
        yield from (*thing.keywords.items(), (name, thing.func))
    elif issubclass(kind, dict):
        if "__builtins__" not in thing:
            yield from ((str(key), each) for key, each in list(thing.items())[:MOST_VISITED])
    elif issubclass(kind, list | tuple):
        yield from ((f"{name}[{n}]", each) for n, each in enumerate(thing[:MOST_VISITED]))
    elif not issubclass(kind, type | types.ModuleType | types.FrameType | Kernel | Module):
        with suppress(AttributeError, TypeError):
            yield from list(object.__getattribute__(thing, "__dict__").items())
        yield from ((name, each) for each in gc.get_referents(thing))  # slots, a method's self
        if isinstance(call := vars(kind).get("__call__"), types.FunctionType):
            yield name, call


def _names_in(code: types.CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]
