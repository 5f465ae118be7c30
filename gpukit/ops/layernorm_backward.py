"""The gradients of layer normalisation."""

import functools
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpukit.device import layout
from gpukit.device.arrays import View, allocate
from gpukit.device.choice import current
from gpukit.device.kernel import builtin, geometry_of
from gpukit.device.seam import Limits, operation
from gpukit.ops.arguments import (
    C_TYPES,
    alignment,
    choose,
    floating,
    like,
    real_dtype,
    returned,
)
from gpukit.ops.layernorm import checked_eps, split
from gpukit.ops.plan import WARP, Plan, Slices, ceil_div, power_of_two, widest_vector
from gpukit.ops.slices import SliceKernel, planned, tile_defines

LONG = SliceKernel("layernorm/long_backward.cu", "layernorm_backward", inputs=2, stats=6)

# Takes the addresses of dy, x, weight and dx, and eps. Gives rows of partial dweight and dbias.
Partials = Callable[[int, int, int, int, float], View]


class LayernormGradients(NamedTuple):
    dx: Any
    dweight: Any
    dbias: Any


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

    sources = [layout.dense(view) for view in inputs]
    results = dx, dweight, dbias = [allocate(s, dtype) for s in (given.shape, trailing, trailing)]
    device = current()
    if given.size:
        pointers = [*(view.ptr for view in sources), 0][:3]
        launch = prepare(rows, dtype, alignment(*pointers), device.limits, weight is not None)
        partials = launch(pointers[0], pointers[1], pointers[2], dx.ptr, eps)
        _summer(partials.shape, dtype, device.limits)(partials.ptr, dweight.ptr, dbias.ptr)
    else:
        device.fill(dweight.ptr, 0, dweight.nbytes)
        device.fill(dbias.ptr, 0, dbias.nbytes)
    return LayernormGradients(*(returned(result, inputs) for result in results))


def resident_plan(rows: Slices, itemsize: int, aligned: int, limits: Limits) -> Plan | None:
    """The plan that keeps two rows and both running sums in registers, if they fit."""
    vector = widest_vector(itemsize, aligned, rows.length)
    steps = rows.length // vector
    per_item = 4 * ceil_div(vector * itemsize, 4) + 2 * vector * max(itemsize // 4, 1)
    most = 96 // per_item
    team = min(power_of_two(ceil_div(steps, min(most, 2))), 512, limits.threads)
    items = ceil_div(steps, team)
    if items > most:
        return None
    threads = max(team, min(256, limits.threads))
    resident = max(1, limits.registers // (threads * (items * per_item + 32)))
    resident = min(resident, limits.resident_threads // threads)
    tiles = min(rows.outer, resident * limits.multiprocessors * threads // team)
    return Plan(vector, False, 1, team, items, threads, resident, 1, steps, False, tiles)


@functools.lru_cache(maxsize=4096)
def _tuned(rows: Slices, dtype: np.dtype, aligned: int, limits: Limits, weighted: bool) -> Partials:
    if chosen := resident_plan(rows, dtype.itemsize, aligned, limits):
        return one_pass(chosen, rows, dtype, weighted)
    return _two_passes(rows, dtype, aligned, limits, weighted)


def one_pass(chosen: Plan, rows: Slices, dtype: np.dtype, weighted: bool) -> Partials:
    defines = {**tile_defines(chosen, rows, dtype), "PASS": "ONLY", "STATS": LONG.stats}
    kernel = builtin(
        "layernorm/tuned_backward.cu", "layernorm_backward", WEIGHT=weighted, **defines
    )
    geometry, shape = geometry_of(chosen.blocks, chosen.threads), struct.pack("3q", *rows)
    teams = chosen.blocks * chosen.threads // chosen.team

    def launch(dy: int, x: int, weight: int, dx: int, eps: float) -> View:
        partials = allocate((teams, 2, rows.length), real_dtype(dtype))
        kernel.launch(geometry, dy, x, weight, dx, partials.ptr, eps, shape)
        return partials

    return launch


def _two_passes(
    rows: Slices, dtype: np.dtype, aligned: int, limits: Limits, weighted: bool
) -> Partials:
    write_dx = planned(LONG, rows, dtype, aligned, limits, WEIGHT=weighted)
    vector = widest_vector(dtype.itemsize, aligned, rows.length)
    columns = builtin(
        "layernorm/column_partials.cu", "column_partials", T=C_TYPES[dtype], VECTOR=vector
    )
    threads = min(256, limits.threads)
    across = ceil_div(rows.length // vector, threads)
    down = max(1, min(rows.outer // 8, 16 * limits.multiprocessors // across))
    geometry = geometry_of((across, down), threads)

    def launch(dy: int, x: int, weight: int, dx: int, eps: float) -> View:
        moments = allocate((rows.outer, 4), real_dtype(dtype))
        partials = allocate((down, 2, rows.length), real_dtype(dtype))
        write_dx(dy, x, weight, dx, moments.ptr, eps)
        columns.launch(geometry, dy, x, moments.ptr, partials.ptr, eps, rows.outer, rows.length)
        return partials

    return launch


@functools.lru_cache(maxsize=4096)
def _summer(shape: tuple[int, ...], dtype: np.dtype, limits: Limits) -> Callable[..., None]:
    rows, _, length = shape
    lanes = min(power_of_two(2 * length), WARP)
    threads = min(max(lanes * power_of_two(rows // 8), 128), limits.threads)
    kernel = builtin(
        "layernorm/sum_partials.cu", "sum_partials", T=C_TYPES[dtype], LANES=lanes, THREADS=threads
    )
    geometry = geometry_of(ceil_div(2 * length, lanes), threads)
    return lambda *pointers: kernel.launch(geometry, *pointers, rows, length)


VARIANTS = {"tuned": _tuned}
