"""``block_size="auto"``: the tuner's choice for a shape, found on random input of that shape."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpukit import reference
from gpukit.device.transfer import to_host
from gpukit.measure.inputs import Sample, random
from gpukit.measure.matching import matches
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
    """None under the emulator, where there is no speed to tune and any size gives the result."""
    if not on_gpu():
        return None
    x, sample = random(rows[:2], dtype, seed=0), Sample(rows, seed=0)
    weight, bias = (
        random(rows.length, dtype, 1) if n in affine else None for n in ("weight", "bias")
    )
    on_host = [None if array is None else to_host(array) for array in (weight, bias)]
    check = matches(reference.layernorm(sample(x), on_host[0], on_host[1]))
    tuning = tune(
        run,
        {"block_size": sizes},
        args=(variant, x, weight, bias),
        check=lambda y: check(sample(y)),
        budget=0.1,
    )
    return int(tuning.best["block_size"])
