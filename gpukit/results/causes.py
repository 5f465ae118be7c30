"""A table of rules over hardware counters says why one contender is slower than another.

A rule looks at the slower and the faster, and if it applies gives the factor by which its cause
could slow a kernel, and a sentence. Causes that could account for the whole difference come first,
in the table's order, which puts the specific before their symptoms.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from gpukit.results.kernels import SECTOR_BYTES
from gpukit.results.statistics import readable

Counts = defaultdict[str, float]  # These are the counters, with times and launches added.
Found = tuple[float, str] | None  # A rule that applies gives a factor and a sentence.

UNITS = {
    "dram_pct": "DRAM",
    "l2_pct": "the L2 cache",
    "l1_pct": "L1 and shared memory",
    "atomics_pct": "one L2 slice's atomics",
    "tensor_pct": "the tensor cores",
    "float32_pct": "float32 arithmetic",
    "float64_pct": "float64 arithmetic",
    "special_pct": "exponentials and conversions",
    "issue_pct": "issuing instructions",
}
_STALLS = {
    "memory": "for loads to return",
    "memory_queue": "for room to queue a load or a store",
    "shared": "for shared memory",
    "shared_queue": "for room to queue a use of shared memory",
    "barrier": "at barriers",
    "arithmetic": "for an arithmetic unit",
    "dependency": "for the instruction before",
}
BUSY = 60  # A unit that is at this per cent of its peak is what bounds a kernel.


def bound(counts: Counts) -> str:
    """Say what holds one contender back."""
    outside = 1 - counts["kernel_us"] / counts["us"]
    if outside > 0.5:
        return (
            f"spends {outside:.0%} of its time outside its kernels: on launches, copies or the host"
        )
    unit = max(UNITS, key=counts.__getitem__)
    if counts[unit] >= BUSY:
        return f"is bound by {UNITS[unit]}, at {counts[unit]:.0f}% of the peak"
    stall = max(_STALLS, key=lambda name: counts[f"stall_{name}_pct"])
    return (
        f"keeps no unit over {math.ceil(counts[unit])}% busy, and its warps wait {_STALLS[stall]} "
        f"{counts[f'stall_{stall}_pct']:.0f}% of the time"
    )


def _ratio(a: float, b: float) -> float:
    if b:
        return a / b
    return math.inf if a else 1


def _launches(slow: Counts, fast: Counts) -> Found:
    launches = f"makes {slow['launches']:,.0f} launches against {fast['launches']:,.0f}"
    difference = slow["us"] - fast["us"]
    if slow["repeated_us"] >= difference / 2:
        return math.inf, (
            f"{launches}: it runs the same kernels {slow['repeated_launches']:,.0f} more times, "
            f"which takes {slow['repeated_us']:,.0f} µs, where the two differ by {difference:,.0f}"
        )
    idle = _idle_us(slow)
    # One launch has no gaps, so its idle time is only the timer's own.
    if slow["launches"] > 1 and idle - _idle_us(fast) >= difference / 2:
        idling = f"runs no kernel for {idle:,.0f} of its {slow['us']:,.0f} µs"
        return math.inf, f"{launches}, and {idling}"
    us_each = slow["kernel_us"] / slow["launches"]
    if slow["launches"] >= max(1.2 * fast["launches"], 8) and us_each < 5:
        return math.inf, f"{launches}, too short at {us_each:.1f} µs each to keep the GPU busy"
    return None


def _idle_us(counts: Counts) -> float:
    return counts["us"] - counts["kernel_us"]


def _spills(slow: Counts, fast: Counts) -> Found:
    sectors = _local_sectors(slow)
    share = _ratio(sectors, slow["load_sectors"] + slow["store_sectors"])
    if share < 0.25 or sectors < 2 * _local_sectors(fast):
        return None
    moved = f"{readable(sectors * SECTOR_BYTES / 1e6)} MB"
    sentence = f"spills: it moves {moved} through local memory, {share:.1f}× its global traffic"
    return 1 + share, sentence


def _local_sectors(counts: Counts) -> float:
    return counts["local_load_sectors"] + counts["local_store_sectors"]


def _atomics(slow: Counts, fast: Counts) -> Found:
    busy = slow["atomics_pct"]
    slow_time = busy * slow["kernel_us"]
    fast_time = fast["atomics_pct"] * fast["kernel_us"]
    if busy < 20 or slow_time < 2 * fast_time:
        return None
    sentence = f"has atomics that contend: they keep one L2 slice busy {busy:.0f}% of the time"
    return _ratio(slow_time, fast_time), sentence


def _tensor_cores(slow: Counts, fast: Counts) -> Found:
    busy = fast["tensor_pct"]
    if busy < 5 or slow["tensor_pct"] > 0.5:
        return None
    return math.inf, f"uses no tensor cores, where the other keeps them {busy:.0f}% busy"


def _parallelism(slow: Counts, fast: Counts) -> Found:
    filled = slow["threads_pct"]
    filled_by_fast = fast["threads_pct"]
    if filled > min(filled_by_fast / 1.5, 35) or max(slow[unit] for unit in UNITS) >= BUSY:
        return None
    return _ratio(filled_by_fast, filled), (
        f"runs too few threads at once: in {slow['blocks']:,.0f} blocks, they fill {filled:.2g}% "
        f"of the GPU's room for threads, against {filled_by_fast:.2g}%"
    )


def _bank_conflicts(slow: Counts, fast: Counts) -> Found:
    conflicts = slow["bank_conflicts"]
    accesses = slow["shared_accesses"]
    if conflicts < max(0.3 * accesses, 2 * fast["bank_conflicts"], 1) or slow["l1_pct"] < 25:
        return None
    ways = _ratio(accesses, max(accesses - conflicts, 0))
    share = min(_ratio(conflicts, accesses), 1)
    return ways, f"has bank conflicts, which are {share:.0%} of its use of shared memory"


def _coalescing(kind: str) -> Callable[[Counts, Counts], Found]:
    """Sectors per request grow with an access's width too, so the total must have grown as well."""

    def rule(slow: Counts, fast: Counts) -> Found:
        more = _ratio(slow[f"{kind}_sectors"], fast[f"{kind}_sectors"])
        per_request = slow[f"sectors_per_{kind}"]
        scattered = per_request > 1.4 * fast[f"sectors_per_{kind}"] or per_request > 17
        just_more_data = more < 1.4 * _ratio(_dram_bytes(slow), _dram_bytes(fast))
        if not 1.5 <= more < math.inf or not scattered or just_more_data:
            return None
        return more, (
            f"has uncoalesced {kind}s: a warp's {kind} touches {per_request:.3g} sectors of 32 "
            f"bytes, which comes to {more:.1f}× as many in all"
        )

    return rule


