"""Laying out a finished figure: in gpukit's style for a wide page, and again for a phone."""

import textwrap
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import LogFormatterMathtext, LogLocator

from gpukit.plots import parts, style

NARROW_WIDTH = 3.9  # inches
_LABEL_WIDTH = 18  # characters
_LINE = 0.17  # A line of text is this many inches high.


def in_our_style(drawn: Any) -> Figure:
    """Give what a seaborn call returned plain numbers, units, and one legend underneath.

    A grid of panels also gets the page's width.
    """
    figure = drawn.figure
    for axes in figure.axes:
        for which, axis in {"x": axes.xaxis, "y": axes.yaxis}.items():
            label = axis.get_label_text()
            axis.set_label_text(parts.LABELS.get(label, label))
            if isinstance(axis.get_major_formatter(), LogFormatterMathtext):
                parts.log_scale(axes, which)
    if not isinstance(drawn, Axes):
        figure.set_figwidth(style.WIDTH)
        figure.set_layout_engine("constrained")
    if figure.legends or any(axes.get_legend() for axes in figure.axes):
        parts.legend(figure)
    return figure


def take_title(figure: Figure) -> str:
    """Remove the figure's title, or that of its only panel, and return it."""
    title = figure.get_suptitle()
    panels = _panels(figure)
    if title:
        figure.suptitle("").set_visible(False)
    elif len(panels) == 1:
        title = panels[0].get_title()
        panels[0].set_title("")
    return " ".join(title.split())


def _panels(figure: Figure) -> list[Axes]:
    return [axes for axes in figure.axes if axes.get_label() != "<colorbar>"]


def can_narrow(figure: Figure) -> bool:
    """Panels that were placed by hand, or one on top of another, stay as they are."""
    places = {axes.get_subplotspec() for axes in _panels(figure)} - {None}
    is_automatic = isinstance(figure.get_layout_engine(), ConstrainedLayoutEngine)
    return is_automatic and 0 < len(places) == len(_panels(figure))


def narrow(figure: Figure) -> None:
    """Put the panels one above the other. This changes the figure in place."""
    panels = _panels(figure)
    rows = max(spec.get_gridspec().nrows for axes in panels if (spec := axes.get_subplotspec()))
    height = figure.get_figheight()
    if len(panels) > rows:
        _stack(figure, panels)
        height = 0.5 + len(panels) * min(max((height - 1) / rows, 2), 3)
    height += _LINE * (sum(map(_wrap_labels, panels)) + _stack_legend(figure))
    figure.set_size_inches(NARROW_WIDTH, height)


def _stack(figure: Figure, panels: list[Axes]) -> None:
    grid = figure.add_gridspec(len(panels), 1)
    ylabel = panels[0].get_ylabel()
    for place, axes in enumerate(panels):
        axes.set_subplotspec(grid[place])
        if axes.get_shared_y_axes().joined(axes, panels[0]):
            axes.tick_params(labelleft=True)
            axes.set_ylabel(ylabel, visible=True)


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
    handles = list(parts.legend_entries(figure).values())
    legend.remove()
    figure.legend(handles, names, loc="outside lower center", ncols=columns)  # type: ignore[call-overload]
    return sum(name.count("\n") + 1 for name in names) // columns
