"""How a sequence's tags meet threads. The names are those of kernels/crf/chain.cuh."""

import functools
from typing import NamedTuple

from gpukit.device.interface import Limits
from gpukit.device.kernel import WARP, ceil_div, next_power_of_two

# A block needs about as long for the exponentials of this many pairs as a cluster does to meet.
PAIRS_TO_A_BLOCK = 128 * 128


class CrfPlan(NamedTuple):
    """The sizes of a recurrence's kernel. Each becomes a #define of its name in capitals."""

    cluster: int
    tags_per_block: int
    threads_per_tag: int
    threads: int
    in_registers: int
    on_chip: bool
    shared_bytes: int
    holds_pairs: bool  # The gradient of the transitions fits in registers too.


@functools.lru_cache(maxsize=1024)
def plan(tags: int, batch: int, itemsize: int, limits: Limits) -> CrfPlan:
    """Take the smallest cluster that holds the transitions, or a larger one if the GPU has room."""
    idle = next_power_of_two(limits.multiprocessors // max(batch, 1) + 1) // 2
    least = max(
        min(next_power_of_two(ceil_div(tags**2, PAIRS_TO_A_BLOCK)), idle, limits.cluster), 1
    )
    sizes = [size for size in (1, 2, 4, 8, 16) if least <= size <= limits.cluster]
    plans = [arrange(tags, batch, itemsize, size, limits) for size in sizes]
    return next((each for each in plans if each.on_chip), plans[0])


def arrange(tags: int, batch: int, itemsize: int, cluster: int, limits: Limits) -> CrfPlan:
    """Return the plan for a cluster of this size."""
    tags_per_block = tags if cluster == 1 else ceil_div(tags, 4 * cluster) * 4
    # A step waits for its slowest thread, so few sequences get more threads than many do.
    terms_wanted = 16 if batch <= 2 * limits.multiprocessors else 32
    threads_per_tag = min(next_power_of_two(ceil_div(tags, terms_wanted)), WARP)
    while threads_per_tag > 1 and tags_per_block * threads_per_tag > min(512, limits.threads):
        threads_per_tag //= 2
    threads = ceil_div(tags_per_block * threads_per_tag, WARP) * WARP
    terms = ceil_div(tags, 4 * threads_per_tag) * 4
    spare = min(limits.registers // threads, 192) - 48  # A thread needs 48 registers to work in.
    in_registers = min(terms, max(min(spare, 96) // itemsize, 1) * 4)
    shared = (terms - in_registers) * threads * itemsize
    vectors = 4 * max(terms * threads_per_tag, tags_per_block * cluster) * itemsize + 64
    on_chip = threads <= limits.threads and shared + vectors <= limits.shared_bytes
    return CrfPlan(
        cluster=cluster,
        tags_per_block=tags_per_block,
        threads_per_tag=threads_per_tag,
        threads=threads,
        in_registers=in_registers,
        on_chip=on_chip,
        shared_bytes=shared if on_chip else 0,
        holds_pairs=on_chip and cluster == 1 and terms * itemsize // 2 <= spare and not shared,
    )
