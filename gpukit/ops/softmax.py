"""Softmax and log-softmax work over any set of axes."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from gpukit.device.arrays import View, allocate
from gpukit.device.current import current
from gpukit.device.interface import Limits
from gpukit.ops import composed, composed_julia
from gpukit.ops.arguments import alignment, axis_set, choose, floating, like, produce
from gpukit.ops.operation import operation
from gpukit.ops.reduction.launches import Launch, SliceKernel, planned
from gpukit.ops.reduction.plan import LATENCY_BOUND_BYTES, TWO_WAVES_BYTES, Choice, Job, Slices


@operation
def softmax(
    x: Any, axis: Any = -1, *, log: bool = False, variant: str = "tuned", out: Any = None
) -> Any:
    """Return ``exp(x) / sum(exp(x))`` over ``axis``: an integer, a tuple, or None for all.

    A slice that holds NaN or +inf, or nothing but -inf, comes out as NaN.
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
    implementation = choose(VARIANTS, variant)
    shape, dtype = inputs[0].shape, inputs[0].dtype
    axes = axis_set(axis, len(shape))
    if variant == "ignores_axis":
        message = "variant 'ignores_axis' is a bug kept for show: it always takes the last axis"
        warnings.warn(message, RuntimeWarning, stacklevel=4)
        axes = axis_set(-1, len(shape))
    slices, order = fold(shape, axes)

    def run(sources: list[View], result: View) -> None:
        implementation(sources, result, slices, bool(log))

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


class SoftmaxJob(Job):
    """Softmax departs from the rules of reduction/plan.py in these ways."""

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
) -> Launch:
    job = SoftmaxJob(slices, dtype.itemsize, aligned, inputs, limits)
    return planned(kernel_of(inputs, dtype, log), job)


@functools.lru_cache(maxsize=4096)
def _usual_launch(
    shape: tuple[int, ...], dtype: np.dtype, axis: int, limits: Limits, log: bool
) -> Launch:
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


def _cudnn(inputs: list[View], result: View, slices: Slices, log: bool, fast: bool = False) -> None:
    pointers = tuple(view.ptr for view in inputs)
    current().cudnn_softmax(pointers, result.ptr, slices, result.dtype, log, fast)


VARIANTS: dict[str, Callable[[list[View], View, Slices, bool], None]] = {
    "ignores_axis": _tuned,
    "composed": composed.softmax,
    "composed_julia": composed_julia.softmax,
    "cudnn": _cudnn,
    "cudnn_fast": functools.partial(_cudnn, fast=True),
    "tuned": _tuned,
}
