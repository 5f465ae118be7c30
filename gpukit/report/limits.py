"""Figures of how near contenders come to the hardware's limits."""

import base64
from collections.abc import Sequence
from html import escape

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from gpukit.report import figures, style
from gpukit.results.causes import UNITS
from gpukit.results.timing import LIMIT, NotMeasured, Race

_SHOWN = UNITS | {"threads_pct": "the GPU's room for threads"}


def utilisation(counters: dict[str, dict[str, float]], title: str) -> Figure:
    """How busy each contender keeps the units that either of them uses."""
    style.apply()
    rows = [
        {"unit": label.removeprefix("the "), "contender": name, "busy": each.get(unit, 0)}
        for unit, label in _SHOWN.items()
        for name, each in counters.items()
        if unit == "dram_pct" or max(c.get(unit, 0) for c in counters.values()) >= 3
    ]
    label = "in use while its kernels run (% of the peak)"
    figure = figures.bars(pd.DataFrame(rows), ["unit"], "busy", title=title, label=label)
    figure.axes[0].set_xlim(0, 105)
    plt.close(figure)  # or Jupyter would show it twice
    return figure


def roofline(races: Sequence[Race]) -> Figure:
    """The slope is the fastest copy of these races, and each level a large product by cuBLAS."""
    style.apply()
    known = [race for race in races if race.arithmetic_us and race.nbytes and race.timed(LIMIT)]
    table = pd.DataFrame(
        {"flop per byte": (race.flops or 0) / (race.nbytes or 1)} | row
        for race in known
        for row in race.rows()
        if row["contender"] in race.contenders and row["status"] == "timed"
    )
    if table.empty:
        raise NotMeasured("a roofline needs a timed trial with both nbytes and flops")
    best = table.loc[table.tflop_per_s.idxmax()]
    reached = f"{best.tflop_per_s:,.3g} TFLOP/s, {best.of_limit:.0%} of its limit"
    title = f"{best.contender} reaches {reached}"
    figure, (axes,) = figures.canvas(title)
    colours = style.palette(table.contender)
    figures.draw(axes, table, "flop per byte", "tflop_per_s", "contender", colours, joined=False)
    slope = max((race.nbytes or 0) / race[LIMIT].time.value / 1e6 for race in known)
    peaks = {race.peak.dtype: race.peak.tflop_per_s for race in known if race.peak}
    span = [*table["flop per byte"], *(peak / slope for peak in peaks.values())]
    for (dtype, peak), dashes in zip(peaks.items(), ["--", ":", "-.", "-"], strict=False):
        x = np.array([min(span) / 4, peak / slope, max(span) * 4])
        label = f"limit: {slope:.2f} TB/s, and {peak:,.0f} TFLOP/s in {dtype}"
        axes.plot(x, np.minimum(slope * x, peak), color="black", ls=dashes, lw=1, label=label)
    axes.set(xlabel="arithmetic for each byte that must move (FLOP/byte)", ylabel="TFLOP/s")
    figures.log_scale(axes, "x")
    figures.log_scale(axes, "y")
    figures.keep_numbers(figure, table[["contender", "flop per byte", "tflop_per_s", "of_limit"]])
    figures.legend(figure)
    plt.close(figure)
    return figure


def embedded(figure: Figure) -> str:
    """As an HTML image."""
    alt, image = escape(figure.get_suptitle()), base64.b64encode(style.as_svg(figure).encode())
    return f'<img alt="{alt}" src="data:image/svg+xml;base64,{image.decode()}">'
