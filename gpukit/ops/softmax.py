"""Softmax and log-softmax work over any set of axes."""

import functools
import math
import struct
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from gpukit.device.arrays import C_TYPES, View, address, allocate
from gpukit.device.current import current
from gpukit.device.interface import Limits
from gpukit.device.kernel import WARP, builtin, ceil_div, geometry_of, next_power_of_two
from gpukit.ops.arguments import (
    alignment,
    axis_set,
    choose,
    floating,
    like,
    operation,
    produce,
    real_dtype,
)
from gpukit.ops.planners.launches import Launcher, SliceKernel, planned
from gpukit.ops.planners.reduction import (
    LATENCY_BOUND_BYTES,
    TWO_WAVES_BYTES,
    Choice,
    ReductionJob,
    Slices,
)

VARIANTS = {
    "ignores_axis": "the discussion's bug, which always takes the last axis",
    "composed": "reductions and broadcasts, one kernel after another",
    "composed_julia": "the same steps, launched as CUDA.jl does in the discussion",
    "cudnn": "cuDNN's softmax, at its safest and best",
    "cudnn_fast": "cuDNN's as the discussion called it, which subtracts no maximum",
    "tuned": "one kernel that reads each slice once, where the chip can hold it",
}


@operation
def softmax(
    x: Any, axis: Any = -1, *, log: bool = False, variant: str = "tuned", out: Any = None
) -> Any:
    """Return ``exp(x) / sum(exp(x))`` over ``axis``: an integer, a tuple, or None for all.

    A slice that holds NaN or +inf, or nothing but -inf, comes out as NaN. Axes that are not
    adjacent cost a transposed copy each way, and a slice too long for the chip is read twice.

    cuDNN takes under 2^31 elements. ``cudnn`` calls it in instance mode along the last axis, and in
    channel mode elsewhere. ``cudnn_fast`` always uses channel mode and subtracts no maximum, so it
    overflows above about 88.
    """
    view = floating(x, "x")
    # The usual call takes a short cut, since checks and copies cost more than a small kernel does.
    usual_options = out is None and variant == "tuned" and type(axis) is int
    usual_array = not (view.strides or view.on_host or view.ptr % 16 or 0 in view.shape)
    if usual_options and usual_array:
        launch = _usual_launch(view.shape, view.dtype, axis, current().limits, bool(log))
        y = allocate(view.shape, view.dtype)
        launch(view.ptr, y.ptr)
        return y.owner
    return _run([view], axis, log, variant, out)


@operation
def softmax_backward(
    dy: Any, y: Any, axis: Any = -1, *, log: bool = False, variant: str = "tuned", out: Any = None
) -> Any:
    """Return the gradient for ``x``, given ``y = softmax(x, axis, log=log)`` and its gradient."""
    result = floating(y, "y")
    gradient = like(dy, "dy", result.dtype, result.shape)
    return _run([gradient, result], axis, log, variant, out)


def _run(inputs: list[View], axis: Any, log: bool, variant: str, out: Any) -> Any:
    """Run forward on ``[x]``, or backward on ``[dy, y]``."""
    choose(VARIANTS, variant)
    shape, dtype = inputs[0].shape, inputs[0].dtype
    axes = axis_set(axis, len(shape))
    if variant == "ignores_axis":
        message = "variant 'ignores_axis' is a bug kept for show: it always takes the last axis"
        warnings.warn(message, RuntimeWarning, stacklevel=4)
        axes = axis_set(-1, len(shape))
    slices, order = fold(shape, axes)

    def run(sources: list[View], result: View) -> None:
        work = sources, result, slices, bool(log)
        match variant:
            case "composed_julia":
                _composed_julia(*work)
            case "composed":
                _composed(*work)
            case "cudnn" | "cudnn_fast":
                _cudnn(*work, fast=variant == "cudnn_fast")
            case _:
                _tuned(*work)

    return produce(run, inputs, shape, dtype, out, in_place=variant == "tuned", order=order)


@functools.lru_cache(maxsize=4096)
def fold(shape: tuple[int, ...], axes: tuple[int, ...]) -> tuple[Slices, tuple[int, ...] | None]:
    """Return the array as (outer, length, inner), and the order of axes that this needs, if any.

    Adjacent axes need no reordering. Axes of length 1 do not keep others apart.
    """
    length = math.prod(shape[axis] for axis in axes)
    long_axes = [axis for axis in axes if shape[axis] != 1]
    if not long_axes:
        return Slices(math.prod(shape), 1), None
    start, stop = long_axes[0], long_axes[-1] + 1
    if math.prod(shape[start:stop]) == length:
        return Slices(math.prod(shape[:start]), length, math.prod(shape[stop:])), None
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    outer = math.prod(shape[axis] for axis in kept)
    return Slices(outer, length), (*kept, *axes)


