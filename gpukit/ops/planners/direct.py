"""Planning for slices that are loaded straight into registers, by the rules of reduction.py.

Take softmax over 4,096 float32 rows of 131,072 on an H100. A 16-byte vector has 4 elements, so a
row is 32,768 steps. At the usual 8 items to a thread it would need 4,096 threads, more than a
block has: the row is long. No choice of one block holds it, and with 16 MB for each multiprocessor
the job is bound by bandwidth, so "cluster, most items" is next. 256 threads of up to 20 items hold
5,120 steps, which makes 7 parts, rounded up to a cluster of 8. Each thread gets 16 items: 64
registers, and 28 to work in. So 2 blocks fit on a multiprocessor, and one loads while the other
reduces. Each also prefetches its part of the row eight further on, which is 4 MB ahead.
"""

from typing import NamedTuple

from gpukit.device.kernel import WARP, ceil_div, next_power_of_two
from gpukit.ops.planners.reduction import (
    CACHE_LINE_BYTES,
    LATENCY_BOUND_BYTES,
    SECTOR_BYTES,
    Choice,
    ReductionJob,
    blocks_that_fit,
)


class DirectPlan(NamedTuple):
    """A plan gives the sizes of a launch that loads slices straight into registers."""

    vector: int  # A vector has this many elements.
    ragged: bool  # If true, rows need not start or end on a vector's boundary.
    tile_width: int  # This many vectors lie side by side in a tile.
    threads_per_slice: int  # This counts the threads of one block only.
    items: int  # A thread holds up to this many vectors of each input.
    threads: int  # A block has this many.
    resident_blocks: int  # This many should fit on a multiprocessor.
    cluster: int  # A cluster of this many blocks shares a slice.
    span: int  # A part has this many steps.
    blocks: int  # The whole array takes this many.
    prefetch: bool  # If true, blocks ask the L2 cache for what will be loaded later.
    spread_parts: int = 0  # If not 0, this many blocks share a slice, and form no cluster.


def plan(job: ReductionJob) -> DirectPlan | None:
    """Return the plan that loads straight into registers, or None if the array is to be staged."""
    # Staging costs a barrier and a trip through shared memory, which a small job cannot repay.
    repays_staging = (4 if job.vector_bytes < 16 else 16) * LATENCY_BOUND_BYTES
    if job.bytes_per_multiprocessor >= repays_staging and job.scattered():
        return None

    small, usual, _ = job.block_sizes
    tile_width = _tile_width(job)
    threads_per_slice = _threads_per_slice(job, tile_width)
    threads_per_tile = threads_per_slice * tile_width
    if threads_per_tile > usual:
        return _plan_long_slices(job, tile_width)
    # A block's warps start and end together, so small blocks lose the least time. But each block
    # has running sums of its own, so a job that keeps those wants fewer blocks.
    threads = small if threads_per_tile <= small and not job.running_sums else usual
    return arrange(job, tile_width, threads_per_slice, threads, parts=1)


def _tile_width(job: ReductionJob) -> int:
    """Return the vectors that lie side by side in a tile. As a rule, columns fill a cache line."""
    if job.along_rows:
        return 1
    length = job.slices.length
    usual_items, most_items = job.item_counts()
    multiprocessors = job.limits.multiprocessors
    panel_width = job.slices.inner // job.vector

    width = CACHE_LINE_BYTES // job.vector_bytes
    if panel_width < 2 * width:
        # A panel a little wider than a tile is not cut into a full tile and a scrap.
        width = next_power_of_two(panel_width)
    width = min(width, WARP)

    # Memory serves longer runs better, so a large job's tiles are twice as wide if they stay short.
    large_job = job.tiles(width) >= 16 * multiprocessors and panel_width >= 8 * width
    if large_job and length <= 16 * most_items and width < WARP:
        width *= 2

    # A small job's tiles shrink, down to a sector, until every multiprocessor has one.
    large_block = job.block_sizes[-1]
    while width * job.vector_bytes > SECTOR_BYTES and job.tiles(width) < multiprocessors:
        if length * width > 2 * large_block * usual_items:
            break  # A cluster will share such a tile among multiprocessors anyway.
        width //= 2
    return width


