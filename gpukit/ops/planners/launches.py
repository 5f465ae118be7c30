"""These functions turn a plan into the launches of a kernel built on kernels/common/slices.cuh."""

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpukit.device.arrays import C_TYPES, address, allocate
from gpukit.device.current import current
from gpukit.device.interface import Geometry
from gpukit.device.kernel import Builtin, builtin, ceil_div, geometry_of
from gpukit.ops.arguments import real_dtype
from gpukit.ops.planners import staging
from gpukit.ops.planners.direct import DirectPlan, plan
from gpukit.ops.planners.reduction import CACHE_LINE_BYTES, ONE_WAVE_BYTES, ReductionJob
from gpukit.ops.planners.staging import Cut, StagedPlan

# A launch takes the kernel's own arguments: those that come before its Shape.
Launcher = Callable[..., None]


class SliceKernel(NamedTuple):
    """This describes a kernel that is built on slices.cuh, before a plan has given it sizes."""

    path: str
    name: str
    stats: int  # Its Stats has this many numbers. With 0, it is never staged and has no workspace.
    dtype: np.dtype
    defines: dict[str, Any]
    # If true, it has loads besides its inputs. Short of registers, it would make them in rounds.
    loads_weights: bool = False

    def built(
        self,
        job: ReductionJob,
        chosen: DirectPlan | StagedPlan,
        resident_blocks: int,
        **defines: Any,
    ) -> Builtin:
        """Compile the kernel for this plan.

        A plan only estimates registers. If too many spill, fewer blocks are asked to be resident.
        """
        defines = {"SPREAD": False} | self.defines | defines
        while True:
            kernel = builtin(
                self.path,
                self.name,
                T=C_TYPES[self.dtype],
                COLUMNS=not job.along_rows,
                VECTOR=chosen.vector,
                TILE_WIDTH=chosen.tile_width,
                THREADS_PER_SLICE=chosen.threads_per_slice,
                THREADS=chosen.threads,
                CLUSTER=chosen.cluster,
                RESIDENT=resident_blocks,
                **defines,
            )
            if resident_blocks <= 1:
                return kernel
            if kernel.resources().get("local_bytes", 0) <= self._tolerable_spill(resident_blocks):
                return kernel
            resident_blocks = resident_blocks * 7 // 8

    def _tolerable_spill(self, resident_blocks: int) -> int:
        """Return the bytes that a thread may spill before a resident block is given up.

        Where blocks are few, one would be missed more than a little spilling costs.
        """
        if self.loads_weights:
            return 0 if resident_blocks > 4 else 32
        return 48 if resident_blocks > 2 else 256


def planned(kernel: SliceKernel, job: ReductionJob) -> Launcher:
    """Return the launch that the planner chooses for this job."""
    chosen = plan(job)
    if chosen and not chosen.spread_parts:
        launch, _ = direct(kernel, chosen, job)
        return launch
    if chosen:
        over_the_chip = spread(kernel, chosen, job)
        if over_the_chip:
            return over_the_chip
    launch, _ = staged(kernel, staging.plan(job), job)
    return launch


