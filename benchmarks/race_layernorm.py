"""Check layernorm's candidate launches, and race them against today's plan. It needs a GPU.

    python benchmarks/race_layernorm.py                          the tuning half of the models
    python benchmarks/race_layernorm.py 8872,13213:bfloat16      backward, on rows,length:dtype

Backward's candidates are those of layernorm_ring.py. The fastest is then raced again beside its
variations, so that its time is not the luckiest of many. Short rows forward get those of plans.py.
Every candidate is checked against float64 before it is timed, and one that is wrong fails the run.
"""

import functools
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import layernorm_ring
import numpy as np
import pandas as pd
import plans
from layernorm_ring import Ring, RingJob

import gpukit
from gpukit.device.current import current
from gpukit.ladders import layernorm, models
from gpukit.measure.race import measure
from gpukit.ops.layernorm import kernel_of
from gpukit.ops.planners.launches import Launcher
from gpukit.ops.planners.layernorm import WeightedJob
from gpukit.ops.planners.reduction import Slices

TODAY = "tuned"
SHORT = 256  # Forward is raced on rows up to this length.


def variations(job: RingJob, ring: Ring) -> Iterator[Ring]:
    """Yield the launch, and others that each differ from it in one way."""
    others = [ring._replace(stages=ring.stages + 1)]
    if ring.cluster == 1:
        others.append(ring._replace(lockstep=True))
    if ring.teams > 1:
        others.append(ring._replace(teams=ring.teams // 2))
        others.append(ring._replace(teams=ring.teams // 2, resident=2))
        others.append(ring._replace(teams=1, resident=ring.teams))  # No sums meet in a block.
    yield from filter(job.fits, dict.fromkeys([ring, *others]))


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

    def candidates(rings: list[Ring]) -> dict[str, Any]:
        with ThreadPoolExecutor(16) as threads:
            launches = threads.map(functools.partial(layernorm_ring.prepare, job), rings)
        pairs = zip(rings, launches, strict=True)
        return {str(ring): functools.partial(gradients, launch) for ring, launch in pairs}

    rings = {str(ring): ring for ring in layernorm_ring.plausible(job)}
    table = raced(trial, candidates(list(rings.values())))
    if not rings or len(failures(table)):
        return table
    first, *others = (rings[name] for name in table.index if name != TODAY)
    finalists = candidates(list(dict.fromkeys([*variations(job, first), *others[:2]])))
    once, again = ([part.get().tobytes() for part in finalists[str(first)]()] for _ in range(2))
    assert once == again, f"{first} gave other bits the second time"
    return raced(trial, finalists, budget=0.2)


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
    for case in [] if arguments else models.cases("tuning"):
        if case["layer"] == "norm" and (case["direction"] == "backward" or case["length"] <= SHORT):
            shape = Slices(case["outer"], case["length"])
            yield case["model"], case["direction"], shape, np.dtype(case["dtype"])


def main(arguments: list[str]) -> int:
    """Print each case's fastest launches, and at the end its best candidate."""
    best, failed = [], False
    for model, direction, shape, dtype in chosen_cases(arguments):
        name = f"{model} {shape.outer:,} x {shape.length:,} {dtype} {direction}".strip()
        if direction == "backward":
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
