"""Profiles drawn against time: what the host was doing, and when the GPU had work."""

from collections.abc import Mapping
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure

from gpukit.report import figures, style
from gpukit.results.profile import TO_DEVICE, TO_HOST, Profile

_LANES = ("copies", "kernels", "host")


def timelines(profiles: Mapping[str, Profile], title: str, shared_time: bool = True) -> Figure:
    """A panel for each profile. The host's lane shows the outermost spans."""
    size = (style.WIDTH, 1.3 + 1.05 * len(profiles))
    figure, panels = plt.subplots(len(profiles), figsize=size, sharex=shared_time, squeeze=False)
    figures.titled(figure, title)
    outermost = {name: [s for s in p.spans if s.parent < 0] for name, p in profiles.items()}
    colours = style.palette(span.name for spans in outermost.values() for span in spans)
    for axes, (name, profile) in zip(panels[:, 0], profiles.items(), strict=True):
        copies = [(a.start, a.end) for a in profile.activities if a.kind in (TO_DEVICE, TO_HOST)]
        bars: list[tuple[int, Any, str, str | None]] = [
            (0, copies, "black", None),
            (1, profile.busy_intervals().tolist(), "#444444", None),
        ]
        for label, colour in colours.items():
            bars.append((2, [s[1:3] for s in outermost[name] if s.name == label], colour, label))
        for lane, intervals, colour, entry in bars:
            spans = [(start / 1000, (end - start) / 1000) for start, end in intervals]
            edge = 0.4 if lane == 0 else 0  # a copy may be far narrower than a pixel
            look = {"color": colour, "label": entry, "lw": edge, "snap": False, "rasterized": True}
            axes.broken_barh(spans, (lane - 0.4, 0.8), **look)
        axes.set_yticks(range(len(_LANES)), _LANES)
        axes.set_ylim(-0.5, 2.5)
        axes.grid(visible=False, axis="y")
        if name:
            axes.set_title(f"{name}: GPU busy {profile.busy:.0%}", loc="left")
    panels[-1, 0].set_xlabel("time (ms)")
    figures.legend(figure)
    totals = [(name, each.wall_us, 100 * each.busy) for name, each in profiles.items()]
    figures.keep_numbers(figure, pd.DataFrame(totals, columns=["profile", "µs", "GPU busy, %"]))
    return figure
