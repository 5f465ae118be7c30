"""Settle GPU performance claims: checked kernels, a fair timer, and verdicts with intervals."""

import sys

import lazy_loader

from gpukit.lab.cells import load_ipython_extension

# __init__.pyi lists the public names. Each is imported on first use, so that the operations need
# neither pydantic nor the plotting stack.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

if "IPython" in sys.modules and (_shell := sys.modules["IPython"].get_ipython()):
    load_ipython_extension(_shell)
