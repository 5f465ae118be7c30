"""The rules by which slices are shared out among threads, from the shape and the device's limits.

Their terms are those of kernels/common/tile.cuh:

    slice    The elements that are reduced together: a row, or a column.
    vector   The adjacent elements that one load moves.
    step     A place along a slice: a vector of a row, or an element of a column.
    item     A vector that a thread keeps in its registers.
    tile     The slices that a group of threads holds: one row, or some adjacent columns.
    part     The steps of a slice that one block holds, where several blocks share the slice.

They tell four kinds of slices apart:

    scattered   Direct loads would waste much of each cache line: see staging.py.
    short       A block holds one or more whole slices in its registers: see direct.py.
    long        A larger block, a cluster or more holds one slice. `choices` ranks the ways.
    too long    Not even the whole chip has the registers: see staging.py.

No rule names a shape. Each covers a region, and its threshold is where the winner changed in races
of benchmarks/plans.py on an H100.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from gpukit.device.interface import Limits
from gpukit.device.kernel import ceil_div, next_power_of_two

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
        full_items = length == next_power_of_two(length) <= 16 * self.block_sizes[0]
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


def widest_vector(itemsize: int, alignment: int, length: int) -> int:
    """Return the most elements that one aligned access can move, in runs of ``length``."""
    return math.gcd(max(alignment // itemsize, 1), length)


def blocks_that_fit(limits: Limits, threads: int, registers: int) -> int:
    """Return how many blocks fit on one multiprocessor, if each thread needs these registers."""
    granted = ceil_div(registers, 8) * 8  # A thread is handed its registers eight at a time.
    by_registers = limits.registers // (threads * granted)
    by_threads = limits.resident_threads // threads
    return min(by_registers, by_threads, 16)
