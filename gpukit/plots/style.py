"""Every figure has one look, and each contender has one colour wherever it appears."""

import base64
import io
import re
import warnings
import zlib
from collections.abc import Iterable
from html import escape

import matplotlib.pyplot as plt
import numpy as np
import seaborn as sns
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

DPI = 260  # This applies to the few parts of a figure that are not drawn as vectors.
MAX_POINTS = 1000  # A panel with more points is drawn as pixels, to keep the page small.
WIDTH = 7.6  # inches

# These two rows of a table of times are baselines, and are drawn unlike the contenders.
COPY_LIMIT = "copy limit"
EMPTY_LAUNCH = "empty launch"

# This is Okabe and Ito's palette, with three of Paul Tol's. Both suit colour-blind readers.
BLUE = "#0072B2"
ORANGE = "#E69F00"
GREEN = "#009E73"
VERMILION = "#D55E00"
SKY = "#56B4E9"
PINK = "#CC79A7"
GREY = "#888888"
INDIGO = "#332288"
OLIVE = "#999933"
WINE = "#882255"

_COLOURS = {
    "tuned": BLUE,
    "no clusters": SKY,
    "tuned, from a graph": WINE,
    "CPU only": GREY,
    "send the batch": GREY,
    "read the loss": "#cccccc",
    "per_row": INDIGO,
    "per_output": ORANGE,
    "ignores_axis": GREY,
    "composed_julia": INDIGO,
    "composed": ORANGE,
    "cudnn_fast": SKY,
    "cudnn": GREEN,
    "recompute": INDIGO,
    "saved_state": ORANGE,
    "checkpoint": SKY,
    "cap 256": INDIGO,
    "cap 512": ORANGE,
    "per_sequence_double_copy": INDIGO,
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
    COPY_LIMIT: "#000000",
    EMPTY_LAUNCH: GREY,
}
_OTHERS = (SKY, INDIGO, GREEN, ORANGE, VERMILION, PINK, OLIVE, WINE, BLUE)
_FAMILIES = ((ORANGE, VERMILION), (SKY, BLUE), (GREEN, OLIVE), (PINK, WINE))
_ALIKE = {one: other for pair in _FAMILIES for one, other in (pair, pair[::-1])}


def palette(names: Iterable[str]) -> dict[str, str]:
    """A name that has no colour of its own draws one of the least used, by its spelling."""
    distinct = list(dict.fromkeys(names))
    colours = {name: _COLOURS[name] for name in distinct if name in _COLOURS}
    for name in sorted(set(distinct) - set(colours)):
        uses = list(colours.values()).count
        free = [colour for colour in _OTHERS if uses(colour) == min(map(uses, _OTHERS))]
        # Two colours of one family are hard to tell apart, so they come last.
        alike = {_ALIKE.get(colour) for colour in colours.values()}
        free = [colour for colour in free if colour not in alike] or free
        colours[name] = free[zlib.crc32(name.encode()) % len(free)]
    return {name: colours[name] for name in distinct}


def plain_numbers(axis: Axis) -> None:
    """Label a logarithmic axis. Its own labels need math text, which ``apply`` turns off."""
    axis.set_major_formatter(
        FuncFormatter(lambda value, _: f"{value:,.10g}" if abs(value) > 1e-3 else f"{value:.0e}")
    )
    axis.set_minor_formatter(NullFormatter())


def as_svg(figure: Figure) -> str:
    """Return the figure as SVG, and close it."""
    for axes in figure.axes:
        points = [line.get_xydata() for line in axes.lines]
        points += [each.get_offsets() for each in axes.collections]
        if sum(np.shape(each)[0] for each in points) > MAX_POINTS:
            plt.setp([*axes.lines, *axes.collections], rasterized=True)
    image = io.StringIO()
    box = None if figure.get_constrained_layout() else "tight"  # Or a label could be cut off.
    metadata = {"Date": None, "Creator": None}
    figure.savefig(image, format="svg", dpi=DPI, bbox_inches=box, metadata=metadata)
    plt.close(figure)
    return re.sub(r"\s+", " ", image.getvalue())


def as_html_image(figure: Figure) -> str:
    alt = escape(figure.get_suptitle())
    encoded = base64.b64encode(as_svg(figure).encode()).decode()
    return f'<img alt="{alt}" src="data:image/svg+xml;base64,{encoded}">'


def apply() -> None:
    settings = {
        "figure.constrained_layout.use": True,
        "figure.figsize": (WIDTH, 3.2),
        "axes.titlesize": 10,
        "grid.color": "#e6e6e6",
        "legend.frameon": False,
        "svg.fonttype": "none",  # Text stays text, which takes a third of the space.
        "svg.hashsalt": "gpukit",  # The same figure then gives the same SVG.
        "text.parse_math": False,  # A label with two dollar signs is still text.
    }
    # seaborn's grids choose their own layout, and Matplotlib would say so each time.
    warnings.filterwarnings("ignore", "The figure layout has changed to tight")
    sns.set_theme(
        "paper", "whitegrid", [BLUE, ORANGE, GREEN, VERMILION, SKY], font_scale=1.1, rc=settings
    )
