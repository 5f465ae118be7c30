"""A CUDA kernel from a file or a string, compiled when first called and again when edited."""

import functools
import math
import operator
import os
import re
import time
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

from gpukit import digests, files, paths
from gpukit.device.current import current
from gpukit.device.interface import Device, Dim3, Function, Geometry
from gpukit.device.ownership import borrowing
from gpukit.device.signature import Signature, declared_in
from gpukit.device.source import Source, assemble
from gpukit.device.watch import watcher
from gpukit.errors import NoGPUError

WARP = 32
_BLOCK_SIZES = (32, 64, 128, 256, 512, 1024)
_NOT_DEFINES = ("options", "flags", "include", "include_dirs", "includes", "defines", "arch")
_FLAG = re.compile(r"--[a-z][\w-]+(=|$| )|-O\d$|-(std|arch)=")
_MAX_BLOCKS = (2**31 - 1, 65535, 65535)
_MAX_THREADS = (1024, 1024, 64)


class Kernel:
    """Your own CUDA: ``Kernel("scale.cu", "scale", UNROLL=4)(x, y, n, grid=40, block=256)``.

    Keywords become ``#define`` lines. Arguments are checked against the kernel's own
    parameter list, so plain Python numbers will do. A struct is passed as bytes.
    """

    edit_check_interval = 0.0

    def __init__(self, path_or_source: str | os.PathLike[str], name: str, **defines: Any) -> None:
        self._origin: Path | str
        if isinstance(path_or_source, str) and any(mark in path_or_source for mark in "{\n"):
            self._origin = path_or_source
        else:
            self._origin = Path(path_or_source).resolve()
            if not self._origin.is_file():
                raise FileNotFoundError(f"no kernel file {os.fspath(path_or_source)!r}")
        for key, value in defines.items():
            words = value if isinstance(value, list | tuple) else [value]
            flags = any(_FLAG.match(str(word)) for word in words)
            if flags or (key in _NOT_DEFINES and not isinstance(value, int | float)):
                raise TypeError(
                    f"A Kernel's keywords become #define lines. For {key}, use gpukit.Module."
                )
        self.name = name
        self.defines = defines
        self._loaded: tuple[Device, Source, Function, Signature] | None = None
        self._checked = 0.0
        self._noted_in: digests.FilesRead | None = None
        self._machine_code: tuple[Path | None, str] | None = None

    def _made_of(self) -> tuple[Any, ...]:
        """Tell code_digest.py what this is. A file's contents are noted when it is used."""
        return str(self._origin), self.name, self.defines

    def __repr__(self) -> str:
        settings = "".join(f", {key}={value!r}" for key, value in self.defines.items())
        return f"Kernel({self.name!r}{settings})"

    def __call__(
        self,
        *arguments: Any,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        shared: int = 0,
        cluster: int = 1,
    ) -> None:
        """Queue a launch. ``shared`` is in bytes, and ``cluster`` in blocks along x."""
        with borrowing():
            geometry = geometry_of(grid, block, shared, cluster)
            _, source, function, signature = self._load()
            packed = signature.convert(arguments)
            if watcher.watch is not None:
                watcher.watch.launches.append((source, function, geometry))
            function.launch(geometry, packed)

    def resources(self, block: int = 256, shared: int = 0) -> dict[str, Any]:
        """Return registers, shared and spilled bytes, and occupancy. The emulator knows none."""
        return self._load()[2].resources(geometry_of(1, block, shared))

    def _repr_html_(self) -> str:
        import pandas as pd

        try:
            table = pd.DataFrame({size: self.resources(size) for size in _BLOCK_SIZES})
        except NoGPUError:
            table = pd.DataFrame()
        shown = table.rename_axis(columns="threads in a block").to_html(float_format="{:g}".format)
        nothing = "<p>A GPU would show its resources here.</p>"
        return f"<p><code>{escape(repr(self))}</code></p>{nothing if table.empty else shown}"

    def _load(self) -> tuple[Device, Source, Function, Signature]:
        device = current()
        loaded = self._loaded
        now = time.monotonic()
        is_recent = now - self._checked < self.edit_check_interval
        if loaded and loaded[0] is device and is_recent and self._noted_in is digests.innermost():
            return loaded
        if not loaded or loaded[0] is not device or digests.changed(loaded[1].read):
            source = assemble(self._origin, self.name, self.defines)
            side = paths.side_of(source.read)
            digests.note_built(source.read)  # Even a failure to compile was made from these.
            function = device.load(source)
            self._machine_code = side, digests.of_text(function.binary)
            signature = Signature(self.name, declared_in(function.binary))
            loaded = self._loaded = device, source, function, signature
        self._checked = now
        self._noted_in = digests.innermost()
        digests.note_built(loaded[1].read, self._machine_code)
        return loaded


class Builtin(Kernel):
    """One of gpukit's kernels. Its operation has checked the arguments and passes addresses."""

    # Looking at the files costs more than a launch, and nobody edits faster than this.
    edit_check_interval = 0.1

    @property
    def function(self) -> Function:
        return self._load()[2]

    def launch(self, geometry: Geometry, *arguments: Any) -> None:
        _, source, function, signature = self._load()
        if watcher.watch is not None:
            watcher.watch.launches.append((source, function, geometry))
        function.launch(geometry, signature.pack(*arguments))


@functools.lru_cache(maxsize=1024)
def builtin(path: str, name: str, **defines: Any) -> Builtin:
    return Builtin(files.KERNELS / path, name, **defines)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_two(n: int) -> int:
    """Return the smallest power of two that is at least ``n``."""
    return 1 << max(n - 1, 0).bit_length()


def geometry_of(
    grid: int | Sequence[int], block: int | Sequence[int], shared: int = 0, cluster: int = 1
) -> Geometry:
    blocks = _dim3("grid", grid, _MAX_BLOCKS)
    threads = _dim3("block", block, _MAX_THREADS)
    if math.prod(threads) > 1024:
        raise ValueError(f"block {block} has more than 1024 threads")
    if operator.index(shared) < 0:
        raise ValueError(f"shared must not be negative, got {shared}")
    if operator.index(cluster) < 1 or blocks[0] % cluster:
        raise ValueError(f"cluster {cluster} must divide the grid's {blocks[0]} blocks along x")
    return Geometry(blocks, threads, shared, cluster)


def _dim3(name: str, sizes: int | Sequence[int], most: Dim3) -> Dim3:
    try:
        given = [operator.index(n) for n in (sizes if isinstance(sizes, Sequence) else [sizes])]
    except TypeError:
        raise TypeError(f"{name} must be an integer or up to three, got {sizes!r}") from None
    x, y, z = [*given, 1, 1, 1][:3]
    if len(given) > 3 or not (0 < x <= most[0] and 0 < y <= most[1] and 0 < z <= most[2]):
        raise ValueError(f"{name} must lie between 1 and {most}, got {sizes}")
    return x, y, z
