"""How the planner's choice for a shape compares with the other plans that could run it.

    python benchmarks/plans.py softmax 128,1000,1000 4096,131072,1:bfloat16

The first argument is softmax, softmax_backward or layernorm. Each shape is outer,length,inner.
This is the tool for mending the rules of gpukit/ops/reduction/plan.py and staging.py.
"""

import functools
import itertools
import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

import gpukit
from gpukit.device.current import current
from gpukit.device.kernel import power_of_two
from gpukit.ops.layernorm.jobs import Weighted
from gpukit.ops.reduction import launches, staging
from gpukit.ops.reduction.plan import Job, Plan, Slices, arrange, spread
from gpukit.ops.reduction.windows import Staging, resident_of
from gpukit.ops.softmax import kernel_of


def direct_plans(job: Job) -> Iterator[Plan]:
    limits, powers = current().limits, [2**n for n in range(11)]
    vector = job.vector
    widths = powers[1:6] if job.slices.inner > 1 else [1]
    for lanes, threads, team, parts in itertools.product(widths, powers[7:10], powers, powers[:5]):
        fills_the_block = team * lanes == threads
        if team * lanes > threads or parts > (min(team, limits.cluster) if fills_the_block else 1):
            continue
        found = arrange(job, lanes, team, threads, parts)
        useful = team * parts < 2 * job.steps(vector) and found.items * job.inputs <= 32
        if useful and (not found.ragged or team >= 2 * vector):
            yield found


def spread_plans(job: Job) -> Iterator[Plan]:
    widths, most = (8, 16, 32) if job.slices.inner > 1 else (1,), job.items()[1]
    every = itertools.product(widths, (128, 256, 512), (most, 2 * most // 3, 2 * most // 5))
    return filter(None, (spread(job, *each) for each in every))


def staged_plans(job: Job) -> Iterator[Staging]:
    limits = current().limits
    for threads, elements, stages in itertools.product((128, 256), (16, 32, 64), (1, 2)):
        found = staging.arrange(job, "ONLY", threads, elements, stages)
        found = found._replace(parts=power_of_two(found.parts))
        if found.parts <= min(found.team, limits.cluster) and resident_of(job, found):
            yield found


def contenders(name: str, shape: Slices, dtype: np.dtype) -> tuple[dict[str, Any], int]:
    """They only run: that every plan is right is for the tests to show."""
    inputs = {"softmax": 1, "softmax_backward": 2, "layernorm": 1}[name]
    kind, kernel = Job, kernel_of(inputs, dtype, log=False)
    if name == "layernorm":
        kind, flags = Weighted, {"WEIGHT": True, "BIAS": True}
        kernel = launches.SliceKernel("layernorm/tuned.cu", name, 4, dtype, flags, cramped=True)
    job = kind(shape, dtype.itemsize, 16, inputs, current().limits)
    arrays = [gpukit.random(math.prod(shape), dtype) for _ in range(inputs + 1)]

    def run(launch: launches.Launch) -> None:
        first, *_, last = pointers = [array.ptr for array in arrays]
        launch(*((first, first, first, last, 1e-5) if name == "layernorm" else pointers))

    planned = {"chosen": launches.planned(kernel, job)}
    for plan in direct_plans(job):
        planned[str(plan)] = launches.direct(kernel, plan, job)[0]
    for plan in spread_plans(job):
        if launch := launches.spread(kernel, plan, job):
            planned[str(plan)] = launch
    for each in staged_plans(job):
        planned[str(each)] = launches.staged(kernel, [each], job)[0]
    works = {label: functools.partial(run, launch) for label, launch in planned.items()}
    return works, sum(array.nbytes for array in arrays)


if __name__ == "__main__":
    for text in sys.argv[2:]:
        written, _, kind = text.partition(":")
        sizes = Slices(*map(int, written.split(",")))
        works, nbytes = contenders(sys.argv[1], sizes, np.dtype(kind or "float32"))
        table = (
            gpukit.race(works, nbytes=nbytes, budget=0, counters=False).table().sort_values("us")
        )
        best = table[(table.us <= table.us.iloc[:8].max()) | (table.index == "chosen")]
        print(f"{text}\n{best[['us', 'of_limit']].round(3).to_string()}\n")
