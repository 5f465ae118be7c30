"""With ``block_size="auto"``, the tuner chooses on random input of the caller's shape."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpukit import reference
from gpukit.device import sanitizer
from gpukit.device.transfer import to_host
from gpukit.measure.check.matching import matches
from gpukit.measure.inputs import Sample, random
from gpukit.measure.timer import on_gpu
from gpukit.measure.tuner import tune
from gpukit.ops.reduction.plan import Slices


@functools.lru_cache(maxsize=4096)
def best_block_size(
    run: Callable[..., Any],
    sizes: Sequence[int],
    rows: Slices,
    dtype: np.dtype,
    variant: str,
    affine: tuple[str, ...],
) -> int | None:
    """Return the size with which ``run`` is fastest. ``affine`` names the arrays that are given.

    Return None under the emulator or compute-sanitizer, where there is no speed to tune.
    """
    if not on_gpu() or sanitizer.active():
        return None
    x = random((rows.outer, rows.length), dtype, seed=0)
    sample = Sample(rows, seed=0)
    weight = random(rows.length, dtype, seed=1) if "weight" in affine else None
    bias = random(rows.length, dtype, seed=1) if "bias" in affine else None
    host_weight = None if weight is None else to_host(weight)
    host_bias = None if bias is None else to_host(bias)
    check = matches(reference.layernorm(sample(x), host_weight, host_bias))
    tuning = tune(
        run,
        {"block_size": sizes},
        args=(variant, x, weight, bias),
        check=lambda y: check(sample(y)),
        budget=0.1,
    )
    return int(tuning.best["block_size"])
