"""Planning for an array that goes through shared memory, where a launch cuts it into windows.

This is the host's side of kernels/common/window.cuh. Its other terms are those of reduction.py.
"""

import math
from typing import NamedTuple

from gpukit.device.kernel import WARP, ceil_div, next_power_of_two
from gpukit.ops.planners.reduction import (
    CACHE_LINE_BYTES,
    ReductionJob,
    WindowSize,
    blocks_that_fit,
)

MAX_REGISTERS = 255  # No thread can have more.
RESERVED_SHARED_BYTES = 16 * 1024  # These are left for the kernel's reductions.


class StagedPlan(NamedTuple):
    """A staging gives the sizes of one launch of kernels/common/staged.cuh.

    The first four fields mean what they do in a ``DirectPlan``.
    """

    vector: int
    tile_width: int
    threads_per_slice: int
    threads: int
    parts: int = 1  # A slice is cut into this many.
    turns: int = 1  # A block works through a window in at most this many.
    stages: int = 1  # A block has buffers for this many windows. With several, it stays resident.
    which_pass: str = "ONLY"  # Slices that are read twice have passes FIRST, MERGE and SECOND.

    @property
    def cluster(self) -> int:
        return self.parts if self.which_pass == "ONLY" else 1


class Cut(NamedTuple):
    """This mirrors ``Cut`` in window.cuh, which explains the fields."""

    windows: int
    parts: int
    span: int
    longer_parts: int
    extent: int
    windows_across: int
    turns: int
    pitch: int
    buffer_size: int

    @property
    def flat(self) -> bool:
        """Say whether a window is one contiguous run of the array."""
        return not self.pitch


def panel_width(job: ReductionJob, vector: int) -> int:
    """Return the vectors that lie side by side in a (length, inner) panel. A row counts as 1."""
    return 1 if job.along_rows else job.slices.inner // vector


