"""Why one contender is slower than another: a table of rules over their hardware counters.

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

Counts = defaultdict[str, float]  # the counters, and what explanation.counts adds
Found = tuple[float, str] | None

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
BUSY = 60  # per cent of its peak, from which a unit is what bounds a kernel


def bound(c: Counts) -> str:
    """What holds one contender back."""
    unit, outside = max(UNITS, key=c.__getitem__), 1 - c["kernel_us"] / c["us"]
    if outside > 0.5:
        return (
            f"spends {outside:.0%} of its time outside its kernels: on launches, copies or the host"
        )
    if c[unit] >= BUSY:
        return f"is bound by {UNITS[unit]}, at {c[unit]:.0f}% of the peak"
    stall = max(_STALLS, key=lambda name: c[f"stall_{name}_pct"])
    return (
        f"keeps no unit over {math.ceil(c[unit])}% busy, and its warps wait {_STALLS[stall]} "
        f"{c[f'stall_{stall}_pct']:.0f}% of the time"
    )


def _over(a: float, b: float) -> float:
    return a / b if b else math.inf if a else 1


def _launches(s: Counts, f: Counts) -> Found:
    launches = f"makes {s['launches']:,.0f} launches against {f['launches']:,.0f}"
    idle, each = s["us"] - s["kernel_us"], s["kernel_us"] / s["launches"]
    if s["repeated_us"] >= (s["us"] - f["us"]) / 2:
        return math.inf, (
            f"{launches}: it runs the same kernels {s['repeated_launches']:,.0f} more times, which "
            f"takes {s['repeated_us']:,.0f} µs, where the two differ by {s['us'] - f['us']:,.0f}"
        )
    if idle - (f["us"] - f["kernel_us"]) >= (s["us"] - f["us"]) / 2:
        return math.inf, f"{launches}, and runs no kernel for {idle:,.0f} of its {s['us']:,.0f} µs"
    if s["launches"] >= max(1.2 * f["launches"], 8) and each < 5:
        return math.inf, f"{launches}, too short at {each:.1f} µs each to keep the GPU busy"
    return None


def _spills(s: Counts, f: Counts) -> Found:
    local, theirs = (c["local_load_sectors"] + c["local_store_sectors"] for c in (s, f))
    share = _over(local, s["load_sectors"] + s["store_sectors"])
    if share < 0.25 or local < 2 * theirs:
        return None
    moved = f"{readable(local * SECTOR_BYTES / 1e6)} MB"
    return (
        1 + share,
        f"spills: it moves {moved} through local memory, {share:.1f}× its global traffic",
    )


def _atomics(s: Counts, f: Counts) -> Found:
    mine, theirs = (c["atomics_pct"] * c["kernel_us"] for c in (s, f))
    if s["atomics_pct"] < 20 or mine < 2 * theirs:
        return None
    return _over(mine, theirs), (
        f"has atomics that contend: they keep one L2 slice busy {s['atomics_pct']:.0f}% of the time"
    )


def _tensor_cores(s: Counts, f: Counts) -> Found:
    if f["tensor_pct"] < 5 or s["tensor_pct"] > 0.5:
        return None
    return math.inf, f"uses no tensor cores, where the other keeps them {f['tensor_pct']:.0f}% busy"


def _parallelism(s: Counts, f: Counts) -> Found:
    mine, theirs = s["threads_pct"], f["threads_pct"]
    if mine > min(theirs / 1.5, 35) or max(s[unit] for unit in UNITS) >= BUSY:
        return None
    return _over(theirs, mine), (
        f"runs too few threads at once: in {s['blocks']:,.0f} blocks, they fill {mine:.2g}% of "
        f"the GPU's room for threads, against {theirs:.2g}%"
    )


def _bank_conflicts(s: Counts, f: Counts) -> Found:
    conflicts, accesses = s["bank_conflicts"], s["shared_accesses"]
    if conflicts < max(0.3 * accesses, 2 * f["bank_conflicts"], 1) or s["l1_pct"] < 25:
        return None
    ways = _over(accesses, max(accesses - conflicts, 0))
    share = min(_over(conflicts, accesses), 1)
    return ways, f"has bank conflicts, which are {share:.0%} of its use of shared memory"


def _coalescing(kind: str) -> Callable[[Counts, Counts], Found]:
    """Sectors per request grow with an access's width too, so the total must have grown as well."""

    def rule(s: Counts, f: Counts) -> Found:
        more, each = _over(s[f"{kind}_sectors"], f[f"{kind}_sectors"]), s[f"sectors_per_{kind}"]
        scattered = each > 1.4 * f[f"sectors_per_{kind}"] or each > 17
        if not 1.5 <= more < math.inf or not scattered or more < 1.4 * _over(_dram(s), _dram(f)):
            return None
        return more, (
            f"has uncoalesced {kind}s: a warp's {kind} touches {each:.3g} sectors of 32 bytes, "
            f"which comes to {more:.1f}× as many in all"
        )

    return rule


def _dram(c: Counts) -> float:
    return c["dram_read_bytes"] + c["dram_write_bytes"]


def _traffic(s: Counts, f: Counts) -> Found:
    more = _over(_dram(s), _dram(f))
    if not 1.2 <= more < math.inf or s["dram_pct"] < 20:
        return None
    needed = (
        f", and {_dram(s) / s['nbytes']:.1f}× the bytes that it needs"
        if _dram(s) > s["nbytes"] > 0
        else ""
    )
    return more, f"moves {more:.1f}× as many bytes to and from DRAM{needed}"


def _divergence(s: Counts, f: Counts) -> Found:
    fewer = _over(f["active_threads"], s["active_threads"])
    if not 1.35 <= fewer < math.inf or s["instructions"] < 1.2 * f["instructions"]:
        return None
    return fewer, (
        f"diverges: {s['active_threads']:.0f} of a warp's 32 threads take part in an instruction, "
        f"against {f['active_threads']:.0f}"
    )


def _instructions(s: Counts, f: Counts) -> Found:
    more = _over(s["instructions"], f["instructions"])
    if not 1.25 <= more < math.inf or s["issue_pct"] < 30:
        return None
    return more, f"executes {more:.1f}× as many instructions"


def _barriers(s: Counts, f: Counts) -> Found:
    mine, theirs = s["stall_barrier_pct"], f["stall_barrier_pct"]
    if mine < max(theirs + 10, 1.5 * theirs):
        return None
    waits = f"has warps that wait at barriers {mine:.0f}% of the time, against {theirs:.0f}%"
    return _over(100 - theirs, 100 - mine), waits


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
    """The weightiest first. A factor within a fifth of the difference accounts for it.

    A difference in launches shows in the kernels' durations, so it needs nothing ``counted``.
    """
    if launches := _launches(slower, faster):  # Counters cannot compare kernels so unlike.
        return [Cause("launches", *launches)]
    if not counted:
        return []
    found = [Cause(name, *hit) for name, rule in RULES.items() if (hit := rule(slower, faster))]
    enough = (slower["us"] / faster["us"]) ** 0.8
    return sorted(found, key=lambda cause: -min(cause.factor, enough))[:3]
