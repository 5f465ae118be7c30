"""Choosing the launches for an array that goes through shared memory."""

import math

from gpukit.device.seam import Limits
from gpukit.ops.plan import (
    TILE_BYTES,
    WARP,
    Job,
    block_sizes,
    ceil_div,
    power_of_two,
    steps_of,
    widest_vector,
)
from gpukit.ops.windows import Staging, resident_of


def plan(job: Job, limits: Limits) -> list[Staging]:
    """One launch for slices that fit in a block or a cluster, and else three that read twice."""
    threads, more = block_sizes(job, limits)
    rows, wide = job.slices.inner == 1, _vector(job) * job.itemsize == 16

    def fitting(step: str, threads: int, elements: int, stages: int, *tiles: int) -> Staging:
        chosen = arrange(job, threads, elements, stages, *tiles)._replace(step=step)
        if elements > 2 and not resident_of(job, chosen, limits):
            return fitting(step, threads, elements // 2, stages, *tiles)
        return chosen

    elements = (
        16
        if (rows or (job.slices.length <= 16 and job.slices.inner < 128)) and not job.sums
        else 32
    )
    chosen = fitting("ONLY", threads, elements, 2 if job.sums else 1)
    if (parts := power_of_two(chosen.parts)) <= min(limits.cluster, chosen.team):
        return [chosen._replace(parts=parts)]

    elements = 16 if rows and (wide or (job.weighted and job.itemsize > 2)) else 32
    stages = 2 if job.sums or (job.weighted and job.itemsize == 2 and not wide) else 1
    # A part's Stats must stay under 1% of its bytes, so the first pass has tall, narrow windows.
    narrow, tall = 32 * min(job.itemsize, 4), not rows and job.itemsize == 2
    first = fitting("FIRST", more if tall else threads, elements, 1, narrow, narrow)
    second = fitting("SECOND", threads, elements, stages, TILE_BYTES * (1 if wide else 4))
    team = min(power_of_two(ceil_div(first.parts, 4)), more // first.lanes)
    merging = max(team * first.lanes, min(more, 128))
    return [first, first._replace(team=team, threads=merging, step="MERGE"), second]


def arrange(
    job: Job,
    threads: int,
    elements: int,
    stages: int,
    tile_bytes: int = TILE_BYTES,
    flat_bytes: int = 2 * TILE_BYTES,
) -> Staging:
    """About ``elements`` of 4 bytes to a thread, in windows that are ``tile_bytes`` wide.

    Panels that are up to ``flat_bytes`` wide are taken whole.
    """
    vector, inner = _vector(job), job.slices.inner
    width, steps = vector * job.itemsize, steps_of(job, vector)
    items = max(4 * elements // (max(width, 4) * job.inputs), 1)
    if job.sums and width > job.itemsize == 2:
        items = max(items // 2, 1)  # the sums of halves are not packed
    room = max(threads * 4 * elements // (job.inputs * width), 1)  # vectors in a window
    columns = inner // vector if inner > 1 else 1
    columns = columns if columns * width <= max(flat_bytes, tile_bytes) else tile_bytes // width
    # Of a few long, odd columns, one at a time leaves no thread idle.
    lanes = 1 if inner < 24 and width < 16 and steps > 256 else min(power_of_two(columns), WARP)

    team = power_of_two(ceil_div(steps, items))
    if inner == 1:  # rows that start in the same bank of shared memory need more threads to each
        team = max(team, min(math.gcd(steps * width, 128) // max(width, 4) // 2, steps & -steps))
    if team <= threads and steps * columns <= 1.25 * room + threads:
        per_turn = threads // team
        turns = max(ceil_div(columns, per_turn), room // (per_turn * steps))
        return Staging(vector, min(lanes, per_turn), team, threads, 1, turns, stages)
    team = threads // lanes
    parts = ceil_div(steps, max(min(team * items, room // columns), 1))
    return Staging(vector, lanes, team, threads, parts, ceil_div(columns, lanes), stages)


def _vector(job: Job) -> int:
    _, length, inner = job.slices
    return widest_vector(job.itemsize, job.alignment, inner if inner > 1 else length)
