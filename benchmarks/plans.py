"""How the planner's choice for a shape compares with every other plan that could run it.

    python benchmarks/plans.py softmax 128,1000,1000 4096,131072,1:bfloat16

The first argument is softmax, softmax_backward or layernorm. Each shape is outer,length,inner.
This is the tool for mending the rules of gpukit/ops/plan.py.
"""

import functools
import itertools
import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

import gpukit
from gpukit.device.choice import current
from gpukit.ops import layernorm, softmax
from gpukit.ops.plan import Job, Plan, Slices, arrange, plan, steps_of
from gpukit.ops.slices import launcher

KERNELS = {
    "softmax": (softmax.FORWARD, {"LOG": False}),
    "softmax_backward": (softmax.BACKWARD, {"LOG": False}),
    "layernorm": (layernorm.FORWARD, {"WEIGHT": True, "BIAS": True}),
}


def alternatives(job: Job, vector: int) -> Iterator[Plan]:
    limits, powers = current().limits, [2**n for n in range(11)]
    widths = powers[1:6] if job.slices.inner > 1 else [1]
    for lanes, threads, team, parts in itertools.product(
        widths, (128, 256, 512), powers, powers[:5]
    ):
        fills_the_block = team * lanes == threads
        if team * lanes > threads or parts > (min(team, limits.cluster) if fills_the_block else 1):
            continue
        found = arrange(job, limits, vector, lanes, team, threads, parts)
        useful = team * parts < 2 * steps_of(job, vector) and found.items * job.inputs <= 21
        if useful and (not found.ragged or team >= 2 * vector):
            yield found


def contenders(name: str, slices: Slices, dtype: np.dtype) -> tuple[dict[str, Any], int]:
    """They only run: that every plan is right is for the tests to show."""
    kernel, defines = KERNELS[name]
    job = Job(slices, dtype.itemsize, 16, kernel.inputs)
    chosen = plan(job, current().limits)
    arrays = [gpukit.random(math.prod(slices), dtype) for _ in range(kernel.inputs + 1)]

    def run(launch: Any) -> None:
        first, *_, last = pointers = [array.ptr for array in arrays]
        launch(*((first, first, first, last, 1e-5) if name == "layernorm" else pointers))

    works = {}
    for each in dict.fromkeys([chosen, *alternatives(job, chosen.vector)]):
        shown = ("lanes", "team", "items", "threads", "cluster")
        label = ", ".join(f"{key} {getattr(each, key)}" for key in shown) + " (chosen)" * (
            each == chosen
        )
        works[label] = functools.partial(run, launcher(kernel, each, slices, dtype, **defines))
    return works, sum(array.nbytes for array in arrays)


if __name__ == "__main__":
    for text in sys.argv[2:]:
        shape, _, kind = text.partition(":")
        sizes = Slices(*map(int, shape.split(",")))
        works, nbytes = contenders(sys.argv[1], sizes, np.dtype(kind or "float32"))
        table = gpukit.race(works, nbytes=nbytes, budget=0).table().sort_values("us")
        best = table[(table.us <= table.us.iloc[:8].max()) | table.index.str.contains("chosen")]
        print(f"{text}\n{best[['us', 'of_limit']].round(3).to_string()}\n")