class SoftmaxJob(ReductionJob):
    """Softmax departs from the rules of planners/reduction.py in these ways."""

    @property
    def rounds_sizes(self) -> bool:
        """Rows vary in length as sentences do, and each new kernel takes 0.3 s to compile."""
        short_rows = self.along_rows and self.slices.length <= 4096
        return short_rows and self.bytes_per_multiprocessor < TWO_WAVES_BYTES

    @property
    def vector(self) -> int:
        """Widths between the narrowest and the widest gain nothing in a small job."""
        vector = super().vector
        small_job = self.rounds_sizes and self.bytes_per_multiprocessor < 4 * LATENCY_BOUND_BYTES
        if small_job and (vector * self.itemsize < 16 or self.slices.length < 256):
            return 1
        return vector

    def choices(self) -> list[Choice]:
        """Blocks all over the chip wait too long to keep up with forward's exponentials.

        Those are the most work for each byte in halves and in float64.
        """
        costly_exponentials = self.inputs == 1 and self.itemsize != 4
        if costly_exponentials and self.bytes_per_multiprocessor >= TWO_WAVES_BYTES:
            return [choice for choice in super().choices() if not choice.spread]
        return super().choices()


def _tuned(inputs: list[View], result: View, slices: Slices, log: bool) -> None:
    pointers = [view.ptr for view in (*inputs, result)]
    aligned = alignment(*pointers)
    launch = _tuned_launch(len(inputs), slices, result.dtype, aligned, current().limits, log)
    launch(*pointers)


@functools.lru_cache(maxsize=4096)
def _tuned_launch(
    inputs: int, slices: Slices, dtype: np.dtype, aligned: int, limits: Limits, log: bool
) -> Launcher:
    job = SoftmaxJob(slices, dtype.itemsize, aligned, inputs, limits)
    return planned(kernel_of(inputs, dtype, log), job)


@functools.lru_cache(maxsize=4096)
def _usual_launch(
    shape: tuple[int, ...], dtype: np.dtype, axis: int, limits: Limits, log: bool
) -> Launcher:
    """Return forward's launch for a dense, aligned array, in one look-up of a cache."""
    slices, _ = fold(shape, axis_set(axis, len(shape)))
    return _tuned_launch(1, slices, dtype, 16, limits, log)


def kernel_of(inputs: int, dtype: np.dtype, log: bool) -> SliceKernel:
    """Return forward's kernel for one input, and backward's for two."""
    defines = {"LOG": log}
    if inputs == 1:
        return SliceKernel("softmax/tuned.cu", "softmax", stats=2, dtype=dtype, defines=defines)
    return SliceKernel(
        "softmax/tuned_backward.cu", "softmax_backward", stats=1, dtype=dtype, defines=defines
    )


def _cudnn(inputs: list[View], result: View, slices: Slices, log: bool, fast: bool) -> None:
    pointers = tuple(view.ptr for view in inputs)
    current().cudnn_softmax(pointers, result.ptr, slices, result.dtype, log, fast)


# The composed variant runs reductions and broadcasts, one after another.

_COMPOSED = "softmax/composed.cu"
# That file has the same two constants.
_THREADS = 256
_UNROLL = 4


def _composed(inputs: list[View], result: View, slices: Slices, log: bool) -> None:
    def broadcast(step: str, a: View, b: View | None, totals: View | None) -> None:
        counter = "unsigned" if result.size < 2**31 else "Index"
        kernel = builtin(_COMPOSED, "broadcast", T=C_TYPES[a.dtype], STEP=step, COUNTER=counter)
        geometry = geometry_of(ceil_div(result.size, _THREADS * _UNROLL), _THREADS)
        pointers = [address(view) for view in (a, b, totals, result)]
        panel_size = slices.length * slices.inner
        kernel.launch(geometry, *pointers, result.size, panel_size, slices.inner)

    _run_steps(inputs, result, log, lambda step, x: _composed_reduce(step, x, slices), broadcast)


def _run_steps(
    inputs: list[View],
    result: View,
    log: bool,
    reduce: Callable[[str, View], View],
    broadcast: Callable[[str, View, View | None, View | None], None],
) -> None:
    """Run forward from ``[x]``, or backward from ``[dy, y]``, by the formulas of steps.cuh.

    ``reduce`` returns each slice's total. ``broadcast`` takes two inputs and totals, and writes
    ``result``.
    """
    match inputs, log:
        case [x], False:
            broadcast("SubtractExp", x, None, reduce("Largest", x))
            broadcast("Divide", result, None, reduce("Total", result))
        case [x], True:
            broadcast("Subtract", x, None, reduce("Largest", x))
            broadcast("SubtractLog", result, None, reduce("TotalExp", result))
        case [dy, y], False:
            broadcast("Multiply", dy, y, None)
            broadcast("Gradient", dy, y, reduce("Total", result))
        case [dy, y], True:
            broadcast("LogGradient", dy, y, reduce("Total", dy))


