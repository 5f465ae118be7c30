"""Whole figures of points, grids and trees, so that a notebook's cell need only make the table."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import LogLocator

from gpukit.report import figures, style

_MARKERS = "os^DXvP*"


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
    """A point for each row. ``log`` names the logarithmic axes: "x", "y" or "xy".

    If ``y`` holds names, each gets a row and ``x`` has the values. ``level`` draws a line at that
    value, and columns ``low`` and ``high`` are an interval round it.
    """
    table = table.dropna(subset=[x, y])
    named, hues = not pd.api.types.is_numeric_dtype(table[y]), table[hue] if hue else ""
    places, names = pd.factorize(table[y]) if named else (table[y], [])
    crowded = named and table.groupby([*filter(None, [y, hue, panels])]).size().max() > 1
    places = places + np.random.default_rng(0).uniform(-0.2, 0.2, len(table)) * crowded
    drawn, value = table.assign(_place=places, _hue=hues), x if named else y
    parts = list(drawn.groupby(panels, sort=False)) if panels else [("", drawn)]
    height = max(3.8, 1.6 + 0.21 * len(names))
    figure, every = figures.canvas(title, len(parts), height, sharex=not joined, sharey=True)
    for axes, (name, rows) in zip(every, parts, strict=True):
        for number, (label, colour) in enumerate(style.palette(drawn._hue).items()):
            if (some := rows[rows._hue == label]).empty:
                continue
            look: dict[str, Any] = {"color": colour, "label": label}
            if joined:  # a later line is thinner, so that it cannot hide an earlier one
                axes.plot(some[x], some._place, lw=1 if number else 2.5, **look)
                continue
            if "low" in some and some.low.notna().all():
                look["xerr" if named else "yerr"] = some[value] - some.low, some.high - some[value]
            size = 1.5 if len(some) > 500 else 4 if len(table) > 12 else 8
            axes.errorbar(some[x], some._place, fmt=_MARKERS[number % 8], ms=size, **look)
        if level is not None:
            (axes.axvline if named else axes.axhline)(level, color="black", ls="--", lw=1)
        axes.set(title=str(name), xlabel=xlabel or x)
    every[0].set_ylabel(y if ylabel is None else ylabel)
    for which in log:
        figures.log_scale(every[0], which)
    if "x" in log and len(parts) > 2:  # narrow panels have room for few long numbers
        every[0].xaxis.set_major_locator(LogLocator(numticks=3))
    if named:
        every[0].set_yticks(range(len(names)), list(names))
        every[0].set_ylim(len(names) - 0.5, -0.5)
    figures.keep_numbers(figure, table)
    figures.legend(figure, show=bool(hue))
    return figure


def heat_maps(
    grids: Mapping[str, pd.DataFrame],
    *,
    title: str,
    frame: tuple[float, float] | None = None,
    diverging: bool = False,
    **options: Any,
) -> Figure:
    """A panel for each grid, under one scale. The options are those of ``heat``.

    ``frame`` outlines the last grid's cells whose row and column both lie in that range.
    """
    figure, every = figures.canvas(title, len(grids), height=4.2)
    for axes, (name, grid) in zip(every, grids.items(), strict=True):
        figures.heat(axes, grid, name, diverging, **options)
    if frame:
        (left, right), (bottom, top) = (
            (side.searchsorted(frame[0]), side.searchsorted(frame[1], "right"))
            for side in (grid.columns, grid.index)
        )
        size = right - left, top - bottom
        axes.add_patch(Rectangle((left, bottom), *size, fill=False, ec="black", lw=2))
    return figure


def decision_tree(tree: Any, classes: Sequence[str]) -> Figure:
    """A scikit-learn tree that was fitted to a table, with its tests and its choices alone."""
    from sklearn.tree import plot_tree

    title = f"The tree's {tree.get_n_leaves()} leaves; a test that holds leads to the left"
    figure, (axes,) = figures.canvas(title, height=3.6)
    names = {
        "feature_names": list(tree.feature_names_in_),
        "class_names": [classes[int(each)] for each in tree.classes_],
    }
    for box in plot_tree(
        tree, label="none", impurity=False, precision=1, fontsize=8, ax=axes, **names
    ):
        lines = box.get_text().split("\n")
        box.set_text(lines[0] if "<=" in lines[0] else lines[-1])
    return figure
