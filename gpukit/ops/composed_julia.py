"""The ``composed_julia`` softmax: the steps of ``composed``, launched by CUDA.jl's rules."""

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
    """The kernels index by the array's own axes, so their cost grows with its number of them."""
    shape = result.shape or (1,)
    kept = _shape_of_totals(shape, slices)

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
        arrays = [(a, shape), (b, shape), (totals, kept), (result, shape)]
        geometry = geometry_of(ceil_div(result.size, threads), threads)
        kernel.launch(geometry, *(_tensor(*array) for array in arrays))

    composed.run_steps(inputs, result, log, functools.partial(_reduce, shape, kept), broadcast)


def _shape_of_totals(shape: Shape, slices: Slices) -> Shape:
    """The shape with 1 for each axis that lies within a slice."""
    sizes = []
    for axis, size in enumerate(shape):
        outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        sizes.append(1 if outer >= slices.outer and inner >= slices.inner else size)
    return tuple(sizes)


def _reduce(shape: Shape, kept: Shape, step: str, x: View) -> View:
    """Each slice gets the largest block that it can use, and more blocks if slices are few."""
    limits, reduced = current().limits, tuple(n // k for n, k in zip(shape, kept, strict=True))
    slices, length = math.prod(kept), math.prod(reduced)
    threads = min(ceil_div(length, WARP) * WARP, limits.threads)
    blocks_at_once = limits.multiprocessors * (limits.resident_threads // limits.threads)
    parts = min(ceil_div(length, threads), ceil_div(blocks_at_once, slices))

    totals = allocate((parts, *kept), real_dtype(x.dtype))
    kernel = builtin(
        _FILE, "cartesian_reduce", T=C_TYPES[x.dtype], STEP=step, RANK=len(shape), REDUCTION=1
    )
    geometry = geometry_of(parts * slices, threads)
    kernel.launch(geometry, _tensor(x, shape), _tensor(totals, kept), _axes(reduced))
    if parts == 1:
        return totals
    return _reduce(totals.shape, (1, *kept), composed.joining(step), totals)


def _axes(shape: Shape) -> bytes:
    return struct.pack(f"{len(shape)}q", *reversed(shape))


def _tensor(view: View | None, shape: Shape) -> bytes:
    return struct.pack("Q", address(view)) + _axes(shape)
