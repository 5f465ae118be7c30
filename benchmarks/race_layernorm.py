"""Check layernorm's candidate launches, and race them against today's plan. It needs a GPU.

    python benchmarks/race_layernorm.py                          the tuning half of the models
    python benchmarks/race_layernorm.py 8872,13216:bfloat16      backward, on rows,length:dtype

Backward's candidates are those of ops/planners/ring.py, for rows of whole vectors. Short rows
forward get those of plans.py.
Every candidate is checked against float64 before it is timed, and one that is wrong fails the run.
"""

import functools
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import plans

import gpukit
from gpukit.device.current import current
from gpukit.ladders import atlas, layernorm
from gpukit.measure.race import measure
from gpukit.ops.layernorm import kernel_of
from gpukit.ops.planners import ring
from gpukit.ops.planners.launches import Launcher
from gpukit.ops.planners.layernorm import WeightedJob, ring_launcher
from gpukit.ops.planners.reduction import Slices
from gpukit.ops.planners.ring import RingJob

TODAY = "tuned"
SHORT = 256  # Forward is raced on rows up to this length.


def random(dtype: np.dtype, *shapes: Any) -> list[Any]:
    return [gpukit.random(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def failures(table: pd.DataFrame) -> pd.DataFrame:
    return table.loc[table.status.isin(["wrong", "failed"]), ["status", "note"]]


def raced(trial: gpukit.Trial, candidates: dict[str, Any], budget: float = 0) -> pd.DataFrame:
    """Return the table of a race against today's plan, fastest first."""
    everyone = replace(trial, contenders={**trial.contenders, **candidates})
    table = measure(everyone, cold=True, budget=budget, seed=0)[0].table()
    return table.loc[list(everyone.contenders)].sort_values("us")


def race_backward(job: RingJob) -> pd.DataFrame:
    rows, length, _ = job.rows
    dy, x, weight, bias = random(job.dtype, (rows, length), (rows, length), length, length)
    trial = layernorm.backward_trial([TODAY], dy, x, [weight, bias])

    def gradients(launch: Launcher) -> tuple[Any, ...]:
        results = [gpukit.empty(shape, job.dtype) for shape in (x.shape, length, length)]
        launch(*(array.ptr for array in (dy, x, weight, *results)), layernorm.EPS)
        return tuple(results)

    # Of launches that differ only in their teams, the last has the most.
    rings = {each._replace(teams=0): each for each in ring.candidates(job)}.values()
    with ThreadPoolExecutor(16) as threads:
        launches = threads.map(functools.partial(ring_launcher, job), rings)
    calls = (functools.partial(gradients, launch) for launch in launches)
    return raced(trial, dict(zip(map(str, rings), calls, strict=True)))


def race_forward(shape: Slices, dtype: np.dtype) -> pd.DataFrame:
    x, *affine = random(dtype, shape[:2], shape.length, shape.length)
    job = WeightedJob(shape, dtype.itemsize, alignment=16, inputs=1, limits=current().limits)
    kernel = kernel_of(dtype, {"WEIGHT": True, "BIAS": True})

    def normalised(launch: Launcher) -> Any:
        y = gpukit.empty(x.shape, dtype)
        launch(*(array.ptr for array in (x, *affine, y)), layernorm.EPS)
        return y

    launches = plans.candidates(kernel, job)
    calls = {name: functools.partial(normalised, launch) for name, launch in launches.items()}
    return raced(layernorm.forward_trial([TODAY], x, affine), calls, budget=0.2)


def chosen_cases(arguments: list[str]) -> Iterator[tuple[str, str, Slices, np.dtype]]:
    """Yield each case's name, direction, shape and dtype."""
    for argument in arguments:
        sizes, _, dtype = argument.partition(":")
        yield "", "backward", Slices(*map(int, sizes.split(","))), np.dtype(dtype or "float32")
    for case in [] if arguments else atlas.model_cases("tuning"):
        if case["layer"] == "norm" and (case["direction"] == "backward" or case["length"] <= SHORT):
            shape = Slices(case["outer"], case["length"])
            yield case["model"], case["direction"], shape, np.dtype(case["dtype"])


def main(arguments: list[str]) -> int:
    """Print each case's fastest launches, and at the end its best candidate."""
    best, failed = [], False
    for model, direction, shape, dtype in chosen_cases(arguments):
        name = f"{model} {shape.outer:,} x {shape.length:,} {dtype} {direction}".strip()
        if direction == "backward":
            if shape.length * dtype.itemsize % ring.VECTOR_BYTES:
                sys.exit(f"{name}: a row must be whole vectors of {ring.VECTOR_BYTES} bytes")
            table = race_backward(RingJob(shape, dtype, current().limits))
        else:
            table = race_forward(shape, dtype)
        for launch, (status, note) in failures(table).iterrows():
            print(f"{name}: {launch} is {status}: {note}")
            failed = True
        shown = table[["us", "of_limit"]].round(3)
        print(f"{name}\n{shown.head(8).to_string()}\n", flush=True)
        for launch, row in shown.drop(TODAY).head(1).iterrows():
            best.append((name, shown.of_limit[TODAY], row.of_limit, launch))
    print("Shares of the copy limit:")
    print(pd.DataFrame(best, columns=["case", "today", "best", "launch"]).to_string(index=False))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
