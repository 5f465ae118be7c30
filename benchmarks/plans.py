"""Race the planner's choice for a shape against the other plans that could run it.

    python benchmarks/plans.py softmax 128,1000,1000 4096,131072,1:bfloat16

The first argument is softmax, softmax_backward or layernorm. Each shape is outer,length,inner.
This is the tool for mending the rules in gpukit/ops/planners.
"""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import gpukit
from gpukit.device.current import current
from gpukit.device.kernel import WARP, next_power_of_two
from gpukit.ops import layernorm, softmax
from gpukit.ops.planners import launches, staging
from gpukit.ops.planners.direct import DirectPlan, arrange, spread
from gpukit.ops.planners.layernorm import WeightedJob, _long_rows_launcher
from gpukit.ops.planners.reduction import ReductionJob, Slices, WindowSize
from gpukit.ops.planners.staging import StagedPlan, resident_blocks


def direct_plans(job: ReductionJob) -> Iterator[DirectPlan]:
    tile_widths = [1] if job.along_rows else [2, 4, 8, 16, 32]
    thread_counts = [2**n for n in range(11)]
    every = itertools.product(tile_widths, (128, 256, 512), thread_counts, (1, 2, 4, 8, 16))
    for tile_width, threads, threads_per_slice, parts in every:
        threads_per_tile = threads_per_slice * tile_width
        if threads_per_tile > threads:
            continue
        # A cluster can only share a tile that fills its blocks.
        most_parts = 1
        if threads_per_tile == threads:
            most_parts = min(threads_per_slice, job.limits.cluster)
        if parts > most_parts:
            continue
        found = arrange(job, tile_width, threads_per_slice, threads, parts)
        threads_have_work = threads_per_slice * parts < 2 * job.steps(job.vector)
        fits_in_registers = found.items * job.inputs <= 32
        edges_have_threads = not found.ragged or threads_per_slice >= 2 * job.vector
        if threads_have_work and fits_in_registers and edges_have_threads:
            yield found


def spread_plans(job: ReductionJob) -> Iterator[DirectPlan]:
    tile_widths = [1] if job.along_rows else [8, 16, 32]
    _, most = job.item_counts()
    item_counts = (most, 2 * most // 3, 2 * most // 5)
    for tile_width, threads, items in itertools.product(tile_widths, (128, 256, 512), item_counts):
        found = spread(job, tile_width, threads, items)
        if found and found.spread_parts > 1:
            yield found


def staged_plans(job: ReductionJob) -> Iterator[StagedPlan]:
    for threads, elements, stages in itertools.product((128, 256), (16, 32, 64), (1, 2)):
        found = staging.arrange(job, "ONLY", WindowSize(threads, elements, stages))
        found = found._replace(parts=next_power_of_two(found.parts))
        fits_a_cluster = found.parts <= min(found.threads_per_slice, job.limits.cluster)
        if fits_a_cluster and resident_blocks(job, found):
            yield found


def persistent_plans(job: ReductionJob) -> Iterator[DirectPlan]:
    """Yield plans in which a warp stays for short row after short row, and keeps their weights."""
    if isinstance(job, WeightedJob) and not job.ragged:
        # A thread holds this row and the next, which takes the registers of two inputs.
        two_rows = ReductionJob(job.slices, job.itemsize, job.alignment, 2, job.limits)
        for found in direct_plans(two_rows):
            if found.threads_per_slice <= WARP and found.items <= 6:
                yield found._replace(prefetch=False)


def candidates(kernel: launches.SliceKernel, job: ReductionJob) -> dict[str, launches.Launcher]:
    """Return a launch for each plan, under its description. They are compiled side by side."""
    ways: dict[str, tuple[Callable[..., Iterator[Any]], Callable[[Any], Any]]] = {
        "direct": (direct_plans, lambda plan: launches.direct(kernel, plan, job)[0]),
        "spread": (spread_plans, lambda plan: launches.spread(kernel, plan, job)),
        "staged": (staged_plans, lambda plan: launches.staged(kernel, [plan], job)[0]),
        "persistent": (persistent_plans, lambda plan: _long_rows_launcher(kernel, plan, job)),
    }
    with ThreadPoolExecutor(16) as threads:
        built = {
            f"{way} {plan}": threads.submit(build, plan)
            for way, (plans, build) in ways.items()
            for plan in plans(job)
        }
    return {label: each.result() for label, each in built.items() if each.result()}


def contenders(name: str, shape: Slices, dtype: np.dtype) -> tuple[dict[str, Any], int]:
    """Return a call for each plan, and the bytes that one call moves.

    The calls are not checked: it is for the tests to show that every plan is right.
    """
    inputs = {"softmax": 1, "softmax_backward": 2, "layernorm": 1}[name]
    arrays = [gpukit.random(math.prod(shape), dtype) for _ in range(inputs + 1)]
    job_type = WeightedJob if name == "layernorm" else ReductionJob
    job = job_type(shape, dtype.itemsize, alignment=16, inputs=inputs, limits=current().limits)
    if name == "layernorm":
        kernel = layernorm.kernel_of(dtype, {"WEIGHT": True, "BIAS": True})
    else:
        kernel = softmax.kernel_of(inputs, dtype, log=False)

    def run(launch: launches.Launcher) -> None:
        pointers = [array.ptr for array in arrays]
        if name == "layernorm":
            x, y = pointers
            launch(x, x, x, y, 1e-5)  # The first row of x serves as the weight and the bias.
        else:
            launch(*pointers)

    planned = {"chosen": launches.planned(kernel, job), **candidates(kernel, job)}
    calls = {label: functools.partial(run, launch) for label, launch in planned.items()}
    return calls, sum(array.nbytes for array in arrays)


def main(name: str, cases: list[str]) -> None:
    """Print the eight fastest plans for each case, and the planner's own choice."""
    for case in cases:
        sizes, _, dtype = case.partition(":")
        shape = Slices(*map(int, sizes.split(",")))
        calls, nbytes = contenders(name, shape, np.dtype(dtype or "float32"))
        race = gpukit.race(calls, nbytes=nbytes, budget=0, counters=False)
        table = race.table().sort_values("us")
        fastest = table.us <= table.us.iloc[:8].max()
        shown = table[fastest | (table.index == "chosen")]
        print(f"{case}\n{shown[['us', 'of_limit']].round(3).to_string()}\n")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
