"""How a sequence's tags meet threads. The names are those of kernels/crf/chain.cuh."""

import functools
from typing import NamedTuple

from gpukit.device.interface import Limits
from gpukit.device.kernel import WARP, ceil_div, power_of_two

# A block needs about as long for the exponentials of this many pairs as a cluster does to meet.
PAIRS_TO_A_BLOCK = 128 * 128


class Plan(NamedTuple):
    cluster: int
    own: int
    split: int
    threads: int
    held: int
    on_chip: bool
    shared_bytes: int
    holds_pairs: bool  # whether the gradient of the transitions fits in registers too


@functools.lru_cache(maxsize=1024)
def plan(tags: int, batch: int, itemsize: int, limits: Limits) -> Plan:
    """The smallest cluster that holds the transitions, or a larger one if it would else be idle."""
    idle = power_of_two(limits.multiprocessors // max(batch, 1) + 1) // 2
    least = max(min(power_of_two(ceil_div(tags**2, PAIRS_TO_A_BLOCK)), idle, limits.cluster), 1)
    sizes = [size for size in (1, 2, 4, 8, 16) if least <= size <= limits.cluster]
    plans = [arrange(tags, batch, itemsize, size, limits) for size in sizes]
    return next((each for each in plans if each.on_chip), plans[0])


def arrange(tags: int, batch: int, itemsize: int, cluster: int, limits: Limits) -> Plan:
    """A step waits for its slowest thread, so few sequences get more threads than many do."""
    own = tags if cluster == 1 else ceil_div(tags, 4 * cluster) * 4
    split = min(
        power_of_two(ceil_div(tags, 16 if batch <= 2 * limits.multiprocessors else 32)), WARP
    )
    while split > 1 and own * split > min(512, limits.threads):
        split //= 2
    threads = ceil_div(own * split, WARP) * WARP
    terms = ceil_div(tags, 4 * split) * 4
    spare = min(limits.registers // threads, 192) - 48  # registers, beside those to work in
    held = min(terms, max(min(spare, 96) // itemsize, 1) * 4)
    shared = (terms - held) * threads * itemsize
    vectors = 4 * max(terms * split, own * cluster) * itemsize + 64
    on_chip = threads <= limits.threads and shared + vectors <= limits.shared_bytes
    holds_pairs = on_chip and cluster == 1 and terms * itemsize // 2 <= spare and not shared
    return Plan(cluster, own, split, threads, held, on_chip, shared * on_chip, holds_pairs)
