"""The figures that notebooks share. Each takes a table and a title that was computed from it."""

import textwrap
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection, QuadMesh
from matplotlib.colors import LogNorm
from matplotlib.container import BarContainer
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from gpukit.report import style
from gpukit.results.standing import OURS
from gpukit.results.sweep import Sweep
from gpukit.results.timing import EMPTY, LIMIT

LABELS = {
    "us": "time (µs)",
    "gb_per_s": "bandwidth (GB/s)",
    "of_limit": "speed (% of the copy limit)",
    "speedup": "speed-up (×)",
}
_MARKERS = "osD^vP*X"
_numbers = weakref.WeakKeyDictionary[Figure, pd.DataFrame]()


def canvas(title: str, panels: int = 1, height: float = 3.8, **options: Any) -> tuple[Figure, Any]:
    """A titled figure, and a list of its side-by-side panels."""
    size = (style.WIDTH, height)
    figure, axes = plt.subplots(1, panels, figsize=size, squeeze=False, **options)
    return titled(figure, title), list(axes[0])


def titled(figure: Figure, title: str) -> Figure:
    figure.suptitle(textwrap.fill(title, 78), x=0.01, ha="left", fontsize=11, fontweight="bold")
    return figure


def legend(figure: Figure, show: bool = True) -> None:
    """One legend under the figure, in place of those of its panels."""
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        handles, names = axes.get_legend_handles_labels()
        entries |= dict(zip(names, handles, strict=True))
        if own := axes.get_legend():
            own.remove()
    if entries and show:
        columns = max(min(len(entries), 90 // (max(map(len, entries)) + 6)), 1)
        place: Any = "outside lower center"
        names = [textwrap.fill(name, 80) for name in entries]
        figure.legend(list(entries.values()), names, loc=place, ncols=columns)


def _visible(name: Any) -> str:
    """matplotlib leaves a label that starts with an underscore out of legends."""
    return f" {name}" if str(name).startswith("_") else str(name)


def keep_numbers(figure: Any, table: pd.DataFrame) -> None:
    """For the folded table under the figure."""
    _numbers[figure] = pd.concat([*([_numbers[figure]] if figure in _numbers else []), table])


def numbers_of(figure: Figure) -> pd.DataFrame:
    """What was kept, or else whatever points and bars the figure has."""
    if figure in _numbers:
        return _numbers[figure]
    rows = []
    for axes in figure.axes:
        x, y = axes.get_xlabel() or "x", axes.get_ylabel() or "y"
        drawn: list[Any] = [line.get_xydata() for line in axes.lines]
        drawn += [c.get_offsets() for c in axes.collections if isinstance(c, PathCollection)]
        drawn += [
            [
                (bar.get_center()[0], bar.get_height())
                if each.orientation == "vertical"
                else (bar.get_width(), bar.get_center()[1])
                for bar in each
            ]
            for each in axes.containers
            if isinstance(each, BarContainer)
        ]
        for number, points in enumerate(filter(len, drawn), start=1):
            rows += [{"panel": axes.get_title(), "series": number, x: a, y: b} for a, b in points]
    return pd.DataFrame(rows)


def log_scale(axes: Axes, which: str) -> None:
    axes.set(**{f"{which}scale": "log"})
    axis = axes.xaxis if which == "x" else axes.yaxis
    low, high = axis.get_view_interval()
    by_range = {8: (1, 1.5, 2, 3, 5, 7), 20: (1, 2, 5), 100: (1, 3)}
    within_a_decade = next((ticks for most, ticks in by_range.items() if high < most * low), (1,))
    axis.set_major_locator(LogLocator(subs=within_a_decade))
    style.plain_numbers(axis)


def _panels(table: pd.DataFrame, column: str | None) -> list[tuple[str, pd.DataFrame]]:
    if column is None:
        return [("", table)]
    return [(str(value), rows) for value, rows in table.groupby(column, sort=False)]


def draw(
    axes: Axes, rows: Any, x: str, y: str, hue: str, colours: dict[str, str], joined: bool = True
) -> None:
    for number, (label, colour) in enumerate(colours.items()):
        line, look = rows[rows[hue] == label].sort_values(x), dict[str, Any](color=colour)
        if label in (LIMIT, EMPTY):
            look |= {"ls": "--", "lw": 1} if joined else {"marker": "_", "ms": 14}
        else:
            look |= {"marker": _MARKERS[number % 8], "ms": 4 if joined else 6}
        look |= {} if joined else {"ls": ""}
        axes.plot(line[x], line[y], label=_visible(label), **look)
        if y in ("us", "speedup") and joined:
            axes.fill_between(line[x], line.low, line.high, color=colour, alpha=0.2, lw=0)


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
    """``y`` against a logarithmic ``x``, with the interval as a band where the table has one."""
    table = table.dropna(subset=y) if hue in table else table.assign(**{hue: ""})
    parts, colours = _panels(table, panels), style.palette(table[hue])
    figure, every = canvas(title, len(parts), sharey=True)
    for axes, (name, rows) in zip(every, parts, strict=True):
        draw(axes, rows, x, y, hue, colours)
        for position, text in (marks or {}).items():
            axes.axvline(position, color=style.GREY, ls=":", label=text)
        if level is not None:
            axes.axhline(level, color=style.GREY, lw=1)
        axes.set(xlabel=xlabel or x, title=name)
        log_scale(axes, "x")
    if log:
        log_scale(every[0], "y")
    else:
        every[0].set_ylim(bottom=0)
    every[0].set_ylabel(ylabel or LABELS.get(y, y))
    interval = ["low", "high"] * (y in ("us", "speedup"))
    keep_numbers(figure, table[[*dict.fromkeys(filter(None, [panels, hue, x, y, *interval]))]])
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
    """A group of horizontal bars for each case, named by the columns ``by``."""
    table = table.dropna(subset=value)
    if value == "of_limit":
        label = label or ("speed (% of the limit)" if "tflop_per_s" in table else None)
        table, level = table[table[hue] != LIMIT].assign(of_limit=100 * table.of_limit), 100
    cases = [" · ".join(map(str, row)) for row in table[list(by)].itertuples(index=False)]
    shown = table[[*dict.fromkeys([*by, hue, value])]]
    colours = {_visible(name): colour for name, colour in style.palette(table[hue]).items()}
    table = table.assign(
        group=[textwrap.fill(c, 44) for c in cases], **{hue: table[hue].map(_visible)}
    )
    side_by_side = table.groupby("group").size().max()
    height = 1.5 + table.group.nunique() * (0.14 + 0.125 * side_by_side)
    figure, (axes,) = canvas(title, height=height)
    sns.barplot(
        table, y="group", x=value, hue=hue, palette=colours, saturation=1, ax=axes, errorbar=None
    )
    most = table[value].max()
    digits = "{:,.0f}" if most > 30 else "{:.1f}" if most > 5 else "{:.2f}"
    backing = {"color": "white", "pad": 0.2}
    for group in axes.containers:
        axes.bar_label(group, fmt=digits, fontsize=7.5, padding=2, bbox=backing)
    if level is not None:
        axes.axvline(level, color="black", ls="--", lw=1, zorder=0.9)
    axes.set(xlabel=label or LABELS.get(value, value), ylabel=" · ".join(by) * (len(by) > 1))
    axes.margins(x=0.07)
    keep_numbers(figure, shown)
    legend(figure, show=side_by_side > 1)
    return figure


def stacked(table: pd.DataFrame, title: str, label: str) -> Figure:
    """A horizontal bar for each row, in segments for the columns."""
    figure, (axes,) = canvas(title, height=1.9 + 0.45 * len(table))
    table.plot.barh(
        stacked=True, color=style.palette(table.columns), legend=False, width=0.7, ax=axes
    )
    axes.invert_yaxis()
    axes.grid(visible=False, axis="y")
    axes.set(xlabel=label, ylabel="")
    keep_numbers(figure, table.reset_index(names=""))
    legend(figure)
    return figure


def heat(
    axes: Axes,
    grid: pd.DataFrame,
    label: str,
    diverging: bool,
    top: float | None = None,
    written: str = "{:.2f}",
    scale: str = "ratio (×)",
) -> None:
    """A grid of ratios, each written in its cell. ``diverging`` puts 1 at the colours' middle.

    The grids of one figure share a colour bar, which ``scale`` names.
    """
    figure: Any = axes.figure
    blend = sns.blend_palette([style.ORANGE, "white", style.GREEN], as_cmap=True)
    text = grid.map(lambda ratio: written.format(ratio) if ratio < 10 else f"{ratio:.0f}")
    sns.heatmap(
        grid, annot=text, fmt="", cmap=blend if diverging else "Blues", cbar=False, linewidths=0.5,
        annot_kws={"fontsize": 7.5}, ax=axes, xticklabels=True, yticklabels=True,
    )  # fmt: skip
    axes.invert_yaxis()
    axes.tick_params(axis="y", rotation=0)
    axes.tick_params(axis="x", rotation=45)
    axes.grid(visible=False)
    axes.set_title(label)
    keep_numbers(figure, grid.reset_index().assign(panel=label))

    panels = [each for each in figure.axes if each.get_label() != "<colorbar>"]
    meshes: list[Any] = [c for each in panels for c in each.collections if isinstance(c, QuadMesh)]
    values = np.ma.concatenate([mesh.get_array().ravel() for mesh in meshes])
    most = max(top or values.max(), 1 / values.min() if diverging else 0, 1.01)
    norm = LogNorm(1 / most if diverging else 1, most)
    for mesh in meshes:
        if mesh.colorbar:
            mesh.colorbar.remove()
        mesh.set_norm(norm)
        for cell, value in zip(mesh.axes.texts, mesh.get_array().compressed(), strict=False):
            cell.set_color("white" if not diverging and norm(value) > 0.6 else "black")
    bar = figure.colorbar(meshes[-1], ax=panels, label=scale, aspect=30, pad=0.02)
    log_scale(bar.ax, "y")


def ladder(sweep: Sweep, by: Sequence[str], what: str) -> Figure:
    """Every contender's share of the copy limit, in each case."""
    shares = [ratio.value for ratio in sweep.each_speedup(OURS, LIMIT)]
    span = " to ".join(dict.fromkeys(f"{share:.0%}" for share in (min(shares), max(shares))))
    wins = sum(case.fastest() == OURS for case in sweep)
    title = (
        f"{what}: tuned reaches {span} of the copy limit, "
        f"and has the lowest time in {wins} of {len(sweep)} cases"
    )
    return bars(sweep.times(), by, title=title)
