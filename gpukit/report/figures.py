"""These figures choose their own rows and titles from a sweep or a claim."""

from collections.abc import Sequence

import pandas as pd
from matplotlib.figure import Figure

from gpukit.plots.charts import bars
from gpukit.results.record import Case
from gpukit.results.standing import OURS
from gpukit.results.sweep import Sweep
from gpukit.results.timing import LIMIT, NotMeasured

MOST_CASES = 12


def ladder(sweep: Sweep, by: Sequence[str], what: str) -> Figure:
    """Draw every contender's share of the copy limit, in each case."""
    shares = [ratio.value for ratio in sweep.each_speedup(OURS, LIMIT)]
    span = " to ".join(dict.fromkeys(f"{share:.0%}" for share in (min(shares), max(shares))))
    wins = sum(case.fastest() == OURS for case in sweep)
    title = (
        f"{what}: tuned reaches {span} of the copy limit, "
        f"and has the lowest time in {wins} of {len(sweep)} cases"
    )
    return bars(sweep.times(), by, title=title)


def times_behind(claim: str, used: list[tuple[Case, str | None]]) -> Figure:
    """Draw the times that a claim rests on. Of many cases, only the first are drawn."""
    rows = {
        (case.label, name): case.time(name).value
        for case, name in used
        if name and case.timed(name)
    }
    if not rows:
        raise NotMeasured(f"no figure shows what this rests on: {claim}".removesuffix("."))
    table = pd.Series(rows).rename_axis(["case", "contender"]).reset_index(name="us")
    shown = table[table.case.isin(table.case.unique()[:MOST_CASES])]
    some = f"Some of the {table.case.nunique()} cases" if len(shown) < len(table) else "The times"
    return bars(shown, ["case"], "us", title=f"{some} behind the claim: {claim}")
