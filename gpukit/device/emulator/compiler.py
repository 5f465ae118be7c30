"""A Module's source for the emulator: each ``kernel<<<...>>>(...)`` becomes plain C++."""

import functools
import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from gpukit.device.module.build import Nvcc
from gpukit.errors import CompileError

HERE = Path(__file__).parent
WITH_HOOKS = "-fsanitize=thread"  # See hooks.h. It is for compiling alone, and not for linking.
_DYNAMIC_SHARED = re.compile(
    r"extern\s+(?:__shared__|thread_local)\s+(?:__align__\(\d+\)\s+|__attribute__\(\(.*?\)\)\)\s+)?"
    r"(.+?)\s+(\w+)\[\];"
)
# A name with any template arguments, its configuration, and the rest of the statement.
_LAUNCH = re.compile(
    r"(?<![\w:])([\w:]++\s*+(?:<(?:[^<>;{}]|<[^<>;{}]*+>)*+>\s*+)?)<<<([^;]*?)>>>(?!>)([^;]*);"
)
_CUDA_LIBRARY = re.compile(r"-l(cu|nv|nccl)")
_AS_LAMBDA = r"emulator::Launch(\2) = [&] { \1\3; };"


@functools.cache
def headers() -> str:
    return "".join(path.read_text() for path in sorted(HERE.rglob("*.h")))


def with_dynamic_shared(text: str) -> str:
    return _DYNAMIC_SHARED.sub(r"\1* const \2 = (\1*)emulator::dynamic_shared();", text)


class HostCompiler(Nvcc):
    def __init__(self, flags: list[str], runtime: bytes) -> None:
        self.system = HERE
        self._runtime = runtime
        self.command = [os.environ.get("CXX", "g++"), *flags, f"-I{HERE / 'include'}"]
        self.identity = f"{self.command} {headers()} {hashlib.sha256(runtime).hexdigest()}"

    def options(self, flags: Sequence[str]) -> list[str]:
        """Keep those of nvcc's flags that mean the same to the host's compiler."""
        shared = r"(?m)^(-[DIULl](?!ineinfo)|-isystem|-include)[=\n]?(.+)|^-?(-std=.+)"
        return [
            "-x",
            "c++",
            "-include",
            "cuda_runtime.h",
            *map("".join, re.findall(shared, "\n".join(flags))),
        ]

    def run(self, *words: str | Path) -> str:
        try:
            return super().run(*words)
        except CompileError as error:
            raise CompileError(f"{error}\n(The emulator has only a part of CUDA.)") from None
        except FileNotFoundError:
            raise CompileError("the emulator needs g++, or a compiler in CXX") from None

    def compile(self, unit: Path, options: list[str], result: Path) -> None:
        text = self.run(*options, "-E", unit)
        plain = unit.with_suffix(".ii")
        plain.write_text(with_dynamic_shared(_LAUNCH.sub(_AS_LAMBDA, text)))
        standard = [each for each in options if "-std=" in each]
        self.run(*standard, WITH_HOOKS, "-c", plain, "-o", result)

    def link(self, objects: list[str], options: list[str], linker: list[str], result: Path) -> str:
        libraries = [each for each in options if each.startswith(("-L", "-l"))]
        folders = [f"-rpath={Path(each[2:]).resolve()}" for each in libraries if each[1] == "L"]
        for_linker = [f"-Wl,{word}" for word in (*linker, *folders)]
        own = [each for each in libraries if not _CUDA_LIBRARY.match(each)]
        runtime = result.with_name("runtime.so")
        runtime.write_bytes(self._runtime)
        return self.run(*objects, runtime, *own, *for_linker, "-o", result)