def cut_of(job: ReductionJob, staging: StagedPlan) -> Cut:
    outer, length, inner = job.slices
    wide = 16 // job.itemsize  # One copy moves this many elements.
    span, longer_parts = divmod(job.steps(staging.vector), staging.parts)
    steps = ceil_div(job.steps(staging.vector), staging.parts)  # The longest part has this many.

    # These three count rows, or vectors of columns.
    per_panel = panel_width(job, staging.vector)
    per_turn = staging.threads // staging.threads_per_slice
    per_window = staging.turns * per_turn

    if per_panel <= per_window:
        # A window is flat: it takes whole panels, or some steps of one.
        extent = min(per_window // per_panel, outer) if staging.parts == 1 else 1
        turns = ceil_div(extent * per_panel, per_turn)
        windows_across = 1
        windows = ceil_div(outer, extent)
        pitch = 0
        step_elements = staging.vector if job.along_rows else inner
        elements = (extent - 1) * length * inner + steps * step_elements
    else:
        # A window takes some columns of one panel, and the windows are about equally wide.
        fewest_across = ceil_div(per_panel, per_window)
        turns = ceil_div(per_panel, fewest_across * per_turn)
        extent = turns * per_turn * staging.vector
        windows_across = ceil_div(inner, extent)
        windows = outer * windows_across
        pitch = _pitch(job, extent)
        elements = steps * pitch

    # A window may start anywhere within its buffer's first 16 bytes.
    buffer_size = ceil_div(elements + wide - 1, wide) * wide
    return Cut(
        windows=windows,
        parts=staging.parts,
        span=span,
        longer_parts=longer_parts,
        extent=extent,
        windows_across=windows_across,
        turns=turns,
        pitch=pitch,
        buffer_size=buffer_size,
    )


def _pitch(job: ReductionJob, run_length: int) -> int:
    """Return the elements in shared memory from the start of one run to the start of the next."""
    inner = job.slices.inner
    wide = 16 // job.itemsize
    # Copies write whole vectors, so two runs must not share one, however they are misaligned.
    aligned = job.alignment == 16 and inner % wide == 0 and run_length % wide == 0
    least = run_length if aligned else run_length + wide - 1
    # Each run must be misaligned in shared memory just as it is in the array.
    return least + (inner - least) % wide


def items_of(job: ReductionJob, staging: StagedPlan) -> int:
    """Return the most vectors of each input that a thread holds at once."""
    return ceil_div(job.steps(staging.vector), staging.parts * staging.threads_per_slice)


def shared_bytes(job: ReductionJob, staging: StagedPlan) -> int:
    """Return the dynamic shared memory that a block needs."""
    if staging.which_pass == "MERGE":
        return 0
    buffer_bytes = cut_of(job, staging).buffer_size * job.itemsize
    input_bytes = staging.stages * job.inputs * buffer_bytes
    if staging.which_pass == "FIRST":
        return input_bytes
    with_output = input_bytes + buffer_bytes
    if not job.running_sums:
        return with_output
    # At the end, the block adds up its threads' running sums in the same memory.
    elements = staging.threads * items_of(job, staging) * staging.vector
    return max(with_output, elements * max(job.itemsize, 4))


def registers_of(job: ReductionJob, staging: StagedPlan) -> int:
    """Estimate the registers that a thread needs."""
    per_item = job.inputs * ceil_div(staging.vector * job.itemsize, 4)
    if staging.which_pass != "FIRST":
        per_sum = max(job.itemsize // 4, 1)
        per_item += job.running_sums * staging.vector * per_sum

    slices_per_thread = 1 if job.along_rows else staging.vector
    working = 30 + 2 * slices_per_thread  # These hold addresses, and each slice's statistics.
    if staging.stages > 1:
        working += 12  # These are for the loop over windows.
    if job.itemsize == 8:
        working = working * 3 // 2
    return ceil_div(items_of(job, staging) * per_item + working, 8) * 8


def resident_blocks(job: ReductionJob, staging: StagedPlan) -> int:
    """Return the blocks that a multiprocessor has registers for, or 0 if even one is too large."""
    registers = registers_of(job, staging)
    if registers > MAX_REGISTERS:
        return 0
    if shared_bytes(job, staging) > job.limits.shared_bytes - RESERVED_SHARED_BYTES:
        return 0
    return blocks_that_fit(job.limits, staging.threads, registers)


def plan(job: ReductionJob) -> list[StagedPlan]:
    """Return one launch if a slice fits in a block or a cluster, and else three that read twice."""
    _, usual, _ = job.block_sizes
    in_a_block = job.window_size("ONLY") or _size_for_one_read(job)
    in_a_cluster = in_a_block._replace(threads=usual)
    for size, most_parts in [(in_a_block, 1), (in_a_cluster, job.limits.cluster)]:
        chosen = arrange(job, "ONLY", size)
        parts = next_power_of_two(chosen.parts)
        if parts <= min(most_parts, chosen.threads_per_slice):
            return [chosen._replace(parts=parts)]
    return _plan_two_reads(job)


def _size_for_one_read(job: ReductionJob) -> WindowSize:
    """Narrow panels and short slices fill a window soon, and small windows keep more in flight."""
    small, usual, _ = job.block_sizes
    _, length, inner = job.slices
    if inner >= 128:
        return WindowSize(usual, elements=32)
    if job.along_rows or length <= 16:
        return WindowSize(small, elements=16)
    return WindowSize(small, elements=32)


def _plan_two_reads(job: ReductionJob) -> list[StagedPlan]:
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
    threads_per_slice = min(next_power_of_two(ceil_div(first.parts, 4)), large // first.tile_width)
    threads = max(threads_per_slice * first.tile_width, small)
    merge = first._replace(threads_per_slice=threads_per_slice, threads=threads, which_pass="MERGE")

    size = job.window_size("SECOND") or WindowSize(usual, elements)
    window_bytes = CACHE_LINE_BYTES if wide_loads else 4 * CACHE_LINE_BYTES
    second = arrange(job, "SECOND", size, window_bytes)
    return [first, merge, second]


def arrange(
    job: ReductionJob,
    which_pass: str,
    size: WindowSize,
    window_bytes: int = CACHE_LINE_BYTES,
    flat_bytes: int = 2 * CACHE_LINE_BYTES,
) -> StagedPlan:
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
    widest_tile = min(next_power_of_two(window_width), WARP)
    # Where columns are few, long and odd in number, taking one at a time leaves no thread idle.
    few_long_columns = job.slices.inner < 24 and vector_bytes < 16 and steps > 256
    tile_width = 1 if few_long_columns else widest_tile

    threads_per_slice = next_power_of_two(ceil_div(steps, items))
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
            threads_per_slice = next_power_of_two(ceil_div(span, items))
        turns = ceil_div(window_width, threads // threads_per_slice)

    chosen = StagedPlan(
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