def direct(
    kernel: SliceKernel,
    chosen: DirectPlan,
    job: ReductionJob,
    shared_bytes: int = 0,
    count_groups: Callable[[Builtin, Geometry, int], int] | None = None,
) -> tuple[Launcher, int]:
    """Return a launch that loads straight into registers, and its number of groups of blocks.

    A group is a block or a cluster. There is one for each piece of work, unless ``count_groups``
    gives another number. That is given the kernel, one group's geometry, and the number of pieces.
    """
    min_items = _items_in_last_part(job, chosen, chosen.cluster)
    one_wave = job.bytes_per_multiprocessor < ONE_WAVE_BYTES
    if job.rounds_sizes and (min_items < chosen.items or one_wave):
        min_items = min(min_items, chosen.items // 2)  # So more lengths share the kernel.
    compiled = kernel.built(
        job,
        chosen,
        chosen.resident_blocks,
        STAGED=False,
        RAGGED=chosen.ragged,
        ITEMS=chosen.items,
        MIN_ITEMS=min_items,
        PREFETCH=chosen.prefetch,
    )

    groups = chosen.blocks // chosen.cluster
    if count_groups:
        one_group = geometry_of(chosen.cluster, chosen.threads, shared_bytes, chosen.cluster)
        groups = count_groups(compiled, one_group, groups)
    geometry = geometry_of(groups * chosen.cluster, chosen.threads, shared_bytes, chosen.cluster)

    cut = struct.pack("2q", chosen.span, job.prefetch_distance(chosen.tile_width))
    last_arguments: list[Any] = [_packed_shape(job), cut]
    if kernel.stats:
        last_arguments.append(0)  # The kernel takes a workspace, which this path does not use.

    def launch(*arguments: Any) -> None:
        compiled.launch(geometry, *arguments, *last_arguments)

    return launch, groups


def spread(kernel: SliceKernel, chosen: DirectPlan, job: ReductionJob) -> Launcher | None:
    """Return a launch of spread.cuh, or None if the chip has no room for a group of its blocks."""
    parts = chosen.spread_parts
    compiled = kernel.built(
        job,
        chosen,
        chosen.resident_blocks,
        STAGED=False,
        SPREAD=True,
        RAGGED=chosen.ragged,
        ITEMS=chosen.items,
        MIN_ITEMS=_items_in_last_part(job, chosen, parts),
    )
    tiles = job.tiles(chosen.tile_width)
    blocks_on_chip = compiled.function.capacity(geometry_of(1, chosen.threads))
    groups = min(blocks_on_chip // parts, tiles)
    if not groups:
        return None
    geometry = geometry_of(groups * parts, chosen.threads)._replace(cooperative=True)
    shape = _packed_shape(job)
    cut = struct.pack("3i", chosen.span, parts, tiles)

    # The workspace has a counter for each group, and then each block's Stats for two turns.
    real = real_dtype(kernel.dtype)
    counter_bytes = groups * CACHE_LINE_BYTES
    slices_per_tile = 1 if job.along_rows else chosen.tile_width * chosen.vector
    numbers = counter_bytes // real.itemsize + 2 * groups * parts * slices_per_tile * kernel.stats

    def launch(*arguments: Any) -> None:
        workspace = allocate((numbers,), real)
        current().fill(workspace.ptr, 0, counter_bytes)
        compiled.launch(geometry, *arguments, shape, cut, workspace.ptr)

    return launch


def staged(
    kernel: SliceKernel, passes: Sequence[StagedPlan], job: ReductionJob
) -> tuple[Launcher, int]:
    """Return a launch that runs these passes, and the number of groups of blocks in the last."""
    launches: list[tuple[Builtin, Geometry, bytes]] = []
    for each in passes:
        cut = staging.cut_of(job, each)
        compiled = _built_for_pass(kernel, job, each, cut)
        shared_bytes = staging.shared_bytes(job, each)
        groups = cut.windows
        if each.stages > 1:
            one_group = geometry_of(each.parts, each.threads, shared_bytes, each.cluster)
            groups = resident_groups(compiled, one_group, cut.windows)
        if each.which_pass == "MERGE":
            slices = job.slices.outer * staging.panel_width(job, each.vector)
            blocks = ceil_div(slices * each.threads_per_slice, each.threads)
        else:
            blocks = groups * each.parts
        geometry = geometry_of(blocks, each.threads, shared_bytes, each.cluster)
        geometry = geometry._replace(early=bool(launches) and job.limits.since_hopper)
        launches.append((compiled, geometry, struct.pack("q8i", *cut)))
    shape = _packed_shape(job)
    stats_shape = (passes[0].parts, job.slices.outer * job.slices.inner, kernel.stats)

    def launch(*arguments: Any) -> None:
        workspace = allocate(stats_shape, real_dtype(kernel.dtype)) if len(launches) > 1 else None
        for compiled, geometry, cut in launches:
            compiled.launch(geometry, *arguments, shape, cut, address(workspace))

    return launch, groups


def _built_for_pass(
    kernel: SliceKernel, job: ReductionJob, chosen: StagedPlan, cut: Cut
) -> Builtin:
    if chosen.which_pass == "MERGE":  # It reads only Stats, so it has no window and holds no items.
        resident_blocks = 1
        sizes = {"FLAT": True, "ITEMS": 1, "MIN_ITEMS": 0}
    else:
        resident_blocks = max(staging.resident_blocks(job, chosen), 1)
        sizes = {
            "FLAT": cut.flat,
            "ITEMS": staging.items_of(job, chosen),
            "MIN_ITEMS": cut.span // chosen.threads_per_slice,
        }
    return kernel.built(
        job,
        chosen,
        resident_blocks,
        STAGED=True,
        RAGGED=False,
        PASS=chosen.which_pass,
        STATS=kernel.stats,
        STAGES=chosen.stages,
        **sizes,
    )


def resident_groups(compiled: Builtin, one_group: Geometry, pieces: int) -> int:
    """Return how many groups of blocks stay resident, to share these pieces of work evenly."""
    blocks_per_group = one_group.grid[0]
    most_groups = max(compiled.function.capacity(one_group) // blocks_per_group, 1)
    if pieces <= 3:
        return 1  # That spares the launch that adds up the groups' sums.
    pieces_per_group = ceil_div(pieces, most_groups)
    # A group's sums cost as much as a piece does. So where there are more than enough pieces for
    # the multiprocessors, each group takes at least two.
    if pieces * blocks_per_group > current().limits.multiprocessors:
        pieces_per_group = max(pieces_per_group, 2)
    return ceil_div(pieces, pieces_per_group)


def _items_in_last_part(job: ReductionJob, chosen: DirectPlan, parts: int) -> int:
    """Return the items that every thread holds, even in a slice's last and shortest part."""
    steps = max(job.steps(chosen.vector) - (parts - 1) * chosen.span, 0)
    return steps // chosen.threads_per_slice


def _packed_shape(job: ReductionJob) -> bytes:
    return struct.pack("3q", *job.slices)
