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
    cluster = 1 if chosen.spread else chosen.blocks
    one_team = geometry_of(blocks, chosen.threads, chosen.shared_bytes, cluster)
    teams = limits.multiprocessors // blocks
    if not chosen.spread:  # blocks share a multiprocessor only if that spares a wave
        most = kernel.function.capacity(one_team) // blocks
        teams = most if batch > teams * chosen.batch else min(teams, most)
    take, _ = share_out(batch, chosen.batch, teams := max(teams, 1))
    teams = min(teams, ceil_div(batch, take))
    geometry = one_team._replace(grid=(teams * blocks, 1, 1), cooperative=chosen.spread)
    senders = blocks if file.endswith("backward") else 1
    box_bytes = 2 * teams * senders * take * blocks * chosen.units * max(dtype.itemsize, 4)
    far_bytes = teams * blocks * chosen.threads * chosen.far * 16 * max(dtype.itemsize, 4)

    def launch(problem: Problem, segment: Segment, *arrays: View | None) -> None:
        if boxes := allocate((box_bytes,), _BYTE) if chosen.spread else None:
            current().fill(boxes.ptr, 0, box_bytes)
        far = allocate((far_bytes,), _BYTE) if far_bytes else None
        kernel.launch(geometry, *map(address, (*arrays, boxes, far)), segment.steps(problem, take))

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
