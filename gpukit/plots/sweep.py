"""This draws the panels of ``Sweep.plot``, which show time against one parameter."""

import math
import textwrap
from collections.abc import Mapping
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure

from gpukit.plots import parts, style

_MOST_TICKS = 24  # A row of panels has room for this many labels of categories.


def time_panels(
    panels: Mapping[str, list[dict[str, Any]]],
    times: pd.DataFrame,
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
    title_height = 0.2 * (len(title) // parts.TITLE_WIDTH)
    figure = plt.figure(figsize=(style.WIDTH, 1.4 + 2.4 * down + title_height))
    parts.titled(figure, title)
    grid = figure.subplots(down, across, sharex=True, sharey=True, squeeze=False)
    colours = style.palette(times.contender)
    for axes, (name, rows) in zip(grid.flat, panels.items(), strict=False):
        parts.draw_series(axes, pd.DataFrame(rows), "place", "us", "contender", colours, joined)
        axes.set_title(textwrap.fill(name, 90 // across))
        axes.tick_params(labelbottom=True)
        axes.set_xlabel(xlabel)
        if categories is None:
            parts.log_scale(axes, "x")
        else:
            _label_categories(axes, categories, across)
    for axes in grid.flat[len(panels) :]:
        axes.remove()
    parts.log_scale(grid[0, 0], "y")
    for axes in grid[:, 0]:
        axes.set_ylabel(parts.LABELS["us"])
    parts.keep_numbers(figure, times.loc[:, :"high"])
    parts.legend(figure)
    plt.close(figure)  # Otherwise Jupyter would show it twice.
    return figure


def _label_categories(axes: Any, categories: list[str], across: int) -> None:
    step = math.ceil(len(categories) * across / _MOST_TICKS)
    labels = [textwrap.fill(each, 30, max_lines=3) for each in categories[::step]]
    crowded = len("".join(labels)) * across > 50
    turned = {"rotation": 40, "ha": "right"} if crowded else {}
    axes.set_xticks(range(0, len(categories), step), labels, **turned)
    axes.set_xlim(-0.5, len(categories) - 0.5)
