"""The ``composed_julia`` softmax launches the steps of ``composed`` by CUDA.jl's rules."""

import functools
import math
import struct

from gpukit.device.arrays import C_TYPES, View, address, allocate
from gpukit.device.current import current
from gpukit.device.kernel import WARP, builtin, ceil_div, geometry_of
from gpukit.ops import composed
from gpukit.ops.arguments import real_dtype
from gpukit.ops.reduction.plan import Slices

_FILE = "softmax/composed_julia.cu"
_BROADCAST_THREADS = 256
Shape = tuple[int, ...]


def softmax(inputs: list[View], result: View, slices: Slices, log: bool) -> None:
    """The kernels index by the array's own axes, so their cost grows with the number of axes."""
    shape = result.shape or (1,)
    totals_shape = _shape_of_totals(shape, slices)

    def broadcast(step: str, a: View, b: View | None, totals: View | None) -> None:
        kernel = builtin(
            _FILE,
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

    reduce = functools.partial(_reduce, shape, totals_shape)
    composed.run_steps(inputs, result, log, reduce, broadcast)


def _shape_of_totals(shape: Shape, slices: Slices) -> Shape:
    """Return the shape with 1 for each axis that lies within a slice."""
    sizes = []
    for axis, size in enumerate(shape):
        before = math.prod(shape[:axis])
        after = math.prod(shape[axis + 1 :])
        within_slice = before >= slices.outer and after >= slices.inner
        sizes.append(1 if within_slice else size)
    return tuple(sizes)


def _reduce(shape: Shape, totals_shape: Shape, step: str, x: View) -> View:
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
        _FILE, "cartesian_reduce", T=C_TYPES[x.dtype], STEP=step, RANK=len(shape), REDUCTION=1
    )
    geometry = geometry_of(parts * slices, threads)
    tensors = _packed_tensor(x, shape), _packed_tensor(totals, totals_shape)
    kernel.launch(geometry, *tensors, _packed_axes(slice_shape))
    if parts == 1:
        return totals
    return _reduce(totals.shape, (1, *totals_shape), composed.joining(step), totals)


def _packed_axes(shape: Shape) -> bytes:
    """Return the kernel's ``Axes``, in which the contiguous axis comes first."""
    return struct.pack(f"{len(shape)}q", *reversed(shape))


def _packed_tensor(view: View | None, shape: Shape) -> bytes:
    """Return the kernel's ``Tensor``."""
    return struct.pack("Q", address(view)) + _packed_axes(shape)
