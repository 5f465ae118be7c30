"""Building a Module's source into a shared library, and loading a private copy of that."""

import ctypes
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gpukit import files
from gpukit.device.module import declarations
from gpukit.device.module.compiler import Nvcc
from gpukit.device.module.declarations import FUNCTION, KERNEL, VARIABLE
from gpukit.device.source import Source, compiled, defined
from gpukit.errors import CompileError
from gpukit.revisions import label_of

_HEADER = Path(__file__).with_name("exports.h")
_OURS = [_HEADER, *sorted(_HEADER.parents[1].glob("*.h"))]
_EXPORTERS = {FUNCTION: "function", KERNEL: "kernel", VARIABLE: "variable"}
_ASKED = "the names asked for"
_ARCHIVES = (".o", ".a", ".so")
_MARKER = re.compile(r'(?m)^#(?:line)? \d+ "(.*)"(.*)\n')


class Export(ctypes.Structure):
    """As in exports.h."""

    _fields_ = (
        ("address", ctypes.c_void_p),
        ("run", ctypes.c_void_p),
        ("count", ctypes.c_longlong),
        ("shape", ctypes.c_longlong * 8),
        ("parameters", ctypes.c_ubyte * (6 * 128)),
    )


class Unit:
    """The source as the compiler sees it: the files that it reads, and what they declare."""

    def __init__(
        self, compiler: Nvcc, paths: Sequence[Path], flags: list[str], defines: Mapping[str, Any]
    ) -> None:
        self.compiler, self.label = compiler, label_of(paths[0])
        self._archives = [each for each in flags if each.endswith(_ARCHIVES) and each[0] != "-"]
        self._options = compiler.options([each for each in flags if each not in self._archives])
        self._text = "\n".join([*defined(defines), *(f'#include "{path}"' for path in paths), ""])
        with tempfile.TemporaryDirectory() as folder:
            (unit := Path(folder) / "unit.cu").write_text(self._text)
            rule = self._run(compiler.run, *self._options, "-M", unit)
            expanded = self._run(compiler.run, *self._options, "-E", unit)
        names = re.findall(r"(?:\\.|[^\s\\])+", rule.replace("\\\n", " ").partition(":")[2])
        listed = [Path(re.sub(r"\\(.)|\$(?=\$)", r"\1", name)).resolve() for name in names]
        system = {Path(name).resolve() for name, f in _MARKER.findall(expanded) if f[:4] == " 1 3"}
        own = [p for p in listed if p.exists() and not p.is_relative_to(compiler.system)]
        own = [p for p in own if p not in system and not p.is_relative_to("/usr/include")]
        self.read = {p: p.stat().st_mtime_ns for p in (*own, *map(Path, self._archives))}
        self._contents = [path.read_bytes() for path in (*_OURS, *self.read)]
        _, *parts = _MARKER.split(expanded)
        theirs = {name for name in set(parts[::3]) if Path(name).resolve() in self.read}
        pieces = (
            text for name, text in zip(parts[::3], parts[2::3], strict=True) if name in theirs
        )
        self.declared = declarations.declared(re.sub(r"(?m)^\s*#.*", "", "".join(pieces)))

    def _run(self, step: Any, *arguments: Any) -> Any:
        try:
            return step(*arguments)
        except CompileError as error:
            raise CompileError(f"{self.label} did not compile:\n{error}"[:4000]) from None

    def load(self, needed: Mapping[str, str], optional: Mapping[str, str]) -> "Library":
        """With these names, each of its kind. An optional one is dropped if the compiler objects,
        as it does when a library overloads it."""
        wanted = {**optional, **needed}
        try:
            return self._load(wanted)
        except CompileError as error:
            lines = re.findall(rf"{_ASKED}\W(\d+)|line (\d+) of \W?{_ASKED}", str(error))
            blamed = {int(one or other) - 2 for one, other in lines}
            kept = {n: kind for at, (n, kind) in enumerate(optional.items()) if at not in blamed}
            if len(kept) == len(optional):
                raise
        return self.load(needed, kept)

    def _load(self, wanted: Mapping[str, str]) -> "Library":
        lines = [f'#include "{_HEADER}"', self._text, *self._completions()]
        lines += [f'#line 1 "{_ASKED}"']
        lines += ['extern "C" void gpukit_export(gpukit_module::Export* gpukit_to) {']
        for number, (name, kind) in enumerate(wanted.items()):
            lines += [f"gpukit_module::{_EXPORTERS[kind]}(gpukit_to[{number}], {_address(name)});"]
        source = Source("", "\n".join([*lines, "}\n"]), self.read, self.label)
        key = f"{self.compiler.identity} {self._options} {self._contents}"
        path, stored = compiled(source, key, lambda: self._run(self._build, source.text))
        missing, binary = stored.split(b"\n", 1)
        return Library(binary, list(wanted), missing.decode().split(), path.name)

    def _completions(self) -> list[str]:
        """Projects often leave it to ``main`` to define and fill in the device's properties."""
        found = [d for d in self.declared if re.search(r"\bcudaDeviceProp$", d.head)]
        names = {d.name for d in found} - {d.name for d in found if "extern" not in d.head}
        return [f"cudaDeviceProp {name} = gpukit_module::properties();" for name in sorted(names)]

    def _build(self, text: str) -> bytes:
        """The symbols that nothing defines, and the library, in which they lead to an error."""
        with tempfile.TemporaryDirectory() as folder:
            unit, code, library, script = (
                Path(folder) / name for name in ("unit.cu", "unit.o", "unit.so", "symbols")
            )
            unit.write_text(text)
            script.write_text("{ global: gpukit_*; local: *; };")  # so that two never mix
            self.compiler.compile(unit, self._options, code)
            linker = [f"--wrap={name}" for name in ("exit", "abort", "__assert_fail")]
            linker += [f"--version-script={script}", "--no-undefined", "--no-demangle"]
            objects, missing = [str(code), *self._archives], []
            try:
                self.compiler.link(objects, self._options, linker, library)
            except CompileError as error:
                missing = sorted({*re.findall(r"undefined reference to [`']([\w.$]+)", str(error))})
                linker += [f"--defsym={symbol}=gpukit_missing" for symbol in missing]
                self.compiler.link(objects, self._options, linker, library)
            return f"{' '.join(missing)}\n".encode() + library.read_bytes()


