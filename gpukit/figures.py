"""The figures, listings and tables that a notebook can show. docs/notebooks.md lists them."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from IPython.display import Markdown
from matplotlib.figure import Figure

from gpukit import files
from gpukit.plots.charts import bars, lines, points, stacked
from gpukit.plots.grids import decision_tree, heat, heat_maps
from gpukit.plots.layout import canvas, legend, log_scale
from gpukit.plots.style import palette
from gpukit.report import table
from gpukit.results.profile import timelines
from gpukit.results.standing import OURS
from gpukit.results.sweep import Sweep
from gpukit.results.timing import LIMIT

__all__ = [
    "bars",
    "canvas",
    "decision_tree",
    "differences",
    "heat",
    "heat_maps",
    "ladder",
    "legend",
    "lines",
    "log_scale",
    "palette",
    "points",
    "source",
    "stacked",
    "timelines",
]


def source(path: str | os.PathLike[str], start: str = "", end: str = "") -> Markdown:
    """Show a file of yours or of gpukit's ``kernels/``, highlighted.

    The listing runs from the first line that holds ``start`` up to the next that holds ``end``.
    """
    file = Path(path) if Path(path).is_file() else files.KERNELS / path
    lines = file.read_text("utf-8-sig", "replace").splitlines()

    def line_with(text: str, after: int) -> int:
        found = [n for n in range(after, len(lines)) if text in lines[n]]
        if not found:
            raise ValueError(f"{file.name} has no line with {text!r}")
        return found[0]

    first = line_with(start, 0)
    last = line_with(end, first + 1) if end else len(lines)
    code = "\n".join(lines[first:last]).strip("\n")
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return Markdown(f"{fence}cpp\n// {file.parent.name}/{file.name}\n{code}\n{fence}")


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


def differences(aspects: Mapping[str, tuple[str, str]]) -> Markdown:
    """Show the original beside this experiment, with a row of two texts for each aspect."""
    rows = ([aspect, theirs, ours] for aspect, (theirs, ours) in aspects.items())
    return Markdown(table(["What", "The original", "Here"], rows))
