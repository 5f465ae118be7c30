"""A timeline shows what the host was doing, and when the GPU had work."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

from gpukit.plots import parts, style

_ROWS = ("copies", "kernels", "host")

Intervals = Sequence[Sequence[float]]  # Each is a start and an end, in microseconds.


class Timeline(NamedTuple):
    copies: Intervals
    kernels: Intervals
    host: Mapping[str, Intervals]  # The host spent these intervals in the span of each name.
    wall_us: float
    busy: float  # The GPU worked for this share of the time.


def draw(timelines: Mapping[str, Timeline], title: str, shared_time: bool) -> Figure:
    size = (style.WIDTH, 1.3 + 1.05 * len(timelines))
    figure, panels = plt.subplots(len(timelines), figsize=size, sharex=shared_time, squeeze=False)
    parts.titled(figure, title)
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
    parts.legend(figure)
    return figure


def _draw_row(axes: Any, row: str, intervals: Intervals, **look: Any) -> None:
    bars = [(start / 1000, (end - start) / 1000) for start, end in intervals]
    axes.broken_barh(bars, (_ROWS.index(row) - 0.4, 0.8), snap=False, rasterized=True, **look)
