"""Building a Module's source into a shared library, caching that, and loading a private copy."""

import ctypes
import functools
import hashlib
import json
import os
import re
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from gpukit import digests
from gpukit.device.module import declarations
from gpukit.device.module.declarations import FUNCTION, KERNEL, VARIABLE
from gpukit.device.source import Source, compiled, defined, load_library
from gpukit.errors import CompileError
from gpukit.paths import label_of, side_of

_SETTINGS = ("NVCC_", "LIBRARY_PATH")

_HEADER = Path(__file__).with_name("exports.h")
_OURS = [_HEADER, _HEADER.parents[1] / "signature.h"]
_EXPORTERS = {FUNCTION: "function", KERNEL: "kernel", VARIABLE: "variable"}
_ASKED = "the names asked for"
_ARCHIVES = (".o", ".a", ".so")
_MARKER = re.compile(r'(?m)^#(?:line)? \d+ "(.*)"(.*)\n')
_SYSTEM_FOLDERS = ("/usr/include/", "/usr/lib/", "/usr/lib64/", "/lib/", "/lib64/")
# Each revision lies in a folder of its own, and that must not make their machine code differ.
# In newer versions of the C library, assert takes the file's name from the built-in function.
_FILE_WITHOUT_FOLDER = """#ifdef __FILE_NAME__
#undef __FILE__
#define __FILE__ __FILE_NAME__
#define __builtin_FILE() __FILE_NAME__
#endif"""


class Nvcc:
    """The nvcc compiler, for an architecture such as ``sm_90a``."""

    def __init__(self, arch: str) -> None:
        version, self.system = _toolkit(os.environ.get("PATH", ""))
        number = arch.removeprefix("sm_")
        target = f"-gencode=arch=compute_{number},code=[sm_{number},compute_{number}]"
        self.command = ["nvcc", target, "-w", "-Xcompiler=-fPIC"]
        settings = sorted(each for each in os.environ.items() if each[0].startswith(_SETTINGS))
        self.identity = f"{version} {self.command} {settings}"

    def options(self, flags: Sequence[str]) -> list[str]:
        """Return the flags to compile with. Host code gets -O3, unless they name a level."""
        return [*flags] if any(re.match(r"-O\d|--optimize", f) for f in flags) else ["-O3", *flags]

    def run(self, *words: str | Path) -> str:
        """Run nvcc and return what it printed. Errors are raised without this machine's folders."""
        english = os.environ | {"LC_ALL": "C"}
        command = [*self.command, *map(str, words)]
        done = subprocess.run(command, capture_output=True, env=english, check=False)
        if done.returncode:
            log = done.stderr.decode(errors="replace").strip()
            paths = r"(?m)(?<![\w.])/[^\n:()\"']+\.\w+(?=[:(\"])"
            raise CompileError(re.sub(paths, lambda found: label_of(Path(found[0]).resolve()), log))
        return done.stdout.decode(errors="replace")

    def compile(self, unit: Path, options: list[str], result: Path) -> None:
        """Compile one unit, and leave the GPU's code beside the result as ``.cubin`` files."""
        self.run(*options, "--keep", "--keep-dir", result.parent, "-c", unit, "-o", result)

    def link(self, objects: list[str], options: list[str], linker: list[str], result: Path) -> str:
        folders = [f"{self.system}/lib64", *re.findall(r"(?m)^-L\n?(.+)", "\n".join(options))]
        words = [*linker, *(f"-rpath={Path(folder).resolve()}" for folder in folders)]
        for_linker = [f"-Xlinker={word}" for word in words]
        return self.run("-shared", *objects, *options, *for_linker, "-o", result)


@functools.cache
def _toolkit(path: str) -> tuple[str, Path]:
    if not shutil.which("nvcc", path=path):
        raise CompileError("gpukit.Module needs nvcc on PATH: install the CUDA toolkit")
    said = subprocess.getoutput("nvcc --dryrun -E -x cu /dev/null")
    if not (top := re.search(r" _HERE_=(.*)", said)):
        raise CompileError(f"nvcc does not work: {said[-300:]}")
    return subprocess.getoutput("nvcc --version; gcc --version"), Path(top[1]).resolve().parent


# These sections describe the build. The fat binary is left out since we have its cubins.
_NOT_CODE = re.compile(rb"\.(comment|note|nv_fatbin|nvFatBin|nv_debug|debug)|\.rela?\.(nv_)?debug")
# nvcc puts a digest of the source's path into the names of things that are private to a file.
_OF_THE_PATH = re.compile(rb"[0-9a-f]{8}_\d+_unit_cu_\w{8}(_\d+)?")
_SYMBOL_TABLE = 2
_NO_BITS = 8


def machine_code_digest(objects: list[Path]) -> str:
    """Take a digest of compiled code that is the same wherever and whenever it was built."""
    whole = hashlib.sha256()
    for path in objects:
        for name, content in _sections(path.read_bytes()):
            if not _NOT_CODE.match(name):
                whole.update(_OF_THE_PATH.sub(b"", name + content))
    return whole.hexdigest()


