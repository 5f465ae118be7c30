"""This figure chooses its own rows and title from a sweep."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from gpukit.plots.charts import bars
from gpukit.results.standing import OURS
from gpukit.results.sweep import Sweep
from gpukit.results.timing import LIMIT


def ladder(sweep: Sweep, by: Sequence[str], what: str) -> Figure:
    """Draw every contender's share of the copy limit, in each case."""
    drawn = sweep.timed(OURS, LIMIT)
    shares = [ratio.value for ratio in sweep.each_speedup(OURS, LIMIT)]
    span = " to ".join(dict.fromkeys(f"{share:.0%}" for share in (min(shares), max(shares))))
    wins = sum(case.fastest() == OURS for case in drawn)
    title = (
        f"{what}: tuned reaches {span} of the copy limit, "
        f"and has the lowest time in {wins} of {len(drawn)} cases"
    )
    return bars(sweep.times(), by, title=title)
