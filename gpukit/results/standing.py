"""These functions say where our tuned kernel stands against its peers and the copy limit."""

import statistics
from collections.abc import Sequence

import pandas as pd

from gpukit.results.record import Case
from gpukit.results.statistics import geometric_mean
from gpukit.results.summary import Standing
from gpukit.results.sweep import Sweep, beside
from gpukit.results.timing import LIMIT, NotMeasured

OURS = "tuned"


def _with_fastest_peer(
    sweep: Sweep, peers: Sequence[str], name: str = OURS
) -> list[tuple[Case, str]]:
    """Pair each case in which ``name`` and a peer were timed with its fastest peer."""
    cases = sweep.timed(name)
    if not cases:
        raise NotMeasured(f"no case has a time for a contender called {name}")
    pairs = []
    for case in cases:
        peer = case.fastest(*peers) if peers else None
        if peer:
            pairs.append((case, peer))
    if not pairs:
        raise NotMeasured("no peer was timed")
    return pairs


def over_peers(sweep: Sweep, peers: Sequence[str]) -> float:
    """Return the geometric mean of our speed-up over each case's fastest peer."""
    pairs = _with_fastest_peer(sweep, peers)
    return geometric_mean(case.speedup(OURS, peer) for case, peer in pairs).value


def standing(text: str, sweep: Sweep, peers: Sequence[str], name: str = OURS) -> Standing:
    """Sum up how ``name`` does against its peers and the limit, or say why that cannot be done."""
    try:
        pairs = _with_fastest_peer(sweep, peers, name)
    except NotMeasured as why:
        return Standing(text=text, reason=str(why))
    gains = [case.speedup(name, peer) for case, peer in pairs]
    shares = [case.speedup(name, LIMIT).value for case in sweep.timed(name, LIMIT)]
    return Standing(
        text=text,
        cases=len(gains),
        over_peer=geometric_mean(gains).value,
        median_over_peer=statistics.median(gain.value for gain in gains),
        peers=[peer for peer in peers if any(case.timed(peer) for case, _ in pairs)],
        least_over_peer=min(gain.value for gain in gains),
        losses=sum(gain.high < 1 for gain in gains),
        of_limit=statistics.median(shares) if shares else None,
        least_of_limit=min(shares, default=None),
    )


def behind(
    sweep: Sweep, peers: Sequence[str], share: float = 0.03, us: float = 0.5, name: str = OURS
) -> int:
    """Count the cases in which a peer is ahead by more than both margins, by the paired ratio."""
    count = 0
    for case, peer in _with_fastest_peer(sweep, peers, name):
        theirs = case.alike(name, peer)[peer].time.value
        ours = theirs / case.speedup(name, peer).value
        count += ours - theirs > max(share * theirs, us)
    return count


def table(sweep: Sweep, peers: Sequence[str]) -> pd.DataFrame:
    """Tabulate our two ratios, and then each contender's microseconds or why it has none."""
    rows = []
    for case in sweep.some():
        row = {}
        peer = case.fastest(*peers) if peers and case.timed(OURS) else None
        row["tuned over fastest peer"] = f"{case.speedup(OURS, peer).value:.2f}×" if peer else ""
        row["tuned, share of limit"] = ""
        if case.timed(OURS) and case.timed(LIMIT):
            row["tuned, share of limit"] = f"{case.speedup(OURS, LIMIT).value:.1%}"
        for each in case.rows():
            timed = each["status"] == "timed"
            row[f"{each['contender']} (µs)"] = f"{each['us']:,.1f}" if timed else each["status"]
        rows.append(beside(case, row))
    return pd.DataFrame(rows).fillna("")


def launches(sweep: Sweep, contender: str = OURS) -> pd.DataFrame:
    """Tabulate a contender's first launch in each case, and what the compiler gave its kernel."""
    rows = [
        {
            "case": case.label,
            "blocks": f"{launch.blocks:,}",
            "threads": launch.threads,
            "cluster": launch.cluster,
            "registers": launch.registers,
            "spilled bytes": launch.local_bytes,
            "occupancy": f"{launch.occupancy or 0:.0%}",
            "host µs": f"{case[contender].host_us or 0:.0f}",
        }
        for case in sweep.timed(contender).some()
        for launch in case[contender].launches[:1]
    ]
    return pd.DataFrame(rows)
