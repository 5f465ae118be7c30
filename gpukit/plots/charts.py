"""Lines, bars and points from a table, and the figures of limits and timelines."""

import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from gpukit.plots import layout, style
from gpukit.plots.layout import LABELS, canvas, legend, legend_label, log_scale

_POINT_MARKERS = "os^DXvP*"
_MAX_TICKS = 24  # A row of panels has room for this many labels of categories.
_INTENSITY = "flop per byte"
_ROWS = ("copies", "kernels", "host")

Intervals = Sequence[Sequence[float]]  # Each is a start and an end, in microseconds.


def lines(
    table: pd.DataFrame,
    x: str,
    y: str = "us",
    *,
    title: str,
    xlabel: str | None = None,
    ylabel: str | None = None,
    hue: str = "contender",
    panels: str | None = None,
    marks: Mapping[float, str] | None = None,
    level: float | None = None,
    log: bool = True,
) -> Figure:
    """Draw ``y`` against a logarithmic ``x``, with the interval as a band if the table has one."""
    table = table.dropna(subset=y) if hue in table else table.assign(**{hue: ""})
    groups = layout.split(table, panels)
    colours = style.palette(table[hue])
    figure, all_axes = canvas(title, len(groups), sharey=True)
    for axes, (name, rows) in zip(all_axes, groups, strict=True):
        layout.draw_series(axes, rows, x, y, hue, colours)
        for position, text in (marks or {}).items():
            axes.axvline(position, color=style.GREY, ls=":", label=text)
        if level is not None:
            axes.axhline(level, color=style.GREY, lw=1)
        axes.set(xlabel=xlabel or x, title=name)
        log_scale(axes, "x")
    if log:
        log_scale(all_axes[0], "y")
    else:
        all_axes[0].set_ylim(bottom=0)
    all_axes[0].set_ylabel(ylabel or LABELS.get(y, y))
    legend(figure)
    return figure


def bars(
    table: pd.DataFrame,
    by: Sequence[str],
    value: str = "of_limit",
    *,
    title: str,
    label: str | None = None,
    hue: str = "contender",
    level: float | None = None,
) -> Figure:
    """Draw a group of horizontal bars for each case. The columns ``by`` name the cases."""
    table = table.dropna(subset=value)
    if value == "of_limit":
        label = label or f"speed (% of the {'limit' if 'tflop_per_s' in table else 'copy limit'})"
        table = table[table[hue] != style.COPY_LIMIT].assign(of_limit=100 * table.of_limit)
        level = 100
    cases = [" · ".join(map(str, row)) for row in table[list(by)].itertuples(index=False)]
    colours = {legend_label(name): colour for name, colour in style.palette(table[hue]).items()}
    table = table.assign(group=[textwrap.fill(case, 44) for case in cases])
    table[hue] = table[hue].map(legend_label)

    side_by_side = table.groupby("group").size().max()
    height = 1.5 + table.group.nunique() * (0.14 + 0.125 * side_by_side)
    figure, (axes,) = canvas(title, height=height)
    sns.barplot(
        table, y="group", x=value, hue=hue, palette=colours, saturation=1, ax=axes, errorbar=None
    )
    digits = _digits_for(table[value].max())
    backing = {"color": "white", "pad": 0.2}
    for group in axes.containers:
        axes.bar_label(group, fmt=digits, fontsize=7.5, padding=2, bbox=backing)
    if level is not None:
        axes.axvline(level, color="black", ls="--", lw=1, zorder=0.9)
    axes.set_xlabel(label or LABELS.get(value, value))
    axes.set_ylabel(" · ".join(by) if len(by) > 1 else "")
    axes.margins(x=0.07)
    legend(figure, show=side_by_side > 1)
    return figure


def stacked(table: pd.DataFrame, title: str, label: str) -> Figure:
    """Draw a horizontal bar for each row, with a segment for each column."""
    figure, (axes,) = canvas(title, height=1.9 + 0.45 * len(table))
    table.plot.barh(
        stacked=True, color=style.palette(table.columns), legend=False, width=0.7, ax=axes
    )
    axes.invert_yaxis()
    axes.grid(visible=False, axis="y")
    axes.set(xlabel=label, ylabel="")
    legend(figure)
    return figure


