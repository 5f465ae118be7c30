"""The planner shares out slices among threads, from the shape and the device's limits alone.

Its terms are those of kernels/common/tile.cuh:

    slice    The elements that are reduced together: a row, or a column.
    vector   The adjacent elements that one load moves.
    step     A place along a slice: a vector of a row, or an element of a column.
    item     A vector that a thread keeps in its registers.
    tile     The slices that a group of threads holds: one row, or some adjacent columns.
    part     The steps of a slice that one block holds, where several blocks share the slice.

It tells four kinds of slices apart:

    scattered   Direct loads would waste much of each cache line: see staging.py.
    short       A block holds one or more whole slices in its registers.
    long        A larger block, a cluster or more holds one slice. `choices` ranks the ways.
    too long    Not even the whole chip has the registers: see staging.py.

No rule names a shape. Each covers a region, and its threshold is where the winner changed in races
of benchmarks/plans.py on an H100.

Take softmax over 4,096 float32 rows of 131,072 on an H100. A 16-byte vector has 4 elements, so a
row is 32,768 steps. At the usual 8 items to a thread it would need 4,096 threads, more than a
block has: the row is long. No choice of one block holds it, and with 16 MB for each multiprocessor
the job is bound by bandwidth, so "cluster, most items" is next. 256 threads of up to 20 items hold
5,120 steps, which makes 7 parts, rounded up to a cluster of 8. Each thread gets 16 items: 64
registers, and 28 to work in. So 2 blocks fit on a multiprocessor, and one loads while the other
reduces. Each also prefetches its part of the row eight further on, which is 4 MB ahead.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from gpukit.device.interface import Limits
from gpukit.device.kernel import WARP, ceil_div, power_of_two

SECTOR_BYTES = 32  # Memory moves no less than this.
CACHE_LINE_BYTES = 128

# A job's size is measured in the bytes of one input that fall to each multiprocessor.
# Under this size, a job does nothing but wait for its first load.
LATENCY_BOUND_BYTES = 2**13
# Under this size, it is one wave of blocks, so nothing hides the waits of a cluster.
ONE_WAVE_BYTES = 2**18
# Under this size, it is two waves, and more blocks with less work each shorten the last.
TWO_WAVES_BYTES = 2**19
# From this size on, its start and its end no longer show, and only the rate counts.
BANDWIDTH_BOUND_BYTES = 2**20

# Prefetching runs this share of the L2 cache ahead. Half as much hides less of the wait, and with
# twice as much, lines are evicted before they are used.
PREFETCHED_SHARE = 1 / 12


class Slices(NamedTuple):
    """An array is seen as (outer, length, inner), and reduced along ``length``."""

    outer: int
    length: int
    inner: int = 1


class Choice(NamedTuple):
    """A choice is one way to hold a long slice."""

    name: str
    threads: int  # A block has this many.
    most_items: int  # A thread holds no more than this many.
    most_parts: int  # No more than this many blocks share a slice.
    applies: bool = True
    spread: bool = False  # If true, those blocks are anywhere on the chip, and form no cluster.


class WindowSize(NamedTuple):
    """These sizes decide how much of an array a staged block takes at once: see staging.py."""

    threads: int
    elements: int  # A thread takes about this many, counted as 4 bytes each.
    stages: int = 1  # A block has buffers for this many windows.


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


@dataclass(frozen=True)
class ReductionJob:
    """A job is an array to plan for. Its methods are rules that an operation may override.

    layernorm.py has examples.
    """

    slices: Slices
    itemsize: int
    alignment: int  # Every array's address is a multiple of this many bytes.
    inputs: int  # This many arrays are held in registers.
    limits: Limits
    block_size: int | None = None  # The caller may insist on this many threads in a block.
    # A thread keeps this many sums for each of its elements, from one slice to the next.
    running_sums: ClassVar[int] = 0

    @property
    def along_rows(self) -> bool:
        return self.slices.inner == 1

    @property
    def bytes_per_multiprocessor(self) -> float:
        return math.prod(self.slices) * self.itemsize / self.limits.multiprocessors

    @property
    def rounds_sizes(self) -> bool:
        """Say whether sizes are rounded up, so that nearby lengths share a compiled kernel."""
        return False

    @property
    def block_sizes(self) -> list[int]:
        """Return the threads in a small, a usual and a large block."""
        return [self.block_size or min(size, self.limits.threads) for size in (128, 256, 512)]

    @property
    def even_vector(self) -> int:
        """Return the elements in the widest vector that leaves none over."""
        contiguous = self.slices.length if self.along_rows else self.slices.inner
        return widest_vector(self.itemsize, self.alignment, contiguous)

    @property
    def vector(self) -> int:
        """Return the elements in a vector.

        A row may take vectors of 16 bytes that leave elements over at its ragged ends. Only a row
        of 128 vectors or more repays the handling of those.
        """
        widest = 16 // self.itemsize
        if self.along_rows and self.alignment == 16 and self.slices.length >= 128 * widest:
            return widest
        return self.even_vector

    @property
    def vector_bytes(self) -> int:
        return self.vector * self.itemsize

    @property
    def ragged(self) -> bool:
        return self.along_rows and self.slices.length % self.vector != 0

    def steps(self, vector: int) -> int:
        """Return the steps along a slice, if a vector has this many elements."""
        length = self.slices.length
        if not self.along_rows:
            return length
        if length % vector:
            # A ragged row leaves up to two vectors' worth of edge elements, to be held singly.
            return length // vector - 1
        return length // vector

    def tiles(self, tile_width: int) -> int:
        """Return the number of tiles in the array, if each is this many vectors wide."""
        return self.slices.outer * ceil_div(self.slices.inner, tile_width * self.vector)

    def scattered(self) -> bool:
        """Say whether direct loads would waste much of each cache line.

        They do where a row, or the width of a (length, inner) panel, is only a line or two, which
        narrow or idle loads would cut up.
        """
        _, length, inner = self.slices
        if self.along_rows:
            row_bytes = length * self.itemsize
            if self.vector_bytes < 16:
                return row_bytes <= 192
            return SECTOR_BYTES < row_bytes <= CACHE_LINE_BYTES
        narrow_loads = self.vector_bytes < min(16, inner * self.itemsize)
        thin_panels = inner * self.itemsize <= 2 * CACHE_LINE_BYTES
        short_columns = self.itemsize == 2 and length <= 16
        return narrow_loads and (thin_panels or short_columns)

    def item_counts(self) -> tuple[int, int]:
        """Return the usual and the largest number of vectors that a thread holds of each input."""
        if self.vector_bytes == 2 and self.inputs == 2 and self.along_rows:
            return 16, 32  # With fewer, too few bytes would be in flight.
        if self.vector_bytes == 16:
            usual, most = 8, 20  # These take 32 and 80 registers.
        else:
            usual, most = 12, 32
        if self.vector == 8 and not self.along_rows:
            usual = most  # Threads that share a vector of columns pay a shuffle for each of the 8.
        # Halves are twice the arithmetic for their bytes, so a full 8 items are better shared.
        length = self.slices.length
        full_items = length == power_of_two(length) <= 16 * self.block_sizes[0]
        if self.vector == 8 and self.along_rows and self.inputs == 1 and full_items:
            usual = 4
        return usual // self.inputs, most // self.inputs

    def fewest_items(self) -> int:
        """Return the fewest items for a thread of a short row. With one load, it would idle."""
        return 2

    def shortest_run(self) -> int:
        """Return the bytes that a row's threads should read at once, if it is long enough."""
        return CACHE_LINE_BYTES

    def data_registers(self, items: int, blocks: int, cluster: int) -> int:
        """Return the registers that one thread's data takes."""
        return self.inputs * items * ceil_div(self.vector_bytes, 4)

    def choices(self) -> list[Choice]:
        """Return the ways to hold a long slice, best first.

        A cluster's blocks wait for each other, so one block is tried first. Small blocks hide each
        other's waits best, and large ones cut a slice into the fewest parts.
        """
        small, usual, large = self.block_sizes
        items, most = self.item_counts()
        size = self.bytes_per_multiprocessor
        one_wave = size < ONE_WAVE_BYTES
        bandwidth_bound = size >= BANDWIDTH_BOUND_BYTES

        ragged_rows = self.ragged and self.itemsize < 8
        many_even_rows = self.along_rows and not one_wave and not ragged_rows
        few_rows = self.along_rows and size < TWO_WAVES_BYTES
        very_few_rows = self.along_rows and size < LATENCY_BOUND_BYTES and not self.block_size
        narrow_columns = not self.along_rows and self.vector_bytes < 16
        most_items_pay = one_wave or not ragged_rows or self.inputs == 2
        narrow_rows = many_even_rows and self.vector_bytes < 8
        rows_of_halves = many_even_rows and self.itemsize == 2

        may_spread = self.limits.cooperative and self.vector_bytes == 16 and not self.block_size
        # Spread blocks each read every other's statistics, and a tile of columns has many.
        if self.along_rows:
            spread = Choice("whole chip", usual, 2 * most // 3, 1024, spread=True)
        else:
            spread = Choice("whole chip", usual, most, 66, spread=True)

        return [
            Choice("cluster, few items", usual, items // 2, 16, very_few_rows),
            Choice("small block of halves", small, 2 * most // 3, 1, rows_of_halves),
            Choice("usual block", usual, items, 1),
            Choice("large block", large, items, 1, one_wave or narrow_columns),
            Choice("usual block, most items", usual, most, 1, most_items_pay),
            Choice("small blocks of narrow loads", small, most, 16, narrow_rows),
            Choice("small blocks", small, most, 8, many_even_rows and not bandwidth_bound),
            Choice("cluster, half the most items", usual, most // 2, 8, ragged_rows or few_rows),
            Choice("cluster, most items", usual, most, 16, not narrow_columns),
            spread._replace(applies=may_spread and bandwidth_bound),
            Choice("largest cluster", large, most, 16),
            spread._replace(applies=may_spread and self.along_rows),
        ]

    def prefetches(self, threads_per_slice: int, cluster: int) -> bool:
        """Say whether blocks ask for later blocks' tiles, as kernels/common/prefetch.cuh explains.

        That repays its instructions only for large tiles, and not for columns of narrow loads.
        """
        if self.inputs * self.bytes_per_multiprocessor < TWO_WAVES_BYTES:
            return False
        if self.along_rows:
            return threads_per_slice >= self.block_sizes[0]
        return cluster > 1 and self.vector_bytes >= 8

    def prefetch_distance(self, tile_width: int) -> int:
        """Return how many tiles lie between a block's own and the one that it prefetches."""
        slices = 1 if self.along_rows else tile_width * self.vector
        tile_bytes = self.inputs * slices * self.slices.length * self.itemsize
        return max(round(PREFETCHED_SHARE * self.limits.l2_bytes / tile_bytes), 1)

    def window_size(self, which_pass: str) -> WindowSize | None:
        """Return the size for this pass of a staged job, or None to leave it to staging.py."""
        return None


def plan(job: ReductionJob) -> DirectPlan | None:
    """Return the plan that loads straight into registers, or None if the array is to be staged."""
    # StagedPlan costs a barrier and a trip through shared memory, which a small job cannot repay.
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
        width = power_of_two(panel_width)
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
    threads = power_of_two(ceil_div(steps, items))
    if not job.along_rows:
        return threads

    with_work = power_of_two(steps) // job.fewest_items()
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
    parts = power_of_two(ceil_div(job.steps(job.vector), threads_per_slice * choice.most_items))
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
        items = power_of_two(items)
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


def widest_vector(itemsize: int, alignment: int, length: int) -> int:
    """Return the most elements that one aligned access can move, in runs of ``length``."""
    return math.gcd(max(alignment // itemsize, 1), length)


def blocks_that_fit(limits: Limits, threads: int, registers: int) -> int:
    """Return how many blocks fit on one multiprocessor, if each thread needs these registers."""
    granted = ceil_div(registers, 8) * 8  # A thread is handed its registers eight at a time.
    by_registers = limits.registers // (threads * granted)
    by_threads = limits.resident_threads // threads
    return min(by_registers, by_threads, 16)