def _address(name: str) -> str:
    """``f(float*, int)`` chooses among overloads."""
    if chosen := re.fullmatch(r"([\w:]+(?:<.*>)?)\s*\((.*)\)", name):
        return f"gpukit_module::Taking<{chosen[2]}>::of(&::{chosen[1]})"
    return f"&::{name}"


class Library:
    """Loaded from a file of its own, so that it shares no variable with another Module's."""

    def __init__(self, binary: bytes, names: list[str], missing: list[str], digest: str) -> None:
        self.digest = digest
        with tempfile.NamedTemporaryFile(dir=files.cache_folder("loading"), buffering=0) as copy:
            copy.write(binary)
            try:
                loaded = ctypes.CDLL(copy.name)
            except OSError as error:
                raise CompileError(f"the module does not load: {error}") from None
        exports = (Export * len(names))()
        loaded.gpukit_export(exports)
        self.exports, self.missing, self.used = (
            dict(zip(names, exports, strict=True)),
            missing,
            False,
        )
        self._run = loaded.gpukit_run
        self._run.restype = ctypes.c_char_p

    def run(
        self, name: str, arguments: bytes, geometry: Sequence[int], stream: int, uses_cuda: bool
    ) -> tuple[bytes, str]:
        """Its result, and what went wrong if anything did."""
        self.used, result = True, ctypes.create_string_buffer(4096)
        complaint = self._run(
            *(ctypes.byref(self.exports[name]), arguments, ctypes.c_size_t(len(arguments))),
            *((ctypes.c_uint * 8)(*geometry), ctypes.c_void_p(stream), result, uses_cuda),
        )
        return result.raw, complaint.decode(errors="replace")
