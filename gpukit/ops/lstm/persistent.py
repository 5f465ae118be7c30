"""Launching the recurrence as one kernel, where the weights fit on chip."""

import functools
from collections.abc import Callable

import numpy as np

from gpukit.device.arrays import C_TYPES, View, address, allocate
from gpukit.device.current import current
from gpukit.device.interface import Limits
from gpukit.device.kernel import builtin, ceil_div, geometry_of
from gpukit.ops.lstm.plan import Plan, share_out
from gpukit.ops.lstm.problem import Cell, Problem, Segment

_BYTE = np.dtype("uint8")


@functools.lru_cache(maxsize=1024)
def _prepared(
    file: str, chosen: Plan, batch: int, dtype: np.dtype, aligned: bool, limits: Limits
) -> Callable[..., None]:
    defines = {name.upper(): size for name, size in chosen._asdict().items()}
    kernel = builtin(
        f"lstm/{file}.cu", f"lstm_{file}", T=C_TYPES[dtype], ALIGNED=aligned, **defines
    )
    blocks = chosen.blocks
    cluster = 1 if chosen.cooperative else chosen.blocks
    one_group = geometry_of(blocks, chosen.threads, chosen.shared_bytes, cluster)
    groups = limits.multiprocessors // blocks
    if not chosen.cooperative:
        # Blocks share a multiprocessor only if that spares a wave.
        most = kernel.function.capacity(one_group) // blocks
        groups = most if batch > groups * chosen.batch_tile else min(groups, most)
    groups = max(groups, 1)
    tile, _ = share_out(batch, chosen.batch_tile, groups)
    groups = min(groups, ceil_div(batch, tile))
    geometry = one_group._replace(grid=(groups * blocks, 1, 1), cooperative=chosen.cooperative)
    senders = blocks if file.endswith("backward") else 1
    number_bytes = max(dtype.itemsize, 4)
    exchange_bytes = 2 * groups * senders * tile * blocks * chosen.units * number_bytes
    weight_bytes = groups * blocks * chosen.threads * chosen.in_global * 16 * number_bytes

    def launch(problem: Problem, segment: Segment, *arrays: View | None) -> None:
        exchange = None
        if chosen.cooperative:
            exchange = allocate((exchange_bytes,), _BYTE)
            current().fill(exchange.ptr, 0, exchange_bytes)
        weights = allocate((weight_bytes,), _BYTE) if weight_bytes else None
        addresses = map(address, (*arrays, exchange, weights))
        kernel.launch(geometry, *addresses, segment.steps(problem, tile))

    return launch


def _launch(file: str, chosen: Plan, problem: Problem, *rest: Segment | View | None) -> None:
    aligned = problem.hidden % 4 == 0 and problem.w_hh.ptr % 16 == 0
    _prepared(file, chosen, problem.batch, problem.dtype, aligned, current().limits)(problem, *rest)


def forward(chosen: Plan, problem: Problem, segment: Segment, y: View | None) -> None:
    arrays = (segment.gates, problem.w_hh, problem.bias, segment.hs, segment.cs, y)
    _launch("persistent", chosen, problem, segment, *arrays)


def backward(
    chosen: Plan, problem: Problem, segment: Segment, dy: View, dgates: View, carried: Cell
) -> None:
    arrays = (dy, segment.gates, segment.cs, problem.w_hh, dgates, *carried)
    _launch("persistent_backward", chosen, problem, segment, *arrays)
