"""A comparison of two runs for the terminal, for a pull request, and as a page."""

import base64
import math
import re
from pathlib import Path
from typing import Any

import pandas as pd

from gpukit.report import as_text, render, table as markdown_table
from gpukit.results.compare import FAILURES, Comparison, Row
from gpukit.results.timing import Timing

COLUMNS = ("case", "contender", "old µs", "new µs", "change", "interval", "verdict")
KERNELS = "kernels, old / new"
MAX_PRINTED = 40  # The terminal gets this many rows, or else every one that failed.


def _time(timing: Timing | None) -> str:
    if timing is None:
        return ""
    if timing.shown_status != "timed":
        return timing.shown_status
    return f"{timing.time.value:,.2f}"


def cells(comparison: Comparison) -> tuple[list[str], list[list[str]]]:
    """Return the table's columns and rows: new faults first, and then the largest changes."""

    def place(row: Row) -> tuple[Any, ...]:
        size = abs(math.log(row.ratio.value)) if row.ratio else 0
        is_new_fault = row.verdict in FAILURES and not row.ratio
        is_quiet = row.verdict in ("no difference", "not timed")
        return not is_new_fault, row.verdict not in FAILURES, is_quiet, -size

    rows = []
    for row in sorted(comparison.shown, key=place):
        case, contender, old, new, ratio, verdict, _ = row
        change, low, high = (f"{each - 1:+.1%}" for each in ratio) if ratio else ("", "", "")
        interval = f"{low} to {high}" if ratio and comparison.same_gpu else ""
        times = _time(old), _time(new)
        rows.append([case, contender, *times, change, interval, row.other_kernels, verdict])
    if any(row[-2] for row in rows):
        return [*COLUMNS[:-1], KERNELS, COLUMNS[-1]], rows
    return [*COLUMNS], [[*row[:-2], row[-1]] for row in rows]


def terminal(comparison: Comparison) -> str:
    columns, rows = cells(comparison)
    count = max(MAX_PRINTED, sum(row.verdict in FAILURES for row in comparison.shown))
    rest = [f"{len(rows) - count:,} more rows: --format markdown has all."] if rows[count:] else []
    rows = [[_printable(cell) for cell in row] for row in rows[:count]]
    widths = [max(map(len, column)) for column in zip(columns, *rows, strict=True)]
    rule = ["-" * width for width in widths]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (columns, rule, *rows)]
    return "\n".join([*lines, *rest, "", _printable(comparison.headline)])


def _printable(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f]", " ", text)


def markdown(comparison: Comparison) -> str:
    return f"{as_text(comparison.headline)}\n\n{markdown_table(*cells(comparison))}"


def names_of(old: Path, new: Path) -> tuple[str, str]:
    """Name two runs by their files, or by their folders too where the files have one name."""
    old, new = old.resolve(), new.resolve()
    if old.name != new.name:
        return old.name, new.name
    return f"{old.parent.name}/{old.name}", f"{new.parent.name}/{new.name}"


def html(comparison: Comparison, names: tuple[str, str] = ("old", "new")) -> str:
    timed = [row for row in comparison.rows if row.ratio]
    image, alt = _side_by_side(comparison, timed) if timed else ("", "")
    gpus = comparison.old_gpu, comparison.new_gpu
    runs = zip(("Old", "New"), names, gpus, comparison.dates or (), strict=False)
    columns, rows = cells(comparison)
    values = {"headline": comparison.headline, "columns": columns, "rows": rows, "runs": runs}
    return render("comparison.html", title="Two runs compared", image=image, alt=alt, **values)


def _side_by_side(comparison: Comparison, rows: list[Row]) -> tuple[str, str]:
    """Draw paired bars for a few cases. For many, each case is a point near a diagonal."""
    # These imports are slow, and a comparison in the terminal does not need them.
    import seaborn as sns

    from gpukit.plots import charts, layout, style

    style.apply()
    old = f"old, {comparison.old_gpu}"
    new = f"new, {comparison.new_gpu}"
    table = pd.DataFrame(
        [
            (row.case.partition(": ")[2], row.contender, row.old.time.value, row.new.time.value)
            for row in rows
            if row.old and row.new
        ],
        columns=["case", "contender", old, new],
    )
    title = (
        f"At the median, the new run takes {(table[new] / table[old]).median():.2f}× the old time"
    )
    if len(table) <= 20 and not table.duplicated(["case", "contender"]).any():
        long = table.melt(["case", "contender"], var_name="run", value_name="us")
        figure = charts.bars(long, ["case", "contender"], "us", hue="run", title=title)
    else:
        figure, (axes,) = layout.canvas(title, height=5.5)
        colours = style.palette(table.contender)
        sns.scatterplot(table, x=old, y=new, hue="contender", palette=colours, ax=axes, s=18)
        ends = [table[[old, new]].min(axis=None), table[[old, new]].max(axis=None)]
        axes.plot(ends, ends, color=style.GREY, lw=1, zorder=0.9)
        axes.set(xlabel=f"{old} (µs)", ylabel=f"{new} (µs)")
        layout.log_scale(axes, "x")
        layout.log_scale(axes, "y")
    return base64.b64encode(style.as_svg(figure).encode()).decode(), title
