"""Pairs of kernels for ``causes.py``. One of each pair has a fault that the other lacks."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

import gpukit
from gpukit.device.current import current

N = 2**26
ROW = 16384
SIDE = 128
MATRIX = 2048


class Pair(NamedTuple):
    cause: str  # This is the name that results/causes.py has for the fault.
    clean: Callable[[], Any]
    planted: Callable[[], Any]


@triton.jit
def softmax(x: tl.tensor, y: tl.tensor, length: tl.constexpr) -> None:
    places = tl.program_id(0) * length + tl.arange(0, length)
    row = tl.load(x + places)
    raised = tl.exp(row - tl.max(row))
    tl.store(y + places, raised / tl.sum(raised))


@triton.jit
def project(x: tl.tensor, y: tl.tensor, side: tl.constexpr, how: tl.constexpr) -> None:
    """Multiply the rows of x by its first ``side`` of them, transposed."""
    rows = tl.program_id(0) * side + tl.arange(0, side)[:, None]
    columns = tl.arange(0, side)[None, :]
    total = tl.zeros((side, side), tl.float32)
    for first in range(0, side, 32):
        inner = first + tl.arange(0, 32)
        a = tl.load(x + rows * side + inner[None, :])
        total = tl.dot(a, tl.load(x + columns * side + inner[:, None]), total, input_precision=how)
    tl.store(y + rows * side + columns, total)


def pairs() -> dict[str, Pair]:
    """Return each pair under its file and its kernel's name."""
    x = torch.randn(N, device="cuda")
    y = torch.zeros(N, device="cuda")
    return _first(x, y) | _ladder(x, y) | _second(x, y)


def _cuda(file: str, x: Any, y: Any) -> Callable[..., dict[str, Pair]]:
    def pair(name: str, cause: str, grid: int, n: int = N, **planted: int) -> dict[str, Pair]:
        """``planted`` has what the faulty kernel's launch does differently."""

        def work(fault: int, **launch: int) -> Callable[[], None]:
            kernel = gpukit.Kernel(Path(__file__).with_name(f"{file}.cu"), name, PLANTED=fault)
            return lambda: kernel(x, y, n, block=256, **launch)

        clean = {"grid": grid, "shared": min(planted.get("shared", 0), 1024)}
        launch = {"grid": planted.pop("blocks", grid), **planted}
        return {f"{file}/{name}": Pair(cause, work(0, **clean), work(1, **launch))}

    return pair


def _first(x: Any, y: Any) -> dict[str, Pair]:
    def spilling(registers: int) -> Callable[[], None]:
        return lambda: softmax[N // ROW,](x, y, ROW, num_warps=8, maxnreg=registers) and None

    def product(how: str) -> Callable[[], None]:
        return lambda: project[N // SIDE**2,](x, y, SIDE, how, num_warps=8) and None

    pair = _cuda("first", x, y)
    limits = current().limits
    wave = limits.multiprocessors * limits.resident_threads // 256
    return {
        "first/softmax": Pair("spills", spilling(128), spilling(32)),
        "first/project": Pair("no tensor cores", product("tf32"), product("ieee")),
        **pair("uncoalesced", "uncoalesced loads", N // 8192),
        **pair("scattered_stores", "uncoalesced stores", N // 8192),
        **pair("conflicts", "bank conflicts", N // 1024),
        **pair("few_blocks", "too few threads", 8192, blocks=64),
        **pair("second_read", "extra traffic", N // 512, blocks=N // 256),
        **pair("divergent", "divergence", N // 256),
        **pair("atomics", "contended atomics", N // 4096),
        **pair("narrow", "too few bytes in flight", N // 4096, blocks=N // 256),
        **pair("rolled", "too few bytes in flight", 512),
        **pair("registers", "registers limit occupancy", N // 256),
        **pair("doubled", "shared memory limits occupancy", N // 256, shared=limits.shared_bytes),
        **pair("chain", "a nearly empty last wave", wave, n=2**21, blocks=wave + 8),
        **pair("uneven", "uneven blocks", 8192),
        **pair("widened", "float64", N // 256),
        **pair("shared_atomics", "atomics on shared memory", N // 1024),
        **pair("remainders", "more instructions", N // 256),
        **pair("barriers", "barriers", N // 2048),
    }


def _second(x: Any, y: Any) -> dict[str, Pair]:
    pair = _cuda("second", x, y)
    limits = current().limits
    wave = limits.multiprocessors * limits.resident_threads // 256
    return {
        **pair("reversed", "spills", N // 16384),
        **pair("gelu", "float64", N // 256),
        **pair("dot", "contended atomics", 4096),
        **pair("by_sign", "atomics on shared memory", N // 8192),
        **pair("squares", "no tensor cores", 2048),
        **pair("logistic", "a nearly empty last wave", wave, n=2**22, blocks=wave + 20),
        **pair("row_sums", "uneven blocks", 8192),
        **pair("lookup", "registers limit occupancy", N // 256),
        **pair("blur", "shared memory limits occupancy", N // 256, shared=limits.shared_bytes // 2),
        **pair("column_sums", "too few threads", 4096, blocks=16),
        **pair("counters", "bank conflicts", N // 8192),
        **pair("records", "uncoalesced stores", N // 256),
        **pair("residual", "extra traffic", N // 1024),
        **pair("filter", "repeated loads", N // 4096),
        **pair("converging", "divergence", N // 1024),
        **pair("polynomial", "more instructions", N // 1024),
        **pair("running", "barriers", N // 4096),
        **pair("bodies", "shared memory traffic", 2048, blocks=8192),
    }


def _ladder(x: Any, y: Any) -> dict[str, Pair]:
    def step(name: str, across: int, down: int) -> Callable[[], None]:
        kernel = gpukit.Kernel(Path(__file__).with_name("sgemm.cu"), name)
        grid = MATRIX // across, MATRIX // down
        return lambda: kernel(x, x[MATRIX**2 :], y, MATRIX, grid=grid, block=256)

    naive, coalesced = step("naive", 32, 8), step("coalesced", 32, 8)
    tiled, columns, squares = (
        step("tiled", 16, 16),
        step("columns", 32, 32),
        step("squares", 64, 64),
    )
    return {
        "sgemm/naive": Pair("uncoalesced loads", coalesced, naive),
        "sgemm/coalesced": Pair("repeated loads", tiled, coalesced),
        "sgemm/tiled": Pair("shared memory traffic", columns, tiled),
        "sgemm/columns": Pair("shared memory traffic", squares, columns),
    }
