import numpy as np

import gpukit
from gpukit.ops.planners.reduction import Slices

DTYPES = ["float32", "float64", "float16", "bfloat16"]
ROUNDING = {"float32": 2e-5, "float64": 1e-12, "float16": 1e-3, "bfloat16": 8e-3}
FLUSHED = {"float32": 2e-38, "float64": 3e-308, "float16": 6e-8, "bfloat16": 2e-38}

# Under the `tiny` limits, in float32, each shape takes the planner's path of that name.
PATHS = {
    "rows, part of a warp": Slices(37, 12),
    "rows, several warps": Slices(3, 1000),
    "rows, several warps, ragged": Slices(5, 999),
    "rows, cluster": Slices(3, 6000),
    "rows, cluster, ragged": Slices(5, 6001),
    "rows, staged": Slices(1301, 7),
    "rows, twice": Slices(2, 24000),
    "rows, twice, ragged": Slices(3, 40003),
    "columns, part of a warp": Slices(70, 2, 3),
    "columns, several warps": Slices(3, 30, 44),
    "columns, cluster": Slices(2, 200, 36),
    "columns, staged": Slices(31, 101, 3),
    "columns, staged, cluster": Slices(3, 1001, 3),
    "columns, twice": Slices(2, 2700, 36),
    "columns, twice, ragged": Slices(2, 601, 67),
}
ROW_PATHS = {name: shape for name, shape in PATHS.items() if shape.inner == 1}


def normal(shape, dtype="float32", seed=0, scale=1):
    return (scale * np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def assert_close(found, expected, dtype="float32", slack=1, terms=None):
    """Each element within a few roundings of its own size, with NaN in the same places.

    One that has cancelled is judged by its neighbours, or by the `terms` that it is a sum of.
    """
    assert isinstance(found, np.ndarray) and found.dtype == np.dtype(dtype)
    rtol = slack * ROUNDING[dtype]
    atol = None if terms is None else rtol * np.nan_to_num(np.abs(terms)) + FLUSHED[dtype]
    gpukit.matches(expected, rtol=rtol, atol=atol)(found)


class Outside:
    """Stands for what is no part of a run: somebody who watches it, and may press Ctrl-C."""

    def __init__(self):
        self.stop_at, self.visited = None, []

    def _made_of(self):
        return None

    def visit(self, case):
        if case == self.stop_at:
            raise KeyboardInterrupt
        self.visited.append(case)
