"""A table of rules over hardware counters says why one kernel is slower than its counterpart.

A rule looks at the slower and the faster. If it applies, it gives the microseconds of the slower's
time that its cause can explain, and a sentence. That time is mostly the product of three things:

    the kernel's time  ×  how far it waits on some unit  ×  the share of its work that is excess

So stores that are badly coalesced, but are a thousandth of the traffic, explain next to nothing.
The cause is the first rule that explains most of the difference: the table puts the specific before
their symptoms. A rule that needs a counter which was not read does not apply.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from gpukit.results.kernels import SECTOR_BYTES, KernelRun, combined, threads_pct
from gpukit.results.statistics import readable

Counts = dict[str, float]  # These are one kernel's counters, with its time and its launch added.
Found = tuple[float, str] | None  # A rule that applies gives its microseconds and a sentence.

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
BUSY = 60  # A unit that is at this per cent of its peak is what bounds a kernel.
ENOUGH = 0.5  # What explains this share of a difference accounts for it.
_MEMORY_STALLS = ("stall_memory_pct", "stall_memory_queue_pct")


def _counts(kernel: KernelRun) -> Counts:
    counts = combined([kernel]) | {
        "kernel_us": kernel.us,
        "blocks": math.prod(kernel.grid),
        "registers": kernel.registers,
        "shared_bytes": kernel.shared_bytes,
        "resident_blocks": kernel.resident_blocks or 0,
        "room_pct": kernel.room_pct or 0,
        f"limited by {kernel.limited_by}": 1,
    }
    return counts | {"threads_pct": threads_pct(counts)}


def ratio(a: float, b: float) -> float:
    if b:
        return a / b
    return math.inf if a else 1


# How far a kernel waits on each kind of unit, from 0 to 1.


def _on_memory(counts: Counts) -> float:
    share = 1 - shared_share_of_l1(counts)
    waits = sum(counts[stall] for stall in _MEMORY_STALLS)
    waits += share * counts["stall_shared_queue_pct"]
    busy = max(counts.get("dram_pct", 0), counts.get("l2_pct", 0), share * counts["l1_pct"])
    return min(max(busy, waits) / 100, 1)


def _on_shared(counts: Counts) -> float:
    share = shared_share_of_l1(counts)
    waits = counts["stall_shared_pct"] + share * counts["stall_shared_queue_pct"]
    return min(max(share * counts["l1_pct"], waits) / 100, 1)


def _on_issue(counts: Counts) -> float:
    return max(counts[f"{unit}_pct"] for unit in ("issue", "float32", "float64", "special")) / 100


def _is_waiting(counts: Counts) -> bool:
    """Say whether no unit is busy, so that more work in flight would make it faster."""
    return max(counts[unit] for unit in UNITS) < BUSY


def _sectors(counts: Counts) -> float:
    return counts["load_sectors"] + counts["store_sectors"] + _local_sectors(counts)


def _local_sectors(counts: Counts) -> float:
    return counts["local_load_sectors"] + counts["local_store_sectors"]


def shared_share_of_l1(counts: Counts) -> float:
    """L1 serves one access of shared memory, or four sectors, in a turn.

    So the queue for shared memory also fills when it is global accesses that hold L1 up.
    """
    return ratio(counts["shared_accesses"], counts["shared_accesses"] + _sectors(counts) / 4)


def dram_bytes(counts: Counts) -> float:
    return counts["dram_read_bytes"] + counts["dram_write_bytes"]


def _busy_us(counts: Counts, unit: str) -> float:
    return counts[unit] * counts["kernel_us"] / 100


def _saving(slow: Counts, factor: float) -> float:
    """Return the time that the slower would save if it were ``factor`` times as fast."""
    return slow["kernel_us"] * (1 - 1 / factor) if factor > 1 else 0


# The rules.


def _spills(slow: Counts, fast: Counts) -> Found:
    sectors = _local_sectors(slow)
    if sectors <= 2 * _local_sectors(fast):
        return None
    share = sectors / _sectors(slow)
    moved = f"{readable(sectors * SECTOR_BYTES / 1e6)} MB"
    return slow["kernel_us"] * _on_memory(slow) * share, (
        f"spills: it moves {moved} through local memory, which is {share:.0%} of its traffic"
    )


def _float64(slow: Counts, fast: Counts) -> Found:
    busy = slow["float64_pct"]
    if busy < 2 or _busy_us(slow, "float64_pct") < 4 * _busy_us(fast, "float64_pct"):
        return None
    # Converting to and from float64 costs more than its arithmetic on some GPUs.
    extra = [_busy_us(slow, u) - _busy_us(fast, u) for u in ("float64_pct", "special_pct")]
    return max(extra), f"computes in float64, whose units are busy {busy:.0f}% of the time"


def _atomics(slow: Counts, fast: Counts) -> Found:
    busy = slow["atomics_pct"]
    if busy < 20 or _busy_us(slow, "atomics_pct") < 2 * _busy_us(fast, "atomics_pct"):
        return None
    # The unit takes several cycles for atomics on one address, and is counted busy for one.
    return _saving(slow, ratio(_busy_us(slow, "atomics_pct"), _busy_us(fast, "atomics_pct"))), (
        f"has atomics that contend: they keep one L2 slice busy {busy:.0f}% of the time"
    )


def _shared_atomics(slow: Counts, fast: Counts) -> Found:
    turns = slow["shared_atomic_accesses"]
    share = min(ratio(turns, slow["shared_accesses"]), 1)
    if turns <= 2 * fast["shared_atomic_accesses"] or share < 0.3:
        return None
    # An atomic on a float is a loop, whose other instructions are then excess too.
    waiting = max(_on_shared(slow), _on_issue(slow))
    return waiting * _saving(slow, ratio(turns, fast["shared_atomic_accesses"])), (
        f"has atomics on shared memory, which are {share:.0%} of its use of that"
    )


def _tensor_cores(slow: Counts, fast: Counts) -> Found:
    busy = fast["tensor_pct"]
    if busy < 5 or slow["tensor_pct"] > 0.5:
        return None
    return slow["kernel_us"], f"uses no tensor cores, where the other keeps them {busy:.0f}% busy"


def _full_waves(counts: Counts) -> float:
    """Return the share of its waves that the longest kernel's blocks fill."""
    waves = ratio(counts["blocks"], counts["resident_blocks"])
    return waves / math.ceil(waves) if 1 < waves < math.inf else 1


