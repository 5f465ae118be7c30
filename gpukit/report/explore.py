"""``Sweep.plot``: a figure of any sweep, against any of its parameters."""

import textwrap
from collections import defaultdict
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure

from gpukit.parameters import unknown
from gpukit.report import style
from gpukit.report.figures import LABELS, bars, draw, keep_numbers, legend, log_scale, titled
from gpukit.results.record import Case, describe
from gpukit.results.sweep import Sweep
from gpukit.results.timing import NotMeasured

MOST_PANELS = 12


def against(sweep: Sweep, x: str) -> Figure:
    """Time against any parameter. Others that vary get panels, or where those would be too many,
    no lines."""
    style.apply()
    cases, table = [case for case in sweep if case.fastest()], sweep.times()
    names = list(dict.fromkeys(name for case in cases for name in case.parameters))
    if x not in names:
        raise unknown("parameter", x, names or ["none"])
    values: list[Any] = [case.parameters.get(x) for case in cases]
    numeric = all(type(each) in (int, float) and each > 0 for each in values)
    order = sorted(set(values)) if numeric else list(dict.fromkeys(map(_shown, values)))
    # A parameter that only follows x, as a size may follow a shape, tells no cases apart.
    follows = len({*map(repr, values)})
    others = [
        n
        for n in names
        if len({repr([c.parameters.get(k) for k in (x, n)]) for c in cases}) > follows
    ]
    panels: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for case, value in zip(cases, values, strict=True):
        place = value if numeric else order.index(_shown(value))
        name = describe({each: case.parameters.get(each) for each in others})
        panels[name] += [row | {"place": place} for row in case.rows() if row["status"] == "timed"]
    if not (joined := len(panels) <= MOST_PANELS):
        panels = {"": [row for rows in panels.values() for row in rows]}

    last = max(cases, key=lambda case: case.parameters[x]) if numeric else cases[-1]
    first, fastest = next(name for name in last.timings if last.timed(name)), last.fastest()
    where = describe({name: last.parameters.get(name) for name in (x, *others)})
    title = f"At {where}, {fastest} has the lowest time"
    if fastest and fastest != first:
        title += f": {last.speedup(fastest, first)} the speed of {first}"
    figure = titled(plt.figure(), title)
    across = min(len(panels), 2 if len(panels) == 4 else 3)
    down = -(-len(panels) // across)
    figure.set_size_inches(style.WIDTH, 1.4 + 2.4 * down + len(title) // 78 * 0.2)
    grid = figure.subplots(down, across, sharex=True, sharey=True, squeeze=False)
    colours = style.palette(table.contender)
    for axes, (name, rows) in zip(grid.flat, panels.items(), strict=False):
        draw(axes, pd.DataFrame(rows), "place", "us", "contender", colours, joined and numeric)
        axes.set_title(textwrap.fill(name, 90 // across))
        axes.tick_params(labelbottom=True)
        if numeric:
            log_scale(axes, "x")
        else:
            step = -(-len(order) * across // 24)
            labels = [textwrap.fill(each, 30, max_lines=3) for each in order[::step]]
            turned = {"rotation": 40, "ha": "right"} if len("".join(labels)) * across > 50 else {}
            axes.set_xticks(range(0, len(order), step), labels, **turned)
            axes.set_xlim(-0.5, len(order) - 0.5)
        axes.set_xlabel(x)
    for axes in grid.flat[len(panels) :]:
        axes.remove()
    log_scale(grid[0, 0], "y")
    for axes in grid[:, 0]:
        axes.set_ylabel(LABELS["us"])
    keep_numbers(figure, table.iloc[:, : table.columns.get_loc("high") + 1])
    legend(figure)
    plt.close(figure)  # or Jupyter would show it twice
    return figure


def _shown(value: Any) -> str:
    return str(tuple(value) if isinstance(value, list) else value)


def times_behind(claim: str, used: list[tuple[Case, str | None]]) -> Figure:
    """The times that a claim rests on, or of many cases the first."""
    rows = {
        (case.label, name): case.time(name).value
        for case, name in used
        if name and case.timed(name)
    }
    if not rows:
        raise NotMeasured(f"no figure shows what this rests on: {claim}".removesuffix("."))
    table = pd.Series(rows).rename_axis(["case", "contender"]).reset_index(name="us")
    shown = table[table.case.isin(table.case.unique()[:MOST_PANELS])]
    some = f"Some of the {table.case.nunique()} cases" if len(shown) < len(table) else "The times"
    return bars(shown, ["case"], "us", title=f"{some} behind the claim: {claim}")