def _joining(step: str) -> str:
    """Return the reduction that joins the totals of a slice's parts."""
    return "Largest" if step == "Largest" else "Total"


def _composed_reduce(step: str, x: View, slices: Slices, may_split: bool = True) -> View:
    """Return each slice's total. Few, long slices are split, so that the whole GPU has work."""
    outer, length, inner = slices
    # A block takes some adjacent columns of one or more (length, inner) panels.
    columns = min(next_power_of_two(inner), WARP)
    threads_per_slice = min(next_power_of_two(ceil_div(length, 2 * _UNROLL)), _THREADS // columns)
    panels = min(_THREADS // (columns * threads_per_slice), 64)
    tiles = ceil_div(inner, columns) * ceil_div(outer, panels)

    parts = 1
    if may_split:
        to_fill_the_gpu = 8 * current().limits.multiprocessors // tiles
        with_enough_work = length // (threads_per_slice * 8 * _UNROLL)
        parts = max(min(to_fill_the_gpu, with_enough_work), 1)

    totals = allocate((outer, parts, inner), real_dtype(x.dtype))
    kernel = builtin(_COMPOSED, "reduce", T=C_TYPES[x.dtype], STEP=step)
    geometry = geometry_of(tiles * parts, (columns, threads_per_slice, panels))
    kernel.launch(geometry, x.ptr, totals.ptr, *slices, parts)
    if parts == 1:
        return totals
    return _composed_reduce(_joining(step), totals, Slices(outer, parts, inner), may_split=False)


# The composed_julia variant launches the same steps by CUDA.jl's rules.

_COMPOSED_JULIA = "softmax/composed_julia.cu"
_BROADCAST_THREADS = 256
Shape = tuple[int, ...]


def _composed_julia(inputs: list[View], result: View, slices: Slices, log: bool) -> None:
    """The kernels index by the array's own axes, so their cost grows with the number of axes."""
    shape = result.shape or (1,)
    totals_shape = _shape_of_totals(shape, slices)

    def broadcast(step: str, a: View, b: View | None, totals: View | None) -> None:
        kernel = builtin(
            _COMPOSED_JULIA,
            "cartesian_broadcast",
            T=C_TYPES[a.dtype],
            STEP=step,
            RANK=len(shape),
            SECOND=b is not None,
            TOTALS=totals is not None,
        )
        threads = min(result.size, _BROADCAST_THREADS)
        arrays = [(a, shape), (b, shape), (totals, totals_shape), (result, shape)]
        geometry = geometry_of(ceil_div(result.size, threads), threads)
        kernel.launch(geometry, *[_packed_tensor(view, sizes) for view, sizes in arrays])

    reduce = functools.partial(_julia_reduce, shape, totals_shape)
    _run_steps(inputs, result, log, reduce, broadcast)


def _shape_of_totals(shape: Shape, slices: Slices) -> Shape:
    """Return the shape with 1 for each axis that lies within a slice."""
    sizes = []
    for axis, size in enumerate(shape):
        before = math.prod(shape[:axis])
        after = math.prod(shape[axis + 1 :])
        within_slice = before >= slices.outer and after >= slices.inner
        sizes.append(1 if within_slice else size)
    return tuple(sizes)


def _julia_reduce(shape: Shape, totals_shape: Shape, step: str, x: View) -> View:
    """Each slice gets the largest block that it can use, and more blocks if slices are few."""
    limits = current().limits
    slice_shape = tuple(size // kept for size, kept in zip(shape, totals_shape, strict=True))
    slices = math.prod(totals_shape)
    length = math.prod(slice_shape)
    threads = min(ceil_div(length, WARP) * WARP, limits.threads)
    blocks_at_once = limits.multiprocessors * (limits.resident_threads // limits.threads)
    parts = min(ceil_div(length, threads), ceil_div(blocks_at_once, slices))

    totals = allocate((parts, *totals_shape), real_dtype(x.dtype))
    kernel = builtin(
        _COMPOSED_JULIA,
        "cartesian_reduce",
        T=C_TYPES[x.dtype],
        STEP=step,
        RANK=len(shape),
        REDUCTION=1,
    )
    geometry = geometry_of(parts * slices, threads)
    tensors = _packed_tensor(x, shape), _packed_tensor(totals, totals_shape)
    kernel.launch(geometry, *tensors, _packed_axes(slice_shape))
    if parts == 1:
        return totals
    return _julia_reduce(totals.shape, (1, *totals_shape), _joining(step), totals)


def _packed_axes(shape: Shape) -> bytes:
    """Return the kernel's ``Axes``, in which the contiguous axis comes first."""
    return struct.pack(f"{len(shape)}q", *reversed(shape))


def _packed_tensor(view: View | None, shape: Shape) -> bytes:
    """Return the kernel's ``Tensor``."""
    return struct.pack("Q", address(view)) + _packed_axes(shape)
