"""Cases that nobody picked, drawn from a seed."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpukit.check.trial import Trial
from gpukit.device.current import limited_to
from gpukit.device.interface import Work
from gpukit.errors import UnavailableError
from gpukit.ladders import layernorm, maxout, softmax
from gpukit.peers import impatient
from gpukit.results.timing import Timing

NO_CLUSTERS = "no clusters"  # This contender is ours, planned as for a GPU from before Hopper.
KINDS = list(itertools.product(("softmax", "layernorm", "maxout"), ("forward", "backward")))
DTYPES = ("float32", "bfloat16", "float64", "float16")
MIN_BYTES = 2**15
LONGEST = 10_000_000
LANDMARKS = (2, 50_257, LONGEST)  # Every kind of case gets each of these lengths once.


def draw(count: int, megabytes: float, seed: int) -> list[dict[str, Any]]:
    """Draw cases that each move up to about ``megabytes``. A short draw starts a longer one."""
    rng = np.random.default_rng(seed)
    cases = []
    most = max(megabytes * 1e6, MIN_BYTES)
    for number in range(count):
        turn, kind = divmod(number, len(KINDS))
        operation, direction = KINDS[kind]
        dtype = str(rng.choice(DTYPES))
        each = _bytes_for_each(operation, direction, dtype)
        size = _log_uniform(rng, MIN_BYTES, most) / each
        if turn < len(LANDMARKS) and LANDMARKS[turn] * 2 <= most:
            length = LANDMARKS[turn]
            inner = 1
            size = _log_uniform(rng, most / 16, most) / each
        else:
            inner = _inner(rng, size / 2) if operation == "softmax" else 1
            # Most models' rows are shorter than 65,536, so half of ours are sure to be.
            longest = min(size / inner, rng.choice([2**16, LONGEST]))
            length = _shaped(rng, _log_uniform(rng, 2, longest))
        cases.append(
            {
                "operation": operation,
                "direction": direction,
                "dtype": dtype,
                "outer": max(round(size / (length * inner)), 1),
                "length": length,
                "inner": inner,
                "offset": int(rng.choice([0, 1, 3], p=[0.8, 0.1, 0.1])),
            }
        )
    return cases


def _bytes_for_each(operation: str, direction: str, dtype: str) -> float:
    arrays = 2.0 if direction == "forward" else 3.0
    if operation == "maxout":
        arrays = 1.5
    return arrays * np.dtype(dtype).itemsize


def draw_lstms(count: int, seed: int) -> list[dict[str, Any]]:
    """Sizes are drawn again until a training step takes no more than some tens of milliseconds."""
    rng = np.random.default_rng([seed, 1])
    cases = list[dict[str, Any]]()
    while len(cases) < count:
        steps, batch = (round(_log_uniform(rng, *ends)) for ends in [(20, 512), (0.6, 1024)])
        hidden, other = (max(_shaped(rng, _log_uniform(rng, 64, 2300)), 64) for _ in range(2))
        width = other // 2 if rng.random() < 0.5 else hidden
        ragged = rng.random() < 0.25
        if hidden <= 2048 and steps * batch * (hidden + width) <= min(3e7, 3e10 / hidden):
            dtype = ("float16", "float32", "bfloat16", "float32", "float64")[len(cases) % 5]
            sizes = {"steps": steps, "batch": batch, "hidden": hidden, "width": width}
            cases.append({"dtype": dtype, **sizes, "ragged": ragged})
    return cases


def draw_crfs(count: int, seed: int) -> list[dict[str, Any]]:
    """Draw CRFs, the first with 2 and 1,024 tags. PyTorch keeps all pairs, which limits sizes."""
    rng = np.random.default_rng([seed, 2])
    cases = list[dict[str, Any]]()
    while len(cases) < count:
        ranges = [(16, 256), (0.6, 512), (2, 1024)]
        steps, batch, tags = (round(_log_uniform(rng, *ends)) for ends in ranges)
        tags = (2, 1024)[len(cases)] if len(cases) < 2 else tags
        if steps * max(batch, 8) * tags**2 <= 2e8:
            cases.append({"steps": steps, "batch": batch, "tags": tags})
    return cases


def _log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(max(low, high))))


def _inner(rng: np.random.Generator, most: float) -> int:
    sizes = [1, 1, 3, _shaped(rng, _log_uniform(rng, 2, 1000))]
    sizes.append(_shaped(rng, _log_uniform(rng, 1024, 10_000)))
    return int(rng.choice([size for size in sizes if size <= most]))


def _shaped(rng: np.random.Generator, size: float) -> int:
    """Return a size near this one: as it comes, a multiple of 8, a power of two or a prime."""
    whole = round(size)
    prime = next(n for n in range(whole, 1, -1) if all(n % d for d in range(2, math.isqrt(n) + 1)))
    return int(rng.choice([whole, whole // 8 * 8 or whole, 2 ** int(math.log2(whole)), prime]))


def trial(
    contenders: Sequence[str],
    operation: str,
    direction: str,
    dtype: str,
    outer: int,
    length: int,
    inner: int,
    offset: int = 0,
    seed: int = 0,
) -> Trial:
    """``offset`` is how many elements past an aligned address the large inputs start."""
    absent = {"softmax": [], "layernorm": ["cudnn"], "maxout": ["cudnn", "liger"]}[operation]
    names = [name for name in contenders if name not in (NO_CLUSTERS, *absent)]
    options: dict[str, Any] = {"direction": direction, "seed": seed, "offset": offset}
    if operation == "softmax":
        shape = (outer, length, inner) if inner > 1 else (outer, length)
        made = softmax.trial(names, shape, 1, dtype, **options)
    elif operation == "layernorm":
        made = layernorm.trial(names, outer, length, dtype, **options)
    else:
        made = maxout.trial(names, outer, 1, length, dtype, **options)

    works = dict(made.contenders)
    if NO_CLUSTERS in contenders:
        works[NO_CLUSTERS] = functools.partial(without_clusters, works["tuned"])
    for name in set(contenders) & set(absent):
        works[name] = functools.partial(_lacks, name, operation)
    for name in {"cudnn", "liger"} & set(names):
        works[name] = impatient(works[name], works["torch"]) if "torch" in works else works[name]
    return replace(made, contenders={name: works[name] for name in contenders})


def _lacks(name: str, operation: str) -> None:
    raise UnavailableError(f"gpukit has no {name} contender for {operation}")


def without_clusters(work: Work) -> Any:
    with limited_to(cluster=1):
        return work()


def reads_twice(timing: Timing) -> bool:
    """Say whether our plan reads twice, which kernels/common/staged.cuh does in three launches."""
    return sum("/tuned" in launch.file for launch in timing.launches) >= 3
