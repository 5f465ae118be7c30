"""The recurrence as one launch, where the weights fit on chip: its planner and its launches.

The names are those of kernels/lstm/resident.cuh.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from gpukit.device.arrays import C_TYPES, View, address
from gpukit.device.interface import Geometry, Limits
from gpukit.device.kernel import WARP, Builtin, builtin, ceil_div, geometry_of, power_of_two
from gpukit.ops.lstm.problem import Cell, Problem, Segment

WEIGHT_REGISTERS = 128  # of a thread's 255


class Product(NamedTuple):
    groups: int
    split: int
    quads: int
    held: int
    shared_bytes: int


class Plan(NamedTuple):
    cluster: int
    batch: int
    units: int
    threads: int
    forward: Product
    backward: Product


def arrange(hidden: int, real_size: int, cluster: int, batch: int, limits: Limits) -> Plan | None:
    """The plan for a cluster of this size that takes ``batch`` sequences, if there is room."""
    units, quad = ceil_div(hidden, 4 * cluster) * 4, 4 * real_size
    threads = min(256, limits.threads, max(WARP, power_of_two(cluster * units * units // 4)))
    if max(batch * units, cluster * units // 4) > threads:
        return None

    def product(groups: int, depth: int, vectors: int, other_quads: int) -> Product:
        split = min(WARP, power_of_two(depth), 1 << (threads // groups).bit_length() - 1)
        quads = ceil_div(depth, split)
        held = min(quads, WEIGHT_REGISTERS // (4 * real_size))
        spilled = 4 * (quads - held) * threads
        in_shared = vectors * batch * quads * split + other_quads + spilled
        return Product(groups, split, quads, held, in_shared * quad)

    whole = cluster * units // 4
    forward = product(units, whole, 2, 2 * batch * units)
    backward = product(whole, units, 1, 2 * batch * whole)
    if max(forward.shared_bytes, backward.shared_bytes) > limits.shared_bytes - 64:
        return None
    return Plan(cluster, batch, units, threads, forward, backward)


@functools.lru_cache(maxsize=1024)
def plan(batch: int, hidden: int, itemsize: int, limits: Limits) -> Plan | None:
    """The arrangement with the shortest step, or None if a product per step would be quicker.

    The estimates are in microseconds on an H100. They only rank the choices.
    """
    real_size = max(itemsize, 4)

    def step_us(each: Plan) -> float:
        # Clusters cannot straddle the chip's sections, which leaves some multiprocessors out.
        usable = limits.multiprocessors * (1 if each.cluster <= 2 else 0.9)
        waves = ceil_div(ceil_div(batch, each.batch), max(int(usable // each.cluster), 1))
        work = 16 * each.forward.quads * each.threads * (each.batch + 0.5) * real_size / 4
        return waves * (0.4 + 0.03 * each.cluster + work / 150e3)

    clusters = [size for size in (1, 2, 4, 8, 16) if size <= limits.cluster]
    choices = itertools.product(clusters, (1, 2, 4, 8))
    plans = [found for each in choices if (found := arrange(hidden, real_size, *each, limits))]
    best = min(plans, key=step_us, default=None)
    rate = (2e6 if itemsize == 2 else 0.25e6) * limits.multiprocessors
    return best if best and step_us(best) < 7 + 8 * batch * hidden**2 / rate else None


@functools.lru_cache(maxsize=1024)
def _kernel(file: str, chosen: Plan, batch: int, dtype: np.dtype) -> tuple[Builtin, Geometry]:
    product = chosen.backward if file.endswith("backward") else chosen.forward
    sizes = {**chosen._asdict(), **product._asdict()}
    names = ("cluster", "batch", "units", "threads", "groups", "split", "quads", "held")
    defines = {name.upper(): sizes[name] for name in names}
    kernel = builtin(f"lstm/{file}.cu", f"lstm_{file}", T=C_TYPES[dtype], **defines)
    blocks = ceil_div(batch, chosen.batch) * chosen.cluster
    return kernel, geometry_of(blocks, chosen.threads, product.shared_bytes, chosen.cluster)


def forward(chosen: Plan, problem: Problem, segment: Segment, y: View | None) -> None:
    kernel, geometry = _kernel("persistent", chosen, problem.batch, problem.dtype)
    arrays = (segment.gates, problem.w_hh, problem.bias, segment.hs, segment.cs, y)
    kernel.launch(geometry, *map(address, arrays), segment.steps(problem))


def backward(
    chosen: Plan, problem: Problem, segment: Segment, dy: View, dgates: View, carried: Cell
) -> None:
    kernel, geometry = _kernel("persistent_backward", chosen, problem.batch, problem.dtype)
    arrays = (dy, segment.gates, segment.cs, problem.w_hh, dgates, *carried)
    kernel.launch(geometry, *map(address, arrays), segment.steps(problem))
