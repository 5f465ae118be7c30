"""Laying a figure out again for a phone, with its panels one above the other."""

import textwrap

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from gpukit.plots import parts

WIDTH = 3.9  # inches
_TITLE_WIDTH = 40  # characters
_LABEL_WIDTH = 18
_LINE = 0.17  # A line of text is this many inches high.


def narrow(figure: Figure) -> None:
    """Change the figure in place, after it has been saved at its full width."""
    panels = [axes for axes in figure.axes if axes.get_label() != "<colorbar>"]
    specs = [axes.get_subplotspec() for axes in panels]
    rows = max((spec.get_gridspec().nrows for spec in specs if spec), default=1)
    height = figure.get_figheight()
    if len(panels) > rows and all(specs):
        _stack(figure, panels)
        height = 1 + len(panels) * min(max((height - 1) / rows, 1.8), 3)

    title = textwrap.fill(figure.get_suptitle(), _TITLE_WIDTH)
    figure.suptitle(title, x=0.01, ha="left", fontsize=10, fontweight="bold")
    height += _LINE * (title.count("\n") + sum(map(_wrap_labels, panels)) + _stack_legend(figure))
    figure.set_size_inches(WIDTH, height)


def _stack(figure: Figure, panels: list[Axes]) -> None:
    grid = figure.add_gridspec(len(panels), 1)
    ylabel = panels[0].get_ylabel()
    for place, axes in enumerate(panels):
        axes.set_subplotspec(grid[place])
        if axes.get_shared_y_axes().joined(axes, panels[0]):
            axes.tick_params(labelleft=True)
            axes.set_ylabel(ylabel)


def _wrap_labels(axes: Axes) -> int:
    """Wrap the axes' texts, and return the number of lines that this adds."""
    axes.set_xlabel(textwrap.fill(axes.get_xlabel(), 30))
    axes.set_ylabel(textwrap.fill(axes.get_ylabel(), 32))
    axes.set_title(textwrap.fill(axes.get_title(), 36))
    low, high = axes.get_xlim()
    if axes.get_xscale() == "log" and high > max(1000 * low, 10_000):  # The numbers are long.
        axes.xaxis.set_major_locator(LogLocator(numticks=4))
    labels = [label.get_text() for label in axes.get_yticklabels()]
    if max(map(len, labels), default=0) <= _LABEL_WIDTH:
        return 0
    wrapped = [textwrap.fill(label, _LABEL_WIDTH, break_long_words=False) for label in labels]
    axes.set_yticks(axes.get_yticks(), wrapped, fontsize=8)
    return max(label.count("\n") for label in wrapped) * len(wrapped) // 2


def _stack_legend(figure: Figure) -> int:
    """Draw the legend again in one or two columns, and return its number of lines."""
    if not figure.legends:
        return 0
    legend = figure.legends[0]
    names = [textwrap.fill(text.get_text(), 44) for text in legend.get_texts()]
    columns = 2 if max(map(len, names)) <= 18 else 1
    handles = list(parts.legend_entries(figure).values()) or legend.legend_handles
    legend.remove()
    figure.legend(handles, names, loc="outside lower center", ncols=columns)  # type: ignore[call-overload]
    return sum(name.count("\n") + 1 for name in names) // columns
