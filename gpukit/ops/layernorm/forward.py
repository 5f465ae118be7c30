"""Layernorm itself, and its launches."""

import functools
import math
from typing import Any

import numpy as np

from gpukit.device.arrays import View
from gpukit.device.current import current
from gpukit.device.interface import Geometry, Limits
from gpukit.device.kernel import Builtin, ceil_div, power_of_two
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
from gpukit.ops.layernorm import block_per_row
from gpukit.ops.layernorm.jobs import Weighted
from gpukit.ops.reduction.launches import Launch, SliceKernel, direct, planned
from gpukit.ops.reduction.plan import STEADY, Job, Plan, Slices, arrange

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
    choose(VARIANTS, variant)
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
        launch = prepared(variant, rows, y.dtype, aligned, current().limits, size, **flags)
        launch(*pointers, y.ptr, eps)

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
def prepared(
    variant: str,
    rows: Slices,
    dtype: np.dtype,
    aligned: int,
    limits: Limits,
    size: Any,
    **flags: bool,
) -> Launch:
    job = (Weighted if any(flags.values()) else Job)(rows, dtype.itemsize, aligned, 1, limits, size)
    kernel = SliceKernel("layernorm/tuned.cu", "layernorm", 4, dtype, flags, flags["WEIGHT"])
    return VARIANTS[variant](kernel, job)


def _tuned(kernel: SliceKernel, job: Job) -> Launch:
    rows, length, _ = job.slices
    if not (isinstance(job, Weighted) and not job.block_size and (chosen := _long_plan(job))):
        return planned(kernel, job)

    def clusters(compiled: Builtin, one: Geometry, _: int) -> int:
        """Rows that lie a period apart start alike within a vector, so they line up with the same
        weights. Clusters come in sets of as many: all resident at once, unless rows are many."""
        period = chosen.vector // math.gcd(chosen.vector, length)
        resident = max(compiled.function.capacity(one) // (one.cluster * period), 1)
        turns = max(ceil_div(rows, resident * period), 2)
        return (
            ceil_div(rows, period * (turns if turns <= 2 * ROWS_IN_TURN else ROWS_IN_TURN)) * period
        )

    shared = sum(kernel.defines.values()) * chosen.items * chosen.threads * 16
    long = kernel._replace(path="layernorm/tuned_long.cu", stats=0)
    return direct(long, chosen, job, shared, clusters)[0]


def _long_plan(weighted: Job) -> Plan | None:
    """For tuned_long.cu, if the rows need a cluster and there are enough to take in turn."""
    (rows, length, _), vector, limits = weighted.slices, 16 // weighted.itemsize, weighted.limits
    if weighted.alignment < 16 or rows < 2 * vector:
        return None
    job = Job(weighted.slices, weighted.itemsize, 16, 2, limits)  # it holds this row and the next
    # The plain kernel has twice the items to a thread. Given many rows that line up with their
    # weights, it is as fast until it too needs a large cluster.
    sizes, fewest = job.blocks, limits.cluster // 2
    if job.share >= STEADY and length % vector == 0:
        sizes, fewest = sizes[1:], limits.cluster
    for threads in sizes:
        parts = power_of_two(ceil_div(length, threads * vector * 10))
        enough = rows * parts * threads >= 768 * limits.multiprocessors
        if max(fewest, 2) <= parts <= limits.cluster and enough:
            chosen = arrange(job, 1, threads, threads, parts)
            if 2 * 16 * chosen.items * threads < limits.shared_bytes - 1024:
                return chosen
    return None


VARIANTS = {"block_per_row": block_per_row.prepare, "tuned": _tuned}
