"""Compiling for a GPU with NVRTC. This needs neither a GPU nor a driver."""

import functools
from typing import Any

from cuda import pathfinder
from cuda.bindings import nvrtc

from gpukit.device.source import Source, compile_error, compiled
from gpukit.errors import CompileError


def _ok(result: tuple[Any, ...]) -> Any:
    if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise CompileError(f"NVRTC failed with {result[0].name}")
    return result[-1]


@functools.cache
def _includes() -> list[str]:
    headers = (pathfinder.find_nvidia_header_directory(name) for name in ("cudart", "cccl"))
    return [f"-I{folder}" for folder in headers if folder]


def compile_cubin(source: Source, architecture: str) -> tuple[str, bytes]:
    """The kernel's name in the binary, and the binary for an architecture such as ``sm_90``."""
    options = [f"-arch={architecture}", "-std=c++17", "-default-device"]
    compiler = f"nvrtc {nvrtc.nvrtcVersion()[1:]} {options}"
    _, stored = compiled(source, compiler, lambda: _build(source, options + _includes()))
    symbol, cubin = stored.split(b"\n", 1)
    return symbol.decode(), cubin


def _build(source: Source, options: list[str]) -> bytes:
    program = _ok(nvrtc.nvrtcCreateProgram(source.text.encode(), b"gpukit", 0, [], []))
    try:
        name = source.name.encode()
        _ok(nvrtc.nvrtcAddNameExpression(program, name))
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytes(_ok(nvrtc.nvrtcGetProgramLogSize(program)))
            _ok(nvrtc.nvrtcGetProgramLog(program, log))
            raise compile_error(source, log.rstrip(b"\0").decode(errors="replace"))
        cubin = bytes(_ok(nvrtc.nvrtcGetCUBINSize(program)))
        _ok(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(_ok(nvrtc.nvrtcGetLoweredName(program, name))) + b"\n" + cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)
