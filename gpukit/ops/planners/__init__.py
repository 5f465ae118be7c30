"""The planners choose the tuned kernels' launches, from a shape and the device's limits alone.

Softmax and layernorm share ``reduction.py``, ``staging.py`` and ``launches.py``, in that order.
"""