def _last_wave(slow: Counts, fast: Counts) -> Found:
    if _full_waves(slow) > 0.85 or _filled(slow) > _filled(fast) / 1.1:
        return None
    blocks, room = slow["blocks"], slow["resident_blocks"]
    return _saving(slow, _full_waves(fast) / _full_waves(slow)), (
        f"ends in a wave that is nearly empty: the GPU holds {room:,.0f} of its {blocks:,.0f} "
        f"blocks at once, which leaves {blocks % room:,.0f} for the last"
    )


def _filled(counts: Counts) -> float:
    """Return how much of the room that its launch could fill it fills, over its whole time."""
    in_one_wave = min(ratio(counts["blocks"], counts["resident_blocks"]), 1)
    return min(ratio(counts["threads_pct"], counts["room_pct"] * in_one_wave), 1)


def _uneven(slow: Counts, fast: Counts) -> Found:
    busy = slow["multiprocessors_pct"]
    has_enough_blocks = slow["blocks"] >= slow["resident_blocks"] / 2 > 0
    if not has_enough_blocks or busy > min(fast["multiprocessors_pct"] / 1.15, 75):
        return None
    return _saving(slow, ratio(fast["multiprocessors_pct"], busy)), (
        f"has blocks of uneven length: a multiprocessor has work for only {busy:.0f}% of the time, "
        f"against {fast['multiprocessors_pct']:.0f}%"
    )


def _occupancy(limit: str) -> Callable[[Counts, Counts], Found]:
    """``limit`` is "registers", "shared memory", or "" for the grid and all else."""

    def rule(slow: Counts, fast: Counts) -> Found:
        filled, theirs = slow["threads_pct"], fast["threads_pct"]
        if filled > min(theirs / 1.3, 50) or not _is_waiting(slow):
            return None
        is_held_back = slow["blocks"] > slow["resident_blocks"] > 0 and slow["room_pct"] <= 50
        limits = [each for each in ("registers", "shared memory") if f"limited by {each}" in slow]
        if limit != (limits[0] if is_held_back and limits else ""):
            return None
        if limit:  # It must be something in which the two differ.
            size = "registers" if limit == "registers" else "shared_bytes"
            if slow[size] <= fast[size] or slow["room_pct"] >= fast["room_pct"]:
                return None
        why = {
            "registers": f"with {slow['registers']:.0f} registers each, ",
            "shared memory": f"with {slow['shared_bytes'] / 1024:.0f} kB shared in a block, ",
            "": f"in {slow['blocks']:,.0f} blocks, " * (slow["blocks"] < fast["blocks"]),
        }
        return _saving(slow, ratio(theirs, filled)), (
            f"runs too few threads at once: {why[limit]}they fill {filled:.2g}% of the GPU's "
            f"room for threads, against {theirs:.2g}%"
        )

    return rule


