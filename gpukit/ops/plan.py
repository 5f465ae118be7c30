"""Choosing how slices meet threads, from the shape and the device's limits alone.

The names are those of kernels/common/tile.cuh and slices.cuh. Every rule here covers a region of
shapes, and was set by timing its alternatives on an H100.
"""

import math
from typing import NamedTuple

from gpukit.device.seam import Limits

WARP = 32
VECTOR_BYTES = 16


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


class Plan(NamedTuple):
    vector: int
    ragged: bool
    lanes: int
    team: int
    items: int
    threads: int
    resident: int
    parts: int  # blocks that share a slice
    span: int  # steps in a part
    twice: bool  # whether the parts meet through memory, in two launches, or in a cluster
    tiles: int

    @property
    def cluster(self) -> int:
        return 1 if self.twice else self.parts

    @property
    def blocks(self) -> int:
        return ceil_div(self.tiles, self.threads // (self.team * self.lanes)) * self.parts


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The smallest that is at least ``n``."""
    return 1 << max(n - 1, 0).bit_length()


def widest_vector(itemsize: int, alignment: int, length: int) -> int:
    """The most elements that one aligned access can move, in runs of ``length``."""
    return math.gcd(max(alignment // itemsize, 1), length)


def steps_of(job: Job, vector: int) -> int:
    return job.slices.length if job.slices.inner > 1 else job.slices.length // vector


def arrange(
    job: Job, limits: Limits, vector: int, lanes: int, team: int, threads: int, parts: int
) -> Plan:
    """The plan that reads once with these choices."""
    outer, length, inner = job.slices
    span = ceil_div(steps_of(job, vector), parts)
    if parts > 1 and inner == 1:
        span = ceil_div(span, 8) * 8  # parts begin on a cache line, if their row does
    items = ceil_div(span, team)
    held = job.inputs * items * ceil_div(vector * job.itemsize, 4)
    working = (28 if inner == 1 else 28 + 2 * vector) * (2 if job.itemsize == 8 else 1)
    fit = limits.registers // (threads * ceil_div(held + working, 8) * 8)
    resident = max(1, min(fit, limits.resident_threads // threads, 16))
    tiles = outer * ceil_div(inner, lanes * vector) if inner > 1 else outer
    ragged = inner == 1 and length % vector != 0
    return Plan(vector, ragged, lanes, team, items, threads, resident, parts, span, False, tiles)


def plan(job: Job, limits: Limits) -> Plan:
    outer, length, inner = job.slices
    widest = max(job.alignment // job.itemsize, 1)
    if inner > 1:
        vector = math.gcd(widest, inner)
        lanes = min(power_of_two(inner // vector), 128 // (vector * job.itemsize), WARP)
    else:
        # A ragged row needs a thread for each element outside its whole vectors.
        vector, lanes = widest if length >= 128 * widest else math.gcd(widest, length), 1
    steps = steps_of(job, vector)
    tiles = outer * ceil_div(inner, lanes * vector) if inner > 1 else outer

    block = job.block_size or min(256, limits.threads)
    largest = job.block_size or min(512, limits.threads)
    items = 8 // job.inputs
    while items > 1 and tiles * lanes * steps < items * limits.multiprocessors * 512:
        items //= 2
    team = power_of_two(ceil_div(steps, items))
    if inner == 1 and length % vector:
        team = max(team, 2 * vector)
    if team * lanes <= block:
        return arrange(job, limits, vector, lanes, team, block, 1)
    for threads in (block, largest):
        team = max(threads // lanes, 1)
        parts = min(power_of_two(ceil_div(steps, team * items)), limits.cluster, team)
        most = (10 if threads < largest else 20) // job.inputs
        if ceil_div(steps, parts * team) <= most:
            return arrange(job, limits, vector, lanes, team, threads, parts)

    team, items = max(block // lanes, 1), 8 // job.inputs
    turns = ceil_div(steps, team * items)
    parts = min(turns, ceil_div(8 * limits.multiprocessors, tiles))
    span = ceil_div(turns, parts) * team * items
    one_turn = arrange(job, limits, vector, lanes, team, block, turns)
    return one_turn._replace(
        items=items,
        resident=max(one_turn.resident * 3 // 4, 1),
        parts=ceil_div(steps, span),
        span=span,
        twice=True,
    )
