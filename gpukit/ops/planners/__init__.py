"""The planners choose the tuned kernels' launches, from a shape and the device's limits alone.

Softmax and layernorm share ``reduction.py``, ``direct.py``, ``staging.py`` and ``launches.py``,
which are best read in that order.
"""
