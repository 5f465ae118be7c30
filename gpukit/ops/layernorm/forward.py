"""Layernorm's forward pass checks its arguments, and chooses its launch."""

import functools
import math
from typing import Any

import numpy as np

from gpukit.device.arrays import View
from gpukit.device.current import current
from gpukit.device.interface import Limits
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
from gpukit.ops.layernorm import block_per_row, long_rows
from gpukit.ops.layernorm.jobs import WeightedJob
from gpukit.ops.operation import operation
from gpukit.ops.reduction.launches import Launch, SliceKernel, planned
from gpukit.ops.reduction.plan import Job, Slices

BLOCK_SIZES = (32, 64, 128, 256, 512, 1024)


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
    """Return ``(x - mean) / sqrt(variance + eps) * weight + bias`` over the axes from ``axis`` on.

    ``block_size`` is the most threads that a block may have: a power of two from 32 to 1024.
    None leaves it to the planner (256 for ``block_per_row``). ``"auto"`` times them all on the
    first call with this shape, and remembers the winner on disk.
    """
    choose(VARIANTS, variant)
    given = floating(x, "x")
    rows, row_shape = as_rows(given, axis)
    affine = {}
    for name, array in (("weight", weight), ("bias", bias)):
        if array is not None:
            affine[name] = like(array, name, given.dtype, row_shape)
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

    # Where x has the shape of a row, `out` might be the weight, which kernels take as read-only.
    in_place = given.shape != row_shape
    return produce(run, [given, *affine.values()], given.shape, given.dtype, out, in_place)


def _with_block_size(variant: str, *arrays: Any, block_size: int) -> Any:
    return layernorm(*arrays, variant=variant, block_size=block_size)


def as_rows(x: View, axis: Any) -> tuple[Slices, tuple[int, ...]]:
    """Return ``x`` seen as rows, and the shape of one row."""
    first = one_axis(axis, len(x.shape))
    row_shape = x.shape[first:]
    return Slices(math.prod(x.shape[:first]), math.prod(row_shape)), row_shape


def checked_eps(eps: Any, dtype: np.dtype) -> float:
    if isinstance(eps, str | bool) or not hasattr(eps, "__float__"):
        raise TypeError(f"eps must be a number, not {eps!r}")
    value = float(eps)
    if not 0 <= value < 1e38:
        raise ValueError(f"eps must be finite and not negative, got {eps}")
    if 0 < value < 1e-37:
        # A positive eps must not round to zero, or a constant row would be NaN.
        return max(value, float(np.finfo(real_dtype(dtype)).tiny))
    return value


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
    block_size: Any,
    **flags: bool,
) -> Launch:
    """Return a launch that takes the addresses of x, the weight, the bias and y, and then eps.

    ``flags`` says whether there is a WEIGHT and a BIAS.
    """
    job_type = WeightedJob if any(flags.values()) else Job
    job = job_type(rows, dtype.itemsize, aligned, inputs=1, limits=limits, block_size=block_size)
    return VARIANTS[variant](kernel_of(dtype, flags), job)


def kernel_of(dtype: np.dtype, flags: dict[str, bool]) -> SliceKernel:
    return SliceKernel(
        "layernorm/tuned.cu",
        "layernorm",
        stats=4,
        dtype=dtype,
        defines=flags,
        loads_weights=flags["WEIGHT"],
    )


def _tuned(kernel: SliceKernel, job: Job) -> Launch:
    if isinstance(job, WeightedJob) and not job.block_size:
        chosen = long_rows.plan(job)
        if chosen:
            return long_rows.prepare(kernel, chosen, job)
    return planned(kernel, job)


VARIANTS = {"block_per_row": block_per_row.prepare, "tuned": _tuned}
