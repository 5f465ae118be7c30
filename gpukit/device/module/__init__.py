"""``gpukit.Module``: somebody else's CUDA files, built as they are and reached by name."""

import functools
import os
import re
import shlex
import struct
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpukit import digests
from gpukit.device import signature
from gpukit.device.current import current
from gpukit.device.interface import DeviceArray
from gpukit.device.kernel import geometry_of
from gpukit.device.module.build import Library, Nvcc, Unit
from gpukit.device.module.declarations import (
    FUNCTION,
    HOST_VARIABLE,
    KERNEL,
    METHODS,
    PROTOTYPE,
    VARIABLE,
    Declaration,
    candidates,
    reached_from,
)
from gpukit.device.ownership import DEFAULT, borrowing, this_thread
from gpukit.device.source import demangle
from gpukit.device.watch import watcher
from gpukit.errors import CompileError, DeviceError, UsageError
from gpukit.paths import label_of

PathLike = str | os.PathLike[str]
_CUDA_CALL = re.compile(r"cu(da|blas|dnn|fft|sparse|solver|rand|tlass|[A-Z])|nccl|(cub|thrust)$")
_PER_THREAD = re.compile(r"per-thread|PER_THREAD_DEFAULT_STREAM")
# The architecture is chosen apart, and exports.h needs C++17.
_NOT_PASSED_ON = re.compile(
    r"(?m)^(?:-arch|-code|-gencode|--gpu-architecture|--gpu-code|--generate-code)[=\n].*"
    r"|^--?std[=\n]c\+\+(?:03|11|14)$"
)


class _Found(NamedTuple):
    library: Library
    signature: signature.Signature
    result: signature.Parameter
    places: tuple[str, ...]  # Its arrays may be in these places: the device, the host or both.


