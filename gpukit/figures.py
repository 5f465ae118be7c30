"""Your notebooks can draw the figures that gpukit's own do. docs/notebooks.md lists them."""

from gpukit.plots.charts import bars, lines, points, stacked
from gpukit.plots.grids import decision_tree, heat, heat_maps
from gpukit.plots.parts import canvas, legend, log_scale
from gpukit.plots.style import palette
from gpukit.report.figures import ladder
from gpukit.report.listing import source
from gpukit.report.markdown import differences
from gpukit.results.profile import timelines

__all__ = [
    "bars",
    "canvas",
    "decision_tree",
    "differences",
    "heat",
    "heat_maps",
    "ladder",
    "legend",
    "lines",
    "log_scale",
    "palette",
    "points",
    "source",
    "stacked",
    "timelines",
]
