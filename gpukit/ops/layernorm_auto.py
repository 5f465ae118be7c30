"""``block_size="auto"``: the tuner's choice for a shape, found on random input of that shape."""

import functools
from typing import Any

import numpy as np

from gpukit import reference
from gpukit.device.choice import current
from gpukit.device.layout import to_host
from gpukit.measure.inputs import Sample, random
from gpukit.measure.matching import matches
from gpukit.measure.tuner import tune
from gpukit.ops.layernorm import BLOCK_SIZES, layernorm
from gpukit.ops.plan import Slices


def best_block_size(
    rows: Slices, dtype: np.dtype, variant: str, affine: tuple[str, ...]
) -> int | None:
    """None under the emulator, where there is no speed to tune and any size gives the result."""
    return None if current().emulated else tuned_block_size(rows, dtype, variant, affine)


@functools.lru_cache(maxsize=4096)
def tuned_block_size(rows: Slices, dtype: np.dtype, variant: str, affine: tuple[str, ...]) -> int:
    x, sample = random(rows[:2], dtype, seed=0), Sample(rows, seed=0)
    weight, bias = (
        random(rows.length, dtype, 1) if n in affine else None for n in ("weight", "bias")
    )
    on_host = [None if array is None else to_host(array) for array in (weight, bias)]
    check = matches(reference.layernorm(sample(x), on_host[0], on_host[1]))
    tuning = tune(
        _run,
        {"block_size": BLOCK_SIZES},
        args=(variant, x, weight, bias),
        check=lambda y: check(sample(y)),
        budget=0.1,
    )
    return int(tuning.best["block_size"])


def _run(variant: str, *arrays: Any, block_size: int) -> Any:
    return layernorm(*arrays, variant=variant, block_size=block_size)
