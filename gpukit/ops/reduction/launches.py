"""Launching a kernel that is built on kernels/common/slices.cuh."""

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpukit.device.arrays import C_TYPES, allocate
from gpukit.device.current import current
from gpukit.device.interface import Geometry, Limits
from gpukit.device.kernel import Builtin, builtin, ceil_div, geometry_of
from gpukit.ops.arguments import real_dtype
from gpukit.ops.reduction import staging, windows
from gpukit.ops.reduction.plan import Job, Plan, Slices, plan
from gpukit.ops.reduction.windows import Staging

Launch = Callable[..., None]  # takes the kernel's own arguments, up to the shape


class SliceKernel(NamedTuple):
    path: str
    name: str
    inputs: int  # arrays that it holds in registers
    stats: int  # numbers in its Stats


def tile_defines(chosen: Plan, slices: Slices, dtype: np.dtype) -> dict[str, Any]:
    steps = slices.length // (chosen.vector if slices.inner == 1 else 1) - chosen.ragged
    shortest = max(steps - (chosen.cluster - 1) * chosen.span, 0)
    return _defines(chosen, slices, dtype) | {
        "STAGED": False,
        "RAGGED": chosen.ragged,
        "ITEMS": chosen.items,
        "SURE": shortest // chosen.team,
        "RESIDENT": chosen.resident,
    }


def shape_and_cut(chosen: Plan, slices: Slices) -> tuple[bytes, bytes]:
    """The kernel's ``Shape`` and ``Cut``, where it is not staged."""
    return struct.pack("3q", *slices), struct.pack("q", chosen.span)


def _defines(chosen: Plan | Staging, slices: Slices, dtype: np.dtype) -> dict[str, Any]:
    shared = ("vector", "lanes", "team", "threads", "cluster")
    sizes = {name.upper(): getattr(chosen, name) for name in shared}
    return {"T": C_TYPES[dtype], "COLUMNS": slices.inner > 1, **sizes}


def fitted(kernel: SliceKernel, defines: dict[str, Any]) -> Builtin:
    """Plans only estimate registers. If some spill, fewer blocks are asked to be resident.

    Where there are few, one would be missed more than a little spilling costs.
    """
    compiled, resident = builtin(kernel.path, kernel.name, **defines), defines["RESIDENT"]
    allowed = 48 if resident > 2 else 256
    if defines.get("WEIGHT"):  # a kernel that is short of registers also loads these in more rounds
        allowed = 0 if resident > 4 else 32
    if resident > 1 and compiled.resources().get("local_bytes", 0) > allowed:
        return fitted(kernel, defines | {"RESIDENT": resident * 7 // 8})
    return compiled


def _groups(compiled: Builtin, one_group: Geometry, pieces: int) -> int:
    """How many groups of blocks stay resident, and share these pieces of work evenly."""
    most = max(compiled.function.capacity(one_group) // one_group.grid[0], 1)
    if pieces <= 3:
        return 1  # which spares a launch that adds up the groups' sums
    # Each group's sums cost as much as a piece does, so it takes two while all still have work.
    least = 2 if pieces * one_group.grid[0] > current().limits.multiprocessors else 1
    return ceil_div(pieces, max(ceil_div(pieces, most), least))


def in_turn(
    kernel: SliceKernel, chosen: Plan, job: Job, dtype: np.dtype, **defines: Any
) -> tuple[Launch, int]:
    """The launch of a kernel built on common/persistent_rows.cuh, and its groups of blocks."""
    compiled = fitted(kernel, defines | tile_defines(chosen, job.slices, dtype))
    shared = chosen.threads * chosen.items * chosen.vector * max(job.itemsize, 4)
    one_group = geometry_of(chosen.cluster, chosen.threads, shared, chosen.cluster)
    groups = _groups(compiled, one_group, chosen.blocks // chosen.cluster)
    geometry = one_group._replace(grid=(groups * chosen.cluster, 1, 1))
    shape, cut = shape_and_cut(chosen, job.slices)
    return (lambda *arguments: compiled.launch(geometry, *arguments, shape, cut, 0)), groups


def direct(
    kernel: SliceKernel, chosen: Plan, slices: Slices, dtype: np.dtype, **defines: Any
) -> Launch:
    compiled = fitted(kernel, defines | tile_defines(chosen, slices, dtype))
    geometry = geometry_of(chosen.blocks, chosen.threads, cluster=chosen.cluster)
    shape, cut = shape_and_cut(chosen, slices)
    return lambda *arguments: compiled.launch(geometry, *arguments, shape, cut, 0)


def staged(
    kernel: SliceKernel,
    passes: Sequence[Staging],
    job: Job,
    dtype: np.dtype,
    limits: Limits,
    **defines: Any,
) -> tuple[Launch, int]:
    """The launches, and the groups of blocks among which the last one shares out the windows."""
    (outer, _, inner), shape = job.slices, struct.pack("3q", *job.slices)
    launches = []
    for each in passes:
        cut, merges = windows.cut_of(job, each), each.step == "MERGE"
        sizes = _defines(each, job.slices, dtype) | {
            "STAGED": True,
            "RAGGED": False,
            "PASS": each.step,
            "STATS": kernel.stats,
            "STAGES": each.stages,
            "FLAT": merges or cut.flat,
            "ITEMS": 1 if merges else windows.items_of(job, each),
            "SURE": 0 if merges else cut.span // each.team,
            "RESIDENT": 1 if merges else max(windows.resident_of(job, each, limits), 1),
        }
        compiled = fitted(kernel, defines | sizes)
        geometry = geometry_of(
            each.parts, each.threads, windows.shared_bytes(job, each), each.cluster
        )
        groups = cut.windows if each.stages == 1 else _groups(compiled, geometry, cut.windows)
        slices = outer * (inner // each.vector if inner > 1 else 1)
        blocks = ceil_div(slices * each.team, each.threads) if merges else groups * each.parts
        geometry = geometry_of(blocks, each.threads, geometry.shared, each.cluster)
        launches.append((compiled, geometry, struct.pack("q8i", *cut)))
    stats = (passes[0].parts, outer * inner, kernel.stats)

    def launch(*arguments: Any) -> None:
        workspace = allocate(stats, real_dtype(dtype)) if len(launches) > 1 else None
        for compiled, geometry, cut in launches:
            compiled.launch(geometry, *arguments, shape, cut, workspace.ptr if workspace else 0)

    return launch, groups


def planned(
    kernel: SliceKernel, job: Job, dtype: np.dtype, limits: Limits, **defines: Any
) -> Launch:
    if chosen := plan(job, limits):
        return direct(kernel, chosen, job.slices, dtype, **defines)
    return staged(kernel, staging.plan(job, limits), job, dtype, limits, **defines)[0]
