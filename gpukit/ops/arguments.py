"""What every operation shares: checking its arguments before any launch, and giving its result."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np

from gpukit.device import transfer
from gpukit.device.arrays import C_TYPES, View, allocate, view_of
from gpukit.device.kernel import builtin, ceil_div, geometry_of
from gpukit.device.ownership import hand_back, this_thread
from gpukit.device.watch import recorder

Variant = TypeVar("Variant")


def real_dtype(dtype: np.dtype) -> np.dtype:
    """Return the type that arithmetic is done in: ``Real`` in the kernels."""
    return np.dtype("float64" if dtype.itemsize == 8 else "float32")


def floating(array: Any, name: str) -> View:
    """Return a view of an argument that must have one of the four floating-point types."""
    view = view_of(array, name)
    if view.dtype not in C_TYPES:
        raise TypeError(f"{name} must be float32, float64, float16 or bfloat16, not {view.dtype}")
    return view


def like(array: Any, name: str, dtype: np.dtype, shape: tuple[int, ...]) -> View:
    """Return a view of an argument that must have this dtype and this shape."""
    view = view_of(array, name, writes=name == "out")
    if view.dtype != dtype:
        raise TypeError(f"{name} must be {dtype}, not {view.dtype}")
    if view.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {view.shape}")
    return view


def output(out: Any, dtype: np.dtype, shape: tuple[int, ...]) -> View | None:
    """Return a view of ``out``, if it is given, after checking that it can take the result."""
    if out is None:
        return None
    view = like(out, "out", dtype, shape)
    strides = view.owner.strides if view.on_host else view.steps
    broadcast = any(size > 1 and not stride for size, stride in zip(shape, strides, strict=True))
    if not view.writable or (broadcast and view.size):
        raise ValueError("out must be a writable array, and not a broadcast one")
    return view


def integer(value: Any, name: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    return operator.index(value)


def one_axis(axis: Any, ndim: int) -> int:
    """Return the axis counted from the front."""
    number = integer(axis, "axis")
    if not -ndim <= number < ndim:
        raise ValueError(f"axis {number} is out of range for an array of {ndim} dimensions")
    return number % ndim


def axis_set(axis: Any, ndim: int) -> tuple[int, ...]:
    """Return the axes in order, given one, several, or None for all."""
    if axis is None:
        return tuple(range(ndim))
    if not isinstance(axis, tuple | list):
        return (one_axis(axis, ndim),)
    axes = sorted(one_axis(each, ndim) for each in axis)
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis {axis} names an axis twice")
    return tuple(axes)


def indices(array: Any, name: str, shape: tuple[int, ...]) -> View:
    """Return integers of any type as int32. A value that does not fit never wraps into range."""
    view = view_of(array, name)
    if view.on_host and (view.dtype.kind in "iu" or not view.size):
        clipped = np.clip(view.owner.astype(float), -(2**31), 2**31 - 1)
        view = view_of(clipped.astype(np.int32), name)
    if view.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers, not {view.dtype}")
    like(view, name, view.dtype, shape)
    if view.dtype == np.int32:
        return view
    source = transfer.dense(view)
    result = allocate(shape, np.dtype("int32"))
    if result.size:
        sign = "signed" if source.dtype.kind == "i" else "unsigned"
        c_type = f"{sign} {transfer.WORDS[source.dtype.itemsize]}"
        kernel = builtin("common/to_int32.cu", "to_int32", FROM=c_type)
        geometry = geometry_of(ceil_div(source.size, 256), 256)
        kernel.launch(geometry, source.ptr, result.ptr, source.size)
    return result


def lengths_of(lengths: Any, batch: int, longest: int) -> View | None:
    """Return the sequences' lengths as int32, if they are given.

    A length out of range is an error on the host. On the device, it gives that sequence NaN.
    """
    if lengths is None:
        return None
    view = indices(lengths, "lengths", (batch,))
    if view.on_host and not ((view.owner >= 0) & (view.owner <= longest)).all():
        raise ValueError(f"lengths must lie between 0 and {longest}")
    return view


def choose(variants: Mapping[str, Variant], variant: str) -> Variant:
    if not isinstance(variant, str) or variant not in variants:
        raise ValueError(f"variant must be one of {', '.join(variants)}, not {variant!r}")
    return variants[variant]


def alignment(*pointers: int) -> int:
    """Return the largest power of two, up to 16 bytes, that divides every address."""
    bits = 16
    for pointer in pointers:
        bits |= pointer
    return bits & -bits  # This is the lowest bit that is set.


def returned(result: View, inputs: Sequence[View]) -> Any:
    """Return the result as a device array if any input was one, and else as a NumPy array."""
    for view in inputs:
        if not view.on_host:
            return result.owner
    return transfer.to_host(result)


def produce(
    run: Callable[[list[View], View], None],
    inputs: Sequence[View],
    shape: tuple[int, ...],
    dtype: np.dtype,
    out: Any,
    in_place: bool = False,
    order: Sequence[int] | None = None,
) -> Any:
    """Call ``run(dense inputs, dense result)`` for an operation with one result.

    ``run`` writes straight into ``out`` where that is safe. ``in_place`` says that it is safe even
    if ``out`` is one of the inputs. With ``order``, ``run`` sees all arrays with their axes in that
    order.
    """
    target = output(out, dtype, shape)
    sources = [transfer.dense(view.transposed(order) if order else view) for view in inputs]
    if order:
        result = allocate(sources[0].shape, dtype)
    elif target and _can_write(target, sources, in_place):
        result = target
    else:
        result = allocate(shape, dtype)
    if result.size:
        run(sources, result)
    if order:
        result = result.transposed(np.argsort(order).tolist())
    if target is None:
        return returned(result if order is None else transfer.dense(result), inputs)
    if target.on_host:
        target.owner[...] = transfer.to_host(result)
    elif result is not target:
        transfer.copy(result, target)
    return out


def _can_write(target: View, sources: Sequence[View], in_place: bool) -> bool:
    """Say whether a kernel can write ``target`` without spoiling a source that it still reads."""
    if not transfer.is_dense(target):
        return False
    end = target.ptr + target.nbytes
    for source in sources:
        overlaps = source.ptr < end and target.ptr < source.ptr + source.nbytes
        same_array = source.ptr == target.ptr and source.shape == target.shape
        if overlaps and not (in_place and same_array):
            return False
    return True


Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def operation(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make each call a span in a profile, and hand back the arrays that it borrowed.

    This repeats ``ownership.borrowing``, because a context manager would add to every call's cost.
    """

    @functools.wraps(function)
    def spanned(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        outer = this_thread.borrowed
        this_thread.borrowed = []
        try:
            if recorder.spans is None:
                return function(*arguments, **options)
            with recorder.spans.named(function.__name__, operation=True):
                return function(*arguments, **options)
        finally:
            borrowed = this_thread.borrowed
            this_thread.borrowed = outer
            if borrowed:
                hand_back(borrowed)

    return spanned
