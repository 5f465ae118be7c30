"""Every way to run an LSTM's recurrence, beside the planner's estimate and its choice.

    python benchmarks/recurrence.py [DTYPE [HIDDEN ...]] > steps.csv

Needs a GPU. A row gives the microseconds of one step, as the difference between two lengths of
sequence, and those of the rest of the launch. ops/planners/lstm.py is fitted to these.
"""

import csv
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import gpukit
from gpukit.device.arrays import allocate, view_of
from gpukit.device.current import current
from gpukit.ops.lstm_recurrence import (
    Cell,
    Problem,
    Segment,
    convert,
    persistent_backward,
    persistent_forward,
    stepwise_backward,
    stepwise_forward,
)
from gpukit.ops.planners.lstm import Layer, LstmPlan, every_plan, plan, step_us

BATCHES, STEPS = (1, 4, 12, 32, 100, 300, 1000), (4, 24)


def microseconds(problem: Problem, steps: int, chosen: LstmPlan | None, backward: bool) -> float:
    segment, device = Segment.starting_from(problem, range(steps), None, None), current()
    y, dgates = (
        allocate(segment.hs.shape, problem.dtype),
        allocate(segment.gates.shape, problem.dtype),
    )
    carried = convert(None, None, Cell(*(allocate(y.shape[1:], problem.real) for _ in range(2))))
    for view in (segment.gates, segment.cs, y):
        device.fill(view.ptr, 0, view.nbytes)
    arrays = (y, dgates, carried) if backward else (y,)
    persistent: Callable[..., None] = persistent_backward if backward else persistent_forward
    stepwise: Callable[..., None] = stepwise_backward if backward else stepwise_forward
    way = functools.partial(persistent, chosen) if chosen else stepwise
    work = functools.partial(way, problem, segment, *arrays)
    work(), work()
    return min(device.timer().sample(work, 0.05, cold=False) or np.inf for _ in range(2))


def rows(dtype: str, hidden: int) -> Iterator[list[Any]]:
    weight, bias = (
        view_of(gpukit.random(s, dtype), "") for s in [(4 * hidden, hidden), (4 * hidden,)]
    )
    for backward in (False, True):
        layer = Layer(hidden, weight.dtype.itemsize, backward, current().limits)
        for batch in BATCHES:
            x = allocate((1, batch, 1), weight.dtype)
            problem = Problem(False, x, weight, weight, bias, None)
            for each in (None, *every_plan(layer)):
                short, long = (microseconds(problem, n, each, backward) for n in STEPS)
                step = (long - short) / (STEPS[1] - STEPS[0])
                way = [each.blocks, each.cooperative, each.threads] if each else [0, False, 0]
                times = np.round([step, short - STEPS[0] * step, step_us(layer, each, batch)], 2)
                yield [dtype, hidden, backward, batch, *way, *times, each == plan(layer, batch)]


if __name__ == "__main__":
    out = csv.writer(sys.stdout)
    print("dtype,hidden,backward,batch,blocks,spread,threads,step,rest,estimate,chosen")
    for size in map(int, sys.argv[2:]) if sys.argv[2:] else (64, 128, 256, 512, 1024):
        out.writerows(rows(sys.argv[1] if sys.argv[1:] else "float16", size))
