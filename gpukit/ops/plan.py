"""Choosing how slices meet threads, from the shape and the device's limits alone.

The names are those of kernels/common/tile.cuh and slices.cuh. Every rule here covers a region of
shapes: none names a shape.
"""

import math
from typing import NamedTuple

from gpukit.device.seam import Limits

WARP = 32
SECTOR_BYTES, TILE_BYTES = 32, 128  # the narrowest and the usual width of a tile of columns
USUAL_ITEMS, MOST_ITEMS = 8, 20  # vectors in a thread's registers, over all inputs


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


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The smallest that is at least ``n``."""
    return 1 << max(n - 1, 0).bit_length()


def widest_vector(itemsize: int, alignment: int, length: int) -> int:
    """The most elements that one aligned access can move, in runs of ``length``."""
    return math.gcd(max(alignment // itemsize, 1), length)


def steps_of(job: Job, vector: int) -> int:
    """A ragged row leaves up to two vectors' worth of elements to be held singly."""
    _, length, inner = job.slices
    return length if inner > 1 else length // vector - (length % vector != 0)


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
    working = (28 if inner == 1 else 28 + 2 * vector) * (2 if job.itemsize == 8 else 1)
    fit = limits.registers // (threads * ceil_div(held + working, 8) * 8)
    resident = max(1, min(fit, limits.resident_threads // threads, 16))
    tiles, ragged = _tiles(job, vector, lanes), inner == 1 and length % vector != 0
    return Plan(vector, ragged, lanes, team, items, threads, resident, parts, span, tiles)


def plan(job: Job, limits: Limits) -> Plan | None:
    """A block for each slice if it fits, else a cluster. None where staging is better."""
    vector, lanes = _access(job)
    if vector * job.itemsize < 16:
        return None
    block, largest = (job.block_size or min(size, limits.threads) for size in (256, 512))
    steps, usual, most = steps_of(job, vector), USUAL_ITEMS // job.inputs, MOST_ITEMS // job.inputs

    # Memory serves longer runs better, so a large job's tiles are twice as wide if they stay short.
    large = _tiles(job, vector, lanes) >= 16 * limits.multiprocessors
    if large and steps <= 128 * usual and job.slices.inner >= 8 * lanes * vector and lanes < WARP:
        lanes *= 2 if limits.cluster >= 8 or steps <= 16 * usual else 1

    # A small job is over when its slowest thread is, so it is spread thin: first over
    # narrower tiles, down to one 32-byte sector, and then over fewer items to a thread.
    while lanes * vector * job.itemsize > SECTOR_BYTES and lanes > 1:
        if (
            _tiles(job, vector, lanes) >= limits.multiprocessors
            or steps * lanes > 2 * largest * usual
        ):
            break
        lanes //= 2
    items, work = usual, _tiles(job, vector, lanes) * lanes * steps
    while items > 2 and work < items * limits.multiprocessors * 512:
        items //= 2

    team = power_of_two(ceil_div(steps, items))
    if job.slices.inner == 1 and job.slices.length % vector:
        team = max(team, 2 * vector)  # a thread for each element outside the whole vectors
    if team * lanes <= block:
        if not job.block_size and team * lanes <= 128:
            block = min(block, 128)  # a block's warps start and end together, so small is nimble
        return arrange(job, limits, vector, lanes, team, block, 1)

    # Blocks that share a slice wait for each other, so as few as possible do.
    choices = [(block, usual, 1), (largest, usual, 1), (block, most, limits.cluster)]
    choices.append((largest, most, limits.cluster))
    # A second read costs more than a narrow tile does.
    for width in [
        n
        for n in (lanes, lanes // 2, lanes // 4)
        if n == lanes or n * vector * job.itemsize >= SECTOR_BYTES
    ]:
        for threads, allowed, cluster in choices:
            team = max(threads // width, 1)
            parts = power_of_two(ceil_div(steps, team * allowed))
            if parts <= min(cluster, team):
                return arrange(job, limits, vector, width, team, threads, parts)
    return None


def _access(job: Job) -> tuple[int, int]:
    """The elements in a vector, and the vectors side by side in a tile of columns."""
    _, length, inner = job.slices
    widest = max(job.alignment // job.itemsize, 1)
    if inner == 1:  # only a long row is worth the single elements at its ragged ends
        ragged = job.alignment == 16 and length >= 128 * widest and not job.sums
        return (widest if ragged else math.gcd(widest, length)), 1
    vector = math.gcd(widest, inner)
    return vector, min(power_of_two(inner // vector), TILE_BYTES // (vector * job.itemsize), WARP)


def _tiles(job: Job, vector: int, lanes: int) -> int:
    outer, _, inner = job.slices
    return outer * ceil_div(inner, lanes * vector) if inner > 1 else outer
