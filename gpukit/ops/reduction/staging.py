"""Choosing the launches for an array that goes through shared memory."""

import math

from gpukit.device.kernel import WARP, ceil_div, power_of_two
from gpukit.ops.reduction.plan import TILE_BYTES, Job
from gpukit.ops.reduction.windows import Staging, resident_of


def plan(job: Job) -> list[Staging]:
    """One launch for slices that fit in a block or a cluster, and else three that read twice."""
    (small, usual, _), (_, length, inner) = job.blocks, job.slices
    # Narrow panels and short slices fill a window soon, and small windows keep more in flight.
    elements = 16 if job.rows or (length <= 16 and inner < 128) else 32
    alone, *rest = job.window("ONLY") or (small if inner < 128 else usual, elements, 1)
    for threads, cluster in [(alone, 1), (usual, job.limits.cluster)]:
        chosen = arrange(job, "ONLY", threads, *rest)
        if (parts := power_of_two(chosen.parts)) <= min(cluster, chosen.team):
            return [chosen._replace(parts=parts)]
    return _twice(job)


def _twice(job: Job) -> list[Staging]:
    (small, usual, large), wide = job.blocks, job.even_vector * job.itemsize == 16
    # Softmax pays for each part with exponentials, which in float64 are worth having fewer.
    elements = 16 if job.rows and wide and not (job.itemsize == 8 and job.inputs == 1) else 32
    # A part's Stats must stay under 1% of its bytes, so the first pass has tall, narrow windows.
    narrow, tall = 32 * min(job.itemsize, 4), job.itemsize == 2 and not job.rows
    shape = job.window("FIRST") or (usual, 64 if tall else elements, 1)
    first = arrange(job, "FIRST", *shape, narrow, narrow)
    team = min(power_of_two(ceil_div(first.parts, 4)), large // first.lanes)
    merge = first._replace(team=team, threads=max(team * first.lanes, small), step="MERGE")
    shape = job.window("SECOND") or (usual, elements, 1)
    return [first, merge, arrange(job, "SECOND", *shape, TILE_BYTES * (1 if wide else 4))]


def arrange(
    job: Job,
    step: str,
    threads: int,
    elements: int,
    stages: int,
    tile_bytes: int = TILE_BYTES,
    flat_bytes: int = 2 * TILE_BYTES,
) -> Staging:
    """About ``elements`` of 4 bytes to a thread, in windows that are ``tile_bytes`` wide.

    Panels that are up to ``flat_bytes`` wide are taken whole. Where a multiprocessor has no room
    for so many elements, they are halved.
    """
    vector, inner = job.even_vector, job.slices.inner
    width, steps = vector * job.itemsize, job.steps(vector)
    items = max(4 * elements // (max(width, 4) * job.inputs), 1)
    if job.sums and step != "FIRST" and width > job.itemsize == 2:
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
        chosen = Staging(vector, min(lanes, per_turn), team, threads, 1, turns, stages, step)
    else:
        if job.itemsize > 2 and 4 * columns >= 3 * side_by_side:
            lanes = side_by_side  # parts meet at every turn, which costs more than idle threads
        team, turns = threads // lanes, ceil_div(columns, lanes)
        parts = ceil_div(steps, max(min(team * items, room // columns), 1))
        chosen = Staging(vector, lanes, team, threads, parts, turns, stages, step)
    if elements > 2 and not resident_of(job, chosen):
        return arrange(job, step, threads, elements // 2, stages, tile_bytes, flat_bytes)
    return chosen
