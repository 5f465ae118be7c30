"""The figures of gpukit's own notebooks, for yours. docs/first-experiment.md lists them."""

from gpukit.report.explore import against
from gpukit.report.figures import (
    bars,
    canvas,
    heat,
    ladder,
    legend,
    lines,
    log_scale,
    stacked,
)
from gpukit.report.launches import launches
from gpukit.report.limits import embedded, roofline, utilisation
from gpukit.report.listing import source
from gpukit.report.markdown import differences
from gpukit.report.panels import decision_tree, heat_maps, points
from gpukit.report.style import palette
from gpukit.report.timeline import timelines