def _bank_conflicts(slow: Counts, fast: Counts) -> Found:
    conflicts = slow["bank_conflicts"]
    if conflicts <= 2 * fast["bank_conflicts"]:
        return None
    share = min(ratio(conflicts, slow["shared_accesses"]), 1)
    return slow["kernel_us"] * _on_shared(slow) * share, (
        f"has bank conflicts, which are {share:.0%} of its use of shared memory"
    )


def _excess(slow: Counts, fast: Counts, kind: str) -> tuple[float, float]:
    """Return the time of its excess loads or stores, and how many times the other's they are."""
    mine, theirs = slow[f"{kind}_sectors"], fast[f"{kind}_sectors"]
    share = ratio(max(mine - theirs, 0), _sectors(slow))
    return slow["kernel_us"] * _on_memory(slow) * share, ratio(mine, theirs)


def _is_scattered(slow: Counts, fast: Counts, kind: str) -> bool:
    per_request = slow[f"sectors_per_{kind}"]
    return per_request > max(1.4 * fast[f"sectors_per_{kind}"], 5) or per_request > 17


def _is_just_more_data(slow: Counts, fast: Counts, more: float) -> bool:
    return more < 1.4 * ratio(dram_bytes(slow), dram_bytes(fast))


def _coalescing(kind: str) -> Callable[[Counts, Counts], Found]:
    """Sectors per request grow with an access's width too, so the total must have grown as well."""

    def rule(slow: Counts, fast: Counts) -> Found:
        us, more = _excess(slow, fast, kind)
        # With a wide enough stride, each sector comes from DRAM for the sake of one element.
        is_worst = slow[f"sectors_per_{kind}"] > 24
        if not 1.5 <= more < math.inf or not _is_scattered(slow, fast, kind):
            return None
        if not is_worst and _is_just_more_data(slow, fast, more):
            return None
        return us, (
            f"has uncoalesced {kind}s: a warp's {kind} touches {slow[f'sectors_per_{kind}']:.3g} "
            f"sectors of 32 bytes, which comes to {more:.1f}× as many in all"
        )

    return rule


def _traffic(slow: Counts, fast: Counts) -> Found:
    more = ratio(dram_bytes(slow), dram_bytes(fast))
    if not 1.2 <= more < math.inf or slow["dram_pct"] < 20:
        return None
    sentence = f"moves {more:.1f}× as many bytes to and from DRAM"
    if 0 < _sectors(slow) < 1.1 * _sectors(fast):
        sentence += ", as more of its accesses miss the cache"
    return _on_memory(slow) * _saving(slow, more), sentence


def _repeated_loads(slow: Counts, fast: Counts) -> Found:
    us, more = _excess(slow, fast, "load")
    if not 1.5 <= more < math.inf or _is_scattered(slow, fast, "load"):
        return None
    if _is_just_more_data(slow, fast, more):
        return None
    return us, f"loads the same data again and again: {more:.1f}× as much comes through the caches"


def _divergence(slow: Counts, fast: Counts) -> Found:
    fewer = ratio(fast["active_threads"], slow["active_threads"])
    if not 1.35 <= fewer < math.inf or slow["instructions"] < 1.2 * fast["instructions"]:
        return None
    return _on_issue(slow) * _saving(slow, fewer), (
        f"diverges: {slow['active_threads']:.0f} of a warp's 32 threads take part in an "
        f"instruction, against {fast['active_threads']:.0f}"
    )


def _shared_traffic(slow: Counts, fast: Counts) -> Found:
    needed = [each["shared_accesses"] - each["bank_conflicts"] for each in (slow, fast)]
    more = ratio(*needed)
    if more < 1.3:
        return None
    share = ratio(needed[0] - needed[1], slow["shared_accesses"])
    how_much = f"{more:.1f}× as often" if more < 100 else "where the other hardly does"
    return slow["kernel_us"] * _on_shared(slow) * share, f"goes to shared memory {how_much}"


