"""Choosing how the recurrence runs: by which group of blocks, or by a product for each step.

The names are those of kernels/lstm/group.cuh and weights.cuh, which explain them. Every way that
fits is given an estimate in microseconds on an H100, fitted to races of benchmarks/recurrence.py.
The estimates only rank the ways.
"""

import functools
import itertools
import operator
from typing import NamedTuple

from gpukit.device.interface import Limits
from gpukit.device.kernel import WARP, ceil_div

# Each plan is compiled, so a layer has only those that are best for these batches.
TYPICAL_BATCHES = (8, 32, 128, 512)
# A thread reads at most this many fragments from L2 at each step, since each is unrolled.
MAX_IN_GLOBAL = 32
# For each size of number, these are the costs of a step, of a fragment's arithmetic, of a round's
# adding up, of a fragment that comes from shared memory, and of exchanging a thousand numbers.
_ON_CHIP_US = {
    2: (0.42, 0.03, 0.087, 0.038, 0.1),
    4: (0.52, 0.015, 0.026, 0.049, 0.23),
    8: (0.9, 0.042, 0.047, 0.23, 0.49),
}
# These are the costs of two launches, of the wait for a product's depth, of its arithmetic, and
# of the pointwise work.
_PRODUCT_US = {2: (3.4, 1.8, 1.2, 0.9), 4: (3.8, 7.3, 15, 3.9), 8: (4.6, 4.5, 15, 2.9)}


class Layer(NamedTuple):
    hidden: int
    itemsize: int
    backward: bool
    limits: Limits


class LstmPlan(NamedTuple):
    """The sizes of a persistent kernel. Each becomes a #define of its name in capitals."""

    blocks: int
    cooperative: bool
    tensor_cores: bool
    threads: int
    units: int
    batch_tile: int
    vectors_per_pass: int  # This many vectors meet each weight when it is read.
    panels: int
    threads_per_panel: int
    rounds: int
    fragments: int
    in_registers: int
    in_global: int
    shared_bytes: int


