"""Choosing how slices meet threads, from the shape and the device's limits alone.

The names are those of kernels/common/tile.cuh and slices.cuh. Every rule here covers a region of
shapes: none names a shape.
"""

import math
from typing import NamedTuple

from gpukit.device.interface import Limits
from gpukit.device.kernel import WARP, ceil_div, power_of_two

SECTOR_BYTES, TILE_BYTES = 32, 128  # the narrowest and the usual width of a tile of columns
TINY_SHARE = 2**13  # bytes for each multiprocessor below which a job is nothing but waiting


class Slices(NamedTuple):
    """An array seen as (outer, length, inner), to be reduced along ``length``."""

    outer: int
    length: int
    inner: int = 1


class Job(NamedTuple):
    slices: Slices
    itemsize: int
    alignment: int  # in bytes, of every array's address
    inputs: int  # arrays that are held in registers
    block_size: int | None = None  # threads in a block, where the caller insists
    sums: int = 0  # running sums that are kept for each element
    weighted: bool = False  # whether every row is multiplied by the same weights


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
    tiles: int

    @property
    def blocks(self) -> int:
        return ceil_div(self.tiles, self.threads // (self.team * self.lanes)) * self.cluster


def widest_vector(itemsize: int, alignment: int, length: int) -> int:
    """The most elements that one aligned access can move, in runs of ``length``."""
    return math.gcd(max(alignment // itemsize, 1), length)


def steps_of(job: Job, vector: int) -> int:
    """A ragged row leaves up to two vectors' worth of elements to be held singly."""
    _, length, inner = job.slices
    return length if inner > 1 else length // vector - (length % vector != 0)


def blocks_that_fit(limits: Limits, threads: int, registers: int) -> int:
    """On one multiprocessor, which hands each thread its registers eight at a time."""
    by_registers = limits.registers // (threads * ceil_div(registers, 8) * 8)
    return min(by_registers, limits.resident_threads // threads, 16)


def arrange(
    job: Job, limits: Limits, vector: int, lanes: int, team: int, threads: int, parts: int
) -> Plan:
    """The plan that reads once with these choices."""
    _, length, inner = job.slices
    span = ceil_div(steps_of(job, vector), parts)
    if parts > 1 and inner == 1:
        span = ceil_div(span, 8) * 8  # parts begin on a cache line, if their row does
    items = ceil_div(span, team)
    held = job.inputs * items * ceil_div(vector * job.itemsize, 4)
    if job.sums:  # the next row, and the running sums
        held += held + job.sums * items * vector * max(job.itemsize // 4, 1)
    elif job.weighted and vector == 8 and length % 8 == 0:
        held = max(held, 8 * min(items, 4))  # so that four items' weights are loaded at once
    working = (28 if inner == 1 else 28 + 2 * vector) * (2 if job.itemsize == 8 else 1)
    resident = max(blocks_that_fit(limits, threads, held + working), 1)
    tiles, ragged = _tiles(job, vector, lanes), inner == 1 and length % vector != 0
    found = Plan(vector, ragged, lanes, team, items, threads, resident, parts, span, tiles)
    # A block with a multiprocessor to itself may take all its registers. Short of them, it would
    # load its weights in several rounds, and wait for memory in each.
    alone = job.weighted and parts == 1 and found.blocks <= limits.multiprocessors
    return found._replace(resident=1) if alone else found


def plan(job: Job, limits: Limits) -> Plan | None:
    """A block for each slice if it fits, else a cluster. None where staging is better."""
    vector, lanes = access(job, limits)
    (_, length, inner), width = job.slices, vector * job.itemsize
    if share_of(job, limits) >= (2**15 if width < 16 else 2**17) and _scattered(job, width):
        return None
    small, block, largest = block_sizes(job, limits)
    steps, (usual, most) = steps_of(job, vector), _items(job, vector)

    # Memory serves longer runs better, so a large job's tiles are twice as wide if they stay short.
    large = _tiles(job, vector, lanes) >= 16 * limits.multiprocessors
    if large and steps <= 16 * most and inner >= 8 * lanes * vector and lanes < WARP:
        lanes *= 2

    # A small job is over when its slowest thread is, so it is spread thin: first over
    # narrower tiles, down to one 32-byte sector, and then over fewer items to a thread.
    while lanes * width > SECTOR_BYTES and _tiles(job, vector, lanes) < limits.multiprocessors:
        if steps * lanes > 2 * largest * usual:
            break
        lanes //= 2
    items, work = usual, _tiles(job, vector, lanes) * lanes * steps
    while items > 3 and work < items * limits.multiprocessors * (128 if job.sums else 512):
        items //= 2

    team = power_of_two(ceil_div(steps, items))
    if inner == 1:  # a team reads whole cache lines, and has a thread for each single element
        fewest = 1 if width == 16 and job.weighted else 2  # items to a thread
        team = max(team, min(TILE_BYTES // width, power_of_two(steps) // fewest, 16))
        team = max(team, 2 * vector) if length % vector else team
    if team * lanes <= block:
        if not job.sums and team * lanes <= small:
            block = small  # a block's warps start and end together, so small is nimble
        return arrange(job, limits, vector, lanes, team, block, 1)

    # A second read costs more than a narrow tile does, unless its runs also straddle sectors.
    narrowest = min(lanes * width, SECTOR_BYTES if width == 16 else 2 * SECTOR_BYTES)
    for across in [n for n in (lanes, lanes // 2, lanes // 4) if n * width >= narrowest]:
        for threads, allowed, most_parts in _choices(job, limits, vector):
            team = max(threads // across, 1)
            parts = power_of_two(ceil_div(steps, team * allowed))
            if parts <= min(most_parts, limits.cluster, team):
                return arrange(job, limits, vector, across, team, threads, parts)
    return None


def _choices(job: Job, limits: Limits, vector: int) -> list[tuple[int, int, int]]:
    """For a long slice, best first: threads, their most items, and the most blocks in a cluster.

    The blocks of a cluster wait for each other, so it is as small as can be, unless the job is
    too brief for its slow end to be hidden. Small blocks hide each other's waits best.
    """
    (small, block, largest), (usual, most) = block_sizes(job, limits), _items(job, vector)
    rows, share, width = job.slices.inner == 1, share_of(job, limits), vector * job.itemsize
    narrow_columns, plain_rows = not rows and width < 16, rows and not job.sums
    ragged = rows and job.slices.length % vector and job.itemsize < 8
    brief = share < 2**18
    even_rows = plain_rows and not (brief or ragged)  # and enough of them to keep the GPU busy
    options = [
        (block, usual // 2, 16, plain_rows and share < TINY_SHARE and not job.block_size),
        (small, 2 * most // 3, 1, even_rows and job.itemsize == 2),
        (block, usual, 1, True),
        (largest, usual, 1, (job.itemsize < 8 if job.sums else brief) or narrow_columns),
        (block, most, 1, brief or not ragged or job.inputs == 2),
        (small, most, 16, even_rows and width < 8),
        (small, most, 8, even_rows and share < 2**20),
        (block, most // 2, 8, plain_rows and (share < 2**19 or ragged)),
        (block, most, 16, not narrow_columns),
        (largest, most, 16, not job.sums),
    ]
    return [choice[:3] for choice in options if choice[3]]


def block_sizes(job: Job, limits: Limits) -> list[int]:
    """The small, the usual and the largest."""
    return [job.block_size or min(size, limits.threads) for size in (128, 256, 512)]


def share_of(job: Job, limits: Limits) -> float:
    """The bytes of an input that fall to each multiprocessor."""
    return math.prod(job.slices) * job.itemsize / limits.multiprocessors


def _scattered(job: Job, width: int) -> bool:
    """Whether a warp that loads its slices directly would waste much of each cache line."""
    _, length, inner = job.slices
    if inner > 1:
        thin, short = inner * job.itemsize <= 2 * TILE_BYTES, job.itemsize == 2 and length <= 16
        return width < min(16, inner * job.itemsize) and (thin or short)
    if job.sums:
        return length <= (1024 if width == 2 else 12)
    row = length * job.itemsize
    if width < 16:
        return row <= 192
    return 32 < row <= 128 and not (job.weighted and row == power_of_two(row))


def _items(job: Job, vector: int) -> tuple[int, int]:
    """The usual and the most vectors of each input in a thread's registers."""
    if job.sums:
        usual = (8 if job.itemsize == 8 else 16) // vector
        return usual, 2 * usual
    usual, most = (8, 20) if vector * job.itemsize == 16 else (12, 32)
    if vector == 8 and job.slices.inner > 1:  # a team's reduction costs a shuffle for each column
        usual = most
    elif vector == 8 and job.weighted and job.slices.length % 8 == 0:  # the weights are widened too
        usual = 6
    elif vector * job.itemsize == 2 and job.inputs == 2 and job.slices.inner == 1:
        return 16, 32  # or too few bytes would be in flight
    return usual // job.inputs, most // job.inputs


def access(job: Job, limits: Limits) -> tuple[int, int]:
    """The elements in a vector, and the vectors side by side in a tile of columns."""
    _, length, inner = job.slices
    widest = max(job.alignment // job.itemsize, 1)
    if inner == 1:  # only a long row is worth the single elements at its ragged ends
        ragged = job.alignment == 16 and length >= 128 * widest and not job.sums
        if job.weighted and share_of(job, limits) < TINY_SHARE:
            ragged = False  # the code that lines up its weights takes longer to fetch than the row
        return (widest if ragged else math.gcd(widest, length)), 1
    vector = math.gcd(widest, inner)
    across, usual = power_of_two(inner // vector), TILE_BYTES // (vector * job.itemsize)
    # A panel a little wider than a tile is not cut into a full tile and a scrap.
    return vector, min(across if inner // vector < 2 * usual else usual, WARP)


def _tiles(job: Job, vector: int, lanes: int) -> int:
    outer, _, inner = job.slices
    return outer * ceil_div(inner, lanes * vector) if inner > 1 else outer
