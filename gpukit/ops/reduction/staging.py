"""This planner chooses the launches for an array that goes through shared memory.

Its terms are those of plan.py, and of kernels/common/window.cuh.
"""

import math

from gpukit.device.kernel import WARP, ceil_div, power_of_two
from gpukit.ops.reduction.plan import CACHE_LINE_BYTES, Job, WindowSize
from gpukit.ops.reduction.windows import Staging, panel_width, resident_blocks


def plan(job: Job) -> list[Staging]:
    """Return one launch if a slice fits in a block or a cluster, and else three that read twice."""
    _, usual, _ = job.block_sizes
    in_a_block = job.window_size("ONLY") or _size_for_one_read(job)
    in_a_cluster = in_a_block._replace(threads=usual)
    for size, most_parts in [(in_a_block, 1), (in_a_cluster, job.limits.cluster)]:
        chosen = arrange(job, "ONLY", size)
        parts = power_of_two(chosen.parts)
        if parts <= min(most_parts, chosen.threads_per_slice):
            return [chosen._replace(parts=parts)]
    return _plan_two_reads(job)


def _size_for_one_read(job: Job) -> WindowSize:
    """Narrow panels and short slices fill a window soon, and small windows keep more in flight."""
    small, usual, _ = job.block_sizes
    _, length, inner = job.slices
    if inner >= 128:
        return WindowSize(usual, elements=32)
    if job.along_rows or length <= 16:
        return WindowSize(small, elements=16)
    return WindowSize(small, elements=32)


def _plan_two_reads(job: Job) -> list[Staging]:
    small, usual, large = job.block_sizes
    wide_loads = job.even_vector * job.itemsize == 16
    # Softmax pays for each part with exponentials, which in float64 are worth having fewer of.
    costly_parts = job.itemsize == 8 and job.inputs == 1
    elements = 16 if job.along_rows and wide_loads and not costly_parts else 32

    # A part's Stats must stay under 1% of its bytes, so the first pass has tall, narrow windows.
    columns_of_halves = job.itemsize == 2 and not job.along_rows
    size = job.window_size("FIRST") or WindowSize(usual, 64 if columns_of_halves else elements)
    narrow = 32 * min(job.itemsize, 4)
    first = arrange(job, "FIRST", size, window_bytes=narrow, flat_bytes=narrow)

    # A thread merges about four parts.
    threads_per_slice = min(power_of_two(ceil_div(first.parts, 4)), large // first.tile_width)
    threads = max(threads_per_slice * first.tile_width, small)
    merge = first._replace(threads_per_slice=threads_per_slice, threads=threads, which_pass="MERGE")

    size = job.window_size("SECOND") or WindowSize(usual, elements)
    window_bytes = CACHE_LINE_BYTES if wide_loads else 4 * CACHE_LINE_BYTES
    second = arrange(job, "SECOND", size, window_bytes)
    return [first, merge, second]


def arrange(
    job: Job,
    which_pass: str,
    size: WindowSize,
    window_bytes: int = CACHE_LINE_BYTES,
    flat_bytes: int = 2 * CACHE_LINE_BYTES,
) -> Staging:
    """Work out a launch whose windows are of about this size, and ``window_bytes`` wide.

    Panels that are up to ``flat_bytes`` wide are taken whole. Where a multiprocessor has no room
    for a window of this size, its elements are halved.
    """
    threads, elements, stages = size
    vector = job.even_vector
    vector_bytes = vector * job.itemsize
    steps = job.steps(vector)
    vectors_per_window = max(threads * 4 * elements // (job.inputs * vector_bytes), 1)

    items = max(4 * elements // (max(vector_bytes, 4) * job.inputs), 1)
    packed_halves = job.itemsize == 2 and vector > 1
    if job.running_sums and which_pass != "FIRST" and packed_halves:
        items = max(items // 2, 1)  # The sums of halves are not packed, so they take more room.

    window_width = panel_width(job, vector)  # This counts vectors.
    if window_width * vector_bytes > max(flat_bytes, window_bytes):
        window_width = window_bytes // vector_bytes
    widest_tile = min(power_of_two(window_width), WARP)
    # Where columns are few, long and odd in number, taking one at a time leaves no thread idle.
    few_long_columns = job.slices.inner < 24 and vector_bytes < 16 and steps > 256
    tile_width = 1 if few_long_columns else widest_tile

    threads_per_slice = power_of_two(ceil_div(steps, items))
    if job.along_rows:
        threads_per_slice = max(threads_per_slice, _threads_against_conflicts(steps, vector_bytes))

    slices_fit = steps * window_width <= 1.25 * vectors_per_window + threads
    if threads_per_slice <= threads and slices_fit:
        # A window holds whole slices, and its block takes as many turns as fill the window.
        per_turn = threads // threads_per_slice
        tile_width = min(tile_width, per_turn)
        parts = 1
        turns = max(ceil_div(window_width, per_turn), vectors_per_window // (per_turn * steps))
    else:
        # A window holds one part of its slices.
        if job.itemsize > 2 and 4 * window_width >= 3 * widest_tile:
            tile_width = widest_tile  # Parts meet at every turn, which costs more than idling does.
        threads_per_slice = threads // tile_width
        span = max(min(threads_per_slice * items, vectors_per_window // window_width), 1)
        parts = ceil_div(steps, span)
        if which_pass != "ONLY":
            # Parts that meet only in memory may have several tiles to a block. Each thread then
            # takes all the items that it can hold, for a turn costs as much as a dozen do.
            threads_per_slice = power_of_two(ceil_div(span, items))
        turns = ceil_div(window_width, threads // threads_per_slice)

    chosen = Staging(
        vector, tile_width, threads_per_slice, threads, parts, turns, stages, which_pass
    )
    if elements > 2 and not resident_blocks(job, chosen):
        halved = size._replace(elements=elements // 2)
        return arrange(job, which_pass, halved, window_bytes, flat_bytes)
    return chosen


def _threads_against_conflicts(steps: int, vector_bytes: int) -> int:
    """Return the fewest threads for a row, so that rows seldom meet in a bank of shared memory.

    The banks repeat every 128 bytes. The larger the power of two in a row's bytes, the more rows
    start in the same bank, and the fewer of them a warp should read at once.
    """
    rows_per_bank = math.gcd(steps * vector_bytes, 128) // max(vector_bytes, 4)
    divides_the_row = steps & -steps  # This is the largest power of two that does.
    return min(rows_per_bank // 2, divides_the_row)
