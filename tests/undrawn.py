"""Run first in a notebook's kernel: figures are built but not rendered, which halves its time."""

from gpukit.plots import style as _style

_style.as_svg = lambda figure: "<svg/>"