def points(
    table: pd.DataFrame,
    x: str,
    y: str,
    *,
    title: str,
    hue: str | None = None,
    panels: str | None = None,
    xlabel: str | None = None,
    ylabel: str | None = None,
    log: str = "",
    level: float | None = None,
    joined: bool = False,
) -> Figure:
    """Draw a point for each row. ``log`` names the logarithmic axes: "x", "y" or "xy".

    If ``y`` holds names, each gets a row and ``x`` has the values. ``level`` draws a line at that
    value, and columns ``low`` and ``high`` are an interval round it. A categorical ``hue`` keeps
    each category's mark, whichever of them the table has.
    """
    table = table.dropna(subset=[x, y])
    named = not pd.api.types.is_numeric_dtype(table[y])
    places, names = pd.factorize(table[y]) if named else (table[y], [])
    if named and table.groupby(_distinct(y, hue, panels)).size().max() > 1:
        places = places + np.random.default_rng(0).uniform(-0.2, 0.2, len(table))
    drawn = table.assign(_place=places, _hue=table[hue] if hue else "")
    hues = drawn._hue.cat.categories if drawn._hue.dtype == "category" else drawn._hue
    value, error_bar = (x, "xerr") if named else (y, "yerr")

    groups = layout.split(drawn, panels)
    height = max(3.8, 1.6 + 0.21 * len(names))
    figure, all_axes = canvas(title, len(groups), height, sharex=not joined, sharey=True)
    for axes, (name, rows) in zip(all_axes, groups, strict=True):
        for number, (label, colour) in enumerate(style.palette(hues).items()):
            series = rows[rows._hue == label]
            if series.empty:
                continue
            look: dict[str, Any] = {"color": colour, "label": label}
            if joined:  # A later line is thinner, so that it cannot hide an earlier one.
                axes.plot(series[x], series._place, lw=1 if number else 2.5, **look)
                continue
            if "low" in series and series.low.notna().all():
                look[error_bar] = series[value] - series.low, series.high - series[value]
            marker = _POINT_MARKERS[number % len(_POINT_MARKERS)]
            size = _marker_size(len(series), len(table))
            axes.errorbar(series[x], series._place, fmt=marker, ms=size, **look)
        if level is not None:
            draw_line = axes.axvline if named else axes.axhline
            draw_line(level, color="black", ls="--", lw=1)
        axes.set(title=name, xlabel=xlabel or x)

    first = all_axes[0]
    first.set_ylabel(y if ylabel is None else ylabel)
    for which in log:
        log_scale(first, which)
    if "x" in log and len(groups) > 2:  # Narrow panels have room for few long numbers.
        first.xaxis.set_major_locator(LogLocator(numticks=3))
    if named:
        first.set_yticks(range(len(names)), list(names))
        first.set_ylim(len(names) - 0.5, -0.5)
    legend(figure, show=bool(hue))
    return figure


def _distinct(*columns: str | None) -> list[str]:
    return [column for column in dict.fromkeys(columns) if column]


def _digits_for(largest: float) -> str:
    if largest > 30:
        return "{:,.0f}"
    return "{:.1f}" if largest > 5 else "{:.2f}"


def _marker_size(in_series: int, in_all: int) -> float:
    if in_series > 500:
        return 1.5
    return 4 if in_all > 12 else 8


def utilisation(rows: Sequence[tuple[str, str, float]], title: str) -> Figure:
    """Draw how busy each contender keeps each unit. A row is (unit, contender, per cent)."""
    style.apply()
    table = pd.DataFrame(rows, columns=["unit", "contender", "busy"])
    label = "each unit's use while the kernels run (% of its peak)"
    figure = bars(table, ["unit"], "busy", title=title, label=label)
    figure.axes[0].set_xlim(0, 105)
    plt.close(figure)  # Otherwise Jupyter would show it twice.
    return figure


def roofline(rows: list[dict[str, Any]], tb_per_s: float, peaks: Mapping[str, float]) -> Figure:
    """Draw contenders under a roof: its slope is the bandwidth, and each level a dtype's peak."""
    style.apply()
    table = pd.DataFrame(rows)
    best = table.loc[table.tflop_per_s.idxmax()]
    reached = f"{best.tflop_per_s:,.3g} TFLOP/s, {best.of_limit:.0%} of its limit"
    legend_lines = table.contender.nunique() + len(peaks)  # Its long labels get a line each.
    figure, (axes,) = layout.canvas(
        f"{best.contender} reaches {reached}", height=3.6 + 0.2 * legend_lines
    )
    colours = style.palette(table.contender)
    layout.draw_series(axes, table, _INTENSITY, "tflop_per_s", "contender", colours, joined=False)
    span = [*table[_INTENSITY], *(peak / tb_per_s for peak in peaks.values())]
    for (dtype, peak), dashes in zip(peaks.items(), ["--", ":", "-.", "-"], strict=False):
        x = np.array([min(span) / 4, peak / tb_per_s, max(span) * 4])
        label = f"limit: {tb_per_s:.2f} TB/s, and {peak:,.0f} TFLOP/s in {dtype}"
        axes.plot(x, np.minimum(tb_per_s * x, peak), color="black", ls=dashes, lw=1, label=label)
    axes.set(xlabel="arithmetic for each byte that must move (FLOP/byte)", ylabel="TFLOP/s")
    layout.log_scale(axes, "x")
    layout.log_scale(axes, "y")
    layout.legend(figure)
    plt.close(figure)  # Otherwise Jupyter would show it twice.
    return figure


