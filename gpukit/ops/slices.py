"""Launching a kernel that is built on kernels/common/slices.cuh."""

import functools
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpukit.device.arrays import allocate
from gpukit.device.kernel import builtin, geometry_of
from gpukit.device.seam import Limits
from gpukit.ops.arguments import C_TYPES, real_dtype
from gpukit.ops.plan import Job, Plan, Slices, plan


class SliceKernel(NamedTuple):
    path: str
    name: str
    inputs: int  # arrays that it holds in registers
    stats: int  # numbers in its Stats


def tile_defines(chosen: Plan, slices: Slices, dtype: np.dtype) -> dict[str, Any]:
    steps = slices.length // (chosen.vector if slices.inner == 1 else 1) - chosen.ragged
    shortest = 0 if chosen.twice else max(steps - (chosen.parts - 1) * chosen.span, 0)
    return {
        "T": C_TYPES[dtype],
        "COLUMNS": slices.inner > 1,
        "VECTOR": chosen.vector,
        "RAGGED": chosen.ragged,
        "LANES": chosen.lanes,
        "TEAM": chosen.team,
        "ITEMS": chosen.items,
        "SURE": shortest // chosen.team,
        "THREADS": chosen.threads,
        "RESIDENT": chosen.resident,
        "CLUSTER": chosen.cluster,
    }


def launcher(
    kernel: SliceKernel, chosen: Plan, slices: Slices, dtype: np.dtype, **defines: Any
) -> Callable[..., None]:
    """A function of the kernel's own arguments, which adds the shape, the cut and the workspace."""
    defines |= tile_defines(chosen, slices, dtype)
    passes = [
        builtin(kernel.path, kernel.name, PASS=name, STATS=kernel.stats, **defines)
        for name in (("FIRST", "SECOND") if chosen.twice else ("ONLY",))
    ]
    geometry = geometry_of(chosen.blocks, chosen.threads, cluster=chosen.cluster)
    shape, cut = struct.pack("3q", *slices), struct.pack("qi4x", chosen.span, chosen.parts)
    slices_in_tile = chosen.lanes * chosen.vector if slices.inner > 1 else 1
    stats = (chosen.blocks, slices_in_tile, kernel.stats)

    def launch(*arguments: Any) -> None:
        workspace = allocate(stats, real_dtype(dtype)) if chosen.twice else None
        for each in passes:
            each.launch(geometry, *arguments, shape, cut, workspace.ptr if workspace else 0)

    return launch


@functools.lru_cache(maxsize=4096)
def planned(
    kernel: SliceKernel,
    slices: Slices,
    dtype: np.dtype,
    alignment: int,
    limits: Limits,
    block_size: int | None = None,
    **defines: Any,
) -> Callable[..., None]:
    job = Job(slices, dtype.itemsize, alignment, kernel.inputs, block_size)
    return launcher(kernel, plan(job, limits), slices, dtype, **defines)
