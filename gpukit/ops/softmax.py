"""Softmax and log-softmax over any set of axes."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from gpukit.device.arrays import View, allocate
from gpukit.device.current import current
from gpukit.device.interface import Limits
from gpukit.device.tracing import operation
from gpukit.ops import composed, composed_julia
from gpukit.ops.arguments import alignment, axis_set, choose, floating, like, produce
from gpukit.ops.reduction.launches import Launch, SliceKernel, planned
from gpukit.ops.reduction.plan import BRIEF, MODEST, TINY, Choice, Job, Slices


@operation
def softmax(
    x: Any, axis: Any = -1, *, log: bool = False, variant: str = "tuned", out: Any = None
) -> Any:
    """``exp(x) / sum(exp(x))`` over ``axis``: an integer, a tuple, or None for all.

    A slice that holds NaN or +inf, or nothing but -inf, comes out as NaN.
    """
    ptr, shape, dtype, strides, _, on_host, _ = view = floating(x, "x")
    usual = out is None and variant == "tuned" and type(axis) is int
    if usual and not (strides or on_host or ptr % 16 or 0 in shape):  # spared the general way
        launch, y = _usual(shape, dtype, axis, current().limits, bool(log)), allocate(shape, dtype)
        launch(ptr, y.ptr)
        return y.owner
    return _run([view], axis, log, variant, out)


@operation
def softmax_backward(
    dy: Any, y: Any, axis: Any = -1, *, log: bool = False, variant: str = "tuned", out: Any = None
) -> Any:
    """The gradient for ``x``, given ``y = softmax(x, axis, log=log)`` and the gradient for it."""
    result = floating(y, "y")
    return _run([like(dy, "dy", result.dtype, result.shape), result], axis, log, variant, out)


def _run(inputs: list[View], axis: Any, log: bool, variant: str, out: Any) -> Any:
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

    return produce(run, inputs, shape, dtype, out, variant == "tuned", order)


@functools.lru_cache(maxsize=4096)
def fold(shape: tuple[int, ...], axes: tuple[int, ...]) -> tuple[Slices, tuple[int, ...] | None]:
    """The array as (outer, length, inner), and the order of axes that this needs, if any.

    Adjacent axes need none. Axes of length 1 do not keep others apart.
    """
    length = math.prod(shape[axis] for axis in axes)
    long = [axis for axis in axes if shape[axis] != 1]
    if not long:
        return Slices(math.prod(shape), 1), None
    if math.prod(shape[long[0] : long[-1] + 1]) == length:
        return Slices(math.prod(shape[: long[0]]), length, math.prod(shape[long[-1] + 1 :])), None
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    return Slices(math.prod(shape[axis] for axis in kept), length), (*kept, *axes)


class Varying(Job):
    """Softmax's rows are as long as a sentence is, and each new kernel takes 0.3 s to compile."""

    @property
    def rounded(self) -> bool:
        return self.rows and self.slices.length <= 4096 and self.share < 2 * BRIEF

    @property
    def vector(self) -> int:
        """Widths between the narrowest and the widest gain nothing in a small job."""
        vector = super().vector
        small = self.rounded and self.share < 4 * TINY
        return 1 if small and (vector * self.itemsize < 16 or self.slices.length < 256) else vector

    def choices(self) -> list[Choice]:
        """Blocks all over the chip wait too long to keep up with forward's exponentials, which
        are the most work for each byte in halves and in float64."""
        costly = self.inputs == 1 and self.itemsize != 4 and self.share >= MODEST
        return [each for each in super().choices() if not (each.spread and costly)]


def _tuned(inputs: list[View], result: View, slices: Slices, log: bool) -> None:
    pointers = [view.ptr for view in (*inputs, result)]
    launch = _planned(
        len(inputs), slices, result.dtype, alignment(*pointers), current().limits, log
    )
    launch(*pointers)


@functools.lru_cache(maxsize=4096)
def _planned(
    inputs: int, slices: Slices, dtype: np.dtype, aligned: int, limits: Limits, log: bool
) -> Launch:
    return planned(
        kernel_of(inputs, dtype, log), Varying(slices, dtype.itemsize, aligned, inputs, limits)
    )


@functools.lru_cache(maxsize=4096)
def _usual(shape: tuple[int, ...], dtype: np.dtype, axis: int, limits: Limits, log: bool) -> Launch:
    return _planned(1, fold(shape, axis_set(axis, len(shape)))[0], dtype, 16, limits, log)


def kernel_of(inputs: int, dtype: np.dtype, log: bool) -> SliceKernel:
    if inputs == 1:
        return SliceKernel("softmax/tuned.cu", "softmax", 2, dtype, {"LOG": log})
    return SliceKernel("softmax/tuned_backward.cu", "softmax_backward", 1, dtype, {"LOG": log})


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
