"""A comparison of two runs for the terminal, for a pull request, and as a page."""

import base64
import io
import re

import pandas as pd
from rich.table import Table
from rich.text import Text

from gpukit.report.markdown import as_text
from gpukit.report.markdown import table as markdown_table
from gpukit.report.templating import render
from gpukit.results.compare import FAILURES, Comparison, Row
from gpukit.results.timing import Timing

COLUMNS = ("case", "contender", "old µs", "new µs", "change", "interval", "verdict")


def _time(timing: Timing | None) -> str:
    if timing is None:
        return ""
    return f"{timing.time.value:,.2f}" if timing.standing == "timed" else timing.standing


def cells(comparison: Comparison) -> list[list[str]]:
    """What needs attention comes first."""

    def of(row: Row) -> list[str]:
        change = f"{row.ratio.value - 1:+.1%}" if row.ratio else ""
        shown = row.ratio if comparison.same_gpu else None
        interval = f"{shown.low - 1:+.1%} to {shown.high - 1:+.1%}" if shown else ""
        return [
            row.case,
            row.contender,
            _time(row.old),
            _time(row.new),
            change,
            interval,
            row.verdict,
        ]

    def urgency(row: Row) -> tuple[bool, bool]:
        return row.verdict not in FAILURES, row.verdict in ("no difference", "side by side")

    return [of(row) for row in sorted(comparison.rows, key=urgency)]


def terminal(comparison: Comparison) -> Table:
    table = Table(box=None, pad_edge=False)
    for number, name in enumerate(COLUMNS):
        table.add_column(name, justify="right" if 2 <= number <= 4 else "left", overflow="fold")
    for row in cells(comparison):
        printable = (re.sub(r"[\x00-\x1f\x7f]", " ", cell) for cell in row)
        table.add_row(*map(Text, printable), style="bold red" if row[-1] in FAILURES else None)
    return table


def markdown(comparison: Comparison) -> str:
    return f"{as_text(comparison.headline)}\n\n{markdown_table(COLUMNS, cells(comparison))}"


def page(comparison: Comparison) -> str:
    timed = [row for row in comparison.rows if row.ratio]
    image, alt = _side_by_side(comparison, timed) if timed else ("", "")
    values = {"headline": comparison.headline, "columns": COLUMNS, "rows": cells(comparison)}
    return render("comparison.html", title="Two runs compared", image=image, alt=alt, **values)


def _side_by_side(comparison: Comparison, rows: list[Row]) -> tuple[str, str]:
    """Paired bars for a few cases. For many, each case is a point against the line of no change."""
    import matplotlib.pyplot as plt  # only now: a comparison in the terminal need not wait for it
    import seaborn as sns

    from gpukit.report import figures, style

    style.apply()
    old, new = f"old, {comparison.old_gpu}", f"new, {comparison.new_gpu}"
    table = pd.DataFrame(
        {
            "case": row.case.partition(": ")[2],
            "contender": row.contender,
            old: row.old.time.value,
            new: row.new.time.value,
        }
        for row in rows
        if row.old and row.new
    )
    title = (
        f"At the median, the new run takes {(table[new] / table[old]).median():.2f}× the old time"
    )
    if len(table) <= 20 and not table.duplicated(["case", "contender"]).any():
        long = table.melt(["case", "contender"], var_name="run", value_name="us")
        figure = figures.bars(long, ["case", "contender"], "us", hue="run", title=title)
    else:
        figure, (axes,) = figures.canvas(title, height=5.5)
        colours = style.palette(table.contender)
        sns.scatterplot(table, x=old, y=new, hue="contender", palette=colours, ax=axes, s=18)
        ends = [table[[old, new]].min(axis=None), table[[old, new]].max(axis=None)]
        axes.plot(ends, ends, color=style.GREY, lw=1, zorder=0.9)
        axes.set(xlabel=f"{old} (µs)", ylabel=f"{new} (µs)")
        figures.log_scale(axes, "x")
        figures.log_scale(axes, "y")
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=style.DPI)
    plt.close(figure)
    return base64.b64encode(image.getvalue()).decode(), title
