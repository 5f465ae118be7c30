"""A cell for a notebook: the tagger's layers are narrow enough for the emulator."""

import functools as _functools

from gpukit.tagger import model as _model

_model.Sizes = _functools.partial(_model.Sizes, mixed=16, cells=8)
