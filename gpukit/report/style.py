"""One look for every figure, and one colour for each contender wherever it appears."""

import io
import re
import zlib
from collections.abc import Iterable

import matplotlib.pyplot as plt
import numpy as np
import seaborn as sns
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

DPI = 260  # of the few parts of a figure that are not drawn as vectors
MOST_POINTS = 1000  # in a panel; more would make a page large, and are drawn as pixels
WIDTH = 7.6  # inches

# Okabe and Ito's palette, with three of Paul Tol's: both are safe for colour-blind readers.
BLUE, ORANGE, GREEN, VERMILION = "#0072B2", "#E69F00", "#009E73", "#D55E00"
SKY, PINK, GREY = "#56B4E9", "#CC79A7", "#888888"
INDIGO, OLIVE, WINE = "#332288", "#999933", "#882255"

_COLOURS = {
    "tuned": BLUE,
    "no clusters": SKY,
    "tuned, from a graph": INDIGO,
    "CPU only": GREY,
    "send the batch": GREY,
    "read the loss": "#cccccc",
    "per_row": VERMILION,
    "per_output": ORANGE,
    "ignores_axis": VERMILION,
    "composed_julia": VERMILION,
    "composed": ORANGE,
    "cudnn_fast": SKY,
    "cudnn": GREEN,
    "recompute": VERMILION,
    "saved_state": ORANGE,
    "checkpoint": SKY,
    "cap 256": VERMILION,
    "cap 512": ORANGE,
    "cap auto": GREEN,
    "per_sequence_double_copy": VERMILION,
    "per_sequence": ORANGE,
    "host": SKY,
    "per_step": GREEN,
    "torch": PINK,
    "torch graph": WINE,
    "pytorch-crf": OLIVE,
    "torch.compile": WINE,
    "liger": OLIVE,
    "forward": BLUE,
    "backward": ORANGE,
    "read once": BLUE,
    "read twice": ORANGE,
    "over 5% slower": VERMILION,
    "within 5%": GREY,
    "up to 2× as fast": SKY,
    "over 2×": BLUE,
    "the discussion": "#000000",
    "one pair of samples": "#bbbbbb",
    "copy limit": "#000000",
    "empty launch": GREY,
}
_OTHERS = (SKY, INDIGO, GREEN, ORANGE, VERMILION, PINK, OLIVE, WINE, BLUE)


def palette(names: Iterable[str]) -> dict[str, str]:
    """A name that has no colour of its own draws one by its spelling, skipping those taken."""
    distinct = list(dict.fromkeys(names))
    colours = {name: _COLOURS[name] for name in distinct if name in _COLOURS}
    for name in sorted(set(distinct) - set(colours)):
        free = [colour for colour in _OTHERS if colour not in colours.values()] or _OTHERS
        colours[name] = free[zlib.crc32(name.encode()) % len(free)]
    return {name: colours[name] for name in distinct}


def plain_numbers(axis: Axis) -> None:
    """For a logarithmic axis, whose own labels are mathematics, which ``apply`` turns off."""
    axis.set_major_formatter(
        FuncFormatter(lambda value, _: f"{value:,.10g}" if abs(value) > 1e-3 else f"{value:.0e}")
    )
    axis.set_minor_formatter(NullFormatter())


def as_svg(figure: Figure) -> str:
    """The figure is closed."""
    for axes in figure.axes:
        points = [line.get_xydata() for line in axes.lines]
        points += [each.get_offsets() for each in axes.collections]
        if sum(np.shape(each)[0] for each in points) > MOST_POINTS:
            plt.setp([*axes.lines, *axes.collections], rasterized=True)
    image = io.StringIO()
    figure.savefig(image, format="svg", dpi=DPI, metadata={"Date": None, "Creator": None})
    plt.close(figure)
    return re.sub(r"\s+", " ", image.getvalue())


def apply() -> None:
    settings = {
        "figure.constrained_layout.use": True,
        "figure.figsize": (WIDTH, 3.8),
        "axes.titlesize": 10,
        "grid.color": "#e6e6e6",
        "legend.frameon": False,
        "svg.fonttype": "none",  # text stays text, which is a third of the size
        "svg.hashsalt": "gpukit",  # the same figure is the same text
        "text.parse_math": False,  # a label with two dollar signs is still text
    }
    sns.set_theme(
        "paper", "whitegrid", [BLUE, ORANGE, GREEN, VERMILION, SKY], font_scale=1.1, rc=settings
    )
