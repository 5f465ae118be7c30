"""Layernorm's backward pass finds all three gradients, and adds up their partial sums."""

import functools
from typing import Any

import numpy as np

from gpukit.device import transfer
from gpukit.device.arrays import C_TYPES, allocate
from gpukit.device.current import current
from gpukit.device.interface import Limits
from gpukit.device.kernel import WARP, builtin, ceil_div, geometry_of, power_of_two
from gpukit.ops.arguments import alignment, choose, floating, like, real_dtype, returned
from gpukit.ops.layernorm.forward import as_rows, checked_eps
from gpukit.ops.layernorm.jobs import BackwardJob
from gpukit.ops.operation import operation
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
    """Return the gradients for ``x``, the weight and the bias, with the same bits on every run.

    A weight of None counts as ones.
    """
    prepare = choose(VARIANTS, variant)
    given = floating(x, "x")
    dtype = given.dtype
    rows, row_shape = as_rows(given, axis)
    inputs = [like(dy, "dy", dtype, given.shape), given]
    if weight is not None:
        inputs.append(like(weight, "weight", dtype, row_shape))
    eps = checked_eps(eps, dtype)

    sources = [transfer.dense(view) for view in inputs]
    dx = allocate(given.shape, dtype)
    dweight = allocate(row_shape, dtype)
    dbias = allocate(row_shape, dtype)
    device = current()
    if given.size:
        pointers = [view.ptr for view in sources]
        if weight is None:
            pointers.append(0)
        launch = prepare(rows, dtype, alignment(*pointers), device.limits, weight is not None)
        launch(*pointers, dx.ptr, dweight.ptr, dbias.ptr, eps)
    else:
        device.fill(dweight.ptr, 0, dweight.nbytes)
        device.fill(dbias.ptr, 0, dbias.nbytes)
    return LayernormGradients(*(returned(result, inputs) for result in (dx, dweight, dbias)))


@functools.lru_cache(maxsize=4096)
def prepared(rows: Slices, dtype: np.dtype, aligned: int, limits: Limits, weighted: bool) -> Launch:
    """Return a launch that takes the addresses of dy, x, weight, dx, dweight and dbias, and eps."""
    job = BackwardJob(rows, dtype.itemsize, aligned, inputs=2, limits=limits)
    kernel = SliceKernel(
        "layernorm/tuned_backward.cu",
        "layernorm_backward",
        stats=6,
        dtype=dtype,
        defines={"WEIGHT": weighted},
        loads_weights=weighted,
    )
    chosen = plan(job)
    if chosen:
        # At the end, a block adds up its threads' running sums in shared memory.
        shared_bytes = chosen.threads * chosen.items * chosen.vector * real_dtype(dtype).itemsize
        gradients, groups = direct(kernel, chosen, job, shared_bytes, resident_groups)
    else:
        gradients, groups = staged(kernel, staging.plan(job), job)

    def launch(dy: int, x: int, weight: int, dx: int, dweight: int, dbias: int, eps: float) -> None:
        if groups == 1:  # The one group's sums are the results, so there are no partial sums.
            gradients(dy, x, weight, dx, 0, dweight, dbias, eps)
            return
        partials = allocate((groups, 2, rows.length), real_dtype(dtype))
        gradients(dy, x, weight, dx, partials.ptr, dweight, dbias, eps)
        _sum_partials(groups, rows.length, dtype, limits)(partials.ptr, dweight, dbias)

    return launch


@functools.lru_cache(maxsize=4096)
def _sum_partials(groups: int, length: int, dtype: np.dtype, limits: Limits) -> Launch:
    """Return a launch that takes the addresses of the groups' partial sums, dweight and dbias."""
    columns = 2 * length
    if groups <= 16 and columns >= 256 * limits.multiprocessors:
        # Blocks that add little take longer to start than to run, so each thread takes a column.
        threads = min(256, limits.threads)
        tile_width = threads
    else:
        tile_width = min(power_of_two(columns), WARP)
        threads_per_column = power_of_two(groups // 8)
        threads = min(max(tile_width * threads_per_column, 128), limits.threads)
    kernel = builtin(
        "layernorm/sum_partials.cu",
        "sum_partials",
        T=C_TYPES[dtype],
        TILE_WIDTH=tile_width,
        THREADS=threads,
    )
    geometry = geometry_of(ceil_div(columns, tile_width), threads)
    geometry = geometry._replace(early=limits.since_hopper)
    return lambda *pointers: kernel.launch(geometry, *pointers, groups, length)


VARIANTS = {"tuned": prepared}
