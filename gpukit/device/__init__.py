"""What gpukit asks of a device, and the arrays, kernels and graphs that are built on that.

``interface.py`` has the questions. The back ends ``cuda/`` and ``emulator/`` answer them.
"""
