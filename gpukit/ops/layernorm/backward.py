"""The gradients of layer normalisation."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gpukit.device import transfer
from gpukit.device.arrays import C_TYPES, allocate
from gpukit.device.current import current
from gpukit.device.interface import Limits
from gpukit.device.kernel import WARP, builtin, ceil_div, geometry_of, power_of_two
from gpukit.device.tracing import operation
from gpukit.ops.arguments import alignment, choose, floating, like, real_dtype, returned
from gpukit.ops.layernorm.forward import checked_eps, split
from gpukit.ops.layernorm.jobs import Summing
from gpukit.ops.reduction import staging
from gpukit.ops.reduction.launches import Launch, SliceKernel, direct, resident_groups, staged
from gpukit.ops.reduction.plan import Slices, plan
from gpukit.reference.layernorm import LayernormGradients


@operation
def layernorm_backward(
    dy: Any,
    x: Any,
    weight: Any = None,
    *,
    axis: int = -1,
    eps: float = 1e-5,
    variant: str = "tuned",
) -> LayernormGradients:
    """The gradients for ``x``, the weight (ones, if None) and the bias: the same bits every run."""
    prepare = choose(VARIANTS, variant)
    given = floating(x, "x")
    dtype = given.dtype
    rows, trailing = split(given, axis)
    inputs = [like(dy, "dy", dtype, given.shape), given]
    if weight is not None:
        inputs.append(like(weight, "weight", dtype, trailing))
    eps = checked_eps(eps, dtype)

    sources = [transfer.dense(view) for view in inputs]
    results = dx, dweight, dbias = [allocate(s, dtype) for s in (given.shape, trailing, trailing)]
    device = current()
    if given.size:
        pointers = [*(view.ptr for view in sources), 0][:3]
        launch = prepare(rows, dtype, alignment(*pointers), device.limits, weight is not None)
        launch(*pointers, dx.ptr, dweight.ptr, dbias.ptr, eps)
    else:
        device.fill(dweight.ptr, 0, dweight.nbytes)
        device.fill(dbias.ptr, 0, dbias.nbytes)
    return LayernormGradients(*(returned(result, inputs) for result in results))


@functools.lru_cache(maxsize=4096)
def prepared(rows: Slices, dtype: np.dtype, aligned: int, limits: Limits, weighted: bool) -> Launch:
    """Takes the addresses of dy, x, weight, dx, dweight and dbias, and eps."""
    job, file = Summing(rows, dtype.itemsize, aligned, 2, limits), "layernorm/tuned_backward.cu"
    kernel = SliceKernel(file, "layernorm_backward", 6, dtype, {"WEIGHT": weighted}, weighted)
    if chosen := plan(job):
        shared = chosen.threads * chosen.items * chosen.vector * max(job.itemsize, 4)
        gradients, groups = direct(kernel, chosen, job, shared, resident_groups)
    else:
        gradients, groups = staged(kernel, staging.plan(job), job)
    shape = (groups, 2, rows.length)

    def launch(*arguments: Any) -> None:
        if groups == 1:
            return gradients(*arguments[:4], 0, *arguments[4:])
        partials = allocate(shape, real_dtype(dtype))
        gradients(*arguments[:4], partials.ptr, *arguments[4:])
        _summer(shape, dtype, limits)(partials.ptr, *arguments[4:6])

    return launch


@functools.lru_cache(maxsize=4096)
def _summer(shape: tuple[int, ...], dtype: np.dtype, limits: Limits) -> Callable[..., None]:
    rows, _, length = shape
    lanes = min(power_of_two(2 * length), WARP)
    threads = min(max(lanes * power_of_two(rows // 8), 128), limits.threads)
    # Blocks that add so little take longer to start than to run, so each thread takes a column.
    if rows <= 16 and 2 * length >= 256 * limits.multiprocessors:
        lanes = threads = min(256, limits.threads)
    kernel = builtin(
        "layernorm/sum_partials.cu", "sum_partials", T=C_TYPES[dtype], LANES=lanes, THREADS=threads
    )
    geometry = geometry_of(ceil_div(2 * length, lanes), threads)
    return lambda *pointers: kernel.launch(geometry, *pointers, rows, length)


VARIANTS = {"tuned": prepared}