class Timeline(NamedTuple):
    copies: Intervals
    kernels: Intervals
    host: Mapping[str, Intervals]  # The host spent these intervals in the span of each name.
    wall_us: float
    busy: float  # The GPU worked for this share of the time.


def draw_timelines(timelines: Mapping[str, Timeline], title: str, shared_time: bool) -> Figure:
    size = (style.WIDTH, 1.3 + 1.05 * len(timelines))
    figure, panels = plt.subplots(len(timelines), figsize=size, sharex=shared_time, squeeze=False)
    layout.titled(figure, title)
    colours = style.palette(span for timeline in timelines.values() for span in timeline.host)
    for axes, (name, timeline) in zip(panels[:, 0], timelines.items(), strict=True):
        # A copy may be far narrower than a pixel, so it gets an edge.
        _draw_row(axes, "copies", timeline.copies, color="black", lw=0.4)
        _draw_row(axes, "kernels", timeline.kernels, color="#444444", lw=0)
        for span, colour in colours.items():
            _draw_row(axes, "host", timeline.host.get(span, []), color=colour, lw=0, label=span)
        axes.set_yticks(range(len(_ROWS)), _ROWS)
        axes.set_ylim(-0.5, len(_ROWS) - 0.5)
        axes.grid(visible=False, axis="y")
        if name:
            axes.set_title(f"{name}: GPU busy {timeline.busy:.0%}", loc="left")
    panels[-1, 0].set_xlabel("time (ms)")
    layout.legend(figure)
    return figure


def _draw_row(axes: Any, row: str, intervals: Intervals, **look: Any) -> None:
    bars = [(start / 1000, (end - start) / 1000) for start, end in intervals]
    axes.broken_barh(bars, (_ROWS.index(row) - 0.4, 0.8), snap=False, rasterized=True, **look)


def time_panels(
    panels: Mapping[str, list[dict[str, Any]]],
    contenders: Iterable[str],
    *,
    title: str,
    xlabel: str,
    categories: list[str] | None,
    joined: bool,
) -> Figure:
    """Draw each panel's rows at their "place", which is a number or an index of ``categories``."""
    style.apply()
    across = 2 if len(panels) == 4 else min(len(panels), 3)
    down = math.ceil(len(panels) / across)
    title_height = 0.2 * (len(title) // layout.TITLE_WIDTH)
    figure = plt.figure(figsize=(style.WIDTH, 1.4 + 2.4 * down + title_height))
    layout.titled(figure, title)
    grid = figure.subplots(down, across, sharex=True, sharey=True, squeeze=False)
    colours = style.palette(contenders)
    for axes, (name, rows) in zip(grid.flat, panels.items(), strict=False):
        layout.draw_series(axes, pd.DataFrame(rows), "place", "us", "contender", colours, joined)
        axes.set_title(textwrap.fill(name, 90 // across))
        axes.tick_params(labelbottom=True)
        axes.set_xlabel(xlabel)
        if categories is None:
            log_scale(axes, "x")
        else:
            _label_categories(axes, categories, across)
    for axes in grid.flat[len(panels) :]:
        axes.remove()
    log_scale(grid[0, 0], "y")
    for axes in grid[:, 0]:
        axes.set_ylabel(LABELS["us"])
    legend(figure)
    plt.close(figure)  # Otherwise Jupyter would show it twice.
    return figure


def _label_categories(axes: Any, categories: list[str], across: int) -> None:
    step = math.ceil(len(categories) * across / _MAX_TICKS)
    labels = [textwrap.fill(each, 30, max_lines=3) for each in categories[::step]]
    crowded = len("".join(labels)) * across > 50
    turned = {"rotation": 40, "ha": "right"} if crowded else {}
    axes.set_xticks(range(0, len(categories), step), labels, **turned)
    axes.set_xlim(-0.5, len(categories) - 0.5)
