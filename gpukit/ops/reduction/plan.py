"""Choosing how slices meet threads, from the shape and the device's limits alone.

The terms are those of kernels/common/tile.cuh. No rule names a shape: each covers a region, and
its threshold is where the winner changed in races of benchmarks/plans.py on an H100.

    scattered   Direct loads would waste much of each cache line: see staging.py.
    short       A block holds one or more whole slices in its registers.
    long        A larger block, a cluster or more holds one slice. `Job.choices` ranks the ways.
    too long    Not even the whole chip has the registers: see staging.py.

Take softmax over 4,096 float32 rows of 131,072 on an H100. A 16-byte vector has 4 elements, so a
row is 32,768 steps. At the usual 8 items to a thread its team would be 4,096 threads, more than a
block: the row is long. No choice of one block holds it, and with 16 MB for each multiprocessor the
job is steady, so "roomy cluster" is next. 256 threads of up to 20 items hold 5,120 steps, which
makes 7 parts, rounded up to a cluster of 8. Each thread gets 16 items: 64 registers, and 28 to work
in. So 2 blocks fit on a multiprocessor, and one loads while the other reduces.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from gpukit.device.interface import Limits
from gpukit.device.kernel import WARP, ceil_div, power_of_two

SECTOR_BYTES, TILE_BYTES = 32, 128  # what memory moves at the least, and a cache line

# A job's share is the bytes of an input that fall to each multiprocessor. Under each of these,
TINY = 2**13  # it is nothing but waiting for the first load;
BRIEF = 2**18  # it is one wave of blocks, so nothing hides the waits of a cluster;
MODEST = 2**19  # it is two waves, and more blocks with less each shorten the last;
STEADY = 2**20  # its start and end still show. Beyond, only the rate counts.


class Slices(NamedTuple):
    """An array seen as (outer, length, inner), to be reduced along ``length``."""

    outer: int
    length: int
    inner: int = 1


class Choice(NamedTuple):
    name: str
    threads: int
    items: int  # the most to a thread
    cluster: int  # the most blocks to a slice
    applies: bool = True
    spread: bool = False  # whether those blocks are anywhere on the chip, and no cluster


class Plan(NamedTuple):
    vector: int
    ragged: bool
    lanes: int
    team: int
    items: int
    threads: int
    resident: int
    cluster: int  # blocks that share a slice
    span: int  # steps in each one's part
    blocks: int
    spread: int = 0  # blocks that share a slice, where they are no cluster


@dataclass(frozen=True)
class Job:
    """An array to plan for, and the rules that an operation may override: see layernorm/jobs.py."""

    slices: Slices
    itemsize: int
    alignment: int  # in bytes, of every array's address
    inputs: int  # arrays that are held in registers
    limits: Limits
    block_size: int | None = None  # threads in a block, where the caller insists
    sums: ClassVar[int] = 0  # numbers that a thread keeps for each element, from slice to slice

    @property
    def rows(self) -> bool:
        return self.slices.inner == 1

    @property
    def share(self) -> float:
        return math.prod(self.slices) * self.itemsize / self.limits.multiprocessors

    @property
    def rounded(self) -> bool:
        """Whether its sizes are rounded up, so that lengths near its own can share its kernel."""
        return False

    @property
    def blocks(self) -> list[int]:
        """Threads in a small, a usual and a large one."""
        return [self.block_size or min(size, self.limits.threads) for size in (128, 256, 512)]

    @property
    def even_vector(self) -> int:
        """The most elements to a load that leave none over."""
        run = self.slices.length if self.rows else self.slices.inner
        return widest_vector(self.itemsize, self.alignment, run)

    @property
    def vector(self) -> int:
        """Only a row of 128 vectors is worth the single elements at its ragged ends."""
        widest = 16 // self.itemsize
        ragged = self.rows and self.alignment == 16 and self.slices.length >= 128 * widest
        return widest if ragged else self.even_vector

    @property
    def width(self) -> int:
        return self.vector * self.itemsize

    def steps(self, vector: int) -> int:
        """A ragged row leaves up to two vectors' worth of elements to be held singly."""
        length = self.slices.length
        return length // vector - (length % vector != 0) if self.rows else length

    def scattered(self) -> bool:
        """Slices, or panels of them, of a line or two that narrow or idle loads would cut up."""
        _, length, inner = self.slices
        if self.rows:
            row = length * self.itemsize
            return row <= 192 if self.width < 16 else SECTOR_BYTES < row <= TILE_BYTES
        thin, short = inner * self.itemsize <= 2 * TILE_BYTES, self.itemsize == 2 and length <= 16
        return self.width < min(16, inner * self.itemsize) and (thin or short)

    def items(self) -> tuple[int, int]:
        """The usual and the most vectors of each input to a thread: 32 and 80 registers if wide."""
        usual, most = (8, 20) if self.width == 16 else (12, 32)
        if self.vector == 8 and not self.rows:
            usual = most  # a team's reduction costs a shuffle for each of its columns
        elif self.width == 2 and self.inputs == 2 and self.rows:
            return 16, 32  # or too few bytes would be in flight
        return usual // self.inputs, most // self.inputs

    def fewest_items(self) -> int:
        """To a thread of a short row: with only one load in flight it would idle."""
        return 2

    def registers(self, items: int, blocks: int, cluster: int) -> int:
        """That a thread's data takes."""
        return self.inputs * items * ceil_div(self.width, 4)

    def choices(self) -> list[Choice]:
        """For a long slice, best first. A cluster's blocks wait for each other, so one block is
        tried first. Small blocks hide each other's waits best, and large ones make the fewest."""
        (small, usual, large), (items, most), share = self.blocks, self.items(), self.share
        narrow_columns, tiny = not self.rows and self.width < 16, self.rows and share < TINY
        ragged = self.rows and self.slices.length % self.vector != 0 and self.itemsize < 8
        even = self.rows and share >= BRIEF and not ragged
        chip = self.limits.cooperative and self.width == 16 and not self.block_size
        # Each block reads every other's statistics, and a tile of columns has many.
        group = (2 * most // 3, 1024) if self.rows else (most, 66)
        return [
            Choice("spread thin", usual, items // 2, 16, tiny and not self.block_size),
            Choice("small block of halves", small, 2 * most // 3, 1, even and self.itemsize == 2),
            Choice("usual block", usual, items, 1),
            Choice("large block", large, items, 1, share < BRIEF or narrow_columns),
            Choice("roomy block", usual, most, 1, share < BRIEF or not ragged or self.inputs == 2),
            Choice("small blocks of narrow loads", small, most, 16, even and self.width < 8),
            Choice("small blocks", small, most, 8, even and share < STEADY),
            Choice("light cluster", usual, most // 2, 8, ragged or (self.rows and share < MODEST)),
            Choice("roomy cluster", usual, most, 16, not narrow_columns),
            Choice("chip, in turns", usual, *group, chip and share >= STEADY, spread=True),
            Choice("largest cluster", large, most, 16),
            Choice("chip", usual, *group, chip and self.rows, spread=True),
        ]

    def window(self, step: str) -> tuple[int, int, int] | None:
        """Threads, elements to each and stages for a staged launch, if not those of staging.py."""
        return None


def plan(job: Job) -> Plan | None:
    """None where the array is to be staged."""
    # Staging costs a barrier and a trip through shared memory, which a small job cannot repay.
    if job.share >= (4 if job.width < 16 else 16) * TINY and job.scattered():
        return None
    (small, usual, _), lanes = job.blocks, _lanes(job)
    if (team := _team(job, lanes)) * lanes > usual:
        return _long(job, lanes)
    # A block's warps start and end together, so small is nimble. But each block has its own sums.
    return arrange(job, lanes, team, small if team * lanes <= small and not job.sums else usual, 1)


def _lanes(job: Job) -> int:
    """The vectors side by side in a tile of columns: a cache line's worth, as a rule."""
    if job.rows:
        return 1
    columns, line = job.slices.inner // job.vector, TILE_BYTES // job.width
    # A panel a little wider than a tile is not cut into a full tile and a scrap.
    lanes = min(power_of_two(columns) if columns < 2 * line else line, WARP)
    length, (usual, most), units = job.slices.length, job.items(), job.limits.multiprocessors
    # Memory serves longer runs better, so a large job's tiles are twice as wide if they stay short.
    large = _tiles(job, lanes) >= 16 * units and columns >= 8 * lanes
    lanes *= 2 if large and length <= 16 * most and lanes < WARP else 1
    # A small job's tiles shrink, down to a sector, until every multiprocessor has one.
    while lanes * job.width > SECTOR_BYTES and _tiles(job, lanes) < units:
        if length * lanes > 2 * job.blocks[-1] * usual:
            break  # a cluster will spread it anyway
        lanes //= 2
    return lanes


def _team(job: Job, lanes: int) -> int:
    """The threads to a slice, if one block were to hold it."""
    steps, (items, _) = job.steps(job.vector), job.items()
    # A small job is over when its slowest thread is, so threads get less until all have work.
    enough = job.limits.multiprocessors * (128 if job.sums else 512)
    while items > 3 and _tiles(job, lanes) * lanes * steps < items * enough:
        items //= 2
    team = power_of_two(ceil_div(steps, items))
    if not job.rows:
        return team
    whole_lines = min(TILE_BYTES // job.width, power_of_two(steps) // job.fewest_items(), 16)
    one_for_each_single = 2 * job.vector if job.slices.length % job.vector else 1
    return max(team, whole_lines, one_for_each_single)


def _long(job: Job, lanes: int) -> Plan | None:
    # A second read costs more than a narrow tile does, unless its runs also straddle sectors.
    narrowest = min(lanes * job.width, SECTOR_BYTES if job.width == 16 else 2 * SECTOR_BYTES)
    for across in [n for n in (lanes, lanes // 2, lanes // 4) if n * job.width >= narrowest]:
        for choice in job.choices():
            team = max(choice.threads // across, 1)
            parts = power_of_two(ceil_div(job.steps(job.vector), team * choice.items))
            if choice.applies and choice.spread:
                found = spread(job, across, choice.threads, choice.items)
                if found and found.spread <= choice.cluster and (job.rows or across == lanes):
                    return found
            elif choice.applies and parts <= min(choice.cluster, job.limits.cluster, team):
                return arrange(job, across, team, choice.threads, parts)
    return None


def arrange(job: Job, lanes: int, team: int, threads: int, parts: int) -> Plan:
    """The plan that reads once with these choices."""
    vector, span = job.vector, ceil_div(job.steps(job.vector), parts)
    if parts > 1 and job.rows:
        span = ceil_div(span, 8) * 8  # parts begin on a cache line, if their row does
    items, ragged = ceil_div(span, team), job.rows and job.slices.length % vector != 0
    items = power_of_two(items) if job.rounded else items
    blocks = ceil_div(_tiles(job, lanes), threads // (team * lanes)) * parts
    # Addresses and statistics, as the compiler was seen to need them. Each column has its own.
    working = (28 if job.rows else 28 + 2 * vector) * (2 if job.itemsize == 8 else 1)
    resident = blocks_that_fit(job.limits, threads, job.registers(items, blocks, parts) + working)
    return Plan(vector, ragged, lanes, team, items, threads, max(resident, 1), parts, span, blocks)


def spread(job: Job, lanes: int, threads: int, items: int) -> Plan | None:
    """Groups of blocks that share out the chip, each thread with up to this many items."""
    team, steps, tiles = threads // lanes, job.steps(job.vector), _tiles(job, lanes)
    fullest = arrange(job, lanes, team, threads, fewest := ceil_div(steps, team * items))
    room = fullest.resident * job.limits.multiprocessors
    if fewest > room:
        return None
    groups = ceil_div(tiles, ceil_div(tiles, room // fewest))
    chosen = arrange(job, lanes, team, threads, min(room // groups, 2 * fewest))
    return chosen._replace(
        cluster=1, resident=fullest.resident, spread=ceil_div(steps, chosen.span)
    )


def widest_vector(itemsize: int, alignment: int, length: int) -> int:
    """The most elements that one aligned access can move, in runs of ``length``."""
    return math.gcd(max(alignment // itemsize, 1), length)


def blocks_that_fit(limits: Limits, threads: int, registers: int) -> int:
    """On one multiprocessor, which hands each thread its registers eight at a time."""
    by_registers = limits.registers // (threads * ceil_div(registers, 8) * 8)
    return min(by_registers, limits.resident_threads // threads, 16)


def _tiles(job: Job, lanes: int) -> int:
    return job.slices.outer * ceil_div(job.slices.inner, lanes * job.vector)
