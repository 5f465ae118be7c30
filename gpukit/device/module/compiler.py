"""Running nvcc on a Module's source. The emulator does the same with the host's compiler."""

import functools
import hashlib
import os
import re
import shutil
import struct
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpukit.errors import CompileError
from gpukit.paths import label_of

_SETTINGS = ("NVCC_", "LIBRARY_PATH")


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
