"""This figure shows a difference that lies in launches: each kernel's count, and its time."""

import re
from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure

from gpukit.plots import parts, style

MOST_KERNELS = 6
LONGEST_NAME = 30
_OTHERS = "all other kernels"
_IDLE = "no kernel running"
# These are a template's return type, a namespace without a name, and the parameters.
_NOT_ITS_NAME = re.compile(r"^std::enable_if<.*?>::type |\(anonymous namespace\)::|\(.*")

Kernels = Sequence[tuple[str, str, int, float]]  # A row is (kernel, contender, launches, µs).


def launches(kernels: Kernels, idle_us: Mapping[str, float], title: str) -> Figure:
    style.apply()
    table = _by_kernel(kernels, idle_us)
    height = 1.9 + 0.4 * table.kernel.nunique()
    figure, panels = parts.canvas(title, 2, height, sharey=True)
    colours = style.palette(table.contender)
    labels = {"launches": "launches in a call", "time (µs)": "time in a call (µs)"}
    for axes, (column, label) in zip(panels, labels.items(), strict=True):
        bars = {"hue": "contender", "palette": colours, "saturation": 1, "errorbar": None}
        sns.barplot(table, y="kernel", x=column, ax=axes, **bars)
        for group in axes.containers:
            axes.bar_label(group, fmt="{:,.0f}", fontsize=7.5, padding=2)
        axes.set(xlabel=label, ylabel="")
        axes.margins(x=0.15)
    parts.keep_numbers(figure, table)
    parts.legend(figure)
    plt.close(figure)  # Otherwise Jupyter would show it twice.
    return figure


def _by_kernel(kernels: Kernels, idle_us: Mapping[str, float]) -> pd.DataFrame:
    """The kernels that take longest come first, and the time outside any kernel last."""
    rows = [(_short(name), *rest) for name, *rest in kernels]
    table = pd.DataFrame(rows, columns=["kernel", "contender", "launches", "time (µs)"])
    longest = table.groupby("kernel")["time (µs)"].sum().nlargest(MOST_KERNELS).index
    table["kernel"] = table.kernel.where(table.kernel.isin(longest), _OTHERS)
    for contender, us in idle_us.items():
        table.loc[len(table)] = [_IDLE, contender, 0, us]
    order = [each for each in (*longest, _OTHERS, _IDLE) if each in set(table.kernel)]
    every_pair = pd.MultiIndex.from_product([order, idle_us], names=["kernel", "contender"])
    totals = table.groupby(["kernel", "contender"]).sum()
    return totals.reindex(every_pair, fill_value=0).reset_index()


def _short(name: str) -> str:
    """A library's kernels often differ only at the ends of their names."""
    name = _NOT_ITS_NAME.sub("", name) or name
    half = LONGEST_NAME // 2
    return name if len(name) <= LONGEST_NAME else f"{name[:half]}…{name[-half:]}"
