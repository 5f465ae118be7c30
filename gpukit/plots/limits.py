"""These figures show how near contenders come to the hardware's limits."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from gpukit.plots import charts, parts, style

_INTENSITY = "flop per byte"


def utilisation(rows: Sequence[tuple[str, str, float]], title: str) -> Figure:
    """Draw how busy each contender keeps each unit. A row is (unit, contender, per cent)."""
    style.apply()
    table = pd.DataFrame(rows, columns=["unit", "contender", "busy"])
    label = "each unit's use while the kernels run (% of its peak)"
    figure = charts.bars(table, ["unit"], "busy", title=title, label=label)
    figure.axes[0].set_xlim(0, 105)
    plt.close(figure)  # Otherwise Jupyter would show it twice.
    return figure


def roofline(rows: list[dict[str, Any]], tb_per_s: float, peaks: Mapping[str, float]) -> Figure:
    """Draw contenders under a roof: its slope is the bandwidth, and each level a dtype's peak."""
    style.apply()
    table = pd.DataFrame(rows)
    best = table.loc[table.tflop_per_s.idxmax()]
    reached = f"{best.tflop_per_s:,.3g} TFLOP/s, {best.of_limit:.0%} of its limit"
    legend_height = 0.2 * (
        table.contender.nunique() + len(peaks)
    )  # Its long labels get a line each.
    figure, (axes,) = parts.canvas(
        f"{best.contender} reaches {reached}", height=3.6 + legend_height
    )
    colours = style.palette(table.contender)
    parts.draw_series(axes, table, _INTENSITY, "tflop_per_s", "contender", colours, joined=False)
    span = [*table[_INTENSITY], *(peak / tb_per_s for peak in peaks.values())]
    for (dtype, peak), dashes in zip(peaks.items(), ["--", ":", "-.", "-"], strict=False):
        x = np.array([min(span) / 4, peak / tb_per_s, max(span) * 4])
        label = f"limit: {tb_per_s:.2f} TB/s, and {peak:,.0f} TFLOP/s in {dtype}"
        axes.plot(x, np.minimum(tb_per_s * x, peak), color="black", ls=dashes, lw=1, label=label)
    axes.set(xlabel="arithmetic for each byte that must move (FLOP/byte)", ylabel="TFLOP/s")
    parts.log_scale(axes, "x")
    parts.log_scale(axes, "y")
    parts.legend(figure)
    plt.close(figure)  # Otherwise Jupyter would show it twice.
    return figure
