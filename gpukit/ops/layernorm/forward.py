"""Layernorm itself, and its launches."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpukit.device.arrays import C_TYPES, View
from gpukit.device.current import current
from gpukit.device.interface import Limits
from gpukit.device.kernel import WARP, builtin, ceil_div, geometry_of, power_of_two
from gpukit.device.tracing import operation
from gpukit.ops.arguments import (
    alignment,
    choose,
    floating,
    integer,
    like,
    one_axis,
    produce,
    real_dtype,
)
from gpukit.ops.reduction.launches import SliceKernel, fitted, planned, shape_and_cut, tile_defines
from gpukit.ops.reduction.plan import (
    Job,
    Plan,
    Slices,
    arrange,
    block_sizes,
    share_of,
    widest_vector,
)

FORWARD = SliceKernel("layernorm/tuned.cu", "layernorm", inputs=1, stats=4)
LONG = FORWARD._replace(path="layernorm/tuned_long.cu")
BLOCK_SIZES = (32, 64, 128, 256, 512, 1024)
ROWS_IN_TURN = 32  # that one cluster of tuned_long.cu takes, where there are plenty


@operation
def layernorm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    axis: int = -1,
    eps: float = 1e-5,
    block_size: int | str | None = None,
    variant: str = "tuned",
    out: Any = None,
) -> Any:
    """``(x - mean) / sqrt(variance + eps) * weight + bias`` over the axes from ``axis`` on.

    ``block_size`` is the most threads that a block may have: a power of two from 32 to 1024.
    None leaves it to the planner (256 for ``block_per_row``). ``"auto"`` times them all on the
    first call with this shape, and remembers the winner on disk.
    """
    prepare = choose(VARIANTS, variant)
    given = floating(x, "x")
    rows, trailing = split(given, axis)
    affine = {
        name: like(array, name, given.dtype, trailing)
        for name, array in (("weight", weight), ("bias", bias))
        if array is not None
    }
    eps = checked_eps(eps, given.dtype)
    if block_size is not None and block_size != "auto":
        block_size = _checked_block_size(block_size)
    flags = {"WEIGHT": weight is not None, "BIAS": bias is not None}

    def run(sources: list[View], y: View) -> None:
        dense = dict(zip(["x", *affine], sources, strict=True))
        pointers = [dense[name].ptr if name in dense else 0 for name in ("x", "weight", "bias")]
        size = block_size
        if size == "auto":
            # The tuner brings pandas, which other calls should not have to wait for.
            from gpukit.ops.layernorm.auto import best_block_size

            size = best_block_size(
                _with_block_size, BLOCK_SIZES, rows, y.dtype, variant, tuple(affine)
            )
        aligned = alignment(*pointers, y.ptr)
        prepare(rows, y.dtype, aligned, current().limits, size, **flags)(*pointers, y.ptr, eps)

    in_place = given.shape != trailing  # or else `out` might be the weight, which is read-only
    return produce(run, [given, *affine.values()], given.shape, given.dtype, out, in_place)


def _with_block_size(variant: str, *arrays: Any, block_size: int) -> Any:
    return layernorm(*arrays, variant=variant, block_size=block_size)


def split(x: View, axis: Any) -> tuple[Slices, tuple[int, ...]]:
    """``x`` as rows, and the shape of one."""
    first = one_axis(axis, len(x.shape))
    return Slices(math.prod(x.shape[:first]), math.prod(x.shape[first:])), x.shape[first:]


def checked_eps(eps: Any, dtype: np.dtype) -> float:
    if isinstance(eps, str | bool) or not hasattr(eps, "__float__"):
        raise TypeError(f"eps must be a number, not {eps!r}")
    value = float(eps)
    if not 0 <= value < 1e38:
        raise ValueError(f"eps must be finite and not negative, got {eps}")
    # A positive eps must not round to zero, or a constant row would be NaN.
    return max(value, float(np.finfo(real_dtype(dtype)).tiny)) if 0 < value < 1e-37 else value


def _checked_block_size(block_size: Any) -> int:
    if isinstance(block_size, str) or integer(block_size, "block_size") not in BLOCK_SIZES:
        raise ValueError(f"block_size must be 'auto' or one of {BLOCK_SIZES}, not {block_size!r}")
    return int(block_size)


@functools.lru_cache(maxsize=4096)
def _block_per_row(
    rows: Slices, dtype: np.dtype, aligned: int, limits: Limits, cap: int | None, **flags: bool
) -> Callable[..., None]:
    vector = widest_vector(dtype.itemsize, aligned, rows.length)
    threads = min(cap or 256, ceil_div(rows.length // vector, WARP) * WARP)
    kernel = builtin(
        "layernorm/block_per_row.cu", "layernorm", T=C_TYPES[dtype], VECTOR=vector, **flags
    )
    geometry = geometry_of(rows.outer, threads)
    return lambda *arguments: kernel.launch(geometry, *arguments, rows.length)


@functools.lru_cache(maxsize=4096)
def _tuned(
    rows: Slices, dtype: np.dtype, aligned: int, limits: Limits, size: int | None, **flags: bool
) -> Callable[..., None]:
    if any(flags.values()) and not size and (chosen := long_plan(rows, dtype, aligned, limits)):
        return long_rows(chosen, rows, dtype, **flags)
    job = Job(rows, dtype.itemsize, aligned, FORWARD.inputs, size, weighted=any(flags.values()))
    return planned(FORWARD, job, dtype, limits, **flags)


def long_plan(rows: Slices, dtype: np.dtype, aligned: int, limits: Limits) -> Plan | None:
    """For tuned_long.cu, if the rows need a cluster and there are enough to take in turn."""
    vector = 16 // dtype.itemsize
    if aligned < 16 or rows.outer < 2 * vector:
        return None
    job = Job(rows, dtype.itemsize, aligned, inputs=2)  # this row and the next
    # The plain kernel has twice the items to a thread. Given many rows that line up with their
    # weights, it is as fast until it too needs a large cluster.
    sizes, fewest = block_sizes(job, limits), limits.cluster // 2
    if share_of(job, limits) >= 2**20 and rows.length % vector == 0:
        sizes, fewest = sizes[1:], limits.cluster
    for threads in sizes:
        parts = power_of_two(ceil_div(rows.length, threads * vector * 10))
        enough = rows.outer * parts * threads >= 768 * limits.multiprocessors
        if max(fewest, 2) <= parts <= limits.cluster and enough:
            chosen = arrange(job, limits, vector, 1, threads, threads, parts)
            if 2 * 16 * chosen.items * threads < limits.shared_bytes - 1024:
                return chosen
    return None


def long_rows(chosen: Plan, rows: Slices, dtype: np.dtype, **flags: bool) -> Callable[..., None]:
    kernel = fitted(LONG, tile_defines(chosen, rows, dtype) | flags)
    shared = sum(flags.values()) * chosen.items * chosen.threads * chosen.vector * dtype.itemsize
    one = geometry_of(chosen.cluster, chosen.threads, shared, chosen.cluster)
    # Rows that lie a `period` apart start alike within a vector, so they line up with the same
    # weights. Clusters come in sets of as many: all resident at once, unless the rows are many.
    period = chosen.vector // math.gcd(chosen.vector, rows.length)
    resident = max(kernel.function.capacity(one) // (chosen.cluster * period), 1)
    turns = max(ceil_div(rows.outer, resident * period), 2)
    turns = turns if turns <= 2 * ROWS_IN_TURN else ROWS_IN_TURN
    clusters = ceil_div(rows.outer, turns * period) * period
    geometry = one._replace(grid=(clusters * chosen.cluster, 1, 1))
    shape, cut = shape_and_cut(chosen, rows)
    return lambda *arguments: kernel.launch(geometry, *arguments, shape, cut)


VARIANTS: dict[str, Callable[..., Callable[..., None]]] = {
    "block_per_row": _block_per_row,
    "tuned": _tuned,
}
