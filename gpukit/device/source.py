"""A kernel's text with its includes and defines folded in: what a compiler is given."""

import ctypes
import functools
import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpukit import digests, files
from gpukit.errors import CompileError
from gpukit.paths import label_of

MAX_CACHED = 4096  # The disk cache keeps this many compiled kernels, of about 40 KB each.
_INCLUDE = re.compile(r'^\s*#\s*include\s*(?:"([^"]+)"|<(/[^>]+)>)')
_BEYOND_KERNEL = re.compile(r"open source file|No such file|host|not supported on|cuda[A-Z]|cublas")
_KERNEL = re.compile(r"__global__[^;{(]*?(?:__\w+__\s*\([^;{]*?\)[^;{(]*?)*\b(?!__)(\w+)\s*\(")
_ONCE = re.compile(r"^\s*#\s*pragma\s+once\b")
_SIGNATURE = (Path(__file__).parent / "signature.h").read_text()


@dataclass(frozen=True)
class Source:
    """A kernel's name and whole text, with each file that went into it and that file's digest."""

    name: str
    text: str
    read: dict[Path, str]
    label: str  # Messages call the main file by this label.

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()


def assemble(origin: Path | str, name: str, defines: Mapping[str, object]) -> Source:
    """Build the source from a file, or from text. ``#line`` marks keep errors pointing home."""
    read: dict[Path, str] = {}
    once: set[Path] = set()

    def expand_file(path: Path, within: tuple[Path, ...]) -> list[str]:
        if path in within or path in once:
            return []
        read[path] = digests.of_file(path)
        text = path.read_text(encoding="utf-8-sig", errors="replace")
        return expand(text, label_of(path), path.parent, (*within, path))

    def expand(text: str, label: str, folder: Path, within: tuple[Path, ...]) -> list[str]:
        quoted = label.replace("\\", "/").replace('"', "'")
        lines = [f'#line 1 "{quoted}"']
        for number, line in enumerate(text.splitlines(), start=1):
            include = _INCLUDE.match(line)
            # A compiler would look in the current folder too, and we must know all that it reads.
            bases = (folder, files.KERNELS, Path.cwd()) if include else ()
            candidates = [base / (include[1] or include[2]) for base in bases if include]
            found = next((path.resolve() for path in candidates if path.is_file()), None)
            if found:
                lines += [*expand_file(found, within), f'#line {number + 1} "{quoted}"']
            elif _ONCE.match(line):
                once.update(within[-1:])
                lines.append("")
            else:
                lines.append(line)
        return lines

    if isinstance(origin, Path):
        label = label_of(origin)
        body = expand_file(origin, ())
    else:
        label = "<source>"
        body = expand(origin, label, Path.cwd(), ())
    tail = [f'#line 1 "the kernel\'s name, {name}"', f"GPUKIT_EXPORT({name})"]
    return Source(name, "\n".join([_SIGNATURE, *defined(defines), *body, *tail, ""]), read, label)


def defined(defines: Mapping[str, object]) -> list[str]:
    values = {key: int(each) if isinstance(each, bool) else each for key, each in defines.items()}
    return [f"#define {key} {value!s}" for key, value in sorted(values.items())]


def compiled(
    source: Source,
    compiler: str,
    build: Callable[[], bytes],
    still_holds: Callable[[bytes], bool] = bool,
) -> bytes:
    """Return the binary from the disk cache. Build it first if it is absent, damaged or stale.

    The cache may lose a file at any time, so no caller learns its path.
    """
    key = hashlib.sha256(f"{compiler}\n{source.text}".encode()).hexdigest()[:32]
    path = files.cache_folder("kernels") / key
    stored = b""
    with suppress(OSError):
        stored = path.read_bytes()
        os.utime(path)  # A full cache loses what has not been used for longest.
    binary = stored[:-32]
    checksum = stored[-32:]
    if hashlib.sha256(binary).digest() != checksum or not still_holds(binary):
        binary = build()
        files.evict(path.parent, keep=MAX_CACHED - 1)
        files.write_to_cache(path, binary + hashlib.sha256(binary).digest())
    return binary


def load_library(binary: bytes, mode: int = ctypes.DEFAULT_MODE) -> ctypes.CDLL:
    """Load a shared library from a file of its own, so that it shares no variable with another."""
    with tempfile.NamedTemporaryFile(dir=files.cache_folder("loading")) as copy:
        copy.write(binary)
        copy.flush()
        return ctypes.CDLL(copy.name, mode)


def compile_error(source: Source, log: str) -> CompileError:
    own_text = re.sub(r"//.*|(?s:/\*.*?\*/)", "", source.text.partition("#line")[2])
    kernels = list(dict.fromkeys(_KERNEL.findall(own_text)))
    if (
        "the kernel's name" in log
        and re.sub(r"<.*", "", source.name).split("::")[-1] not in kernels
    ):
        found = ", ".join(kernels) or "none"
        return CompileError(f"{source.label} has no kernel called {source.name}. It has: {found}.")
    text = f"{source.name} in {source.label} did not compile:\n{log.strip()[:4000]}"
    if "<<<" in source.text or _BEYOND_KERNEL.search(log):
        text += "\nFor host code, include paths, nvcc's flags or sm_90a, use gpukit.Module."
    return CompileError(text)


@functools.cache
def demangle(symbol: str) -> str:
    """Return a C++ symbol as it was written."""
    if not symbol.startswith("_Z"):
        return symbol
    runtime = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    runtime.restype = ctypes.c_char_p
    return str((runtime(symbol.encode(), None, None, None) or symbol.encode()).decode())
