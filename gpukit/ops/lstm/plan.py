"""Choosing how the recurrence runs: by which team of blocks, or by a product for each step.

The names are those of kernels/lstm/team.cuh and weights.cuh. Every way that fits is given an
estimate in microseconds on an H100, fitted to races of benchmarks/recurrence.py. The estimates
only rank the ways.
"""

import functools
import itertools
import operator
from typing import NamedTuple

from gpukit.device.interface import Limits
from gpukit.device.kernel import WARP, ceil_div

# Each plan is compiled, so a layer has only those that are best for these batches.
TYPICAL_BATCHES = (8, 32, 128, 512)
MOST_FAR = 32  # runs that a thread reads from L2 at each step; all are unrolled in its code
# By the bytes of a number, the cost of: a step, a run's arithmetic, a round's adding up, a run that
# comes from shared memory, and a thousand numbers of mail.
_ON_CHIP_US = {
    2: (0.42, 0.03, 0.087, 0.038, 0.1),
    4: (0.52, 0.015, 0.026, 0.049, 0.23),
    8: (0.9, 0.042, 0.047, 0.23, 0.49),
}
# Likewise: two launches, the wait for a product's depth, its arithmetic, and the pointwise work.
_PRODUCT_US = {2: (3.4, 1.8, 1.2, 0.9), 4: (3.8, 7.3, 15, 3.9), 8: (4.6, 4.5, 15, 2.9)}


class Layer(NamedTuple):
    hidden: int
    itemsize: int
    backward: bool
    limits: Limits


class Plan(NamedTuple):
    blocks: int
    spread: bool
    tensor: bool
    threads: int
    units: int
    batch: int
    at_once: int  # vectors that meet each weight when it is read
    groups: int
    split: int
    rounds: int
    runs: int
    held: int
    far: int
    shared_bytes: int


