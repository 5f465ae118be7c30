"""These draw grids of ratios as heat maps, and the decision tree that is fitted to such grids."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from gpukit.plots import layout, style
from gpukit.plots.layout import canvas, log_scale


def heat(
    axes: Axes,
    grid: pd.DataFrame,
    label: str,
    diverging: bool,
    top: float | None = None,
    written: str = "{:.2f}",
    scale: str = "ratio (×)",
) -> None:
    """Draw a grid of ratios, each written in its cell. ``diverging`` puts 1 at the middle colour.

    The grids of one figure share a colour bar, which ``scale`` names.
    """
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
    _share_colour_bar(axes.figure, diverging, top, scale)


def _share_colour_bar(figure: Any, diverging: bool, top: float | None, label: str) -> None:
    """Colour all the figure's grids by one scale, which covers the values of them all."""
    panels = layout.panels_of(figure)
    meshes: list[Any] = [c for axes in panels for c in axes.collections if isinstance(c, QuadMesh)]
    values = np.ma.concatenate([mesh.get_array().ravel() for mesh in meshes])
    most = max(top or values.max(), 1.01)
    if diverging:
        most = max(most, 1 / values.min())
    norm = LogNorm(1 / most if diverging else 1, most)
    for mesh in meshes:
        if mesh.colorbar:
            mesh.colorbar.remove()
        mesh.set_norm(norm)
        for cell, value in zip(mesh.axes.texts, mesh.get_array().compressed(), strict=False):
            is_dark = not diverging and norm(value) > 0.6
            cell.set_color("white" if is_dark else "black")
    bar = figure.colorbar(meshes[-1], ax=panels, label=label, aspect=30, pad=0.02)
    log_scale(bar.ax, "y")


def heat_maps(
    grids: Mapping[str, pd.DataFrame],
    *,
    title: str,
    frame: tuple[float, float] | None = None,
    diverging: bool = False,
    **options: Any,
) -> Figure:
    """Draw a panel for each grid, under one scale. The options are those of ``heat``.

    ``frame`` outlines the last grid's cells whose row and column both lie in that range.
    """
    figure, all_axes = canvas(title, len(grids), height=4.2)
    for axes, (name, grid) in zip(all_axes, grids.items(), strict=True):
        heat(axes, grid, name, diverging, **options)
    if frame:
        low, high = frame
        left = grid.columns.searchsorted(low)
        bottom = grid.index.searchsorted(low)
        width = grid.columns.searchsorted(high, "right") - left
        height = grid.index.searchsorted(high, "right") - bottom
        axes.add_patch(Rectangle((left, bottom), width, height, fill=False, ec="black", lw=2))
    return figure


def decision_tree(tree: Any, classes: Sequence[str]) -> Figure:
    """Draw a scikit-learn tree that was fitted to a table, as indented rules that fit a phone."""
    rules = list(_rules(tree, classes, node=0, depth=0))
    figure, (axes,) = canvas(f"The tree's {tree.get_n_leaves()} leaves, as rules")
    figure.set_size_inches(layout.NARROW_WIDTH, 0.5 + 0.22 * len(rules))
    for row, (depth, text) in enumerate(rules):
        axes.text(depth, row, text, va="center", fontsize=9)
    axes.set(xlim=(0, 16), ylim=(len(rules) - 0.5, -0.5))
    axes.set_axis_off()
    return figure


def _rules(tree: Any, classes: Sequence[str], node: int, depth: int) -> Iterator[tuple[int, str]]:
    """Yield each line for the tree under ``node``, with its depth. A leaf ends its test's line."""
    nodes = tree.tree_

    def choice_at(node: int) -> str:
        is_leaf = nodes.children_left[node] < 0
        return classes[int(tree.classes_[nodes.value[node].argmax()])] if is_leaf else ""

    if choice := choice_at(node):
        yield depth, f"always: {choice}"
        return
    feature = tree.feature_names_in_[nodes.feature[node]]
    for sign, child in (("≤", nodes.children_left[node]), (">", nodes.children_right[node])):
        yield depth, f"if {feature} {sign} {nodes.threshold[node]:,.8g}: {choice_at(child)}"
        if not choice_at(child):
            yield from _rules(tree, classes, child, depth + 1)