def _bytes_in_flight(slow: Counts, fast: Counts) -> Found:
    """By Little's law, bandwidth is the bytes in flight over the time that each takes."""
    waits = sum(slow[stall] for stall in _MEMORY_STALLS)
    less = ratio(fast["dram_pct"], slow["dram_pct"])
    has_the_threads = slow["threads_pct"] > fast["threads_pct"] / 1.5
    if waits < 40 or not 1.15 <= less < math.inf or not has_the_threads:
        return None
    if any(slow[unit] >= BUSY for unit in UNITS if unit != "dram_pct"):
        return None
    mine, theirs = (each["sectors_per_load"] for each in (slow, fast))  # A sector is a byte a lane.
    how = "with loads as wide as the other's but fewer at once"
    if 1.5 * mine <= theirs:
        how = f"with loads of {mine:.2g} bytes a thread against {theirs:.2g}"
    return _saving(slow, less), (
        f"has too few bytes in flight: {how}, it keeps DRAM {slow['dram_pct']:.0f}% busy against "
        f"{fast['dram_pct']:.0f}%"
    )


def _instructions(slow: Counts, fast: Counts) -> Found:
    more = ratio(slow["instructions"], fast["instructions"])
    if not 1.25 <= more < math.inf:
        return None
    return _on_issue(slow) * _saving(slow, more), f"executes {more:.1f}× as many instructions"


def _barriers(slow: Counts, fast: Counts) -> Found:
    waits = slow["stall_barrier_pct"]
    fast_waits = fast["stall_barrier_pct"]
    if waits < max(fast_waits + 10, 1.5 * fast_waits):
        return None
    return _saving(slow, ratio(100 - fast_waits, 100 - waits)), (
        f"has warps that wait at barriers {waits:.0f}% of the time, against {fast_waits:.0f}%"
    )


# Each cause has its rule, and what an engineer would try.
RULES = {
    "spills": (_spills, "holding fewer values at once, or allowing more registers"),
    "float64": (_float64, "an f after each constant, and functions such as expf"),
    "contended atomics": (_atomics, "adding up within a warp or a block first"),
    "atomics on shared memory": (_shared_atomics, "shuffles, or a copy of the sums for each warp"),
    "no tensor cores": (_tensor_cores, "halves or TF32, through mma or tl.dot"),
    "a nearly empty last wave": (_last_wave, "a grid of whole waves, or smaller blocks of work"),
    "uneven blocks": (_uneven, "splitting the long ones, or starting them first"),
    "registers limit occupancy": (_occupancy("registers"), "__launch_bounds__, or less unrolling"),
    "shared memory limits occupancy": (_occupancy("shared memory"), "a smaller tile"),
    "too few threads": (_occupancy(""), "dividing the work among more threads"),
    "bank conflicts": (_bank_conflicts, "padding each row by one element"),
    "uncoalesced loads": (_coalescing("load"), "giving adjacent threads adjacent elements"),
    "uncoalesced stores": (_coalescing("store"), "turning the tile round in shared memory"),
    "extra traffic": (_traffic, "using each byte, and its neighbours, while they are cached"),
    "repeated loads": (_repeated_loads, "keeping a tile in shared memory or in registers"),
    "divergence": (_divergence, "arranging the work so that a warp takes one branch"),
    "shared memory traffic": (_shared_traffic, "more results for each thread, kept in registers"),
    "too few bytes in flight": (_bytes_in_flight, "loads of 16 bytes, and unrolling the loop"),
    "barriers": (_barriers, "fewer barriers, or an equal share of work between them"),
    "more instructions": (_instructions, "less work in the inner loop"),
}
# These show that one kernel does the same work worse, so they mean nothing between two algorithms.
_OF_ONE_ALGORITHM = {
    *("bank conflicts", "repeated loads", "divergence", "shared memory traffic"),
    *("too few bytes in flight", "more instructions", "barriers"),
    *("registers limit occupancy", "shared memory limits occupancy"),
}
# Where the tensor cores are what bounds a kernel, only idle multiprocessors can slow it further.
_BESIDE_TENSOR_CORES = {"a nearly empty last wave", "uneven blocks"}


class Cause(NamedTuple):
    name: str
    sentence: str  # This lacks its subject.
    advice: str = ""


def cause_of(slower: KernelRun, faster: KernelRun, same_algorithm: bool) -> Cause | None:
    """Return the cause of most of the difference between two counted kernels, if a rule knows."""
    slow, fast = _counts(slower), _counts(faster)
    for name, (rule, advice) in RULES.items():
        if name in _OF_ONE_ALGORITHM and not same_algorithm:
            continue
        if slow.get("tensor_pct", 0) >= BUSY and name not in _BESIDE_TENSOR_CORES:
            continue
        with suppress(KeyError):
            if (found := rule(slow, fast)) and found[0] >= ENOUGH * (slower.us - faster.us):
                return Cause(name, found[1], advice)
    return None