class Module:
    """One ``.cu`` or ``.cuh`` file, or a list of them that is compiled as one.

    ``include``, ``flags`` and ``defines`` are what the project gives nvcc. ``arch``, such as
    ``"sm_90a"``, is this GPU's by default. It is built at first use, and again after an edit.
    A ``main`` is not called, and each Module has variables of its own, even beside another of the
    same file. Without ``arch`` the emulator can run it, with halves as storage only and the
    runtime's calls for errors, copies, attributes, streams and events.

    A failed ``assert``, ``exit`` and ``abort`` raise ``DeviceError``, and skip the launcher's
    destructors. In a thread of its own, or in a library that is linked dynamically, ``exit`` still
    ends the process.
    """

    def __init__(
        self,
        path: PathLike | Sequence[PathLike],
        *,
        include: PathLike | Sequence[PathLike] = (),
        flags: str | Sequence[str] = (),
        defines: Mapping[str, Any] | None = None,
        arch: str | None = None,
    ) -> None:
        self._paths = _resolved(path, Path.is_file)
        included = _resolved(include, Path.is_dir)
        words = "\n".join(shlex.split(flags) if isinstance(flags, str) else map(os.fspath, flags))
        named = re.search(r"(?m)^(?:-arch|--gpu-architecture)[=\n](sm_\w+)", words)
        self._arch = arch or (named and named[1])
        self._defines = dict(defines or {})
        if not self._paths or not re.fullmatch(r"sm_\d+[af]?", self._arch or "sm_90"):
            raise ValueError(f"a Module needs a file, and an arch such as 'sm_90', not {arch!r}")
        self._flags = [f"-I{folder}" for folder in included]
        self._flags += filter(None, _NOT_PASSED_ON.sub("", words).split("\n"))
        # Beyond the names that every build has, these were asked for. Each maps to its kind.
        self._asked: dict[str, str] = {}
        self._found: dict[tuple[str, str], _Found] = {}
        self._unit: Unit | None = None
        self._library: Library | None = None

    def _made_of(self) -> tuple[Any, ...]:
        """Tell code_digest.py what this is. The files' contents are noted when it is used."""
        return [str(path) for path in self._paths], self._flags, self._defines, self._arch

    def __repr__(self) -> str:
        return f"Module({self._paths[0].name!r})"

    def build(self) -> "Module":
        """Build now, and not at first use. Given ``arch``, this needs nvcc and no GPU."""
        self._built()
        return self

    def function(self, name: str) -> Callable[..., Any]:
        """Find a host function: ``"launch"``, ``"launch<half>"`` or ``"launch(float*, int)"``.

        None for a stream is gpukit's current one, and for a cuBLAS handle gpukit's own.
        """
        self._find(name, FUNCTION)
        return functools.partial(self._call, name)

    def kernel(self, name: str) -> Callable[..., None]:
        """Find a ``__global__`` function, which is called as a ``gpukit.Kernel`` is."""
        self._find(name, KERNEL)
        return functools.partial(self._launch, name)

    def symbol(self, name: str) -> DeviceArray:
        """Return a ``__device__`` or ``__constant__`` variable, as an array over its memory."""
        found = self._find(name, VARIABLE)
        (address,) = struct.unpack_from("Q", self._run(name, found, b""))
        *shape, size = filter(None, found.library.exports[name].shape)
        dtype = found.result._replace(size=size).dtype
        if size > dtype.itemsize:
            shape.append(size // dtype.itemsize)
        return current().wrap(address, tuple(shape) or (1,), dtype)

    @borrowing()
    def _call(self, name: str, *arguments: Any) -> Any:
        found = self._find(name, FUNCTION)
        given = [_c_string(each) if isinstance(each, str) else each for each in arguments]
        packed = found.signature.convert(given, found.places)
        with self._kept_in_order(name, found):
            raw = self._run(name, found, packed)
        if found.result.kind in (signature.VOID, signature.ERROR, signature.UNSUPPORTED):
            return None
        (value,) = struct.unpack_from(found.result.code, raw)
        return np.frombuffer(value, found.result.dtype) if isinstance(value, bytes) else value

    @contextmanager
    def _kept_in_order(self, name: str, found: _Found) -> Iterator[None]:
        """A launcher may launch on the default stream, whatever gpukit's is."""
        scope = this_thread.scope
        if not scope.handle or "device" not in found.places:
            yield
        elif not scope.capture:
            DEFAULT.wait_for(scope)
            yield
            scope.wait_for(DEFAULT)
        else:
            # CUDA refuses the shared default stream during a capture, but not a thread's own.
            nodes = current().captured_nodes(scope.handle)
            yield
            per_thread = _PER_THREAD.search(f"{self._flags} {self._defines}")
            if per_thread and current().captured_nodes(scope.handle) == nodes:
                raise UsageError(
                    f"{name} cannot be captured in a graph: it does not launch on the stream that "
                    "it is given, but on its thread's default stream"
                )

    @borrowing()
    def _launch(
        self, name: str, *arguments: Any, grid: Any, block: Any, shared: int = 0, cluster: int = 1
    ) -> None:
        found = self._find(name, KERNEL)
        sizes = geometry_of(grid, block, shared, cluster)
        packed = found.signature.convert(arguments)
        self._run(name, found, packed, [*sizes.grid, *sizes.block, shared, cluster])

    def _run(self, name: str, found: _Found, packed: bytes, sizes: Sequence[int] = ()) -> bytes:
        def run() -> bytes:
            result, complaint = found.library.run(
                name, packed, sizes, this_thread.stream, uses_cuda
            )
            if complaint:
                raise DeviceError(f"{name} in {self._paths[0].name} failed: {complaint}")
            return result

        if watcher.watch is not None:
            watcher.watch.modules.add((name, found.library.machine_code[1], tuple(sizes)))
        digests.note_built(found.library.linked, found.library.machine_code)
        uses_cuda = "device" in found.places
        return current().run_module(name, run, bool(self._arch)) if uses_cuda else run()

    def _source(self) -> Unit:
        if self._unit is None or digests.changed(self._unit.read):
            compiler = Nvcc(self._arch) if self._arch else current().compiler()
            digests.note_built({path: digests.of_file(path) for path in self._paths})
            self._unit = Unit(compiler, self._paths, self._flags, self._defines)
            self._library = None
            self._found = {}
        digests.note_built(self._unit.read)
        return self._unit

    def _built(self) -> Library:
        """Build with every name that is no template and no overload, so that one build serves."""
        unit = self._source()
        if self._library is None:
            reachable = [each for each in unit.declared if each.kind in METHODS]
            counts = Counter(each.name for each in reachable)
            plain = {d.name: d.kind for d in reachable if counts[d.name] == 1 and not d.template}
            self._library = unit.load(self._asked, plain)
        return self._library

    def _find(self, name: str, kind: str) -> _Found:
        unit = self._source()
        if (name, kind) not in self._found:
            meant = candidates(name, kind, unit.declared, unit.label)
            words = reached_from(meant, unit.declared)
            reached = [each for each in unit.declared if each.last_name in words]
            library = self._library_with(name, kind, reached)
            table = bytes((export := library.exports[name]).parameters)[: 6 * (export.count + 1)]
            result, *parameters = signature.parameters_in(table)
            written = [text for text, _ in meant[0].parameters] if len(meant) == 1 else []
            if lacking := _lacking(words, library.missing):
                raise CompileError(
                    f"{name} needs {lacking}, which nothing defines: add its file to the Module's "
                    "list, or its library to the flags"
                )
            if not export.run:
                raise TypeError(f"{meant[0]} takes a C++ object, which Python cannot make")
            declared = signature.Signature(name, parameters, written)
            self._found[name, kind] = _Found(library, declared, result, _places(reached, words))
        return self._found[name, kind]

    def _library_with(self, name: str, kind: str, reached: list[Declaration]) -> Library:
        """Build again with a template's instance or an overload compiled in.

        That gives new copies of the file's variables, which is harmless if they are unused so far,
        or if this name uses none.
        """
        if self._library and name in self._library.exports:
            return self._library
        if self._library and self._library.used:
            if shared := next((d for d in reached if d.kind in (VARIABLE, HOST_VARIABLE)), None):
                raise CompileError(
                    f"{name} has to be compiled in, and would get a {shared.name} of its own: "
                    "ask for it before the module's first call or symbol"
                )
            return self._source().load({name: kind}, {})
        if re.fullmatch(r"[\w:]+", name) and name in self._built().exports:
            return self._built()
        self._asked[name] = kind
        self._library = None
        self._found = {}
        try:
            return self._built()
        except CompileError:
            del self._asked[name]
            raise


def _resolved(given: PathLike | Sequence[PathLike], exists: Callable[[Path], bool]) -> list[Path]:
    paths = [Path(each) for each in ([given] if isinstance(given, str | os.PathLike) else given)]
    if absent := next((path for path in paths if not exists(path)), None):
        raise FileNotFoundError(
            f"no {exists.__name__.removeprefix('is_')} {label_of(absent.resolve())!r}"
        )
    return [path.resolve() for path in paths]


def _c_string(text: str) -> Any:
    return np.frombuffer(f"{text}\0".encode(), np.uint8).ctypes


def _lacking(words: set[str], symbols: list[str]) -> str:
    """Name a missing function or variable that is among the words. A class's tables are neither."""
    written = (demangle(symbol) for symbol in symbols if not symbol.startswith("_ZT"))
    names = (re.split(r"[(<\[]", text)[0].rpartition(" ")[2] for text in written)
    return min((name for name in names if name.split("::")[-1] in words), default="")


def _places(reached: list[Declaration], words: set[str]) -> tuple[str, ...]:
    """Tell from what a function calls where its arrays may be. A pointer's type does not say."""
    defined = {each.name for each in reached if each.kind != PROTOTYPE}
    elsewhere = any(each.name not in defined for each in reached)
    if elsewhere or any(word.startswith("cudaMemcpy") for word in words):
        return "device", "host"
    on_device = any(each.kind in (KERNEL, VARIABLE) for each in reached)
    return ("device",) if on_device or any(map(_CUDA_CALL.match, words)) else ("host",)