def _dram_bytes(counts: Counts) -> float:
    return counts["dram_read_bytes"] + counts["dram_write_bytes"]


def _traffic(slow: Counts, fast: Counts) -> Found:
    moved = _dram_bytes(slow)
    more = _ratio(moved, _dram_bytes(fast))
    if not 1.2 <= more < math.inf or slow["dram_pct"] < 20:
        return None
    sentence = f"moves {more:.1f}× as many bytes to and from DRAM"
    if moved > slow["nbytes"] > 0:
        sentence += f", and {moved / slow['nbytes']:.1f}× the bytes that it needs"
    return more, sentence


def _divergence(slow: Counts, fast: Counts) -> Found:
    fewer = _ratio(fast["active_threads"], slow["active_threads"])
    if not 1.35 <= fewer < math.inf or slow["instructions"] < 1.2 * fast["instructions"]:
        return None
    return fewer, (
        f"diverges: {slow['active_threads']:.0f} of a warp's 32 threads take part in an "
        f"instruction, against {fast['active_threads']:.0f}"
    )


def _instructions(slow: Counts, fast: Counts) -> Found:
    more = _ratio(slow["instructions"], fast["instructions"])
    if not 1.25 <= more < math.inf or slow["issue_pct"] < 30:
        return None
    return more, f"executes {more:.1f}× as many instructions"


def _barriers(slow: Counts, fast: Counts) -> Found:
    waits = slow["stall_barrier_pct"]
    fast_waits = fast["stall_barrier_pct"]
    if waits < max(fast_waits + 10, 1.5 * fast_waits):
        return None
    return _ratio(100 - fast_waits, 100 - waits), (
        f"has warps that wait at barriers {waits:.0f}% of the time, against {fast_waits:.0f}%"
    )


RULES = {
    "spills": _spills,
    "contended atomics": _atomics,
    "no tensor cores": _tensor_cores,
    "too few threads": _parallelism,
    "bank conflicts": _bank_conflicts,
    "uncoalesced loads": _coalescing("load"),
    "uncoalesced stores": _coalescing("store"),
    "extra traffic": _traffic,
    "divergence": _divergence,
    "more instructions": _instructions,
    "barriers": _barriers,
}


class Cause(NamedTuple):
    name: str
    factor: float
    sentence: str


def causes(slower: Counts, faster: Counts, counted: bool = True) -> list[Cause]:
    """Return the weightiest causes first. A factor near the whole difference accounts for it.

    A difference in launches shows in the kernels' durations, so it needs nothing ``counted``.
    """
    if launches := _launches(slower, faster):  # Counters cannot compare kernels so unlike.
        return [Cause("launches", *launches)]
    if not counted:
        return []
    found = [Cause(name, *hit) for name, rule in RULES.items() if (hit := rule(slower, faster))]
    enough = (slower["us"] / faster["us"]) ** 0.8
    return sorted(found, key=lambda cause: -min(cause.factor, enough))[:3]
