"""A figure's title, legend and axes, and its layout for a wide page and for a phone."""

import re
import textwrap
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import LogFormatterMathtext, LogLocator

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

NARROW_WIDTH = 3.9  # inches
_LABEL_WIDTH = 18  # characters
_LINE = 0.17  # A line of text is this many inches high.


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
        title = own.get_title().get_text()
        # A bare number says nothing without the title of the legend that it was in.
        entries = {f"{title} {k}".strip() if _is_number(k) else k: v for k, v in entries.items()}
        own.remove()
    if entries and show:
        widths = [len(name) + 8 for name in entries]
        # seaborn heads each group of entries with an invisible one, and columns would split those.
        has_groups = not all(
            each.get_visible() for each in entries.values() if isinstance(each, Artist)
        )
        fewer = 1 if has_groups else max(95 // max(widths), 1)
        columns = len(entries) if sum(widths) <= 105 else fewer
        if columns == 1:
            figure.set_figheight(figure.get_figheight() + _LINE * max(len(entries) - 2, 0))
        place: Any = "outside lower center"
        names = [textwrap.fill(name, 80) for name in entries]
        figure.legend(list(entries.values()), names, loc=place, ncols=columns)


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"-?[\d.]+", text))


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


def in_our_style(drawn: Any) -> Figure:
    """Give what a seaborn call returned plain numbers, units, and one legend underneath.

    A grid of panels also gets the page's width.
    """
    figure = drawn.figure
    for axes in figure.axes:
        for which, axis in {"x": axes.xaxis, "y": axes.yaxis}.items():
            label = axis.get_label_text()
            axis.set_label_text(LABELS.get(label, label))
            if isinstance(axis.get_major_formatter(), LogFormatterMathtext):
                log_scale(axes, which)
    if not isinstance(drawn, Axes):
        figure.set_figwidth(style.WIDTH)
        figure.set_layout_engine("constrained")
    if len(_legends(figure)) == 1:  # In several, one name may have different colours.
        legend(figure)
    return figure


def take_title(figure: Figure) -> str:
    """Remove the figure's title, or that of its only panel, and return it."""
    title = figure.get_suptitle()
    panels = panels_of(figure)
    if title:
        figure.suptitle("").set_visible(False)
    elif len({axes.get_subplotspec() for axes in panels}) == 1:  # Twin axes share one place.
        title = panels[0].get_title()
        panels[0].set_title("")
    return " ".join(title.split())


def panels_of(figure: Figure) -> list[Axes]:
    return [axes for axes in figure.axes if axes.get_label() != "<colorbar>"]


def can_narrow(figure: Figure) -> bool:
    """Panels that were placed by hand, or one on top of another, stay as they are."""
    places = {axes.get_subplotspec() for axes in panels_of(figure)} - {None}
    is_automatic = isinstance(figure.get_layout_engine(), ConstrainedLayoutEngine)
    return is_automatic and 0 < len(places) == len(panels_of(figure))


def narrow(figure: Figure) -> None:
    """Put the panels one above the other. This changes the figure in place."""
    panels = panels_of(figure)
    rows = max(spec.get_gridspec().nrows for axes in panels if (spec := axes.get_subplotspec()))
    height = figure.get_figheight()
    if len(panels) > rows:
        _stack(figure, panels)
        height = 0.5 + len(panels) * min(max((height - 1) / rows, 2), 3)
    height += _LINE * (sum(map(_wrap_labels, panels)) + _stack_legend(figure))
    figure.set_size_inches(NARROW_WIDTH, height)


def _stack(figure: Figure, panels: list[Axes]) -> None:
    grid = figure.add_gridspec(len(panels), 1, hspace=0.08)
    ylabel = panels[0].get_ylabel()
    for place, axes in enumerate(panels):
        axes.set_subplotspec(grid[place])
        if axes.get_shared_y_axes().joined(axes, panels[0]):
            axes.tick_params(labelleft=True)
            axes.set_ylabel(ylabel, visible=True)


def _wrap_labels(axes: Axes) -> int:
    """Wrap the axes' texts, and return the number of lines that this adds."""
    axes.set_xlabel(textwrap.fill(axes.get_xlabel(), 30))
    axes.set_ylabel(textwrap.fill(axes.get_ylabel(), 32))
    axes.set_title(textwrap.fill(axes.get_title(), 36))
    low, high = axes.get_xlim()
    if axes.get_xscale() == "log" and high > max(1000 * low, 10_000):  # The numbers are long.
        axes.xaxis.set_major_locator(LogLocator(numticks=4))
    labels = [label.get_text() for label in axes.get_yticklabels()]
    if max(map(len, labels), default=0) <= _LABEL_WIDTH:
        return 0
    wrapped = [textwrap.fill(label, _LABEL_WIDTH, break_long_words=False) for label in labels]
    axes.set_yticks(axes.get_yticks(), wrapped, fontsize=8)
    return max(label.count("\n") for label in wrapped) * len(wrapped) // 2


def _stack_legend(figure: Figure) -> int:
    """Draw the legend again in one or two columns, and return its number of lines."""
    if not figure.legends:
        return 0
    legend = figure.legends[0]
    names = [textwrap.fill(text.get_text(), 44) for text in legend.get_texts()]
    columns = 2 if max(map(len, names)) <= 18 else 1
    entries = legend_entries(figure)
    handles = [entries[text.get_text().replace("\n", " ")] for text in legend.get_texts()]
    legend.remove()
    figure.legend(handles, names, loc="outside lower center", ncols=columns)  # type: ignore[call-overload]
    return sum(name.count("\n") + 1 for name in names) // columns