def _threads_per_slice(job: ReductionJob, tile_width: int) -> int:
    """Return the threads that would share a slice, if one block were to hold it."""
    steps = job.steps(job.vector)
    items, _ = job.item_counts()
    # A small job is over when its slowest thread is, so threads get less until all have work.
    vectors = job.tiles(tile_width) * tile_width * steps
    wanted_threads = job.limits.multiprocessors * (128 if job.running_sums else 512)
    while items > 3 and vectors < items * wanted_threads:
        items //= 2
    threads = next_power_of_two(ceil_div(steps, items))
    if not job.along_rows:
        return threads

    with_work = next_power_of_two(steps) // job.fewest_items()
    threads = max(threads, min(job.shortest_run() // job.vector_bytes, with_work, 16))
    if job.ragged:
        threads = max(threads, 2 * job.vector)  # Each edge element needs a thread of its own.
    return threads


def _plan_long_slices(job: ReductionJob, tile_width: int) -> DirectPlan | None:
    """Return the first choice that holds a slice. If none does, try narrower tiles."""
    # A second read costs more than a narrow tile does, unless its runs also straddle sectors.
    fewest_bytes = SECTOR_BYTES if job.vector_bytes == 16 else 2 * SECTOR_BYTES
    fewest_bytes = min(fewest_bytes, tile_width * job.vector_bytes)
    for width in (tile_width, tile_width // 2, tile_width // 4):
        if width * job.vector_bytes < fewest_bytes:
            break
        for choice in job.choices():
            # Only tiles of the full width are spread over the chip.
            if not choice.applies or (choice.spread and width < tile_width):
                continue
            found = _plan_by(choice, job, width)
            if found:
                return found
    return None


def _plan_by(choice: Choice, job: ReductionJob, tile_width: int) -> DirectPlan | None:
    """Return the plan that follows this choice, or None if a slice would need too many blocks."""
    if choice.spread:
        found = spread(job, tile_width, choice.threads, choice.most_items)
        return found if found and found.spread_parts <= choice.most_parts else None
    threads_per_slice = max(choice.threads // tile_width, 1)
    parts = next_power_of_two(
        ceil_div(job.steps(job.vector), threads_per_slice * choice.most_items)
    )
    # Each block of a cluster is sent a slice's statistics by a different thread of that slice.
    if parts > min(choice.most_parts, job.limits.cluster, threads_per_slice):
        return None
    return arrange(job, tile_width, threads_per_slice, choice.threads, parts)


def arrange(
    job: ReductionJob, tile_width: int, threads_per_slice: int, threads: int, parts: int
) -> DirectPlan:
    """Work out the rest of a plan in which a cluster of ``parts`` blocks shares each slice."""
    span = ceil_div(job.steps(job.vector), parts)
    if parts > 1 and job.along_rows:
        span = ceil_div(span, 8) * 8  # So parts begin on a cache line, if their row does.
    items = ceil_div(span, threads_per_slice)
    if job.rounds_sizes:
        items = next_power_of_two(items)
    tiles_per_block = threads // (threads_per_slice * tile_width)
    blocks = ceil_div(job.tiles(tile_width), tiles_per_block) * parts
    registers = job.data_registers(items, blocks, parts) + _working_registers(job)
    return DirectPlan(
        vector=job.vector,
        ragged=job.ragged,
        tile_width=tile_width,
        threads_per_slice=threads_per_slice,
        items=items,
        threads=threads,
        resident_blocks=max(blocks_that_fit(job.limits, threads, registers), 1),
        cluster=parts,
        span=span,
        blocks=blocks,
        prefetch=job.limits.since_hopper and job.prefetches(threads_per_slice, parts),
    )


def _working_registers(job: ReductionJob) -> int:
    """Return the registers that the compiler was seen to need for addresses and statistics."""
    registers = 28
    if not job.along_rows:
        registers += 2 * job.vector  # Each column has statistics of its own.
    return 2 * registers if job.itemsize == 8 else registers


def spread(job: ReductionJob, tile_width: int, threads: int, most_items: int) -> DirectPlan | None:
    """Return a plan for kernels/common/spread.cuh, or None if the chip cannot hold one tile.

    The chip is shared out among groups of blocks, and each group takes tile after tile.
    """
    threads_per_slice = threads // tile_width
    steps = job.steps(job.vector)
    tiles = job.tiles(tile_width)
    fewest_parts = ceil_div(steps, threads_per_slice * most_items)
    fullest = arrange(job, tile_width, threads_per_slice, threads, fewest_parts)
    blocks_on_chip = fullest.resident_blocks * job.limits.multiprocessors
    if fewest_parts > blocks_on_chip:
        return None

    # The fewest groups that need no more turns leave the most blocks for each group.
    turns = ceil_div(tiles, blocks_on_chip // fewest_parts)
    groups = ceil_div(tiles, turns)
    parts = min(blocks_on_chip // groups, 2 * fewest_parts)
    chosen = arrange(job, tile_width, threads_per_slice, threads, parts)
    return chosen._replace(
        cluster=1,
        resident_blocks=fullest.resident_blocks,
        spread_parts=ceil_div(steps, chosen.span),
    )