def _sections(elf: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the name and the content of each section of a 64-bit ELF file."""
    (table,) = struct.unpack_from("<Q", elf, 0x28)
    step, count, of_names = struct.unpack_from("<3H", elf, 0x3A)
    if count == 0:  # There are too many sections for the header, so the whole file has to do.
        yield b"", elf
        return
    headers = [struct.unpack_from("<II16xQQ", elf, table + n * step) for n in range(count)]
    names = headers[of_names][2]
    for name, kind, start, size in headers:
        content = elf[start : start + size]
        if kind in (_SYMBOL_TABLE, _NO_BITS):  # Symbols hold the size of the fat binary.
            content = str(size).encode()
        yield elf[names + name : elf.index(0, names + name)], content


class Unit:
    """The source as the compiler sees it: the files that it reads, and what they declare."""

    def __init__(
        self,
        compiler: Nvcc,
        paths: Sequence[Path],
        flags: list[str],
        defines: Mapping[str, Any],
    ) -> None:
        self.compiler = compiler
        self.label = label_of(paths[0])
        self._archives = [each for each in flags if each.endswith(_ARCHIVES) and each[0] != "-"]
        self._options = compiler.options([each for each in flags if each not in self._archives])
        self._text = "\n".join([*defined(defines), *(f'#include "{path}"' for path in paths), ""])
        with tempfile.TemporaryDirectory() as folder:
            (unit := Path(folder) / "unit.cu").write_text(self._text)
            rule = self._run(compiler.run, *self._options, "-M", unit)
            expanded = self._run(compiler.run, *self._options, "-E", unit)
        names = re.findall(r"(?:\\.|[^\s\\])+", rule.replace("\\\n", " ").partition(":")[2])
        listed = [re.sub(r"\\(.)|\$(?=\$)", r"\1", name) for name in names]
        # A flag may name a file too: an archive, a linker's script or more flags.
        listed += [word for flag in flags for word in (flag, *re.split("[=,@]", flag))]
        every = _digests(listed)
        # Only the project's own files are watched for edits. All of them identify a cached build.
        self.read = {path: each for path, each in every.items() if not self._is_system(path)}
        self._contents = [*every.items(), *map(digests.of_file, _OURS), _libraries_on_offer(flags)]
        if side_of(self.read):
            self._text = f"{_FILE_WITHOUT_FOLDER}\n{self._text}"
        self.declared = self._declared_in(expanded)

    def _is_system(self, path: Path) -> bool:
        return path.is_relative_to(self.compiler.system) or str(path).startswith(_SYSTEM_FOLDERS)

    def _declared_in(self, expanded: str) -> list[declarations.Declaration]:
        """Parse the project's text. System headers, and CUB's among them, are too much to parse."""
        system = {name for name, flags in _MARKER.findall(expanded) if flags[:4] == " 1 3"}
        _, *parts = _MARKER.split(expanded)
        names = parts[::3]
        texts = parts[2::3]
        own = {name for name in set(names) - system if Path(name).resolve() in self.read}
        text = "".join(text for name, text in zip(names, texts, strict=True) if name in own)
        return declarations.declared(re.sub(r"(?m)^\s*#.*", "", text))

    def _run(self, step: Any, *arguments: Any) -> Any:
        try:
            return step(*arguments)
        except CompileError as error:
            raise CompileError(f"{self.label} did not compile:\n{error}"[:4000]) from None

    def load(self, needed: Mapping[str, str], optional: Mapping[str, str]) -> "Library":
        """Build and load a library that exports these names, each of its kind.

        An optional name is dropped if the compiler objects, as it does when a library overloads it.
        """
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
        stored = compiled(source, key, lambda: self._run(self._build, source.text), _links_hold)
        facts, binary = _parts_of(stored)
        linked = {Path(name): digest for name, digest in facts["linked"].items()}
        own = {path: digest for path, digest in linked.items() if not self._is_system(path)}
        self.read |= own
        side = side_of(self.read)
        code = digests.of_text(facts["machine code"], list(own.values()))
        return Library(binary, list(wanted), facts["missing"], own, (side, code))

    def _completions(self) -> list[str]:
        """Projects often leave it to ``main`` to define and fill in the device's properties."""
        found = [d for d in self.declared if re.search(r"\bcudaDeviceProp$", d.head)]
        names = {d.name for d in found} - {d.name for d in found if "extern" not in d.head}
        return [f"cudaDeviceProp {name} = gpukit_module::properties();" for name in sorted(names)]

    def _build(self, text: str) -> bytes:
        """Return a line of facts about the build, followed by the library.

        A symbol that nothing defines is among those facts, and leads to an error if it is called.
        """
        with tempfile.TemporaryDirectory() as folder:
            unit, code, library, script = (
                Path(folder) / name for name in ("unit.cu", "unit.o", "unit.so", "symbols")
            )
            unit.write_text(text)
            # Only our own symbols are exported, so that two modules never mix theirs.
            script.write_text("{ global: gpukit_*; local: *; };")
            self.compiler.compile(unit, self._options, code)
            linker = [f"--wrap={name}" for name in ("exit", "abort", "__assert_fail")]
            linker += [f"--version-script={script}", "--no-undefined", "--no-demangle", "--trace"]
            objects = [str(code), *self._archives]
            missing = []
            try:
                trace = self.compiler.link(objects, self._options, linker, library)
            except CompileError as error:
                missing = sorted({*re.findall(r"undefined reference to [`']([\w.$]+)", str(error))})
                linker += [f"--defsym={symbol}=gpukit_missing" for symbol in missing]
                trace = self.compiler.link(objects, self._options, linker, library)
            if edited := digests.changed(self.read):
                raise CompileError(f"{label_of(edited[0])} changed during the build: try again")
            # The linker names each file that it opens, some with a member of an archive.
            opened = re.sub(r"(?m)\([^/\n]*\)$", "", trace).splitlines()
            linked = _digests([name for name in opened if not name.startswith(folder)])
            facts = {
                "missing": missing,
                "linked": {str(path): digest for path, digest in linked.items()},
                "machine code": machine_code_digest([code, *sorted(Path(folder).glob("*.cubin"))]),
            }
            return f"{json.dumps(facts)}\n".encode() + library.read_bytes()


def _digests(names: list[str]) -> dict[Path, str]:
    """Return the digests of those names that are files."""
    paths = [Path(name).resolve() for name in dict.fromkeys(names) if os.path.isfile(name)]  # noqa: PTH113
    return {path: digests.of_file(path) for path in paths}


def _libraries_on_offer(flags: list[str]) -> list[str]:
    """A new library in one of the linker's folders may take the place of one that was linked."""
    named = re.findall(r"(?m)(?:^|,)(?:-L|--library-path[=\n])\n?([^,\n]+)", "\n".join(flags))
    searched = [Path(each).resolve() for each in named]
    return sorted(str(path) for folder in searched for path in folder.glob("lib*"))


def _parts_of(stored: bytes) -> tuple[dict[str, Any], bytes]:
    facts, binary = stored.split(b"\n", 1)
    return json.loads(facts), binary


def _links_hold(stored: bytes) -> bool:
    """Say whether the files that were linked are unchanged. Only the linker knew which they are."""
    linked = _parts_of(stored)[0]["linked"]
    return not digests.changed({Path(name): digest for name, digest in linked.items()})


def _address(name: str) -> str:
    """Write the C++ for a name's address. ``f(float*, int)`` chooses among overloads."""
    if chosen := re.fullmatch(r"([\w:]+(?:<.*>)?)\s*\((.*)\)", name):
        return f"gpukit_module::Taking<{chosen[2]}>::of(&::{chosen[1]})"
    return f"&::{name}"


_shared_libraries: dict[str, str] = {}  # This maps each loaded library's name to its digest.


class Export(ctypes.Structure):
    """The struct of the same name in exports.h."""

    _fields_ = (
        ("address", ctypes.c_void_p),
        ("run", ctypes.c_void_p),
        ("count", ctypes.c_longlong),
        ("shape", ctypes.c_longlong * 8),
        ("parameters", ctypes.c_ubyte * (6 * 128)),
    )


class Library:
    """A built module, loaded into this process."""

    def __init__(
        self,
        binary: bytes,
        names: list[str],
        missing: list[str],
        linked: dict[Path, str],
        machine_code: tuple[Path | None, str],
    ) -> None:
        self.linked = linked
        self.machine_code = machine_code
        for path, digest in linked.items():
            if ".so" in path.suffixes:
                _require_first_of_its_name(path, digest)
        try:
            loaded = load_library(binary)
        except OSError as error:
            raise CompileError(f"the module does not load: {error}") from None
        exports = (Export * len(names))()
        loaded.gpukit_export(exports)
        self.exports = dict(zip(names, exports, strict=True))
        self.missing = missing
        self.used = False
        self._run = loaded.gpukit_run
        self._run.restype = ctypes.c_char_p

    def run(
        self, name: str, arguments: bytes, geometry: Sequence[int], stream: int, uses_cuda: bool
    ) -> tuple[bytes, str]:
        """Call an export. Return its result, and what went wrong if anything did."""
        self.used = True
        result = ctypes.create_string_buffer(4096)
        complaint = self._run(
            *(ctypes.byref(self.exports[name]), arguments, ctypes.c_size_t(len(arguments))),
            *((ctypes.c_uint * 8)(*geometry), ctypes.c_void_p(stream), result, uses_cuda),
        )
        return result.raw, complaint.decode(errors="replace")


def _require_first_of_its_name(path: Path, digest: str) -> None:
    """A process loads one shared library of each name, and would quietly go on using that one."""
    if _shared_libraries.setdefault(path.name, digest) != digest:
        raise CompileError(
            f"another {path.name} is already loaded in this process, and would run in place of "
            "this one: link it statically, or restart Python"
        )
