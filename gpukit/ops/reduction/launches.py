"""Launching a kernel that is built on kernels/common/slices.cuh."""

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpukit.device.arrays import C_TYPES, allocate
from gpukit.device.current import current
from gpukit.device.interface import Geometry
from gpukit.device.kernel import Builtin, builtin, ceil_div, geometry_of
from gpukit.ops.arguments import real_dtype
from gpukit.ops.reduction import staging, windows
from gpukit.ops.reduction.plan import BRIEF, TILE_BYTES, Job, Plan, plan
from gpukit.ops.reduction.windows import Staging

Launch = Callable[..., None]  # takes the kernel's own arguments, up to the shape


class SliceKernel(NamedTuple):
    path: str
    name: str
    stats: int  # numbers in its Stats; 0 if it is never staged, and so takes no workspace
    dtype: np.dtype
    defines: dict[str, Any]
    cramped: bool = False  # whether it has other loads, which spilling would split into rounds

    def built(self, job: Job, chosen: Plan | Staging, **sizes: Any) -> Builtin:
        """Plans only estimate registers. If some spill, fewer blocks are asked to be resident.

        Where there are few, one would be missed more than a little spilling costs.
        """
        shared = ("vector", "lanes", "team", "threads", "cluster")
        defines = (
            {"SPREAD": False}
            | self.defines
            | sizes
            | {name.upper(): getattr(chosen, name) for name in shared}
        )
        kernel = builtin(
            self.path, self.name, T=C_TYPES[self.dtype], COLUMNS=not job.rows, **defines
        )
        resident = sizes["RESIDENT"]
        allowed = (0 if resident > 4 else 32) if self.cramped else 48 if resident > 2 else 256
        if resident > 1 and kernel.resources().get("local_bytes", 0) > allowed:
            return self.built(job, chosen, **sizes | {"RESIDENT": resident * 7 // 8})
        return kernel


def direct(
    kernel: SliceKernel,
    chosen: Plan,
    job: Job,
    shared: int = 0,
    groups: Callable[[Builtin, Geometry, int], int] = lambda _, __, pieces: pieces,
) -> tuple[Launch, int]:
    """The launch, and its groups of blocks: one for each piece of work, unless ``groups`` says."""
    shortest = max(job.steps(chosen.vector) - (chosen.cluster - 1) * chosen.span, 0)
    sure = shortest // chosen.team
    if job.rounded and (sure < chosen.items or job.share < BRIEF):
        sure = min(sure, chosen.items // 2)
    sizes = {"ITEMS": chosen.items, "SURE": sure, "RESIDENT": chosen.resident}
    compiled = kernel.built(job, chosen, STAGED=False, RAGGED=chosen.ragged, **sizes)
    one_group = geometry_of(chosen.cluster, chosen.threads, shared, chosen.cluster)
    count = groups(compiled, one_group, chosen.blocks // chosen.cluster)
    geometry = geometry_of(count * chosen.cluster, *one_group[1:4])
    workspace = [0] * bool(kernel.stats)
    rest = [struct.pack("3q", *job.slices), struct.pack("q", chosen.span), *workspace]
    return (lambda *arguments: compiled.launch(geometry, *arguments, *rest)), count


def spread(kernel: SliceKernel, chosen: Plan, job: Job) -> Launch | None:
    """None if the compiled kernel leaves the chip no room for a group."""
    parts, (outer, _, inner) = chosen.spread, job.slices
    sure = (job.steps(chosen.vector) - (parts - 1) * chosen.span) // chosen.team
    sizes = {"ITEMS": chosen.items, "SURE": sure, "RESIDENT": chosen.resident}
    compiled = kernel.built(job, chosen, STAGED=False, SPREAD=True, RAGGED=chosen.ragged, **sizes)
    width = 1 if job.rows else chosen.lanes * chosen.vector
    tiles, room = (
        outer * ceil_div(inner, width),
        compiled.function.capacity(geometry_of(1, chosen.threads)),
    )
    if not (groups := min(room // parts, tiles)):
        return None
    geometry = geometry_of(groups * parts, chosen.threads)._replace(cooperative=True)
    sizes_and_cut = struct.pack("3q", *job.slices), struct.pack("3i", chosen.span, parts, tiles)
    real, counts = real_dtype(kernel.dtype), groups * TILE_BYTES
    numbers = counts // real.itemsize + 2 * groups * parts * width * kernel.stats

    def launch(*arguments: Any) -> None:
        workspace = allocate((numbers,), real)
        current().fill(workspace.ptr, 0, counts)
        compiled.launch(geometry, *arguments, *sizes_and_cut, workspace.ptr)

    return launch


def resident_groups(compiled: Builtin, one_group: Geometry, pieces: int) -> int:
    """How many groups of blocks stay resident, and share these pieces of work evenly."""
    most = max(compiled.function.capacity(one_group) // one_group.grid[0], 1)
    if pieces <= 3:
        return 1  # which spares a launch that adds up the groups' sums
    # Each group's sums cost as much as a piece does, so it takes two while all still have work.
    least = 2 if pieces * one_group.grid[0] > current().limits.multiprocessors else 1
    return ceil_div(pieces, max(ceil_div(pieces, most), least))


def staged(kernel: SliceKernel, passes: Sequence[Staging], job: Job) -> tuple[Launch, int]:
    """The launches, and the groups of blocks among which the last one shares out the windows."""
    (outer, _, inner), shape = job.slices, struct.pack("3q", *job.slices)
    launches = []
    for each in passes:
        cut, merges = windows.cut_of(job, each), each.step == "MERGE"
        sizes = {
            "STAGED": True,
            "RAGGED": False,
            "PASS": each.step,
            "STATS": kernel.stats,
            "STAGES": each.stages,
            "FLAT": merges or cut.flat,
            "ITEMS": 1 if merges else windows.items_of(job, each),
            "SURE": 0 if merges else cut.span // each.team,
            "RESIDENT": 1 if merges else max(windows.resident_of(job, each), 1),
        }
        compiled = kernel.built(job, each, **sizes)
        geometry = geometry_of(
            each.parts, each.threads, windows.shared_bytes(job, each), each.cluster
        )
        groups = (
            cut.windows if each.stages == 1 else resident_groups(compiled, geometry, cut.windows)
        )
        slices = outer * (inner // each.vector if inner > 1 else 1)
        blocks = ceil_div(slices * each.team, each.threads) if merges else groups * each.parts
        geometry = geometry_of(blocks, each.threads, geometry.shared, each.cluster)
        launches.append((compiled, geometry, struct.pack("q8i", *cut)))
    stats = (passes[0].parts, outer * inner, kernel.stats)

    def launch(*arguments: Any) -> None:
        workspace = allocate(stats, real_dtype(kernel.dtype)) if len(launches) > 1 else None
        for compiled, geometry, cut in launches:
            compiled.launch(geometry, *arguments, shape, cut, workspace.ptr if workspace else 0)

    return launch, groups


def planned(kernel: SliceKernel, job: Job) -> Launch:
    chosen = plan(job)
    if chosen and not chosen.spread:
        return direct(kernel, chosen, job)[0]
    return (chosen and spread(kernel, chosen, job)) or staged(kernel, staging.plan(job), job)[0]
