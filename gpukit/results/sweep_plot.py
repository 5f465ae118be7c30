"""``Sweep.plot``: time against one parameter, with a panel for each value of the others."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure

from gpukit.parameters import unknown
from gpukit.plots import layout, style
from gpukit.results.record import Case, as_shown, describe

MAX_PANELS = 12
_MAX_TICKS = 24  # A row of panels has room for this many labels of categories.


def time_against(x: str, cases: list[Case], times: pd.DataFrame) -> Figure:
    """Draw time against the parameter ``x``. ``times`` is the table of these cases.

    Each combination of the other parameters gets a panel. If that would make too many panels, all
    the cases share one, as points without lines.
    """
    names = list(dict.fromkeys(name for case in cases for name in case.parameters))
    if x not in names:
        raise unknown("parameter", x, names or ["none"])
    others = [name for name in names if _varies_apart(cases, name, x)]

    # Positive numbers go on a logarithmic axis. Any other values are spaced evenly, as categories.
    values: list[Any] = [case.parameters.get(x) for case in cases]
    numeric = all(type(value) in (int, float) and value > 0 for value in values)
    if numeric:
        categories = None
        places = values
        last = max(cases, key=lambda case: case.parameters[x])
    else:
        labels = [str(as_shown(value)) for value in values]
        categories = list(dict.fromkeys(labels))
        places = [categories.index(label) for label in labels]
        last = cases[-1]

    panels: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for case, place in zip(cases, places, strict=True):
        timed = [row | {"place": place} for row in case.rows() if row["status"] == "timed"]
        panels[_describe(case, others)] += timed
    too_many = len(panels) > MAX_PANELS
    if too_many:
        panels = {"": [row for rows in panels.values() for row in rows]}

    return _draw_panels(
        panels,
        times,
        title=_title(last, [x, *others]),
        xlabel=x,
        categories=categories,
        joined=numeric and not too_many,
    )


def with_other_runs(cases: list[Case], others: dict[str, list[Case]]) -> list[Case]:
    """Return the cases with a parameter ``from``, so that each run gets panels of its own."""
    wanted = {case.key for case in cases}
    runs = {"this run": cases, **others}
    return [
        case.model_copy(update={"parameters": case.parameters | {"from": name}})
        for name, each in runs.items()
        for case in each
        if case.key in wanted
    ]


def _varies_apart(cases: list[Case], name: str, x: str) -> bool:
    """Say whether ``name`` tells apart cases with one ``x``. A size set by a shape does not."""
    alone = {repr(case.parameters.get(x)) for case in cases}
    together = {repr([case.parameters.get(x), case.parameters.get(name)]) for case in cases}
    return len(together) > len(alone)


def _describe(case: Case, names: list[str]) -> str:
    return describe({name: case.parameters.get(name) for name in names})


def _title(case: Case, names: list[str]) -> str:
    """Say which contender is fastest in this case, and by how much it beats the first."""
    first = next(name for name in case.timings if case.timed(name))
    fastest = case.fastest()
    title = f"At {_describe(case, names)}, {fastest} has the lowest time"
    if fastest and fastest != first:
        title += f". Its speed-up over {first} is {case.speedup(fastest, first)}"
    return title


def _draw_panels(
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
    title_height = 0.2 * (len(title) // layout.TITLE_WIDTH)
    figure = plt.figure(figsize=(style.WIDTH, 1.4 + 2.4 * down + title_height))
    layout.titled(figure, title)
    grid = figure.subplots(down, across, sharex=True, sharey=True, squeeze=False)
    colours = style.palette(times.contender)
    for axes, (name, rows) in zip(grid.flat, panels.items(), strict=False):
        layout.draw_series(axes, pd.DataFrame(rows), "place", "us", "contender", colours, joined)
        axes.set_title(textwrap.fill(name, 90 // across))
        axes.tick_params(labelbottom=True)
        axes.set_xlabel(xlabel)
        if categories is None:
            layout.log_scale(axes, "x")
        else:
            _label_categories(axes, categories, across)
    for axes in grid.flat[len(panels) :]:
        axes.remove()
    layout.log_scale(grid[0, 0], "y")
    for axes in grid[:, 0]:
        axes.set_ylabel(layout.LABELS["us"])
    layout.legend(figure)
    plt.close(figure)  # Otherwise Jupyter would show it twice.
    return figure


def _label_categories(axes: Any, categories: list[str], across: int) -> None:
    step = math.ceil(len(categories) * across / _MAX_TICKS)
    labels = [textwrap.fill(each, 30, max_lines=3) for each in categories[::step]]
    crowded = len("".join(labels)) * across > 50
    turned = {"rotation": 40, "ha": "right"} if crowded else {}
    axes.set_xticks(range(0, len(categories), step), labels, **turned)
    axes.set_xlim(-0.5, len(categories) - 0.5)
