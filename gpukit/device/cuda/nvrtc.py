"""Compiling for a GPU with NVRTC. This needs neither a GPU nor a driver."""

import functools
from pathlib import Path
from typing import Any

from cuda import pathfinder
from cuda.bindings import nvrtc

from gpukit import processes
from gpukit.device.source import Source, compile_error, compiled
from gpukit.errors import CompileError

_STANDARD = Path(__file__).with_name("standard.h").read_text()
_C = (
    "assert",
    "float",
    "limits",
    "math",
    "stdbool",
    "stddef",
    "stdint",
    "stdio",
    "stdlib",
    "string",
)
_CUB = {
    "block": "discontinuity exchange histogram load radix_sort reduce scan store",
    "warp": "load reduce scan store",
}
_HEADERS = {
    "standard.h": _STANDARD,
    **{name: "" for each in _C for name in (f"{each}.h", f"c{each}")},
    **dict.fromkeys(["inttypes.h", "cinttypes", "limits", "type_traits", "utility"], ""),
    "algorithm": "namespace std { using ::min, ::max; }",  # Kernels seldom use more of it.
    # The real one refuses NVRTC, because it also has the algorithms that the host launches.
    "cub/cub.cuh": "".join(
        f"#include <cub/{scope}/{scope}_{name}.cuh>\n"
        for scope, names in _CUB.items()
        for name in names.split()
    ),
}


def _ok(result: tuple[Any, ...]) -> Any:
    if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise CompileError(f"NVRTC failed with {result[0].name}")
    return result[-1]


@functools.cache
def _includes() -> list[str]:
    headers = (pathfinder.find_nvidia_header_directory(name) for name in ("cudart", "cccl", "nvcc"))
    return [f"-I{folder}" for folder in headers if folder]


@functools.cache
def _installed_headers() -> list[tuple[str, int]]:
    """Installing other headers changes the time of their folder."""
    return [(flag, Path(flag[2:]).stat().st_mtime_ns) for flag in _includes()]


def compile_cubin(source: Source, architecture: str) -> tuple[str, bytes]:
    """Return the kernel's mangled name, and its binary for an architecture such as ``sm_90``."""
    options = [f"-arch={architecture}", "-std=c++17", "-default-device"]
    if processes.under_sanitizer():
        options.append("-lineinfo")
    compiler = f"nvrtc {nvrtc.nvrtcVersion()[1:]} {options} {_STANDARD} {_installed_headers()}"
    stored = compiled(source, compiler, lambda: _either_way(source, options + _includes()))
    symbol, cubin = stored.split(b"\n", 1)
    return symbol.decode(), cubin


def _either_way(source: Source, options: list[str]) -> bytes:
    """Compile without the standard headers, and with them only if that fails.

    Neither way serves alone. The headers take longer than most kernels do, and they clash with a
    kernel that defines ``uint64_t`` or the like for itself, as kernels written for NVRTC often do.
    """
    try:
        return _build(source, options, {})
    except CompileError:
        return _build(source, [*options, "--pre-include=standard.h"], _HEADERS)


def _build(source: Source, options: list[str], headers: dict[str, str]) -> bytes:
    names, texts = ([each.encode() for each in part] for part in (headers, headers.values()))
    program = _ok(
        nvrtc.nvrtcCreateProgram(source.text.encode(), b"gpukit", len(names), texts, names)
    )
    try:
        name = f"static_cast<GpukitKernel>(&{source.name})".encode()  # See signature.h.
        _ok(nvrtc.nvrtcAddNameExpression(program, name))
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytes(_ok(nvrtc.nvrtcGetProgramLogSize(program)))
            _ok(nvrtc.nvrtcGetProgramLog(program, log))
            raise compile_error(source, log.rstrip(b"\0").decode(errors="replace"))
        return bytes(_ok(nvrtc.nvrtcGetLoweredName(program, name))) + b"\n" + _machine_code(program)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _machine_code(program: Any) -> bytes:
    cubin = bytes(_ok(nvrtc.nvrtcGetCUBINSize(program)))
    _ok(nvrtc.nvrtcGetCUBIN(program, cubin))
    return cubin