def arrange(layer: Layer, blocks: int, spread: bool, threads: int) -> Plan | None:
    """The plan for a team of up to this many blocks, with as many sequences as have room."""
    hidden, itemsize, backward, limits = layer
    tensor = limits.tensor_cores and itemsize == 2
    quad = 4 * max(itemsize, 4)
    units = ceil_div(hidden, 4 * blocks) * 4
    blocks = ceil_div(hidden, units) if spread else blocks
    whole = blocks * units // 4
    clustered = blocks > 1 and not spread
    groups, pieces = (whole, units) if backward else (units, whole)

    def shape(split: int) -> tuple[int, int]:
        return ceil_div(groups * split, threads), ceil_div(pieces, split * (1 + tensor))

    def effort(split: int) -> float:
        """Each round ends with adding up among the threads that share a group."""
        rounds, runs = shape(split)
        return rounds * (runs + 0.3 + 0.2 * split.bit_length())

    # Backward sends its sums straight on, so other warps cannot have parts of them.
    widest = WARP if not tensor else 4 if backward else threads // 8
    split = min((n for n in (1, 2, 4, 8, 16, 32, 64) if 4 * tensor <= n <= widest), key=effort)
    rounds, runs = shape(split)
    held = min(rounds * runs, (48 if threads > 256 else 128) // quad)  # a run is `quad` registers
    pitch = runs * split + 4 * (tensor and runs * split % 8 == 0)
    fixed = 4 * (rounds * runs - held) * threads + threads * (spread and backward)
    if backward:
        each = pitch + (0 if spread else (1 + clustered) * whole)
    else:
        each = (1 + clustered) * (pitch + (split // 4 * (units + 1) if tensor else units))
    room = (limits.shared_bytes - 64) // quad - fixed
    most = threads // units
    far = 0
    # No larger team could hold more. float64 has no registers for loads that take so long.
    if spread and 2 * blocks > limits.multiprocessors and itemsize < 8:
        far = max(ceil_div(min(most, 4) * each - room, 4 * threads), 0)
    batch = min(most, (room + 4 * threads * far) // each)
    fixed = fixed - 4 * threads * far
    if batch < 1 or not held or far > min(rounds * runs - held, MOST_FAR):
        return None
    at_once = (16 if batch > 8 else 8) if tensor else min(1 << batch.bit_length() - 1, 4)
    sizes = (groups, split, rounds, runs, held, far, (fixed + batch * each) * quad)
    return Plan(blocks, spread, tensor, threads, units, batch, at_once, *sizes)


def every_plan(layer: Layer) -> list[Plan]:
    limits = layer.limits
    teams = [(size, False) for size in (1, 2, 4, 8, 16) if size <= limits.cluster]
    if limits.cooperative:
        sizes = (limits.multiprocessors // count for count in (1, 2, 3, 4, 6, 8, 12, 16))
        teams += [(size, True) for size in sizes if size > 1]
    threads = {min(size, limits.threads) for size in (256, 512)[: 1 + (layer.itemsize == 2)]}
    found = (
        arrange(layer, *team, size) for team, size in itertools.product(teams, sorted(threads))
    )
    return list(dict.fromkeys(filter(None, found)))


def share_out(batch: int, most: int, teams: int) -> tuple[int, int]:
    """The sequences that a team takes at once, and how many times it does."""
    waves = ceil_div(batch, most * teams)
    return ceil_div(batch, waves * teams), waves


def teams_that_fit(chosen: Plan, limits: Limits) -> int:
    """Clusters cannot straddle the chip's sections, which leaves some multiprocessors out."""
    usable = limits.multiprocessors * (1 if chosen.spread or chosen.blocks <= 2 else 0.92)
    return max(int(usable // chosen.blocks), 1)


def step_us(layer: Layer, chosen: Plan | None, batch: int) -> float:
    if chosen is None:
        return _product_us(layer, batch)
    take, waves = share_out(batch, chosen.batch, teams_that_fit(chosen, layer.limits))
    vectors = ceil_div(take, 8 if chosen.tensor else 1)
    passes = ceil_div(take, chosen.at_once)
    runs = chosen.rounds * chosen.runs
    size = chosen.threads / 256
    # Backward, each block sends its own sums, which are twice as wide as halves.
    mail = take * layer.hidden / 1000 * (1 + (chosen.spread and chosen.tensor and layer.backward))
    counts = (
        1,
        runs * size * vectors,
        chosen.rounds * vectors,
        (runs - chosen.held) * size * passes,
        mail,
    )
    costs = _ON_CHIP_US[2 if chosen.tensor else max(layer.itemsize, 4)]
    # Mail goes through L2 or to each block of a cluster, and a larger block waits for more warps.
    waits = 0.7 + 0.38 * layer.backward if chosen.spread else 0.02 * chosen.blocks
    waits += 0.11 * (size > 1) + (1.5 if layer.backward else 0.2) * chosen.far * size * passes
    return waves * (waits + sum(map(operator.mul, counts, costs)))


def _product_us(layer: Layer, batch: int) -> float:
    """cuBLAS has only slow kernels for halves whose rows do not start on 16 bytes."""
    hidden, itemsize, backward, limits = layer
    odd = itemsize == 2 and hidden % 8 > 0
    share = batch * 132 / limits.multiprocessors
    depth = (3 if odd else 1) if itemsize == 2 else min(batch / 16, 1) ** 0.5
    counts = 1, depth * (1 + backward) * hidden / 1e3, (1 + 4 * odd) * share * hidden**2 / 1e8
    weights = 4 * hidden**2 * itemsize
    from_dram = weights / 4e6 if itemsize > 2 and weights > 0.6 * limits.l2_bytes > 0 else 0
    return from_dram + sum(
        map(operator.mul, (*counts, share * hidden / 1e5), _PRODUCT_US[itemsize])
    )


@functools.lru_cache(maxsize=256)
def _shortlist(layer: Layer) -> list[Plan | None]:
    every = [None, *every_plan(layer)]
    return [min(every, key=lambda each: step_us(layer, each, n)) for n in TYPICAL_BATCHES]


@functools.lru_cache(maxsize=1024)
def plan(layer: Layer, batch: int) -> Plan | None:
    """None where a product for each step is quickest."""
    return min([*_shortlist(layer), None], key=lambda each: step_us(layer, each, batch))
