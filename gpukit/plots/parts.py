"""Every figure is built from these parts: a title, a legend and axes."""

import textwrap
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from gpukit.plots import style

LABELS = {
    "us": "time (µs)",
    "gb_per_s": "bandwidth (GB/s)",
    "of_limit": "share of the copy limit",
    "speedup": "speed-up (×)",
}
WITH_INTERVAL = ("us", "speedup")  # A table with one of these columns also has low and high.
TITLE_WIDTH = 78  # characters
_MARKERS = "osD^vP*X"
# A logarithmic axis that spans less than this ratio gets these ticks in each decade.
_TICKS_BY_SPAN = {8: (1, 1.5, 2, 3, 5, 7), 20: (1, 2, 5), 100: (1, 3)}


def canvas(title: str, panels: int = 1, height: float = 3.8, **options: Any) -> tuple[Figure, Any]:
    """Return a titled figure, and a list of its side-by-side panels."""
    size = (style.WIDTH, height)
    figure, axes = plt.subplots(1, panels, figsize=size, squeeze=False, **options)
    return titled(figure, title), list(axes[0])


def titled(figure: Figure, title: str) -> Figure:
    wrapped = textwrap.fill(title, TITLE_WIDTH)
    figure.suptitle(wrapped, x=0.01, ha="left", fontsize=11, fontweight="bold")
    return figure


def legend(figure: Figure, show: bool = True) -> None:
    """Put one legend under the figure, in place of those of its panels."""
    entries = legend_entries(figure)
    for own in _legends(figure):
        own.remove()
    if entries and show:
        widths = [len(name) + 8 for name in entries]
        columns = len(entries) if sum(widths) <= 105 else max(95 // max(widths), 1)
        place: Any = "outside lower center"
        names = [textwrap.fill(name, 80) for name in entries]
        figure.legend(list(entries.values()), names, loc=place, ncols=columns)


def _legends(figure: Figure) -> list[Any]:
    return [*figure.legends, *filter(None, (axes.get_legend() for axes in figure.axes))]


def legend_entries(figure: Figure) -> dict[str, Any]:
    """Return the entries of the legends that the figure has, and then its other labelled lines."""
    entries: dict[str, Any] = {}
    for own in _legends(figure):
        names = [text.get_text().replace("\n", " ") for text in own.get_texts()]
        entries |= dict(zip(names, own.legend_handles, strict=True))
    for axes in figure.axes:
        handles, names = axes.get_legend_handles_labels()
        entries |= dict(zip(names, handles, strict=True))
    return entries


def legend_label(name: Any) -> str:
    """Indent a name that starts with an underscore, which matplotlib would leave out."""
    return f" {name}" if str(name).startswith("_") else str(name)


def log_scale(axes: Axes, which: str) -> None:
    """Make the "x" or "y" axis logarithmic, with plain numbers at its ticks."""
    axes.set(**{f"{which}scale": "log"})
    axis = axes.xaxis if which == "x" else axes.yaxis
    low, high = axis.get_view_interval()
    ticks = next((ticks for span, ticks in _TICKS_BY_SPAN.items() if high < span * low), (1,))
    axis.set_major_locator(LogLocator(subs=ticks))
    style.plain_numbers(axis)


def split(table: pd.DataFrame, column: str | None) -> list[tuple[str, pd.DataFrame]]:
    """Return a panel's title and rows for each value of the column, or one panel without it."""
    if not column:
        return [("", table)]
    return [(str(value), rows) for value, rows in table.groupby(column, sort=False)]


def draw_series(
    axes: Axes, rows: Any, x: str, y: str, hue: str, colours: dict[str, str], joined: bool = True
) -> None:
    """Draw the rows of each ``hue`` as a line with its interval, or as points if not ``joined``."""
    for number, (label, colour) in enumerate(colours.items()):
        series = rows[rows[hue] == label].sort_values(x)
        look = _look(label, _MARKERS[number % len(_MARKERS)], joined)
        axes.plot(series[x], series[y], label=legend_label(label), color=colour, **look)
        if y in WITH_INTERVAL and joined:
            axes.fill_between(series[x], series.low, series.high, color=colour, alpha=0.2, lw=0)


def _look(label: str, marker: str, joined: bool) -> dict[str, Any]:
    if label in (style.COPY_LIMIT, style.EMPTY_LAUNCH):
        return {"ls": "--", "lw": 1} if joined else {"ls": "", "marker": "_", "ms": 14}
    return {"marker": marker, "ms": 4} if joined else {"ls": "", "marker": marker, "ms": 6}
