"""Choosing the launches for an array that goes through shared memory."""

import math

from gpukit.device.interface import Limits
from gpukit.device.kernel import WARP, ceil_div, power_of_two
from gpukit.ops.reduction.plan import TILE_BYTES, Job, block_sizes, steps_of, widest_vector
from gpukit.ops.reduction.windows import Staging, resident_of


def plan(job: Job, limits: Limits) -> list[Staging]:
    """One launch for slices that fit in a block or a cluster, and else three that read twice."""
    (small, usual, _), (_, length, inner) = block_sizes(job, limits), job.slices
    short = inner == 1 or (length <= 16 and inner < 128)
    elements, stages = (32, 2) if job.sums else (16 if short else 32, 1)
    choices = [(small if inner < 128 and not job.sums else usual, 1), (usual, limits.cluster)]
    for threads, cluster in choices:
        chosen = _fitting(job, limits, "ONLY", threads, elements, stages)
        if (parts := power_of_two(chosen.parts)) <= min(cluster, chosen.team):
            return [chosen._replace(parts=parts)]
    return _twice(job, limits)


def _twice(job: Job, limits: Limits) -> list[Staging]:
    small, threads, more = block_sizes(job, limits)
    rows, wide = job.slices.inner == 1, _vector(job) * job.itemsize == 16
    halves = job.itemsize == 2
    elements = 16 if rows and (wide or (job.weighted and not halves)) else 32
    if job.itemsize == 8 and job.inputs == 1 and not job.weighted:
        elements = 32  # fewer parts, since softmax pays for each with float64 exponentials

    # A part's Stats must stay under 1% of its bytes, so the first pass has tall, narrow windows.
    narrow, tall = 32 * min(job.itemsize, 4), halves and not rows
    held = 64 if tall else 32 if job.sums else elements
    first = _fitting(job._replace(sums=0), limits, "FIRST", threads, held, 1, narrow, narrow)
    team = min(power_of_two(ceil_div(first.parts, 4)), more // first.lanes)
    merge = first._replace(team=team, threads=max(team * first.lanes, small), step="MERGE")

    # Weights are as many bytes again to wait for, so blocks stay and fetch ahead.
    if job.sums:
        shape = (small, 32, 2)
    elif job.weighted and halves:
        shape = (threads, 8 if _vector(job) > 1 else 16, 2)
    else:
        shape = (threads, elements, 1)
    return [first, merge, _fitting(job, limits, "SECOND", *shape, TILE_BYTES * (1 if wide else 4))]


def _fitting(
    job: Job, limits: Limits, step: str, threads: int, elements: int, *others: int
) -> Staging:
    """As ``arrange``, with fewer elements if a multiprocessor has no room for these."""
    chosen = arrange(job, threads, elements, *others)._replace(step=step)
    if elements > 2 and not resident_of(job, chosen, limits):
        return _fitting(job, limits, step, threads, elements // 2, *others)
    return chosen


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
    side_by_side = min(power_of_two(columns), WARP)
    lanes = 1 if inner < 24 and width < 16 and steps > 256 else side_by_side

    team = power_of_two(ceil_div(steps, items))
    if inner == 1:  # rows that start in the same bank of shared memory need more threads to each
        team = max(team, min(math.gcd(steps * width, 128) // max(width, 4) // 2, steps & -steps))
    if team <= threads and steps * columns <= 1.25 * room + threads:
        per_turn = threads // team
        turns = max(ceil_div(columns, per_turn), room // (per_turn * steps))
        return Staging(vector, min(lanes, per_turn), team, threads, 1, turns, stages)
    if job.itemsize > 2 and 4 * columns >= 3 * side_by_side:
        lanes = side_by_side  # parts meet at every turn, which costs more than a few idle threads
    team = threads // lanes
    parts = ceil_div(steps, max(min(team * items, room // columns), 1))
    return Staging(vector, lanes, team, threads, parts, ceil_div(columns, lanes), stages)


def _vector(job: Job) -> int:
    _, length, inner = job.slices
    return widest_vector(job.itemsize, job.alignment, inner if inner > 1 else length)