def arrange(layer: Layer, blocks: int, cooperative: bool, threads: int) -> LstmPlan | None:
    """Plan a group of up to this many blocks, with as many sequences as have room."""
    hidden, itemsize, backward, limits = layer
    tensor_cores = limits.tensor_cores and itemsize == 2
    quad_bytes = 4 * max(itemsize, 4)
    units = ceil_div(hidden, 4 * blocks) * 4
    if cooperative:
        blocks = ceil_div(hidden, units)
    group_quads = blocks * units // 4
    # In a cluster, one buffer is filled by the other blocks while the second is read.
    buffers = 2 if blocks > 1 and not cooperative else 1
    panels, pieces = (group_quads, units) if backward else (units, group_quads)
    words = ceil_div(pieces, 2) if tensor_cores else pieces
    threads_per_panel = _threads_per_panel(panels, words, threads, tensor_cores, backward)
    rounds = ceil_div(panels * threads_per_panel, threads)
    fragments = ceil_div(words, threads_per_panel)
    # A fragment is four quads, so it takes as many registers as a quad has bytes.
    registers = 48 if threads > 256 else 128
    in_registers = min(rounds * fragments, registers // quad_bytes)
    in_memory = rounds * fragments - in_registers

    # Shared memory is counted in quads. Some are fixed, and the rest come with each sequence.
    fixed = 4 * in_memory * threads
    if cooperative and backward:
        fixed += threads
    pitch = fragments * threads_per_panel
    if tensor_cores and pitch % 8 == 0:
        pitch += 4
    if backward:
        per_sequence = pitch if cooperative else pitch + buffers * group_quads
    else:
        sums = threads_per_panel // 4 * (units + 1) if tensor_cores else units
        per_sequence = buffers * (pitch + sums)
    room = (limits.shared_bytes - 64) // quad_bytes - fixed
    most_sequences = threads // units

    # Weights go to global memory only if no larger group could hold more of them on chip.
    # float64 has no registers to spare for loads that take so long.
    in_global = 0
    if cooperative and 2 * blocks > limits.multiprocessors and itemsize < 8:
        in_global = max(ceil_div(min(most_sequences, 4) * per_sequence - room, 4 * threads), 0)
    freed = 4 * threads * in_global
    batch_tile = min(most_sequences, (room + freed) // per_sequence)
    if batch_tile < 1 or not in_registers or in_global > min(in_memory, MAX_IN_GLOBAL):
        return None
    return LstmPlan(
        blocks=blocks,
        cooperative=cooperative,
        tensor_cores=tensor_cores,
        threads=threads,
        units=units,
        batch_tile=batch_tile,
        vectors_per_pass=_vectors_per_pass(batch_tile, tensor_cores),
        panels=panels,
        threads_per_panel=threads_per_panel,
        rounds=rounds,
        fragments=fragments,
        in_registers=in_registers,
        in_global=in_global,
        shared_bytes=(fixed - freed + batch_tile * per_sequence) * quad_bytes,
    )


def _threads_per_panel(
    panels: int, words: int, threads: int, tensor_cores: bool, backward: bool
) -> int:
    """Choose how many threads share a panel that is ``words`` wide, for the least work in each."""
    if not tensor_cores:
        allowed = range(1, WARP + 1)
    elif backward:
        # Backward sends its sums straight on, so other warps cannot have parts of them.
        allowed = range(4, 5)
    else:
        allowed = range(4, threads // 8 + 1)

    def effort(sharing: int) -> float:
        # Each round ends with adding up among the threads that share a panel.
        rounds = ceil_div(panels * sharing, threads)
        return rounds * (ceil_div(words, sharing) + 0.3 + 0.2 * sharing.bit_length())

    return min((n for n in (1, 2, 4, 8, 16, 32, 64) if n in allowed), key=effort)


def _vectors_per_pass(batch_tile: int, tensor_cores: bool) -> int:
    if tensor_cores:
        return 16 if batch_tile > 8 else 8
    return next(count for count in (4, 2, 1) if count <= batch_tile)


def every_plan(layer: Layer) -> list[LstmPlan]:
    limits = layer.limits
    groups = [(size, False) for size in (1, 2, 4, 8, 16) if size <= limits.cluster]
    if limits.cooperative:
        sizes = (limits.multiprocessors // count for count in (1, 2, 3, 4, 6, 8, 12, 16))
        groups += [(size, True) for size in sizes if size > 1]
    block_sizes = (256, 512) if layer.itemsize == 2 else (256,)
    threads = sorted({min(size, limits.threads) for size in block_sizes})
    found = (arrange(layer, *group, size) for group, size in itertools.product(groups, threads))
    return list(dict.fromkeys(filter(None, found)))


def share_out(batch: int, most: int, groups: int) -> tuple[int, int]:
    """Return the sequences that a group takes at once, and how many times it does so."""
    waves = ceil_div(batch, most * groups)
    return ceil_div(batch, waves * groups), waves


def groups_that_fit(chosen: LstmPlan, limits: Limits) -> int:
    """Clusters cannot straddle the chip's sections, which leaves some multiprocessors out."""
    usable = limits.multiprocessors * (1 if chosen.cooperative or chosen.blocks <= 2 else 0.92)
    return max(int(usable // chosen.blocks), 1)


def step_us(layer: Layer, chosen: LstmPlan | None, batch: int) -> float:
    """Estimate the time of one step, by this plan or, without one, by a product."""
    if chosen is None:
        return _product_us(layer, batch)
    tile, waves = share_out(batch, chosen.batch_tile, groups_that_fit(chosen, layer.limits))
    vectors = ceil_div(tile, 8) if chosen.tensor_cores else tile
    passes = ceil_div(tile, chosen.vectors_per_pass)
    fragments = chosen.rounds * chosen.fragments
    size = chosen.threads / 256
    exchanged = tile * layer.hidden / 1000
    if chosen.cooperative and chosen.tensor_cores and layer.backward:
        exchanged *= 2  # Each block sends its own sums, which are twice as wide as halves.
    counts = (
        1,
        fragments * size * vectors,
        chosen.rounds * vectors,
        (fragments - chosen.in_registers) * size * passes,
        exchanged,
    )
    costs = _ON_CHIP_US[2 if chosen.tensor_cores else max(layer.itemsize, 4)]
    # Results go through L2, or to each block of a cluster. A larger block waits for more warps.
    if not chosen.cooperative:
        waits = 0.02 * chosen.blocks
    elif layer.backward:
        waits = 1.08
    else:
        waits = 0.7
    if size > 1:
        waits += 0.11
    waits += (1.5 if layer.backward else 0.2) * chosen.in_global * size * passes
    return waves * (waits + sum(map(operator.mul, counts, costs)))


def _product_us(layer: Layer, batch: int) -> float:
    """Estimate the time of a step that is one product by cuBLAS and one pointwise kernel."""
    hidden, itemsize, backward, limits = layer
    share = batch * 132 / limits.multiprocessors
    depth = 1 if itemsize == 2 else min(batch / 16, 1) ** 0.5
    arithmetic = share * hidden**2 / 1e8
    if itemsize == 2 and hidden % 8:
        # cuBLAS has only slow kernels for halves whose rows do not start on 16 bytes.
        depth *= 3
        arithmetic *= 5
    if backward:
        depth *= 2
    counts = (1, depth * hidden / 1e3, arithmetic, share * hidden / 1e5)
    weights = 4 * hidden**2 * itemsize
    from_dram = weights / 4e6 if itemsize > 2 and weights > 0.6 * limits.l2_bytes > 0 else 0
    return from_dram + sum(map(operator.mul, counts, _PRODUCT_US[itemsize]))


@functools.lru_cache(maxsize=256)
def _shortlist(layer: Layer) -> list[LstmPlan | None]:
    every = [None, *every_plan(layer)]
    return [min(every, key=lambda each: step_us(layer, each, n)) for n in TYPICAL_BATCHES]


@functools.lru_cache(maxsize=1024)
def plan(layer: Layer, batch: int) -> LstmPlan | None:
    """Return the quickest plan, or None where a product for each step is quicker."""
    return min([*_shortlist(layer), None], key=lambda each: step_us(layer, each, batch))
