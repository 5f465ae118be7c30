"""Where our tuned kernel stands against the peers and the limit, and the goals it is held to."""

import statistics
from collections.abc import Sequence

import pandas as pd

from gpukit.results.record import Case
from gpukit.results.statistics import geometric_mean
from gpukit.results.summary import Standing
from gpukit.results.sweep import Sweep, beside
from gpukit.results.timing import LIMIT, NotMeasured

OURS = "tuned"
LARGE_BYTES = 200e6


def _against_peers(sweep: Sweep, peers: Sequence[str], name: str = OURS) -> list[tuple[Case, str]]:
    if not (cases := sweep.timed(name)):
        raise NotMeasured(f"no case has a time for a contender called {name}")
    pairs = [(case, case.fastest(*peers) if peers else None) for case in cases]
    if not (found := [(case, peer) for case, peer in pairs if peer]):
        raise NotMeasured("no peer was timed")
    return found


def over_peers(sweep: Sweep, peers: Sequence[str]) -> float:
    """The geometric mean of our speed-up over each case's fastest peer."""
    pairs = _against_peers(sweep, peers)
    return geometric_mean(case.speedup(OURS, peer) for case, peer in pairs).value


def standing(text: str, sweep: Sweep, peers: Sequence[str], name: str = OURS) -> Standing:
    try:
        gains = [case.speedup(name, peer) for case, peer in _against_peers(sweep, peers, name)]
    except NotMeasured as why:
        return Standing(text=text, reason=str(why))
    shares = [case.speedup(name, LIMIT).value for case in sweep.timed(name, LIMIT)]
    return Standing(
        text=text,
        cases=len(gains),
        over_peer=geometric_mean(gains).value,
        least_over_peer=min(gain.value for gain in gains),
        losses=sum(gain.high < 1 for gain in gains),
        of_limit=statistics.median(shares) if shares else None,
        least_of_limit=min(shares, default=None),
    )


def behind(
    sweep: Sweep, peers: Sequence[str], share: float = 0.03, us: float = 0.5, name: str = OURS
) -> int:
    """The number of cases in which a peer is ahead by more than both margins."""
    pairs = _against_peers(sweep, peers, name)
    times = [(case.time(name).value, case.time(peer).value) for case, peer in pairs]
    return sum(ours - theirs > max(share * theirs, us) for ours, theirs in times)


def least_of_limit(sweep: Sweep, nbytes: float = LARGE_BYTES) -> float:
    """Our lowest share of the copy limit, over the cases that move at least ``nbytes``."""
    large = [case for case in sweep.timed(OURS, LIMIT) if (case.nbytes or 0) >= nbytes]
    if not large:
        raise NotMeasured(f"no timed case moves {nbytes / 1e6:.0f} MB")
    return min(case.speedup(OURS, LIMIT).value for case in large)


def most_extra_memory(sweep: Sweep) -> float:
    """As a share of the input, which is at least a third of the bytes that a case moves."""
    cases = sweep.timed(OURS).some()
    return max(3 * (case[OURS].extra_bytes or 0) / (case.nbytes or 1) for case in cases)


def most_host_us(sweep: Sweep) -> float:
    return max(case[OURS].host_us or 0 for case in sweep.timed(OURS).some())


def table(sweep: Sweep, peers: Sequence[str]) -> pd.DataFrame:
    """Every contender's microseconds or why it has none, then our two ratios."""
    rows = []
    for case in sweep.some():
        row = {
            found["contender"]: f"{found['us']:,.1f}"
            if found["status"] == "timed"
            else found["status"]
            for found in case.rows()
        }
        peer = case.fastest(*peers) if peers and case.timed(OURS) else None
        row["tuned over fastest peer"] = f"{case.speedup(OURS, peer).value:.2f}×" if peer else ""
        timed = case.timed(OURS) and case.timed(LIMIT)
        row["tuned, share of limit"] = f"{case.speedup(OURS, LIMIT).value:.1%}" if timed else ""
        rows.append(beside(case, row))
    return pd.DataFrame(rows).fillna("")


def launches(sweep: Sweep, contender: str = OURS) -> pd.DataFrame:
    """How a contender was launched, and what the compiler gave it."""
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
